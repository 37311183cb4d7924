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
use std::path::{Path, PathBuf};

use super::files::{is_file_in, make_parents_writable, metadata_in, move_over, remove_empty_parents};
use super::refs::Refs;
use super::status::{Change, OPERATION_MARKERS, OUTSIDE_SWARM, Status};
use super::{TreeError, TreeResult, Worktree, locks, nul_separated, output_of, submodules};
use crate::project::checkout::Checkout;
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
    /// The commits, and the trees of uncommitted files, that need no ref, since something else keeps them.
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
    /// The id of the tree with the uncommitted files.
    pub files: Option<String>,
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
                let commit = self.commit_files(tree, &tree.status_with_hidden_changes()?.changes, &mut saved)?;
                self.keep(tree, UNFINISHED, &commit, &mut saved)?;
            }
            tree.undo_operation()?;
        }
        for (ending, submodule) in submodules::filled(tree) {
            let names: Vec<String> = self.names.iter().map(|name| format!("{name}{ending}")).collect();
            let known = Vec::from_iter(submodules::published_head(&submodule)?);
            let mut inner = Destination { names: &names, known: &known, ..*self }.save(&submodule)?;
            submodules::mark_head_as_kept(&submodule)?;
            saved.refs.append(&mut inner.refs);
            saved.set_aside.append(&mut inner.set_aside);
            saved.submodules.push((submodule, inner));
        }
        let status = tree.status_with_hidden_changes()?;
        if !status.changes.is_empty() {
            let commit = self.commit_files(tree, &status.changes, &mut saved)?;
            if !saved.files.as_ref().is_some_and(|files| self.known.contains(files)) {
                self.keep(tree, UNCOMMITTED, &commit, &mut saved)?;
            }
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
        let with_own_index = |arguments: &[&str], input: &[u8]| {
            let mut command = tree.command(&[&["-c", "index.skipHash=true"], arguments].concat());
            output_of(command.env("GIT_INDEX_FILE", &index), input)
        };
        let mut parents = Vec::from_iter(tree.head());
        remove_any(&index).map_err(TreeError::at(&index))?;
        // With nothing staged, the index is `HEAD` already. git replaces an index, and never writes into it.
        let is_head =
            tree.run(&["diff-index", "--cached", "--quiet", "--ignore-submodules=none", "HEAD", "--"]).is_ok();
        if !(is_head && fs::hard_link(tree.git_dir.join("index"), &index).is_ok()) {
            with_own_index(&["read-tree", parents.first().map_or("--empty", String::as_str)], b"")?;
        }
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
        saved.files = Some(files.clone());
        Ok(commit(&files, "Uncommitted files", &parents)?)
    }

    fn set_aside_what_git_cannot_hold(&self, tree: &Worktree, changes: &[Change], saved: &mut Saved) -> TreeResult<()> {
        changes.iter().for_each(|change| make_parents_writable(&tree.top, &change.path));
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
            remove_any(&file).map_err(TreeError::at(&file))?;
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
            // Aborting a series of picks would move its branch back, so undo only the pick that is under way.
            let undo: &[&str] = match command {
                "rebase" => &["rebase", "--abort"],
                "bisect" => &["bisect", "reset"],
                _ => &["reset", "--quiet", "--merge"],
            };
            // That fails if a killed git has left too little of its state, or a merged file has been edited.
            if self.run(undo).is_err() {
                self.run(&["reset", "--quiet", "--hard"])?;
            }
            let state = self.git_dir.join(marker.split('/').next().unwrap_or(marker));
            remove_any(&state).map_err(TreeError::at(&state))?;
        }
        Ok(())
    }

    /// Returns the marker file and the git command of a merge, rebase or the like that has not been finished.
    pub(super) fn unfinished_operation(&self) -> Option<(&'static str, &'static str)> {
        OPERATION_MARKERS.into_iter().find(|(marker, _)| self.git_dir.join(marker).exists())
    }

    pub(super) fn fetch(&self, source: &Path, refspecs: impl IntoIterator<Item = String>) -> TreeResult<()> {
        const FETCH: &str =
            "-c protocol.file.allow=always fetch --quiet --no-tags --no-write-fetch-head --no-recurse-submodules --";
        let mut command = self.command(&FETCH.split(' ').collect::<Vec<_>>());
        Ok(output_of(command.arg(source).args(refspecs), b"").map(drop)?)
    }
}

/// Puts back the uncommitted files that were saved as `name`, which `refs` lists. `tree` must be clean.
/// Returns those that are left out, since they conflict with commits that have been merged since.
pub fn restore(checkout: &Checkout, tree: &Worktree, name: &str, refs: &Refs) -> TreeResult<Vec<PathBuf>> {
    let mut conflicts = Vec::new();
    if let Some(files) = refs.get(&format!("{name}{UNCOMMITTED}")) {
        let parent = tree.find_objects([format!("{files}^")].into_iter())?.pop().flatten();
        let base = parent.as_deref().unwrap_or("HEAD");
        // `read-tree` refuses a file that the merged commits have changed too. `cherry-pick` can merge such a file.
        if let Err(error) = tree.run(&["read-tree", "-m", "-u", "--no-sparse-checkout", base, files])
            && tree.run(&["cherry-pick", "--no-commit", "--mainline=1", files]).is_err()
        {
            conflicts = tree.conflicts()?;
            if conflicts.is_empty() {
                return Err(error.into());
            }
        }
        tree.run(&["reset", "--quiet"])?;
        if !conflicts.is_empty() {
            tree.run_on_paths(&["checkout-index", "--quiet", "--force", "-z", "--stdin"], &conflicts)?;
        }
    }
    for (ending, submodule) in submodules::filled(tree) {
        let name = format!("{name}{ending}");
        let Some(head) = refs.get(&name) else { continue };
        let own = refs.keys().filter(|other| other.starts_with(&name));
        submodule.fetch(&checkout.git_dir, own.map(|name| format!("+{name}:{name}")))?;
        submodule.run(&["checkout", "--quiet", "--detach", head])?;
        restore(checkout, &submodule, &name, refs)?;
    }
    move_over(&checkout.aside_dir(name), &tree.top, move_durably).map(|()| conflicts)
}
