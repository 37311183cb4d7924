//! Path helpers for finding a project's directories and following a project that has moved.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The path of the mail store, relative to a worktree.
pub const STORE_DIR: &str = ".swarmforge/handoffs";
/// The name of handoff-fs's state directory inside `.git`, where `git clean` cannot delete it.
pub(super) const STATE_DIR: &str = "handoff-fs";
pub(super) const LAST_ROOT_FILE: &str = "root";

/// Returns where the main checkout was when the project was last used.
pub(super) fn last_root(common_dir: &Path) -> Option<PathBuf> {
    let path = PathBuf::from(OsString::from_vec(fs::read(common_dir.join(STATE_DIR).join(LAST_ROOT_FILE)).ok()?));
    path.is_absolute().then_some(path)
}

/// Splits a path inside `.swarmforge/handoffs` into the worktree and the part below that directory.
pub fn split_at_store(path: &Path) -> Option<(&Path, &Path)> {
    let store = path.ancestors().filter(|dir| dir.ends_with(STORE_DIR)).last()?;
    Some((store.parent()?.parent()?, path.strip_prefix(store).ok()?))
}

/// Returns the worktree if `dir` is inside a mailbox, else `dir`. Mailbox access hangs if the daemon is suspended.
pub(super) fn outside_mailbox(dir: &Path) -> &Path {
    split_at_store(dir).map_or(dir, |(worktree, _)| worktree)
}

/// Lists `dir`, leaving out whatever cannot be read.
pub(super) fn dir_entries(dir: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten()
}

pub(super) fn same_file(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    one == other || identity(one).is_some_and(|one| identity(other) == Some(one))
}

/// Resolves the symbolic links in the part of `path` that exists.
pub(super) fn real_path(path: &Path) -> PathBuf {
    let resolve = |start: &Path| Some(join_cleanly(&start.canonicalize().ok()?, path.strip_prefix(start).ok()?));
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.to_owned())
}

/// Joins two paths like `Path::join`, but adds no trailing slash if `rest` is empty.
fn join_cleanly(start: &Path, rest: &Path) -> PathBuf {
    start.components().chain(rest.components()).collect()
}

/// Returns candidate new locations of `path` after `from` was moved or copied to `to`, likeliest first.
///
/// If `from` and `to` end in the same names, a parent directory may have moved, so those are tried too.
pub(super) fn paths_after_move(path: &Path, from: &Path, to: &Path) -> Vec<PathBuf> {
    let mut places = Vec::new();
    for (from, to) in from.ancestors().zip(to.ancestors()) {
        places.extend(path.strip_prefix(from).ok().map(|rest| join_cleanly(to, rest)));
        if from.file_name() != to.file_name() {
            break;
        }
    }
    places
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_in_a_mailbox_is_cut_back_to_its_worktree() {
        for dir in ["/p/.swarmforge/handoffs", "/p/.swarmforge/handoffs/outbox/.swarmforge/handoffs/x", "/p"] {
            assert_eq!(outside_mailbox(Path::new(dir)), Path::new("/p"));
        }
    }

    #[test]
    fn a_neighbour_comes_along_only_if_a_directory_above_both_was_moved() {
        let places = |path: &str, to: &str| paths_after_move(Path::new(path), Path::new("/a/main"), Path::new(to));
        assert_eq!(places("/a/main/qa", "/a/copy"), [Path::new("/a/copy/qa")]);
        assert_eq!(places("/a/qa", "/b/main"), [Path::new("/b/qa")]);
        assert!(places("/a/qa", "/a/copy").is_empty());
    }
}
