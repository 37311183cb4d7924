//! Lists the uncommitted changes in a worktree, and warns a sender whose commit leaves them out.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::Mutex;

use super::{CHECKOUT_TIMEOUT, QUERY_TIMEOUT, Worktree, git, output_of};
use crate::project::confinement::Confinement;
use crate::sys::Clock;
use crate::sys::child::{run_with_input, run_with_timeout};
use crate::sys::text::{printable, truncated};

const MAX_NAMED_FILES: usize = 2;
/// Limits `git status` to project files. The excluded directories hold no work, and git must not enter a mount.
const PATHSPECS: [&str; 4] = [".", ":(exclude).swarmforge", ":(exclude).worktrees", ":(exclude)swarmforge"];
/// As `PATHSPECS`, but for saving a worktree, which has to see all the work.
pub(super) const OUTSIDE_SWARM: [&str; 3] = [".", ":(exclude).swarmforge", ":(exclude).worktrees"];
/// Files in the git directory that mark an unfinished operation, each with the git command that began it.
pub(super) const OPERATION_MARKERS: [(&str, &str); 8] = [
    ("rebase-merge", "rebase"),
    ("rebase-apply/applying", "am"),
    ("rebase-apply", "rebase"),
    ("MERGE_HEAD", "merge"),
    ("CHERRY_PICK_HEAD", "cherry-pick"),
    ("REVERT_HEAD", "revert"),
    ("sequencer", "cherry-pick"),
    ("BISECT_LOG", "bisect"),
];

#[derive(Default)]
pub struct Status {
    pub changes: Vec<Change>,
    /// The ignored files, and the ignored directories without their contents. A directory ends with a slash.
    pub ignored: Vec<PathBuf>,
}

/// A file that differs from `HEAD`.
#[derive(Clone, Debug)]
pub struct Change {
    pub path: PathBuf,
    pub is_untracked: bool,
    /// Whether the index has a version of the file that is neither the one in `HEAD` nor the one on the disk.
    pub has_other_version_staged: bool,
    /// The id of the committed contents, if nothing is staged and the mode is the same.
    blob_if_only_text_differs: Option<String>,
}

impl Change {
    /// Parses an entry of `git status --porcelain=v2`.
    fn parse(entry: &[u8]) -> Option<Self> {
        let fields_before = match entry.first()? {
            b'?' => 1,
            b'1' => 8,
            b'u' => 10,
            _ => return None,
        };
        let fields: Vec<&[u8]> = entry.splitn(fields_before + 1, |&byte| byte == b' ').collect();
        let path = fields.get(fields_before)?;
        let blob_if_only_text_differs = match fields[..] {
            [b"1", b".M", _, _, staged_mode, mode, _, blob, _] if staged_mode == mode => {
                String::from_utf8(blob.to_vec()).ok()
            }
            _ => None,
        };
        Some(Self {
            // Collecting the components drops the slash that git prints after a directory.
            path: Path::new(OsStr::from_bytes(path)).components().collect(),
            blob_if_only_text_differs,
            is_untracked: entry.starts_with(b"?"),
            has_other_version_staged: entry.starts_with(b"1") && !entry.get(2..4)?.contains(&b'.'),
        })
    }
}

impl Worktree {
    /// Lists every changed file. Submodules are left out, and so is a role's prompt that only this worktree has.
    pub fn status(&self) -> super::Result<Status> {
        let mut command = self.command(&["--no-optional-locks", "status", "--porcelain=v2", "-z", "--no-renames"]);
        command
            .args(["--untracked-files=all", "--ignored=matching", "--ignore-submodules=all", "--"])
            .args(OUTSIDE_SWARM);
        let listing = run_with_input(&mut command, b"", CHECKOUT_TIMEOUT)?;
        let is_prompt =
            |path: &Path| path.starts_with("swarmforge/roles") && path.extension().is_some_and(|it| it == "prompt");
        let entries = || listing.split(|&byte| byte == 0);
        let mut changes: Vec<Change> = entries().filter_map(Change::parse).collect();
        let unedited = self.unedited_files(&changes);
        changes.retain(|change| !(change.is_untracked && is_prompt(&change.path) || unedited.contains(&change.path)));
        Ok(Status {
            changes,
            ignored: entries().filter_map(|entry| Some(OsStr::from_bytes(entry.strip_prefix(b"! ")?).into())).collect(),
        })
    }

    /// As `status`, but first removes the marks `--assume-unchanged` and `--skip-worktree`, which hide changes.
    pub(super) fn status_with_hidden_changes(&self) -> super::Result<Status> {
        // There are hardly ever any, so look for them while `git status` runs.
        let (hidden, status) = thread::scope(|scope| {
            let search = thread::Builder::new().spawn_scoped(scope, || self.hidden_files());
            let status = self.status();
            (search.ok().and_then(|it| it.join().ok()).unwrap_or_else(|| self.hidden_files()), status)
        });
        let hidden = hidden?;
        if hidden.is_empty() {
            return status;
        }
        for flag in ["--no-assume-unchanged", "--no-skip-worktree"] {
            self.run_on_paths(&["update-index", flag, "-z", "--stdin"], &hidden)?;
        }
        self.status()
    }

