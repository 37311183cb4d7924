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
/// How long to wait for the gits that are running. One that itself waits for a lock gives up after a second.
const TIME_FOR_GITS: Duration = Duration::from_millis(1500);

/// Returns the locks that would stop git in any of `trees`, and that no running git can be holding.
pub fn stale(trees: &[Worktree]) -> Vec<PathBuf> {
    trees.first().map(|tree| stale_in(&tree.common_dir, trees)).unwrap_or_default()
}

/// Returns the stale locks that all the worktrees of a repository share, and those of `trees`.
fn stale_in(common: &Path, trees: &[Worktree]) -> Vec<PathBuf> {
    let mut locks = Vec::from_iter(shared_files::lock_files(common).chain([common.join("refs/stash.lock")]));
    ["refs/heads", "reftable"].iter().for_each(|dir| find_locks(&common.join(dir), &mut locks));
    trees.iter().for_each(|tree| find_locks(&tree.git_dir, &mut locks));
    let mut locks: Vec<_> = locks.into_iter().filter_map(|path| Some((changed_at(&path)?, path))).collect();
    watch(&mut locks, PATIENCE, || false);
    if locks.is_empty() {
        return Vec::new();
    }
    // A busy swarm always has some git running. Only one that is older than a lock can hold it, so wait for those.
    let mut gits = running_gits_in(common);
    watch(&mut locks, TIME_FOR_GITS, || {
        gits.retain(|&(pid, _)| process::exists(pid));
        gits.is_empty()
    });
    // A lock of one worktree can be held by a git that runs there, and a shared one by a git in any worktree.
    let is_stale = |lock: &PathBuf| match trees.iter().find(|tree| lock.starts_with(&tree.git_dir)) {
        Some(tree) => gits.iter().all(|(_, other)| other.git_dir != tree.git_dir),
        None => gits.iter().all(|(_, other)| other.common_dir != *common),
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

/// Drops each of `locks` that changes or goes, until `limit` has passed or `is_over` holds.
fn watch(locks: &mut Vec<(SystemTime, PathBuf)>, limit: Duration, mut is_over: impl FnMut() -> bool) {
    let start = Instant::now();
    while !locks.is_empty() {
        let is_last_look = is_over() || start.elapsed() >= limit;
        locks.retain(|(time, lock)| changed_at(lock) == Some(*time));
        if is_last_look {
            return;
        }
        thread::sleep(Duration::from_millis(3));
    }
}

/// Returns each git process that runs inside the repository, once for each worktree that encloses it.
fn running_gits_in(common: &Path) -> Vec<(Pid, Worktree)> {
    let mut gits = Vec::new();
    for pid in process::all() {
        let Some(git) = Invocation::of(pid).filter(|process| process.name == "git") else { continue };
        let trees: Vec<Worktree> = Worktree::enclosing(&fs::read_link(&git.dir).unwrap_or(git.dir)).collect();
        if trees.iter().any(|tree| tree.common_dir == common) {
            gits.extend(trees.into_iter().map(|tree| (pid, tree)));
        }
    }
    gits
}
