//! Finds and removes the lock files that a killed git has left behind.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use std::{fs, thread};

use rustix::process::Pid;

use super::{TreeError, TreeResult, Worktree, shared_files};
use crate::project::paths::dir_entries;
use crate::sys::files::remove_any;
use crate::sys::process::{self, Invocation};

/// How long a lock is given to go away by itself, since a program that is not git may hold it for a moment.
const PATIENCE: Duration = Duration::from_millis(300);

/// Returns the locks that would stop git in any of `trees`, and that no running git can be holding.
pub fn stale(trees: &[Worktree]) -> Vec<PathBuf> {
    trees.first().map(|tree| stale_in(&tree.common_dir, trees)).unwrap_or_default()
}

/// Returns the stale locks that all the worktrees of a repository share, and those of `trees`.
fn stale_in(common: &Path, trees: &[Worktree]) -> Vec<PathBuf> {
    let mut locks = Vec::from_iter(shared_files::lock_files(common).chain([common.join("refs/stash.lock")]));
    ["refs/heads", "reftable"].iter().for_each(|dir| find_locks(&common.join(dir), &mut locks));
    trees.iter().for_each(|tree| find_locks(&tree.git_dir, &mut locks));
    let locks = lasting(locks.into_iter().filter_map(|path| Some((changed_at(&path)?, path))).collect());
    if locks.is_empty() {
        return Vec::new();
    }
    // A busy swarm always has some git running. Only one that is older than a lock can hold it, so wait for those.
    let mut gits = running_gits();
    let locks = if gits.is_empty() { locks } else { lasting(locks) };
    gits.retain(|&(pid, _)| process::exists(pid));
    let busy: Vec<Worktree> = gits.iter().flat_map(|(_, dir)| Worktree::enclosing(dir)).collect();
    // A lock of one worktree can be held by a git that runs there, and a shared one by a git in any worktree.
    let is_stale = |lock: &PathBuf| match trees.iter().find(|tree| lock.starts_with(&tree.git_dir)) {
        Some(tree) => busy.iter().all(|other| other.git_dir != tree.git_dir),
        None => busy.iter().all(|other| other.common_dir != *common),
    };
    locks.into_iter().map(|(_, path)| path).filter(is_stale).collect()
}

pub fn remove_stale(tree: &Worktree) -> TreeResult<()> {
    remove_all(&stale(std::slice::from_ref(tree)))
}

pub(super) fn remove_stale_shared(common_dir: &Path) -> TreeResult<()> {
    remove_all(&stale_in(common_dir, &[]))
}

fn remove_all(locks: &[PathBuf]) -> TreeResult<()> {
    locks.iter().try_for_each(|lock| remove_any(lock).map_err(TreeError::at(lock)))
}

/// Removes the lock of the ref `name`, which only the caller may be writing.
pub(super) fn remove_for_ref(tree: &Worktree, name: &str) -> TreeResult<()> {
    let lock = tree.common_dir.join(format!("{name}.lock"));
    remove_any(&lock).map_err(TreeError::at(&lock))
}

fn find_locks(dir: &Path, locks: &mut Vec<PathBuf>) {
    for entry in dir_entries(dir) {
        let path = entry.path();
        if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            locks.extend(path.extension().is_some_and(|extension| extension == "lock").then_some(path));
        } else if entry.file_name() != "objects" {
            find_locks(&path, locks);
        }
    }
}

fn changed_at(lock: &Path) -> Option<SystemTime> {
    fs::symlink_metadata(lock).and_then(|file| file.modified()).ok()
}

/// Returns those of `locks` that keep their times for `PATIENCE`.
fn lasting(mut locks: Vec<(SystemTime, PathBuf)>) -> Vec<(SystemTime, PathBuf)> {
    let start = Instant::now();
    while !locks.is_empty() && start.elapsed() < PATIENCE {
        thread::sleep(PATIENCE / 100);
        locks.retain(|(time, lock)| changed_at(lock) == Some(*time));
    }
    locks
}

/// Returns each git process with its working directory.
fn running_gits() -> Vec<(Pid, PathBuf)> {
    let all = process::all().filter_map(|pid| Some((pid, Invocation::of(pid)?)));
    let gits = all.filter(|(_, process)| process.name == "git");
    gits.map(|(pid, git)| (pid, fs::read_link(&git.dir).unwrap_or(git.dir))).collect()
}
