//! What a worktree holds that its `HEAD` does not.

use parking_lot::Mutex;
use std::path::Path;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;
use std::time::Instant;
use std::{fmt, io};

use super::git;
use super::worktree::Worktree;
use crate::sys::Clock;
use crate::sys::child::run_with_timeout;
use crate::sys::text::{printable, truncated};

const TIME_LIMIT: Duration = Duration::from_secs(4);
const MAX_NAMED: usize = 2;
/// These are no part of anybody's work, and git must not walk into a mount.
const PATHSPECS: [&str; 4] = [".", ":(exclude).swarmforge", ":(exclude).worktrees", ":(exclude)swarmforge"];
/// What git keeps in a worktree's git directory while an operation is unfinished.
const OPERATIONS: [(&str, &str); 7] = [
    ("rebase-merge", "rebase"),
    ("rebase-apply/applying", "`git am`"),
    ("rebase-apply", "rebase"),
    ("MERGE_HEAD", "merge"),
    ("CHERRY_PICK_HEAD", "cherry-pick"),
    ("REVERT_HEAD", "revert"),
    ("sequencer", "cherry-pick or revert"),
];

/// Work that a commit which was sent does not hold. It is displayed as one sentence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LeftOut {
    Changes { commit: String, named: Vec<String>, others: usize },
    Unfinished { commit: String, operation: &'static str },
}

impl fmt::Display for LeftOut {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Changes { commit, named, others } => {
                let files = match others {
                    0 => named.join(" and "),
                    _ => format!("{} and {others} more", named.join(", ")),
                };
                write!(out, "commit {commit} lacks uncommitted changes to {files}; ")?;
                write!(out, "commit them and send again if they belong to it")
            }
            Self::Unfinished { commit, operation } => {
                write!(out, "commit {commit} lacks the result of an unfinished {operation}; ")?;
                write!(out, "finish that and send again if it belongs to it")
            }
        }
    }
}

/// What `commit` lacks of the work in `worktree`, if it is that worktree's `HEAD` and git answers in time.
///
/// This runs `git status`, so never call it in a FUSE handler.
pub fn left_out_of(worktree: &Path, commit: &str) -> Option<LeftOut> {
    let git_dir = Worktree::at(worktree).filter(|found| found.true_owner().is_none())?.git_dir;
    let listing = git_status(worktree, TIME_LIMIT).ok()?;
    let head = listing.split('\0').find_map(|entry| entry.strip_prefix("# branch.oid "))?;
    if commit.is_empty() || !head.starts_with(&commit.to_ascii_lowercase()) {
        return None;
    }
    let commit = commit.to_owned();
    if let Some(&(_, operation)) = OPERATIONS.iter().find(|(mark, _)| git_dir.join(mark).exists()) {
        return Some(LeftOut::Unfinished { commit, operation });
    }
    let mut files = listing.split('\0').filter_map(changed_file);
    let named: Vec<String> = files.by_ref().take(MAX_NAMED).map(|file| printable(&truncated(file, 80))).collect();
    (!named.is_empty()).then(|| LeftOut::Changes { commit, named, others: files.count() })
}

/// The files that have uncommitted changes.
pub fn changed_files(worktree: &Path) -> io::Result<Vec<String>> {
    const TIMEOUT: Duration = Duration::from_secs(120);
    Ok(git_status(worktree, TIMEOUT)?.split('\0').filter_map(changed_file).map(str::to_owned).collect())
}

fn git_status(worktree: &Path, limit: Duration) -> io::Result<String> {
    // Git is left to find the repository, so that it refuses one that belongs to another user.
    let mut command = git(worktree);
    command.args(["--no-optional-locks", "-c", "core.fsmonitor=false", "status", "--porcelain=v2", "-z", "--branch"]);
    command.args(["--no-ahead-behind", "--no-renames", "--untracked-files=normal", "--"]).args(PATHSPECS);
    run_with_timeout(&mut command, limit).map_err(io::Error::other)
}

/// The path in an entry of `git status --porcelain=v2`.
fn changed_file(entry: &str) -> Option<&str> {
    let fields_before = match entry.split_once(' ')?.0 {
        "?" => 1,
        "1" => 8,
        "u" => 10,
        _ => return None,
    };
    entry.splitn(fields_before + 1, ' ').nth(fields_before)
}

/// A burst of sends must not keep git running all the time.
const REST: Duration = Duration::from_millis(250);
/// A reader is kept waiting for the answer for only so long.
const WORTH_WAITING: Duration = Duration::from_millis(750);

#[derive(Default)]
struct State {
    /// The last commit that was sent and when, until it has been checked.
    unchecked: Option<(String, Instant)>,
    found: Option<LeftOut>,
    has_thread: bool,
}

pub struct CommitCheck {
    worktree: PathBuf,
    clock: Clock,
    state: Mutex<State>,
}

impl CommitCheck {
    pub fn new(worktree: &Path, clock: Clock) -> Arc<Self> {
        Arc::new(Self { worktree: worktree.to_owned(), clock, state: Mutex::default() })
    }

    pub fn start(self: &Arc<Self>, commit: &str) {
        let mut state = self.state.lock();
        (state.unchecked, state.found) = (Some((commit.to_owned(), self.clock.instant())), None);
        if !state.has_thread {
            let check = self.clone();
            state.has_thread = thread::Builder::new().name("git-status".to_owned()).spawn(move || check.run()).is_ok();
        }
    }

    fn run(&self) {
        loop {
            let mut state = self.state.lock();
            let Some(sent) = state.unchecked.clone() else { return state.has_thread = false };
            drop(state);
            let found = left_out_of(&self.worktree, &sent.0);
            let mut state = self.state.lock();
            if state.unchecked.take_if(|latest| *latest == sent).is_some() {
                state.found = found;
            }
            drop(state);
            self.clock.sleep(REST);
        }
    }

    pub fn is_about_to_answer(&self) -> bool {
        self.state.lock().unchecked.as_ref().is_some_and(|&(_, sent)| self.clock.since(sent) < WORTH_WAITING)
    }

    /// What the last commit that was sent lacked.
    pub fn found(&self) -> Option<LeftOut> {
        self.state.lock().found.clone()
    }
}
