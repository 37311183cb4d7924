//! Small things to do with paths and files, which the rest of this module shares.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Where a store is in its worktree.
pub const STORE_DIR: &str = ".swarmforge/handoffs";

/// Splits a path at the store that it is in: the worktree, and the rest of the path within the store.
pub fn split_at_store(path: &Path) -> Option<(&Path, &Path)> {
    let store = path.ancestors().filter(|dir| dir.ends_with(STORE_DIR)).last()?;
    Some((store.parent()?.parent()?, path.strip_prefix(store).ok()?))
}

/// `dir`, or the worktree of the mailbox that it is in. Any look into a mailbox hangs while its daemon is suspended.
pub(super) fn outside_mailbox(dir: &Path) -> &Path {
    split_at_store(dir).map_or(dir, |(worktree, _)| worktree)
}

pub(super) fn same_file(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    one == other || identity(one).is_some_and(|one| identity(other) == Some(one))
}

/// `path` without symbolic links, as far as it exists.
pub(super) fn real_path(path: &Path) -> PathBuf {
    let resolve = |start: &Path| Some(rebase(&start.canonicalize().ok()?, path.strip_prefix(start).ok()?));
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.to_owned())
}

/// As `join`, but an empty `rest` adds no final slash.
fn rebase(start: &Path, rest: &Path) -> PathBuf {
    start.components().chain(rest.components()).collect()
}

/// Where `path` would be if it had come along when `from` was moved or copied to `to`. The likeliest place is first.
///
/// What was moved may also be a directory above `from`, as long as the names below it are the same in `to`.
pub(super) fn carried_along(path: &Path, from: &Path, to: &Path) -> Vec<PathBuf> {
    let mut places = Vec::new();
    for (from, to) in from.ancestors().zip(to.ancestors()) {
        places.extend(path.strip_prefix(from).ok().map(|rest| rebase(to, rest)));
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
        let places = |path: &str, to: &str| carried_along(Path::new(path), Path::new("/a/main"), Path::new(to));
        assert_eq!(places("/a/main/qa", "/a/copy"), [Path::new("/a/copy/qa")]);
        assert_eq!(places("/a/qa", "/b/main"), [Path::new("/b/qa")]);
        assert!(places("/a/qa", "/a/copy").is_empty());
    }
}
