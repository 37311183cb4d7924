//! Finding the main checkout from anywhere in any worktree, and where things are in it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::geteuid;

use super::Error;
use super::git;
use super::git::worktree::{self, Worktree};
use super::paths::{last_root, outside_mailbox, paths_after_move, same_file};
use crate::handoff::RoleName;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkout {
    /// The main checkout.
    pub root: PathBuf,
    /// Git's common directory, which no cleaning tool touches.
    pub git_dir: PathBuf,
}

impl Checkout {
    /// Finds the nearest checkout around `dir` that has a swarm, or else the nearest checkout.
    pub fn find(dir: &Path) -> Result<Self, Error> {
        let has_swarm = |checkout: &Self| checkout.root.join(".swarmforge").exists() || checkout.has_roles();
        match Worktree::around(dir).filter_map(|worktree| Self::owning(&worktree)).find(has_swarm) {
            Some(checkout) => checkout.unless_sharing_git_dir(),
            None => Self::nearest(dir),
        }
    }

    /// Finds the nearest checkout around `dir`, whether or not it has a swarm.
    pub fn nearest(dir: &Path) -> Result<Self, Error> {
        let worktree = Worktree::around(dir).next().ok_or_else(|| why_no_checkout(dir))?;
        if git::is_bare(&worktree.common_dir) {
            return Err(Error::Bare(worktree.common_dir));
        }
        Self::owning(&worktree).ok_or(Error::NoMainCheckout(worktree.common_dir))?.unless_sharing_git_dir()
    }

    /// Returns the main checkout that the `.git` in `top` links to.
    pub fn of_worktree(top: &Path) -> Option<Self> {
        Self::linked_from(&Worktree::at(top)?)
    }

    /// Whether `top` is a worktree of this repository.
    pub fn has_worktree(&self, top: &Path) -> bool {
        Self::of_worktree(top).is_some_and(|found| found.git_dir == self.git_dir)
    }

    /// Whether `top` has a working `.git` that is not a copy of another worktree's.
    pub fn is_worktree(top: &Path) -> bool {
        Worktree::at(top).is_some_and(|worktree| worktree.copied_from().is_none())
    }

    /// As `linked_from`, except that a worktree which was copied with its project belongs to the copy.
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
        // Git does not record the checkout of a separate git directory, so our own record comes first.
        let is_main = |top: &PathBuf| Worktree::at(top).is_some_and(|main| main.git_dir == git_dir);
        let above = || worktree.top.ancestors().skip(1).map(Path::to_owned).find(is_main);
        let root = last_root(&git_dir)
            .filter(is_main)
            .or_else(|| worktree::configured_top(&git_dir).filter(is_main))
            .or_else(above)
            .or_else(|| git_dir.parent().map(Path::to_owned).filter(is_main))?;
        Some(Self { root: root.canonicalize().ok()?, git_dir })
    }

    /// Refuses a copy of a submodule, or of a checkout with a separate git directory: it has no repository of its own.
    fn unless_sharing_git_dir(self) -> Result<Self, Error> {
        let main = Worktree { top: self.root.clone(), git_dir: self.git_dir.clone(), common_dir: self.git_dir.clone() };
        match main.copied_from() {
            Some(original) => Err(Error::SharedRepository { root: self.root, original }),
            None => Ok(self),
        }
    }

    /// Refuses another user's project, whose settings could run any command as us. The rules are git's.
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
        self.root.join(".worktrees").join(role.as_str())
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
