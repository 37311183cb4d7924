//! Reads, moves and removes files by the paths that git lists, which are relative to the top of a worktree.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::{fs, io};

use super::{TreeError, TreeResult};
use crate::project::paths::dir_entries;
use crate::sys::files::remove_any;

/// Returns the metadata of `path` below `top`. A path that leads through a link counts as absent, as it does for git.
pub(super) fn metadata_in(top: &Path, path: &Path) -> Option<fs::Metadata> {
    if leads_through_link(top, path) { None } else { top.join(path).symlink_metadata().ok() }
}

pub(super) fn leads_through_link(top: &Path, path: &Path) -> bool {
    path.ancestors().skip(1).any(|dir| !dir.as_os_str().is_empty() && top.join(dir).is_symlink())
}

pub(super) fn remove_empty_parents(top: &Path, path: &Path) {
    let dirs = path.ancestors().skip(1).filter(|dir| !dir.as_os_str().is_empty());
    let _first_that_is_not_empty = dirs.map(|dir| top.join(dir)).try_for_each(fs::remove_dir);
}

pub(super) fn is_file_in(top: &Path, path: &Path) -> bool {
    metadata_in(top, path).is_some_and(|found| !found.is_dir())
}

/// Lets the owner change the directories above `path`. Some tools, such as Go's, make theirs read-only.
pub(super) fn make_parents_writable(top: &Path, path: &Path) {
    for dir in path.ancestors().skip(1).map(|dir| top.join(dir)) {
        if let Some(found) =
            dir.symlink_metadata().ok().filter(|found| found.is_dir() && found.permissions().mode() & 0o700 != 0o700)
        {
            // If this fails, so does the change that needs it, with a better message.
            let _ = fs::set_permissions(&dir, fs::Permissions::from_mode(found.permissions().mode() | 0o700));
        }
    }
}

/// Moves `from` to `to` with `move_one`, if it exists. Two directories are merged, and anything else is replaced.
pub(super) fn move_over(from: &Path, to: &Path, move_one: fn(&Path, &Path) -> io::Result<()>) -> TreeResult<()> {
    let Ok(source) = from.symlink_metadata() else { return Ok(()) };
    if source.is_dir() && to.symlink_metadata().is_ok_and(|target| target.is_dir()) {
        dir_entries(from).try_for_each(|entry| move_over(&entry.path(), &to.join(entry.file_name()), move_one))?;
        return fs::remove_dir(from).map_err(TreeError::at(from));
    }
    remove_any(to).and_then(|()| move_one(from, to)).map_err(TreeError::at(from))
}
