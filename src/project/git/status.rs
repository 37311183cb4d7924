//! Detects uncommitted changes in a worktree, to warn a sender whose commit leaves them out.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::Mutex;

use super::worktree::Worktree;
use super::{QUERY_TIMEOUT, git};
use crate::sys::Clock;
use crate::sys::child::run_with_timeout;
use crate::sys::text::{printable, truncated};

const MAX_NAMED_FILES: usize = 2;
/// Limits `git status` to project files. The excluded directories hold no work, and git must not enter a mount.
const PATHSPECS: [&str; 4] = [".", ":(exclude).swarmforge", ":(exclude).worktrees", ":(exclude)swarmforge"];
/// Files in the git directory that mark an unfinished operation, each with the operation's name.
const OPERATION_MARKERS: [(&str, &str); 7] = [
    ("rebase-merge", "rebase"),
    ("rebase-apply/applying", "`git am`"),
    ("rebase-apply", "rebase"),
    ("MERGE_HEAD", "merge"),
    ("CHERRY_PICK_HEAD", "cherry-pick"),
    ("REVERT_HEAD", "revert"),
    ("sequencer", "cherry-pick or revert"),
];

/// Returns a warning if `commit` is the worktree's `HEAD` and there is uncommitted work. A git failure gives `None`.
///
/// This runs `git status`, so never call it in a FUSE handler.
pub fn uncommitted_work(worktree: &Path, commit: &str) -> Option<String> {
    let git_dir = Worktree::at(worktree).filter(|found| found.copied_from().is_none())?.git_dir;
    let listing = git_status(worktree, QUERY_TIMEOUT).ok()?;
    let head = listing.split('\0').find_map(|entry| entry.strip_prefix("# branch.oid "))?;
    if commit.is_empty() || !head.starts_with(&commit.to_ascii_lowercase()) {
        return None;
    }
    if let Some(&(_, what)) = OPERATION_MARKERS.iter().find(|(mark, _)| git_dir.join(mark).exists()) {
        let cure = "finish that and send again if it belongs to it";
        return Some(format!("commit {commit} lacks the result of an unfinished {what}; {cure}"));
    }
    let mut files = listing.split('\0').filter_map(changed_file);
    let named: Vec<String> = files.by_ref().take(MAX_NAMED_FILES).map(|file| printable(&truncated(file, 80))).collect();
    let files = match files.count() {
        _ if named.is_empty() => return None,
        0 => named.join(" and "),
        others => format!("{} and {others} more", named.join(", ")),
    };
    Some(format!(
        "commit {commit} lacks uncommitted changes to {files}; commit them and send again if they belong to it"
    ))
}

pub fn changed_files(worktree: &Path) -> io::Result<Vec<String>> {
    let listing = git_status(worktree, Duration::from_secs(120))?;
    Ok(listing.split('\0').filter_map(changed_file).map(str::to_owned).collect())
}

fn git_status(worktree: &Path, timeout: Duration) -> io::Result<String> {
    // Do not set `GIT_DIR`: git checks a repository's owner only when it discovers the repository itself.
    let mut command = git(worktree);
    command.args(["--no-optional-locks", "-c", "core.fsmonitor=false", "status", "--porcelain=v2", "-z", "--branch"]);
    command.args(["--no-ahead-behind", "--no-renames", "--untracked-files=normal", "--"]).args(PATHSPECS);
    run_with_timeout(&mut command, timeout).map_err(io::Error::other)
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

/// The pause between `git status` runs, so that a burst of sends does not keep git running constantly.
const PAUSE_BETWEEN_CHECKS: Duration = Duration::from_millis(250);
/// How long after a send a reader may be kept waiting for the result of `git status`.
const MAX_READER_WAIT: Duration = Duration::from_millis(750);

#[derive(Default)]
struct CheckState {
    /// The last commit sent and its send time, or `None` once `git status` has run for it.
    unchecked: Option<(String, Instant)>,
    warning: Option<String>,
    has_thread: bool,
}

/// A background check that warns if a commit was sent while its worktree had uncommitted changes.
///
/// The check has its own thread, because `git status` walks the worktree and a FUSE handler must not wait for that.
pub struct CommitCheck {
    worktree: PathBuf,
    clock: Clock,
    state: Mutex<CheckState>,
}

impl CommitCheck {
    pub fn new(worktree: &Path, clock: Clock) -> Arc<Self> {
        Arc::new(Self { worktree: worktree.to_owned(), clock, state: Mutex::default() })
    }

    pub fn start(self: &Arc<Self>, commit: &str) {
        let mut state = self.state.lock();
        state.unchecked = Some((commit.to_owned(), self.clock.instant()));
        state.warning = None;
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
            let warning = uncommitted_work(&self.worktree, &sent.0);
            let mut state = self.state.lock();
            if state.unchecked.take_if(|latest| *latest == sent).is_some() {
                state.warning = warning;
            }
            drop(state);
            self.clock.sleep(PAUSE_BETWEEN_CHECKS);
        }
    }

    /// Returns whether the `git status` check is unfinished and started less than `MAX_READER_WAIT` ago.
    pub fn is_pending(&self) -> bool {
        self.state.lock().unchecked.as_ref().is_some_and(|&(_, sent)| self.clock.since(sent) < MAX_READER_WAIT)
    }

    /// Returns the uncommitted-changes warning for the last commit that was sent, if any.
    pub fn last_result(&self) -> Option<String> {
        self.state.lock().warning.clone()
    }
}
