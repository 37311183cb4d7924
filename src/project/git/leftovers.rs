//! Keeps what is left in a worktree under refs, cleans the worktree, and puts the files back for a later attempt.
//!
//! | Ref | Keeps |
//! |---|---|
//! | `NAME` | `HEAD` |
//! | `NAME-uncommitted` | The files, as a commit on top of `HEAD`. A second parent has the index, if that differs |
//! | `NAME-unfinished` | The same, before an unfinished merge or rebase was undone |
//! | `NAME-branch` | The task's branch, if `HEAD` has left it |
//! | `NAME-in-SUBMODULE…` | All of these for a submodule |
//!
//! Saving removes nothing that git holds, and can be repeated. So the caller cleans only once it has recorded the save.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::refs::Refs;
use super::status::{Change, OPERATION_MARKERS, OUTSIDE_SWARM, Status};
use super::{TreeError, TreeResult, Worktree, locks, nul_separated, output_of, submodules};
use crate::project::checkout::Checkout;
use crate::project::paths::dir_entries;
use crate::sys::files::{move_durably, remove_any};

pub const UNCOMMITTED: &str = "-uncommitted";
pub const UNFINISHED: &str = "-unfinished";
/// The most bytes of files that one save puts in git, which would take long over more, and keep them for good.
pub const MAX_SAVED_BYTES: u64 = 100 << 20;

/// Where to save a worktree.
pub struct Destination<'a> {
    pub checkout: &'a Checkout,
    /// The names for the refs. A batch has one for each item.
    pub names: &'a [String],
    /// The commits that need no ref, since something else keeps them.
    pub known: &'a [String],
}

/// A worktree whose contents are safe.
#[derive(Default)]
pub struct Saved {
    /// The refs that were written under the first name.
    pub refs: Vec<String>,
    /// The new paths of the files that git could not hold: those past the size limit, and other repositories.
    pub set_aside: Vec<PathBuf>,
    pub status: Status,
    submodules: Vec<(Worktree, Saved)>,
}

