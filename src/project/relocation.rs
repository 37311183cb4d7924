//! Detecting and repairing a moved or copied project, whose `roles.tsv` and git links still lead to the old place.
//!
//! `git worktree repair` is avoided: in a copy it follows the old links, and takes over the original's worktrees.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::git::{self, Worktree, worktree};
use super::paths::{last_root, paths_after_move, real_path, same_file};
use super::{Checkout, Error, Role, roles, state};
use crate::sys::text::printable_path;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{} {} {}, and its roles or worktrees still point there",
    printable_path(to), if *is_copy { "is a copy of" } else { "was moved from" }, printable_path(from)
)]
pub struct Relocation {
    pub from: PathBuf,
    pub to: PathBuf,
    /// Whether the project was copied rather than moved, so that the original still exists at `from`.
    pub is_copy: bool,
}

impl Relocation {
    /// Detects whether the project was moved or copied while its roles or worktrees still point at the old path.
    pub(super) fn detect(checkout: &Checkout, roles_text: &str, roles: &[Role]) -> Option<Self> {
        let last_root = last_root(&checkout.git_dir);
        let is_new_root = last_root.as_ref().is_none_or(|last| !same_file(last, &checkout.root));
        let has_role_here = roles.iter().any(|role| role.worktree == checkout.root);
        let mut from = None;
        if !has_role_here {
            from = last_root.filter(|last| is_new_root && has_roles_at_old_root(last, checkout, roles));
            from = from.or_else(|| other_project_owning(checkout, roles, is_new_root));
            from = from.or_else(|| roles::main_worktree(roles_text).filter(|main| is_new_root && !main.exists()));
        }
        if is_new_root {
            from = from.or_else(|| old_root_from_links(checkout, roles));
        }
        let from = real_path(&from?);
        let is_copy = Worktree::at(&from).is_some_and(|there| there.common_dir != checkout.git_dir);
        Some(Self { from, to: checkout.root.clone(), is_copy })
    }

    /// Rewrites git's worktree links and `roles.tsv` for the new path. Stop the daemon first. Safe to rerun.
    pub fn repair(&self, checkout: &Checkout) -> Result<(), Error> {
        for dir in [checkout.daemon_dir(), checkout.root.join(".swarmforge")] {
            self.reject_symlink_escape(&dir)?;
        }
        checkout.recreate_setup_files()?;
        let (roles_text, roles) = roles::load(checkout)?;
        let mut new_paths = self.repair_links(checkout, &roles)?;
        for role in &roles {
            if !new_paths.contains_key(&role.worktree) {
                new_paths.insert(role.worktree.clone(), self.relocated_role_dir(checkout, role)?);
            }
        }
        self.repair_daemon_files(checkout)?;
        let roles_text = roles::replace_worktrees(&roles_text, |old| new_paths.get(&real_path(old)).cloned())
            .ok_or_else(|| Error::UnwritablePath(checkout.root.clone()))?;
        write(&checkout.roles_file(), Some(roles_text.as_bytes()))?;
        checkout.clear_location_state()
    }

    /// Rewrites the links between this repository and its worktrees. Returns a map from old paths to new paths.
    fn repair_links(&self, checkout: &Checkout, roles: &[Role]) -> Result<BTreeMap<PathBuf, PathBuf>, Error> {
        let is_foreign = |found: Worktree| found.common_dir != checkout.git_dir && found.moved_from().is_none();
        // Detect a worktree that is correctly linked to another repository, so that the repair leaves it alone.
        let is_taken = |top: &Path| Worktree::at(top).is_some_and(is_foreign);
        let mut new_paths = BTreeMap::new();
        for (name, old) in worktree::registered(&checkout.git_dir) {
            let git_dir = checkout.git_dir.join("worktrees").join(&name);
            let is_match = |top: &PathBuf| worktree::linked_name(top).as_ref() == Some(&name) && !is_taken(top);
            let found = paths_after_move(&old, &self.from, &self.to).into_iter().chain([old.clone()]).find(is_match);
            let role = roles.iter().find(|role| role.worktree == old);
            let new = match (found, role) {
                (Some(found), _) => found,
                (None, Some(role)) if is_taken(&old) => self.recreate_worktree(checkout, &git_dir, role)?,
                (None, _) => continue,
            };
            let dot_git = new.join(".git");
            write(&dot_git, Some(&[b"gitdir: ", git_dir.as_os_str().as_bytes(), b"\n"].concat()))?;
            write(&git_dir.join("gitdir"), Some(&[dot_git.as_os_str().as_bytes(), b"\n"].concat()))?;
            new_paths.insert(old, new);
        }
        Ok(new_paths)
    }

