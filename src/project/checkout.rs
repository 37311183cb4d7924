//! Finding the main checkout from anywhere in any worktree, and where things are in it.

use std::path::{Path, PathBuf};

use super::git::worktree::{self, Worktree};
use super::paths::{carried_along, outside_mailbox, same_file};
use super::{Error, state};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkout {
    /// The main checkout.
    pub root: PathBuf,
    /// Git's common directory, which no cleaning tool touches.
    pub git_dir: PathBuf,
}

impl Checkout {
    /// The project around `dir`: the nearest checkout that has a swarm, or else the nearest one.
    pub fn find(dir: &Path) -> Result<Self, Error> {
        let has_swarm = |checkout: &Self| checkout.root.join(".swarmforge").exists() || checkout.has_roles();
        match Worktree::around(dir).filter_map(|worktree| Self::holding(&worktree)).find(has_swarm) {
            Some(checkout) => checkout.unless_sharing(),
            None => Self::nearest(dir),
        }
    }

    /// The checkout around `dir` in which a swarm could be set up.
    pub fn nearest(dir: &Path) -> Result<Self, Error> {
        let worktree = Worktree::around(dir).next().ok_or_else(|| why_no_checkout(dir))?;
        if worktree::is_bare(&worktree.common_dir) {
            return Err(Error::Bare(worktree.common_dir));
        }
        Self::holding(&worktree).ok_or(Error::NoMainCheckout(worktree.common_dir))?.unless_sharing()
    }

    /// The main checkout that `top` is a worktree of, going by its `.git`.
    pub fn of_worktree(top: &Path) -> Option<Self> {
        Self::linked_from(&Worktree::at(top)?)
    }

    /// Whether `top` has a `.git` that works, and that no other worktree has a better claim to.
    pub fn is_worktree(top: &Path) -> bool {
        Worktree::at(top).is_some_and(|worktree| worktree.true_owner().is_none())
    }

    /// As `linked_from`, except that a worktree which was copied with its project belongs to the copy.
    fn holding(worktree: &Worktree) -> Option<Self> {
        let linked = Self::linked_from(worktree)?;
        let Some((name, original)) = worktree.name().zip(worktree.expected_at()) else { return Some(linked) };
        let is_copy =
            |copy: &Worktree| !same_file(&copy.top, &linked.root) && copy.git_dir.join("worktrees").join(name).exists();
        let places = carried_along(&linked.root, &original, &worktree.top);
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
        let root = state::last_root(&git_dir)
            .filter(is_main)
            .or_else(|| worktree::configured_top(&git_dir).filter(is_main))
            .or_else(above)
            .or_else(|| git_dir.parent().map(Path::to_owned).filter(is_main))?;
        Some(Self { root: root.canonicalize().ok()?, git_dir })
    }

    /// A copy of a submodule, or of a checkout with a separate git directory, has no repository of its own.
    fn unless_sharing(self) -> Result<Self, Error> {
        let main = Worktree { top: self.root.clone(), git_dir: self.git_dir.clone(), common_dir: self.git_dir.clone() };
        match main.true_owner() {
            Some(original) => Err(Error::SharedRepository { root: self.root, original }),
            None => Ok(self),
        }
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
        if let Some(target) = worktree::link_of(top) {
            return Error::BrokenLink { top: top.to_owned(), target };
        }
        if worktree::is_bare(top) {
            return Error::Bare(top.to_owned());
        }
    }
    Error::NoCheckout(dir.to_owned())
}
