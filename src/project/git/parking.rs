//! Parks the files that one commit ignores and the next does not, such as a build cache.
//!
//! Left in place, they would go out with the next task's commit. They come back when a commit ignores them again.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::leftovers::{leads_through_link, remove_empty_parents};
use super::{Result, TreeError, TreeResult, Worktree, nul_separated, split_paths};
use crate::sys::files::{remove_any, replace};

const PARKED_DIR: &str = ".swarmforge/parked";
/// Lists the parked paths, as git prints them: a directory ends with a slash.
const PARKED_LIST: &str = ".swarmforge/parked.list";

impl Worktree {
    /// Returns those of `paths` that git ignores. A tracked file is never ignored.
    pub(super) fn filter_ignored(&self, paths: &[PathBuf]) -> Result<BTreeSet<PathBuf>> {
        let paths: Vec<PathBuf> = paths.iter().filter(|path| !leads_through_link(&self.top, path)).cloned().collect();
        if paths.is_empty() {
            return Ok(BTreeSet::new());
        }
        Ok(self.run_on_paths(&["check-ignore", "-z", "--stdin"], &paths)?.into_iter().collect())
    }

    pub(super) fn tracked(&self) -> Result<BTreeSet<PathBuf>> {
        Ok(self.run_on_paths(&["ls-files", "-z"], &[])?.into_iter().collect())
    }
}

/// Parks those of the paths that `were_ignored` and are not any more, and brings back those that are ignored again.
/// Returns false if some could not be parked, because they are among tracked files now.
pub fn update(tree: &Worktree, were_ignored: &[PathBuf]) -> TreeResult<bool> {
    let dir = tree.top.join(PARKED_DIR);
    let list = tree.top.join(PARKED_LIST);
    let mut parked = split_paths(&fs::read(&list).unwrap_or_default());
    let ignored = tree.filter_ignored(&[were_ignored, &parked].concat())?;
    let returning: Vec<PathBuf> = parked.extract_if(.., |path| ignored.contains(path)).collect();
    let mut exposed: Vec<&PathBuf> = were_ignored.iter().filter(|path| !ignored.contains(*path)).collect();
    if returning.is_empty() && exposed.is_empty() {
        return Ok(true);
    }
    for path in returning.iter().filter(|path| dir.join(path).symlink_metadata().is_ok()) {
        match tree.top.join(path).symlink_metadata() {
            Ok(_newer) => remove_any(&dir.join(path)).map_err(TreeError::at(path))?,
            Err(_) => rename(&dir.join(path), &tree.top.join(path))?,
        }
    }
    let tracked = tree.tracked()?;
    let has_tracked_files =
        |path: &Path| tracked.range(path.to_owned()..).next().is_some_and(|first| first.starts_with(path));
    let count = exposed.len();
    exposed.retain(|path| {
        !has_tracked_files(path)
            && !leads_through_link(&tree.top, path)
            && tree.top.join(path).symlink_metadata().is_ok()
    });
    parked.retain(|path| !exposed.contains(&path));
    parked.extend(exposed.iter().map(|&path| path.clone()));
    replace(&list, &nul_separated(&parked)).map_err(TreeError::at(&list))?;
    for path in &exposed {
        remove_any(&dir.join(path)).map_err(TreeError::at(path))?;
        rename(&tree.top.join(path), &dir.join(path))?;
        remove_empty_parents(&tree.top, path);
    }
    Ok(exposed.len() == count)
}

fn rename(from: &Path, to: &Path) -> TreeResult<()> {
    fs::create_dir_all(to.parent().unwrap_or(to)).and_then(|()| fs::rename(from, to)).map_err(TreeError::at(from))
}