    /// Returns the new path of a role's directory that is the main checkout, a separate clone, or missing.
    fn relocated_role_dir(&self, checkout: &Checkout, role: &Role) -> Result<PathBuf, Error> {
        let Relocation { from, to, is_copy } = self;
        let old = &role.worktree;
        if old.starts_with(to) && old.exists() {
            return Ok(old.clone());
        }
        let is_match = |new: &PathBuf| old.starts_with(from) || new.exists() && !same_file(new, old);
        match paths_after_move(old, from, to).into_iter().find(is_match) {
            Some(new) => Ok(new),
            // Give the copy its own worktree path, so it shares no mailbox. `doctor` then reports it as missing.
            None if *is_copy && !old.starts_with(to) => self.fallback_worktree(checkout, role),
            None => Ok(old.clone()),
        }
    }

    /// Makes a new worktree for a role whose old one was outside the project, and so was not copied.
    fn recreate_worktree(&self, checkout: &Checkout, git_dir: &Path, role: &Role) -> Result<PathBuf, Error> {
        let top = self.fallback_worktree(checkout, role)?;
        if top.join(".git").exists() && worktree::linked_name(&top).as_deref() != git_dir.file_name().map(Path::new) {
            return Err(Error::Unwritable { file: top, cause: io::ErrorKind::AlreadyExists.into() });
        }
        fs::create_dir_all(&top).map_err(Error::writing(&top))?;
        git::check_out_index(git_dir, &top).map_err(io::Error::other).map_err(Error::writing(&top))?;
        Ok(top)
    }

    fn fallback_worktree(&self, checkout: &Checkout, role: &Role) -> Result<PathBuf, Error> {
        let top = checkout.default_worktree(&role.name);
        self.reject_symlink_escape(&top).map(|()| top)
    }

    /// Updates the tmux socket path after a move. In a copy, deletes the original's socket and pid files instead.
    fn repair_daemon_files(&self, checkout: &Checkout) -> Result<(), Error> {
        let file = checkout.tmux_socket_file();
        if self.is_copy {
            return write(&file, None).and_then(|()| write(&checkout.pid_file(), None));
        }
        let socket = checkout.tmux_socket().unwrap_or_default();
        match Path::new(socket.trim()).strip_prefix(&self.from) {
            Ok(inside) => write(&file, Some(&[self.to.join(inside).as_os_str().as_bytes(), b"\n"].concat())),
            Err(_) => Ok(()),
        }
    }

    /// Fails if a symlink takes `path` outside a copied project, where a write could change the original.
    fn reject_symlink_escape(&self, path: &Path) -> Result<(), Error> {
        if self.is_copy && !real_path(path).starts_with(&self.to) {
            return Err(Error::SharedWithOriginal(path.to_owned()));
        }
        Ok(())
    }
}

fn has_roles_at_old_root(old_root: &Path, checkout: &Checkout, roles: &[Role]) -> bool {
    // Exclude worktrees that exist under the new root, since the new root may be inside the old one.
    let is_here = |path: &Path| path.starts_with(&checkout.root) && path.exists();
    roles.iter().any(|role| role.worktree.starts_with(old_root) && !is_here(&role.worktree))
}

/// Returns the root of another project that owns the worktree of one of `roles`.
fn other_project_owning(checkout: &Checkout, roles: &[Role], is_new_root: bool) -> Option<PathBuf> {
    roles.iter().filter(|role| !role.worktree.starts_with(&checkout.root)).find_map(|role| {
        let other = Checkout::of_worktree(&role.worktree)?;
        // Read the git origin, to tell a role's own clone of this project from a different project.
        let origin = || git::config(&other.git_dir, "remote.origin.url", &[]);
        let is_our_clone = || origin().is_some_and(|url| same_file(&other.root.join(url), &checkout.root));
        let is_clone = other.root == role.worktree && (!is_new_root || is_our_clone());
        let is_other = !same_file(&other.git_dir, &checkout.git_dir) && other.has_roles();
        (is_other && !is_clone).then_some(other.root)
    })
}

/// Infers the project's old root from a worktree that git still has registered at its old path.
fn old_root_from_links(checkout: &Checkout, roles: &[Role]) -> Option<PathBuf> {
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

fn write(file: &Path, contents: Option<&[u8]>) -> Result<(), Error> {
    state::write_or_remove(file, contents).map_err(Error::writing(file))
}
