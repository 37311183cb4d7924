//! Finding the main checkout from anywhere in any worktree, and where things are in it.

use std::fs;
use std::path::{Path, PathBuf};

use super::Error;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkout {
    /// The main checkout.
    pub root: PathBuf,
    /// Git's common directory, which no cleaning tool touches.
    pub git_dir: PathBuf,
}

impl Checkout {
    /// The project around `dir`: the nearest checkout that has a swarm, or else the nearest one.
    ///
    /// This reads git's link files itself, as starting git would double the time of `next`.
    pub fn find(dir: &Path) -> Result<Self, Error> {
        let has_swarm = |checkout: &Self| checkout.root.join(".swarmforge").exists();
        dir.ancestors().filter_map(Self::of_worktree).find(has_swarm).map_or_else(|| Self::nearest(dir), Ok)
    }

    pub fn nearest(dir: &Path) -> Result<Self, Error> {
        dir.ancestors().find_map(Self::of_worktree).ok_or_else(|| Error::NoCheckout(dir.to_owned()))
    }

    /// The main checkout that `top` is a worktree of.
    pub fn of_worktree(top: &Path) -> Option<Self> {
        let own_git_dir = Self::own_git_dir(top)?;
        let Ok(common) = fs::read_to_string(own_git_dir.join("commondir")) else {
            return Some(Self { root: top.to_owned(), git_dir: own_git_dir.canonicalize().ok()? });
        };
        let git_dir = own_git_dir.join(common.trim()).canonicalize().ok()?;
        // Otherwise the main checkout is a submodule, which the search meets further up.
        let root = git_dir.parent().filter(|_| git_dir.ends_with(".git"))?.to_owned();
        Some(Self { root, git_dir })
    }

    /// Where git keeps the state of the worktree at `top`, if it is one.
    pub fn own_git_dir(top: &Path) -> Option<PathBuf> {
        let dot_git = top.join(".git");
        let dir = match fs::read_to_string(&dot_git) {
            Ok(link) => top.join(link.strip_prefix("gitdir:")?.trim()),
            Err(_) => dot_git,
        };
        dir.join("HEAD").exists().then_some(dir)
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
