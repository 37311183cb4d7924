//! Noticing that a project was moved or copied. `roles.tsv` and git's links hold absolute paths, which still
//! lead to the old place.

use std::fmt;
use std::path::{Path, PathBuf};

use super::files::{real_path, same_file};
use super::git::worktree::{self, Worktree};
use super::{Checkout, Role, roles, state};
use crate::sys::text::printable_path;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relocation {
    pub from: PathBuf,
    pub to: PathBuf,
    /// Whether there is still a project at `from`.
    pub is_copy: bool,
}

impl Relocation {
    /// `table` is the text that `roles` were read from.
    pub(super) fn detect(checkout: &Checkout, table: &str, roles: &[Role]) -> Option<Self> {
        let last_root = state::last_root(&checkout.git_dir);
        let is_new_here = last_root.as_ref().is_none_or(|last| !same_file(last, &checkout.root));
        let has_role_here = roles.iter().any(|role| role.worktree == checkout.root);
        let mut from = None;
        if !has_role_here {
            from = last_root.filter(|last| is_new_here && has_roles_left_at(last, checkout, roles));
            from = from.or_else(|| other_project_with(checkout, roles, is_new_here));
            from = from.or_else(|| roles::main_worktree(table).filter(|main| is_new_here && !main.exists()));
        }
        let from = real_path(&from.or_else(|| is_new_here.then(|| by_stale_links(checkout, roles))?)?);
        let is_copy = Worktree::at(&from).is_some_and(|there| there.common_dir != checkout.git_dir);
        Some(Self { from, to: checkout.root.clone(), is_copy })
    }
}

impl fmt::Display for Relocation {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let how = if self.is_copy { "is a copy of" } else { "was moved from" };
        let (to, from) = (printable_path(&self.to), printable_path(&self.from));
        write!(out, "{to} {how} {from}, and its roles or worktrees still point there")
    }
}

fn has_roles_left_at(old_root: &Path, checkout: &Checkout, roles: &[Role]) -> bool {
    // One of the two places may be inside the other.
    let is_here = |path: &Path| path.starts_with(&checkout.root) && path.exists();
    roles.iter().any(|role| role.worktree.starts_with(old_root) && !is_here(&role.worktree))
}

/// Another project that owns the worktree of one of `roles`.
fn other_project_with(checkout: &Checkout, roles: &[Role], is_new_here: bool) -> Option<PathBuf> {
    roles.iter().filter(|role| !role.worktree.starts_with(&checkout.root)).find_map(|role| {
        let other = Checkout::of_worktree(&role.worktree)?;
        // A role may work in a clone of its own, and have our roles there so that commands find them.
        let is_clone = other.root == role.worktree && (!is_new_here || other.is_clone_for_role_of(checkout));
        let is_other = !same_file(&other.git_dir, &checkout.git_dir) && other.has_roles();
        (is_other && !is_clone).then_some(other.root)
    })
}

impl Checkout {
    fn is_clone_for_role_of(&self, project: &Checkout) -> bool {
        let origin = worktree::setting(&self.git_dir, "[remote \"origin\"]", "url");
        origin.is_some_and(|origin| same_file(&self.root.join(origin), &project.root))
    }
}

/// The old root, going by a role's worktree that is here now while git has it registered there.
fn by_stale_links(checkout: &Checkout, roles: &[Role]) -> Option<PathBuf> {
    let has_role = |worktree: &Path| roles.iter().any(|role| role.worktree == worktree);
    worktree::registered(&checkout.git_dir).into_iter().find_map(|(name, old)| {
        let is_old_root = |old_root: &&Path| {
            let Ok(new) = old.strip_prefix(old_root).map(|rest| checkout.root.join(rest)) else { return false };
            !same_file(&new, &old)
                && (has_role(&old) || has_role(&new))
                && worktree::linked_name(&new).as_ref() == Some(&name)
                && Worktree::at(&new).is_none_or(|new| new.common_dir != checkout.git_dir)
        };
        old.ancestors().skip(1).find(is_old_root).map(Path::to_owned)
    })
}