    fn hidden_files(&self) -> super::Result<Vec<PathBuf>> {
        let listing = run_with_input(&mut self.command(&["ls-files", "-z", "-v"]), b"", CHECKOUT_TIMEOUT)?;
        let marked = listing.split(|&byte| byte == 0).filter_map(|entry| match entry {
            [b'H' | b'M', ..] => None,
            _ => Some(PathBuf::from(OsStr::from_bytes(entry.get(2..)?))),
        });
        // A marked file that is absent lies outside a sparse checkout.
        Ok(marked.filter(|path| self.top.join(path).symlink_metadata().is_ok()).collect())
    }

    /// Returns the files that git calls modified although they are byte for byte as it wrote them. That happens to one
    /// that was committed with CRLF before `.gitattributes` said otherwise, and no cleaning would ever cure it.
    fn unedited_files(&self, changes: &[Change]) -> HashSet<PathBuf> {
        let is_small_file =
            |path: &Path| self.top.join(path).symlink_metadata().is_ok_and(|it| it.is_file() && it.len() <= 1 << 20);
        let is_plain_name = |path: &&str| !path.contains(['\n', '\r', '"']);
        let candidates: Vec<(&str, &String)> = changes
            .iter()
            .filter_map(|change| {
                Some((change.path.to_str().filter(is_plain_name)?, change.blob_if_only_text_differs.as_ref()?))
            })
            .filter(|(path, _)| is_small_file(Path::new(path)))
            .collect();
        if candidates.is_empty() {
            return HashSet::new();
        }
        let paths: String = candidates.iter().map(|(path, _)| format!("{path}\n")).collect();
        let ids = output_of(&mut self.command(&["hash-object", "--no-filters", "--stdin-paths"]), paths.as_bytes())
            .unwrap_or_default();
        candidates
            .into_iter()
            .zip(ids.lines())
            .filter(|((_, blob), id)| blob == id)
            .map(|((path, _), _)| path.into())
            .collect()
    }
}

/// Names the first few of `changes`, and counts the rest. Returns `None` if there are none.
pub fn name_some(changes: &[Change]) -> Option<String> {
    let name = |change: &Change| printable(&truncated(&change.path.to_string_lossy(), 80));
    let named: Vec<String> = changes.iter().take(MAX_NAMED_FILES).map(name).collect();
    match changes.len() - named.len() {
        _ if named.is_empty() => None,
        0 => Some(named.join(" and ")),
        others => Some(format!("{} and {others} more", named.join(", "))),
    }
}

/// Returns a warning if `commit` is the worktree's `HEAD` and there is uncommitted work. A git failure gives `None`.
///
/// This runs `git status`, so never call it in a FUSE handler.
pub fn uncommitted_work(worktree: &Path, commit: &str, confinement: Option<&Confinement>) -> Option<String> {
    let tree = Worktree::at(worktree).filter(|found| found.copied_from().is_none())?;
    let listing = git_status(worktree, confinement, QUERY_TIMEOUT).ok()?;
    let head = listing.split('\0').find_map(|entry| entry.strip_prefix("# branch.oid "))?;
    if commit.is_empty() || !head.starts_with(&commit.to_ascii_lowercase()) {
        return None;
    }
    if let Some((_, what)) = tree.unfinished_operation() {
        let cure = "finish that and send again if it belongs to it";
        return Some(format!("commit {commit} lacks the result of an unfinished {what}; {cure}"));
    }
    let files = name_some(&parse_changes(&listing))?;
    Some(format!(
        "commit {commit} lacks uncommitted changes to {files}; commit them and send again if they belong to it"
    ))
}

pub fn changed_files(worktree: &Path, confinement: Option<&Confinement>) -> io::Result<Vec<Change>> {
    Ok(parse_changes(&git_status(worktree, confinement, Duration::from_secs(120))?))
}

fn parse_changes(listing: &str) -> Vec<Change> {
    listing.split('\0').map(str::as_bytes).filter_map(Change::parse).collect()
}

fn git_status(worktree: &Path, confinement: Option<&Confinement>, timeout: Duration) -> io::Result<String> {
    // Do not set `GIT_DIR`: git checks a repository's owner only when it discovers the repository itself.
    let mut command = git(worktree);
    command.args(["--no-optional-locks", "-c", "core.fsmonitor=false", "status", "--porcelain=v2", "-z", "--branch"]);
    command.args(["--no-ahead-behind", "--no-renames", "--untracked-files=normal", "--"]).args(PATHSPECS);
    let listing = Confinement::around_git(confinement, || run_with_timeout(&mut command, timeout));
    listing.map_err(io::Error::other)?.map_err(io::Error::other)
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

    /// Forgets the last result, and checks `commit`. A confined worktree is left out, since confining git takes a fork,
    /// which the daemon must avoid. `handoff-fs send` does its own check there.
    pub fn start(self: &Arc<Self>, commit: &str, is_confined: bool) {
        let mut state = self.state.lock();
        state.unchecked = (!is_confined).then(|| (commit.to_owned(), self.clock.instant()));
        state.warning = None;
        if state.unchecked.is_some() && !state.has_thread {
            let check = self.clone();
            state.has_thread = thread::Builder::new().name("git-status".to_owned()).spawn(move || check.run()).is_ok();
        }
    }

    fn run(&self) {
        loop {
            let mut state = self.state.lock();
            let Some(sent) = state.unchecked.clone() else { return state.has_thread = false };
            drop(state);
            let warning = uncommitted_work(&self.worktree, &sent.0, None);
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
