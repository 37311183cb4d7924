//! Finds a project's main checkout from any of its worktrees, and gives the paths of the project's files.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::geteuid;

use super::Error;
use super::git::{self, Worktree, worktree};
use super::paths::{last_root, outside_mailbox, paths_after_move, same_file};
use crate::handoff::RoleName;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkout {
    /// The top-level directory of the main checkout.
    pub root: PathBuf,
    /// Git's common directory, usually `.git`. Files in it survive `git clean`.
    pub git_dir: PathBuf,
}

impl Checkout {
    /// Finds the innermost checkout that contains `dir` and has a swarm, or else the innermost checkout.
    pub fn find(dir: &Path) -> Result<Self, Error> {
        let has_swarm = |checkout: &Self| checkout.root.join(".swarmforge").exists() || checkout.has_roles();
        match Worktree::enclosing(dir).filter_map(|worktree| Self::owning(&worktree)).find(has_swarm) {
            Some(checkout) => checkout.reject_shared_git_dir(),
            None => Self::nearest(dir),
        }
    }

    /// Finds the innermost checkout that contains `dir`, whether or not it has a swarm.
    pub fn nearest(dir: &Path) -> Result<Self, Error> {
        let worktree = Worktree::enclosing(dir).next().ok_or_else(|| why_no_checkout(dir))?;
        if git::is_bare(&worktree.common_dir) {
            return Err(Error::Bare(worktree.common_dir));
        }
        Self::owning(&worktree).ok_or(Error::NoMainCheckout(worktree.common_dir))?.reject_shared_git_dir()
    }

    /// Returns the main checkout of the worktree at `top`.
    pub fn of_worktree(top: &Path) -> Option<Self> {
        Self::linked_from(&Worktree::at(top)?)
    }

    pub fn has_worktree(&self, top: &Path) -> bool {
        Self::of_worktree(top).is_some_and(|found| found.git_dir == self.git_dir)
    }

    /// Returns the worktree at `top` if it is one of this repository's, and not the main checkout.
    pub fn linked_worktree(&self, top: &Path) -> Option<Worktree> {
        Worktree::at(top)
            .filter(|it| it.common_dir == self.git_dir && it.name().is_some() && it.copied_from().is_none())
    }

    /// Returns whether `top` is a valid git worktree, and not a plain copy of another one.
    pub fn is_worktree(top: &Path) -> bool {
        Worktree::at(top).is_some_and(|worktree| worktree.copied_from().is_none())
    }

    /// Returns the main checkout of `worktree`. If the whole project was copied, returns the copy, not the original.
    fn owning(worktree: &Worktree) -> Option<Self> {
        let linked = Self::linked_from(worktree)?;
        let Some(name) = worktree.name() else { return Some(linked) };
        let Some(original) = worktree.moved_from() else { return Some(linked) };
        let is_copy =
            |copy: &Worktree| !same_file(&copy.top, &linked.root) && copy.git_dir.join("worktrees").join(name).exists();
        let places = paths_after_move(&linked.root, &original, &worktree.top);
        let copy = places.iter().filter_map(|place| Worktree::at(place)).find(is_copy);
        Some(copy.map_or(linked, |copy| Self { root: copy.top, git_dir: copy.common_dir }))
    }

    fn linked_from(worktree: &Worktree) -> Option<Self> {
        let git_dir = worktree.common_dir.clone();
        if worktree.name().is_none() {
            return Some(Self { root: worktree.top.clone(), git_dir });
        }
        // Search for the main checkout, trying its saved path first: a separate git directory does not record it.
        let is_main = |top: &PathBuf| Worktree::at(top).is_some_and(|main| main.git_dir == git_dir);
        let above = || worktree.top.ancestors().skip(1).map(Path::to_owned).find(is_main);
        let root = last_root(&git_dir)
            .filter(is_main)
            .or_else(|| worktree::core_worktree_path(&git_dir).filter(is_main))
            .or_else(above)
            .or_else(|| git_dir.parent().map(Path::to_owned).filter(is_main))?;
        Some(Self { root: root.canonicalize().ok()?, git_dir })
    }

    /// Fails if this checkout is a copy that still uses the original's git directory, as a copied submodule does.
    fn reject_shared_git_dir(self) -> Result<Self, Error> {
        let main = Worktree { top: self.root.clone(), git_dir: self.git_dir.clone(), common_dir: self.git_dir.clone() };
        match main.copied_from() {
            Some(original) => Err(Error::SharedRepository { root: self.root, original }),
            None => Ok(self),
        }
    }

    /// Fails if another user owns the project, since its settings can run commands. Honours git's `safe.directory`.
    pub fn check_owner(&self) -> Result<(), Error> {
        for dir in [&self.root, &self.git_dir] {
            if let Ok(metadata) = dir.metadata() {
                self.check_owner_of(dir, metadata.uid())?;
            }
        }
        Ok(())
    }

    pub(super) fn check_owner_of(&self, path: &Path, owner: u32) -> Result<(), Error> {
        let sudo_user = || std::env::var("SUDO_UID").ok()?.parse().ok();
        let is_us = owner == geteuid().as_raw() || geteuid().is_root() && sudo_user() == Some(owner);
        if is_us || git::is_safe_directory(&self.root) {
            return Ok(());
        }
        Err(Error::OtherOwner { path: path.to_owned(), owner, root: self.root.clone() })
    }

    /// Where `init` and `role add` put a role's worktree.
    pub fn default_worktree(&self, role: &RoleName) -> PathBuf {
        self.worktrees_dir().join(role.as_str())
    }

    pub(super) fn worktrees_dir(&self) -> PathBuf {
        self.root.join(".worktrees")
    }

    pub fn roles_file(&self) -> PathBuf {
        self.root.join(".swarmforge/roles.tsv")
    }

    pub fn settings_file(&self) -> PathBuf {
        self.root.join("swarmforge/handoff-fs.toml")
    }

    pub fn scripts_dir(&self) -> PathBuf {
        self.root.join("swarmforge/scripts")
    }

    pub fn board_dir(&self) -> PathBuf {
        self.root.join(".swarmforge/board")
    }

    pub fn tmux_socket_file(&self) -> PathBuf {
        self.root.join(".swarmforge/tmux-socket")
    }

    pub fn daemon_dir(&self) -> PathBuf {
        self.root.join(".swarmforge/daemon")
    }

    pub fn pid_file(&self) -> PathBuf {
        self.daemon_dir().join("handoffd.pid")
    }

    pub fn log_file(&self) -> PathBuf {
        self.daemon_dir().join("handoffd.log")
    }

    /// The file that gets the output of what `up` starts in the background.
    pub fn up_log_file(&self) -> PathBuf {
        self.daemon_dir().join("up.log")
    }

    pub fn stop_file(&self) -> PathBuf {
        self.daemon_dir().join("stop")
    }
}

fn why_no_checkout(dir: &Path) -> Error {
    for top in outside_mailbox(dir).ancestors() {
        if let Some(target) = worktree::gitdir_link(top) {
            return Error::BrokenLink { top: top.to_owned(), target };
        }
        if git::is_bare(top) {
            return Error::Bare(top.to_owned());
        }
    }
    Error::NoCheckout(dir.to_owned())
}
