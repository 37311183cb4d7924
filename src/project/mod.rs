//! Loads a project (its checkout, roles and settings), and provides access to its git repository.

mod addresses;
pub mod attempt_logs;
mod checkout;
mod confinement;
mod editing;
pub mod git;
pub mod holds;
mod paths;
pub mod prompts;
mod relocation;
mod role_change;
mod roles;
pub mod run_record;
mod settings;
mod state;

#[cfg(test)]
pub mod tests;

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

pub use self::checkout::Checkout;
pub use self::confinement::Confinement;
pub use self::editing::SetupEdit;
pub use self::git::commits::CommitResolver;
#[cfg(feature = "relay")]
pub use self::git::remote;
pub use self::git::status::{changed_files, name_some, uncommitted_work};
pub use self::paths::{STORE_DIR, split_at_store};
pub use self::relocation::Relocation;
pub use self::role_change::RoleChange;
pub use self::roles::{ReceiveMode, Role, RoleKind};
pub use self::settings::*;

use self::git::{Worktree, worktree};
use self::paths::{dir_entries, outside_mailbox, real_path};
use crate::handoff::RoleName;
use crate::sys::text::{printable, printable_path};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} is not in a git checkout; go to the project, or name it with -C DIR", printable_path(.0))]
    NoCheckout(PathBuf),
    #[error("{} is missing; start SwarmForge, which writes it, or run `handoff-fs init ROLE...`", printable_path(.0))]
    NoRoles(PathBuf),
    #[error("{}, {}", printable_path(.0), .1)]
    BadLine(PathBuf, BadLine),
    #[error("cannot read {}: {cause}", printable_path(file))]
    Unreadable { file: PathBuf, cause: io::Error },
    #[error("cannot write {}: {cause}", printable_path(file))]
    Unwritable { file: PathBuf, cause: io::Error },
    #[error("{} has a tab, a line break or bytes that are not UTF-8; move the project", printable_path(.0))]
    UnwritablePath(PathBuf),
    #[error("the project's path has a tab, a line break or bytes that are not UTF-8; move the project")]
    UnwritableRow,
    #[error(
        "{} is a bare repository, which has no main checkout to keep the roles in; work in a `git clone` of it",
        printable_path(.0)
    )]
    Bare(PathBuf),
    #[error(
        "{} is a separate git directory, and does not say where its main checkout is; run handoff-fs there once",
        printable_path(.0)
    )]
    NoMainCheckout(PathBuf),
    #[error(
        "the .git of {} leads to {}, which is gone; if the project was moved, run `handoff-fs doctor --repair` there",
        printable_path(top),
        printable_path(target)
    )]
    BrokenLink { top: PathBuf, target: PathBuf },
    #[error("{0}; run `handoff-fs doctor --repair`")]
    Relocated(Relocation),
    #[error(
        "{} is a copy of {}, and still uses its git directory; make the copy with `git clone` instead",
        printable_path(root),
        printable_path(original)
    )]
    SharedRepository { root: PathBuf, original: PathBuf },
    #[error(
        "{} leads out of this copy through a symbolic link, so the original may use it too; \
         replace the link with a directory, and repair again",
        printable_path(.0)
    )]
    SharedWithOriginal(PathBuf),
    #[error(
        "{} belongs to another user (uid {owner}), who could run commands as you through this project; \
         if you trust them, run `git config --global --add safe.directory '{}'`",
        printable_path(path),
        printable_path(root).replace('\'', r"'\''")
    )]
    OtherOwner { path: PathBuf, owner: u32, root: PathBuf },
    #[error("no role is named {name}; the roles are: {known}")]
    UnknownRole { name: RoleName, known: String },
    #[error("{name} is a pool; name one of its members: {members}")]
    IsPool { name: RoleName, members: String },
    #[error("{0} is on another machine; run this there")]
    IsElsewhere(RoleName),
}

impl Error {
    fn writing(file: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Unwritable { file: file.to_owned(), cause }
    }
}

/// A parse error with its line number. The caller adds the file name.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {}", printable(problem))]
pub struct BadLine {
    line: usize,
    problem: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Project {
    pub checkout: Checkout,
    pub roles: Vec<Role>,
    /// The mailboxes not in `roles.tsv`: those of the human, pools, remote roles and removed roles.
    pub other_mailboxes: Vec<Role>,
    pub settings: Settings,
}

impl Project {
    /// Reads the roles and settings. This writes nothing.
    pub fn load(checkout: Checkout) -> Result<Self, Error> {
        Self::load_with_texts(checkout).map(|(project, ..)| project)
    }

    /// Loads the project for a caller that may change its mail.
    ///
    /// This also makes the directories of the mailboxes that have no worktree, and backs up the roles and the settings
    /// where `git clean` does not reach.
    pub fn load_and_prepare(checkout: Checkout) -> Result<Self, Error> {
        let (project, roles_text, settings_text) = Self::load_with_texts(checkout)?;
        // Ignore a failed backup: `.git` may be read-only, and the project works without backups.
        let _ = project.checkout.back_up_setup_files(&roles_text, settings_text.as_deref());
        for role in &project.other_mailboxes {
            // Ignore a failure to create the mailbox directory: a later send to it reports the error.
            let _ = project.checkout.make_state_dir(&role.worktree);
        }
        Ok(project)
    }