impl Destination<'_> {
    /// Points the refs with this `ending` at `commit`, which is in the repository of `tree`.
    pub fn keep(&self, tree: &Worktree, ending: &str, commit: &str, saved: &mut Saved) -> TreeResult<()> {
        let refs: Refs = self.names.iter().map(|name| (format!("{name}{ending}"), commit.to_owned())).collect();
        let home = self.checkout.repository();
        tree.set_refs(&refs)?;
        if tree.common_dir != home.common_dir {
            // A submodule's repository is deleted with the worktree, so the project's own repository gets a copy.
            refs.keys().try_for_each(|name| locks::remove_for_ref(&home, name))?;
            home.fetch(&tree.git_dir, refs.keys().map(|name| format!("+{name}:{name}")))?;
        }
        saved.refs.extend(self.names.first().map(|name| format!("{name}{ending}")));
        Ok(())
    }

    /// Saves the commits and the uncommitted files of `tree`, and undoes an unfinished merge or rebase.
    pub fn save(&self, tree: &Worktree) -> TreeResult<Saved> {
        let mut saved = Saved::default();
        if tree.unfinished_operation().is_some() {
            // Keep the first save, since a repeat after a crash would see a half-undone operation.
            let names: Vec<String> = self.names.iter().map(|name| format!("{name}{UNFINISHED}")).collect();
            if tree.list_refs(&names)?.len() < names.len() {
                let commit = self.commit_files(tree, &tree.status()?.changes, &mut saved)?;
                self.keep(tree, UNFINISHED, &commit, &mut saved)?;
            }
            tree.undo_operation()?;
        }
        for (ending, submodule) in submodules::filled(tree) {
            let names: Vec<String> = self.names.iter().map(|name| format!("{name}{ending}")).collect();
            let known = Vec::from_iter(submodules::published_head(&submodule)?);
            let mut inner = Destination { names: &names, known: &known, ..*self }.save(&submodule)?;
            saved.refs.append(&mut inner.refs);
            saved.set_aside.append(&mut inner.set_aside);
            saved.submodules.push((submodule, inner));
        }
        let status = tree.status()?;
        if !status.changes.is_empty() {
            let commit = self.commit_files(tree, &status.changes, &mut saved)?;
            self.keep(tree, UNCOMMITTED, &commit, &mut saved)?;
        }
        saved.status = status;
        if let Some(head) = tree.head().filter(|head| !saved.refs.is_empty() || !self.known.contains(head)) {
            self.keep(tree, "", &head, &mut saved)?;
        }
        Ok(saved)
    }

    /// Makes a commit of the files as they are, without touching the index or `HEAD`.
    fn commit_files(&self, tree: &Worktree, changes: &[Change], saved: &mut Saved) -> TreeResult<String> {
        self.set_aside_what_git_cannot_hold(tree, changes, saved)?;
        let index = tree.git_dir.join("handoff-fs-index");
        let with_own_index =
            |arguments: &[&str], input: &[u8]| output_of(tree.command(arguments).env("GIT_INDEX_FILE", &index), input);
        let mut parents = Vec::from_iter(tree.head());
        with_own_index(&["read-tree", parents.first().map_or("--empty", String::as_str)], b"")?;
        let (present, absent): (Vec<PathBuf>, Vec<PathBuf>) =
            changes.iter().map(|change| change.path.clone()).partition(|path| is_file_in(&tree.top, path));
        for (flags, paths) in [(["--force-remove", "--remove"], absent), (["--add", "--replace"], present)] {
            if !paths.is_empty() {
                with_own_index(&[&["update-index"], &flags[..], &["-z", "--stdin"]].concat(), &nul_separated(&paths))?;
            }
        }
        let files = with_own_index(&["write-tree"], b"")?;
        remove_any(&index).map_err(TreeError::at(&index))?;
        let commit = |files: &str, message: &str, parents: &[String]| {
            let mut command = tree.command(&["commit-tree", "-m", message, files]);
            output_of(command.args(parents.iter().flat_map(|parent| ["-p", parent])), b"")
        };
        // An index with conflicts cannot be written, but then holds only versions that commits have too.
        if changes.iter().any(|change| change.has_other_version_staged)
            && let Ok(staged) = tree.run(&["write-tree"])
        {
            parents.push(commit(&staged, "Staged files", &parents)?);
        }
        Ok(commit(&files, "Uncommitted files", &parents)?)
    }

    fn set_aside_what_git_cannot_hold(&self, tree: &Worktree, changes: &[Change], saved: &mut Saved) -> TreeResult<()> {
        let dir = self.checkout.aside_dir(self.names.first().map_or("", String::as_str));
        let mut files: Vec<_> =
            changes.iter().filter_map(|change| Some((change, metadata_in(&tree.top, &change.path)?))).collect();
        // Take the smallest first, so that source files go in git and build products are what is set aside.
        files.sort_by_key(|(_, metadata)| metadata.len());
        let mut total = 0_u64;
        for (change, metadata) in files {
            let path = tree.top.join(&change.path);
            total = total.saturating_add(if metadata.is_file() { metadata.len() } else { 0 });
            let fits = if metadata.is_dir() {
                !(change.is_untracked && path.join(".git").exists())
            } else {
                metadata.is_symlink() || metadata.is_file() && total <= MAX_SAVED_BYTES && File::open(&path).is_ok()
            };
            if !fits {
                let target = dir.join(&change.path);
                move_durably(&path, &target).map_err(TreeError::at(&path))?;
                saved.set_aside.push(target);
            }
        }
        Ok(())
    }
}

/// Returns the metadata of `path` below `top`. A path that leads through a link counts as absent, as it does for git.
fn metadata_in(top: &Path, path: &Path) -> Option<fs::Metadata> {
    if leads_through_link(top, path) { None } else { top.join(path).symlink_metadata().ok() }
}

pub(super) fn leads_through_link(top: &Path, path: &Path) -> bool {
    path.ancestors().skip(1).any(|dir| !dir.as_os_str().is_empty() && top.join(dir).is_symlink())
}

pub(super) fn remove_empty_parents(top: &Path, path: &Path) {
    let dirs = path.ancestors().skip(1).filter(|dir| !dir.as_os_str().is_empty());
    let _first_that_is_not_empty = dirs.map(|dir| top.join(dir)).try_for_each(fs::remove_dir);
}

fn is_file_in(top: &Path, path: &Path) -> bool {
    metadata_in(top, path).is_some_and(|found| !found.is_dir())
}

