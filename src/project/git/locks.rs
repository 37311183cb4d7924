//! Finds and removes the lock files that a killed git has left behind.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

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
    let mut locks = lasting(locks);
    if locks.is_empty() {
        return locks;
    }
    // A lock of one worktree can be held by a git that runs there, and a shared one by a git in any worktree.
    let busy: Vec<Worktree> = dirs_of_running_gits().iter().flat_map(|dir| Worktree::enclosing(dir)).collect();
    locks.retain(|lock| match trees.iter().find(|tree| lock.starts_with(&tree.git_dir)) {
        Some(tree) => busy.iter().all(|other| other.git_dir != tree.git_dir),
        None => busy.iter().all(|other| other.common_dir != *common),
    });
    locks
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

/// Returns those of `locks` that exist, and stay unchanged for `PATIENCE`.
fn lasting(locks: Vec<PathBuf>) -> Vec<PathBuf> {
    let changed_at = |lock: &Path| fs::symlink_metadata(lock).and_then(|file| file.modified()).ok();
    let mut seen: Vec<_> = locks.into_iter().filter_map(|lock| Some((changed_at(&lock)?, lock))).collect();
    let start = Instant::now();
    while !seen.is_empty() && start.elapsed() < PATIENCE {
        thread::sleep(PATIENCE / 30);
        seen.retain(|(time, lock)| changed_at(lock) == Some(*time));
    }
    seen.into_iter().map(|(_, lock)| lock).collect()
}

fn dirs_of_running_gits() -> Vec<PathBuf> {
    let gits = process::all().filter_map(Invocation::of).filter(|process| process.name == "git");
    gits.map(|git| fs::read_link(&git.dir).unwrap_or(git.dir)).collect()
}
