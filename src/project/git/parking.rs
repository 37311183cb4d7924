//! Parks the files that one commit ignores and the next does not, such as a build cache.
//!
//! Left in place, they would go out with the next task's commit. They come back when a commit ignores them again.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::files::{leads_through_link, metadata_in, move_over, remove_empty_parents};
use super::task_branch::Leftovers;
use super::{Result, TreeError, TreeResult, Worktree, nul_separated, split_paths};
use crate::sys::files::{self, replace};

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

/// Parks those of the `ignored` paths that a checkout or a merge of `commits` would overwrite.
pub fn make_way_for(tree: &Worktree, ignored: &[PathBuf], commits: &[String]) -> TreeResult<()> {
    let head = tree.head();
    let names = ignored
        .iter()
        .filter_map(|path| Some((path, path.to_str()?.trim_end_matches('/'))))
        .filter(|(_, name)| !name.contains(['\n', '\r']));
    let others = commits.iter().filter(|&commit| Some(commit) != head.as_ref());
    let (paths, objects): (Vec<&PathBuf>, Vec<String>) =
        others.flat_map(|commit| names.clone().map(move |(path, name)| (path, format!("{commit}:{name}")))).unzip();
    if paths.is_empty() {
        return Ok(());
    }
    let found = tree.find_objects(objects.into_iter())?;
    park(tree, paths.into_iter().zip(found).filter_map(|(path, found)| found.map(|_| path)).collect())
}

/// Parks those of the paths that `were_ignored` and are not any more, and brings back those that are ignored again.
pub fn update(tree: &Worktree, were_ignored: &[PathBuf]) -> TreeResult<Leftovers> {
    let mut parked = parked_paths(tree);
    let ignored = tree.filter_ignored(&[were_ignored, &Vec::from_iter(parked.clone())].concat())?;
    let returning: Vec<PathBuf> = parked.intersection(&ignored).cloned().collect();
    for path in &returning {
        let place = tree.top.join(path);
        let parking_place = tree.top.join(PARKED_DIR).join(path);
        // What is in the worktree is newer, so it goes over what was parked.
        move_over(&place, &parking_place, rename).and_then(|()| move_over(&parking_place, &place, rename))?;
        parked.remove(path);
    }
    if !returning.is_empty() {
        save_parked_paths(tree, &parked)?;
    }
    let is_there = |path: &&PathBuf| metadata_in(&tree.top, path).is_some();
    let exposed: Vec<&PathBuf> = were_ignored.iter().filter(|path| !ignored.contains(*path)).filter(is_there).collect();
    if exposed.is_empty() {
        return Ok(Leftovers::None);
    }
    let tracked = tree.tracked()?;
    let has_tracked_files =
        |path: &&PathBuf| tracked.range((*path).clone()..).next().is_some_and(|first| first.starts_with(path));
    let (among_tracked, alone): (Vec<&PathBuf>, Vec<&PathBuf>) = exposed.into_iter().partition(has_tracked_files);
    park(tree, alone)?;
    Ok(if among_tracked.is_empty() { Leftovers::None } else { Leftovers::Some })
}

fn park(tree: &Worktree, paths: Vec<&PathBuf>) -> TreeResult<()> {
    if paths.is_empty() {
        return Ok(());
    }
    save_parked_paths(tree, &parked_paths(tree).into_iter().chain(paths.iter().copied().cloned()).collect())?;
    for path in paths {
        move_over(&tree.top.join(path), &tree.top.join(PARKED_DIR).join(path), rename)?;
        remove_empty_parents(&tree.top, path);
    }
    Ok(())
}

fn parked_paths(tree: &Worktree) -> BTreeSet<PathBuf> {
    split_paths(&files::read(tree.top.join(PARKED_LIST)).unwrap_or_default()).into_iter().collect()
}

fn save_parked_paths(tree: &Worktree, paths: &BTreeSet<PathBuf>) -> TreeResult<()> {
    let list = tree.top.join(PARKED_LIST);
    replace(&list, &nul_separated(&Vec::from_iter(paths.clone()))).map_err(TreeError::at(&list))
}

fn rename(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to.parent().unwrap_or(to)).and_then(|()| fs::rename(from, to))
}