impl Saved {
    pub fn is_clean(&self) -> bool {
        self.status.changes.is_empty() && self.submodules.iter().all(|(_, inner)| inner.is_clean())
    }

    /// Removes the saved changes from `tree`. Ignored files stay.
    pub fn clean(&self, tree: &Worktree) -> TreeResult<()> {
        self.submodules.iter().try_for_each(|(submodule, inner)| inner.clean(submodule))?;
        // Remove exactly the files that were saved. `git clean` would also take those that appeared since.
        for Change { path, .. } in
            self.status.changes.iter().filter(|it| it.is_untracked && is_file_in(&tree.top, &it.path))
        {
            let file = tree.top.join(path);
            let remove_from_read_only_dir = |_| {
                fs::set_permissions(file.parent().unwrap_or(&file), fs::Permissions::from_mode(0o755))?;
                remove_any(&file)
            };
            remove_any(&file).or_else(remove_from_read_only_dir).map_err(TreeError::at(&file))?;
            remove_empty_parents(&tree.top, path);
        }
        if self.status.changes.iter().any(|change| !change.is_untracked) {
            // `git reset --hard` would also rewrite the mailbox, if an agent has committed its files.
            tree.run(
                &[&["restore", "--quiet", "--source=HEAD", "--staged", "--worktree", "--"], &OUTSIDE_SWARM[..]]
                    .concat(),
            )?;
        }
        Ok(())
    }
}

impl Worktree {
    fn undo_operation(&self) -> TreeResult<()> {
        while let Some((marker, command)) = self.unfinished_operation() {
            // A git that was killed may leave too little for `--abort`. Then drop the state by hand.
            if self.run(&[command, "--abort"]).is_err() || self.git_dir.join(marker).exists() {
                self.run(&["reset", "--quiet", "--hard"])?;
                let path = self.git_dir.join(marker);
                remove_any(&path).map_err(TreeError::at(&path))?;
            }
        }
        Ok(())
    }

    /// Returns the marker file and the git command of a merge, rebase or the like that has not been finished.
    pub(super) fn unfinished_operation(&self) -> Option<(&'static str, &'static str)> {
        OPERATION_MARKERS.into_iter().find(|(marker, _)| self.git_dir.join(marker).exists())
    }

    /// Fetches from the repository at `source`, which is on this machine.
    pub(super) fn fetch(&self, source: &Path, refspecs: impl IntoIterator<Item = String>) -> TreeResult<()> {
        const FETCH: &str =
            "-c protocol.file.allow=always fetch --quiet --no-tags --no-write-fetch-head --no-recurse-submodules --";
        let mut command = self.command(&FETCH.split(' ').collect::<Vec<_>>());
        Ok(output_of(command.arg(source).args(refspecs), b"").map(drop)?)
    }
}

/// Puts back the uncommitted files that were saved as `name`, which `refs` lists. `tree` must be clean.
pub fn restore(checkout: &Checkout, tree: &Worktree, name: &str, refs: &Refs) -> TreeResult<()> {
    if let Some(files) = refs.get(&format!("{name}{UNCOMMITTED}")) {
        let parent = tree.find_objects([format!("{files}^")].into_iter())?.pop().flatten();
        tree.run(&["read-tree", "-m", "-u", parent.as_deref().unwrap_or("HEAD"), files])?;
        tree.run(&["reset", "--quiet"])?;
    }
    for (ending, submodule) in submodules::filled(tree) {
        let name = format!("{name}{ending}");
        let Some(head) = refs.get(&name) else { continue };
        let own = refs.keys().filter(|other| other.starts_with(&name));
        submodule.fetch(&checkout.git_dir, own.map(|name| format!("+{name}:{name}")))?;
        submodule.run(&["checkout", "--quiet", "--detach", head])?;
        restore(checkout, &submodule, &name, refs)?;
    }
    move_back(&checkout.aside_dir(name), &tree.top)
}

fn move_back(from: &Path, to: &Path) -> TreeResult<()> {
    for entry in dir_entries(from) {
        let target = to.join(entry.file_name());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) && target.symlink_metadata().is_ok_and(|it| it.is_dir()) {
            move_back(&entry.path(), &target)?;
        } else {
            move_durably(&entry.path(), &target).map_err(TreeError::at(&target))?;
        }
    }
    let _absent = fs::remove_dir(from);
    Ok(())
}
