//! Making a moved or copied project work where it is now.
//!
//! `git worktree repair` is no use here: in a copy it follows the old links, and takes over the original's worktrees.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::files::{carried_along, real_path, same_file};
use super::git;
use super::git::worktree::{self, Worktree};
use super::state::update;
use super::{Checkout, Error, Relocation, Role, roles};
use crate::sys::child::run_with_timeout;

/// Enough to check out a very large repository.
pub const GIT_TIME_LIMIT: Duration = Duration::from_secs(30 * 60);

impl Relocation {
    /// Corrects git's links and `roles.tsv`. No daemon may be running. If it is interrupted, it can be run again.
    pub fn mend(&self, checkout: &Checkout) -> Result<(), Error> {
        let mender = Mender { relocation: self, checkout };
        for dir in [checkout.daemon_dir(), checkout.root.join(".swarmforge")] {
            mender.require_own(&dir)?;
        }
        checkout.put_back_setup()?;
        let (table, roles) = roles::load(checkout)?;
        let mut places = mender.mend_links(&roles)?;
        for role in &roles {
            if !places.contains_key(&role.worktree) {
                places.insert(role.worktree.clone(), mender.place_of_unlinked(role)?);
            }
        }
        mender.mend_daemon_files()?;
        let table = roles::with_worktrees(&table, |old| places.get(&real_path(old)).cloned())
            .ok_or_else(|| Error::UnwritablePath(checkout.root.clone()))?;
        write(&checkout.roles_file(), Some(table.as_bytes()))?;
        checkout.forget_saved()
    }
}

struct Mender<'a> {
    relocation: &'a Relocation,
    checkout: &'a Checkout,
}

impl Mender<'_> {
    /// Links each worktree with this repository. Returns their new places by their old ones.
    fn mend_links(&self, roles: &[Role]) -> Result<BTreeMap<PathBuf, PathBuf>, Error> {
        let mut places = BTreeMap::new();
        for (name, old) in worktree::registered(&self.checkout.git_dir) {
            let is_it = |top: &PathBuf| worktree::linked_name(top).as_ref() == Some(&name) && !self.is_foreign(top);
            let found = self.new_places(&old).into_iter().chain([old.clone()]).find(is_it);
            let role = roles.iter().find(|role| role.worktree == old);
            let new = match (found, role) {
                (Some(found), _) => self.link(&name, &found).map(|()| found)?,
                (None, Some(role)) if self.is_foreign(&old) => self.check_out_anew(&name, role)?,
                (None, _) => continue,
            };
            places.insert(old, new);
        }
        Ok(places)
    }

    /// The place of a worktree that needs no link: the main checkout, a clone, or one that is missing.
    fn place_of_unlinked(&self, role: &Role) -> Result<PathBuf, Error> {
        let Relocation { from, to, is_copy } = self.relocation;
        let old = &role.worktree;
        if old.starts_with(to) && old.exists() {
            return Ok(old.clone());
        }
        let is_it = |new: &PathBuf| old.starts_with(from) || new.exists() && !same_file(new, old);
        match self.new_places(old).into_iter().find(is_it) {
            Some(new) => Ok(new),
            // Two projects cannot share a mailbox. `doctor` goes on to say that this worktree is missing.
            None if *is_copy && !old.starts_with(to) => self.spare_place(role),
            None => Ok(old.clone()),
        }
    }

    fn new_places(&self, old: &Path) -> Vec<PathBuf> {
        carried_along(old, &self.relocation.from, &self.relocation.to)
    }

    /// Whether `top` is a worktree that another repository has in good order.
    fn is_foreign(&self, top: &Path) -> bool {
        Worktree::at(top).is_some_and(|it| it.common_dir != self.checkout.git_dir && it.expected_at().is_none())
    }

    fn link(&self, name: &Path, top: &Path) -> Result<(), Error> {
        let git_dir = self.checkout.git_dir.join("worktrees").join(name);
        let dot_git = top.join(".git");
        write(&dot_git, Some(&[b"gitdir: ", git_dir.as_os_str().as_bytes(), b"\n"].concat()))?;
        write(&git_dir.join("gitdir"), Some(&[dot_git.as_os_str().as_bytes(), b"\n"].concat()))
    }

    /// Makes a worktree for a role whose own lay outside the project, and so was not copied.
    fn check_out_anew(&self, name: &Path, role: &Role) -> Result<PathBuf, Error> {
        let top = self.spare_place(role)?;
        if top.join(".git").exists() && worktree::linked_name(&top).as_deref() != Some(name) {
            return Err(Error::Unwritable { file: top, cause: std::io::ErrorKind::AlreadyExists.into() });
        }
        fs::create_dir_all(&top).map_err(Error::writing(&top))?;
        let mut command = git(&top);
        command.env("GIT_DIR", self.checkout.git_dir.join("worktrees").join(name)).env("GIT_WORK_TREE", &top);
        run_with_timeout(command.args(["checkout-index", "--all", "--index", "--quiet"]), GIT_TIME_LIMIT)
            .map_err(|problem| Error::writing(&top)(std::io::Error::other(problem)))?;
        self.link(name, &top).map(|()| top)
    }

    fn spare_place(&self, role: &Role) -> Result<PathBuf, Error> {
        let top = self.checkout.root.join(".worktrees").join(role.name.as_str());
        self.require_own(&top).map(|()| top)
    }

    /// A copy must not wake the original's agents, or take the original's daemon for its own.
    fn mend_daemon_files(&self) -> Result<(), Error> {
        let file = self.checkout.tmux_socket_file();
        if self.relocation.is_copy {
            return write(&file, None).and_then(|()| write(&self.checkout.pid_file(), None));
        }
        let socket = self.checkout.tmux_socket().unwrap_or_default();
        match Path::new(socket.trim()).strip_prefix(&self.relocation.from) {
            Ok(inside) => write(&file, Some(&[self.relocation.to.join(inside).as_os_str().as_bytes(), b"\n"].concat())),
            Err(_) => Ok(()),
        }
    }

    /// `cp -a` copies a symbolic link as it is, and writing through it would change the original.
    fn require_own(&self, path: &Path) -> Result<(), Error> {
        match self.relocation.is_copy && !real_path(path).starts_with(&self.checkout.root) {
            true => Err(Error::SharedWithOriginal(path.to_owned())),
            false => Ok(()),
        }
    }
}

fn write(file: &Path, contents: Option<&[u8]>) -> Result<(), Error> {
    update(file, contents).map_err(Error::writing(file))
}
