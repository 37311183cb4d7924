//! Noticing that a project was moved or copied. `roles.tsv` and git's links hold absolute paths, which still
//! lead to the old place.

use std::collections::BTreeMap;
use std::fmt;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Error;
use super::git;
use super::git::worktree::{self, Worktree};
use super::paths::carried_along;
use super::paths::{real_path, same_file};
use super::state::update;
use super::{Checkout, Role, roles, state};
use crate::sys::child::run_with_timeout;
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