    /// Loads the project, using default settings if the settings file is invalid. Returns that file's error too.
    pub fn load_despite_bad_settings(checkout: Checkout) -> Result<(Self, Option<Error>), Error> {
        match Self::load_and_prepare(checkout.clone()) {
            Ok(project) => Ok((project, None)),
            Err(error) => Ok((Self::load_ignoring_settings(checkout)?, Some(error))),
        }
    }

    /// Loads the project with the last settings that were valid, as a daemon that has run all along would have them.
    pub fn load_with_last_good_settings(checkout: Checkout) -> Result<Self, Error> {
        Self::load_and_prepare(checkout.clone()).or_else(|error| {
            let (_, roles) = Self::load_roles(&checkout)?;
            let settings = Settings::parse(&checkout, checkout.last_good_settings()?.as_deref(), Some(&roles));
            Ok(Self::new(checkout, roles, settings.map_err(|_| error)?))
        })
    }

    fn load_with_texts(checkout: Checkout) -> Result<(Self, String, Option<String>), Error> {
        let (roles_text, roles) = Self::load_roles(&checkout)?;
        let settings_text = checkout.read_setup_file(&checkout.settings_file())?;
        let settings = Settings::parse(&checkout, settings_text.as_deref(), Some(&roles))?;
        Ok((Self::new(checkout, roles, settings), roles_text, settings_text))
    }

    /// Loads the project with default settings, without reading the settings file.
    pub fn load_ignoring_settings(checkout: Checkout) -> Result<Self, Error> {
        let (_, roles) = Self::load_roles(&checkout)?;
        let settings = Settings::parse(&checkout, None, None)?;
        Ok(Self::new(checkout, roles, settings))
    }

    fn load_roles(checkout: &Checkout) -> Result<(String, Vec<Role>), Error> {
        checkout.check_owner()?;
        let (text, roles) = roles::load(checkout)?;
        match Relocation::detect(checkout, &text, &roles) {
            Some(relocation) => Err(Error::Relocated(relocation)),
            None => Ok((text, roles)),
        }
    }

    pub fn roles_in<'a>(&'a self, worktree: &'a Path) -> impl Iterator<Item = &'a Role> {
        self.everyone().filter(move |role| role.worktree == worktree)
    }

    /// Returns the role's worktree that contains `dir`, or `None` if `dir` is in a nested worktree that has no role.
    pub fn worktree_containing(&self, dir: &Path) -> Option<&Path> {
        let top = self.top_of(dir)?;
        Some(&self.roles.iter().find(|role| role.worktree == top)?.worktree)
    }

    /// Returns the place of the mailbox that a caller in `dir` has. A main checkout with no role is the person's.
    pub fn mailbox_for_caller_in(&self, dir: &Path) -> Option<&Path> {
        let person = || self.reader(&RoleName::human()).ok().filter(|_| self.top_of(dir) == Some(&self.checkout.root));
        self.worktree_containing(dir).or_else(|| Some(&person()?.worktree))
    }

    /// Returns the role's worktree if `run` gives each task its own branch there, which needs it for itself.
    pub fn own_worktree(&self, role: &Role) -> Option<Worktree> {
        self.checkout.linked_worktree(&role.worktree).filter(|_| self.roles_in(&role.worktree).count() <= 1)
    }

    /// Returns the top of the innermost worktree of this project that contains `dir`.
    fn top_of<'a>(&self, dir: &'a Path) -> Option<&'a Path> {
        let role_at = |dir: &Path| self.roles.iter().find(|role| role.worktree == dir);
        let is_worktree = |dir: &Path| match Worktree::at(dir) {
            Some(found) => found.common_dir == self.checkout.git_dir || found.copied_from().is_some(),
            None => worktree::linked_name(dir).is_some(),
        };
        outside_mailbox(dir).ancestors().find(|dir| role_at(dir).is_some() || is_worktree(dir))
    }

    /// Returns the project's worktrees that no role uses now. They may still hold a former role's mail.
    pub fn worktrees_without_role(&self) -> Vec<PathBuf> {
        let Checkout { root, git_dir } = &self.checkout;
        let mut worktrees = self.checkout.past_worktrees();
        worktrees.insert(root.clone());
        worktrees.extend(worktree::registered(git_dir).into_iter().map(|(_, top)| top));
        worktrees.extend(dir_entries(&self.checkout.worktrees_dir()).map(|entry| entry.path()));
        let worktrees: BTreeSet<PathBuf> = worktrees.iter().map(|worktree| real_path(worktree)).collect();
        let is_ours = |worktree: &PathBuf| self.checkout.other_project_at(worktree).is_none();
        worktrees.into_iter().filter(|worktree| self.roles_in(worktree).next().is_none()).filter(is_ours).collect()
    }
}

impl Checkout {
    /// Returns the root of the project that contains `dir`, if that is another project.
    pub fn other_project_at(&self, dir: &Path) -> Option<PathBuf> {
        let other = Self::find(dir).ok().filter(|other| other.git_dir != self.git_dir && other.has_roles())?;
        let (_, roles) = roles::load(self).unwrap_or_default();
        // Count `dir` as ours if it is in a role's worktree, which may be a separate clone or inside another project.
        let is_ours = |role: &Role| dir.starts_with(&role.worktree) && role.worktree.starts_with(&other.root);
        (!roles.iter().any(is_ours)).then_some(other.root)
    }
}
