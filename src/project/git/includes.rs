//! Copies the ignored files that `.worktreeinclude` names, such as `.env`, from the main checkout into a worktree.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use super::files::leads_through_link;
use super::status::OUTSIDE_SWARM;
use super::{TreeError, TreeResult, Worktree, exclude};
use crate::project::checkout::Checkout;
use crate::sys::files::remove_any;

const FILE: &str = ".worktreeinclude";

pub fn copy(checkout: &Checkout, tree: &Worktree) -> TreeResult<()> {
    if !checkout.root.join(FILE).is_file() {
        return Ok(());
    }
    let main = checkout.repository();
    let list = ["ls-files", "-z", "--others", "--ignored", "--exclude-from", FILE, "--"];
    let mut paths =
        Vec::from_iter(main.filter_ignored(&main.run_on_paths(&[&list[..], &OUTSIDE_SWARM].concat(), &[])?)?);
    paths.retain(|path| !leads_through_link(&tree.top, path));
    let ignored = tree.filter_ignored(&paths)?;
    if ignored.len() < paths.len() {
        let tracked = tree.tracked()?;
        paths.retain(|path| !tracked.contains(path));
        // The task's commit may be older than the line that ignores a file. An agent must not commit it even so.
        exclude::add_copied_files(checkout, paths.iter().filter(|path| !ignored.contains(*path)))?;
    }
    for path in paths {
        let target = tree.top.join(&path);
        copy_if_changed(&checkout.root.join(&path), &target).map_err(TreeError::at(&target))?;
    }
    Ok(())
}

/// Copies a file or a link, with its time, so that an unchanged one is not copied again and sets off no build.
fn copy_if_changed(source: &Path, target: &Path) -> io::Result<()> {
    let original = source.symlink_metadata()?;
    let is_same = |copy: fs::Metadata| match original.is_symlink() {
        true => fs::read_link(source).ok() == fs::read_link(target).ok(),
        false => copy.len() == original.len() && copy.modified().ok() == original.modified().ok(),
    };
    // A directory in git's listing is another repository.
    if original.is_dir() || target.symlink_metadata().is_ok_and(is_same) {
        return Ok(());
    }
    fs::create_dir_all(target.parent().unwrap_or(target))?;
    remove_any(target)?;
    if original.is_symlink() {
        return symlink(fs::read_link(source)?, target);
    }
    fs::copy(source, target)?;
    File::open(target)?.set_modified(original.modified()?)
}
