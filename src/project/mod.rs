//! What a swarm is made of: its checkout, roles and settings, and the programs that we ask about it.

mod checkout;
pub mod child;
mod git;
mod roles;
mod settings;

use std::io;
use std::path::{Path, PathBuf};

pub use checkout::Checkout;
pub use git::{Commits, git};
pub use roles::{ReceiveMode, Role};
pub use settings::{Delivery, Settings, WakeSettings};

use crate::handoff::RoleName;
use crate::handoff::text::{printable, printable_path};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} is not in a git checkout; go to the project, or name it with -C DIR", printable_path(.0))]
    NoCheckout(PathBuf),
    #[error(
        "{} is missing; start SwarmForge, which writes it, or run `handoff-fs init ROLE...`",
        printable_path(.0)
    )]
    NoRoles(PathBuf),
    #[error("{}, line {line}: {}", printable_path(file), printable(problem))]
    BadLine { file: PathBuf, line: usize, problem: String },
    #[error("cannot read {}: {cause}", printable_path(file))]
    Unreadable { file: PathBuf, cause: io::Error },
    #[error("no role is named {name}; the roles are: {known}")]
    UnknownRole { name: RoleName, known: String },
}

/// A problem in a file whose name the parser does not know.
#[derive(Debug, PartialEq, Eq)]
struct BadLine {
    line: usize,
    problem: String,
}

impl BadLine {
    fn in_file(self, file: PathBuf) -> Error {
        Error::BadLine { file, line: self.line, problem: self.problem }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Project {
    pub checkout: Checkout,
    pub roles: Vec<Role>,
    pub settings: Settings,
}

impl Project {
    pub fn load(checkout: Checkout) -> Result<Self, Error> {
        let project = Self::without_settings(checkout)?;
        let names: Vec<RoleName> = project.roles.iter().map(|role| role.name.clone()).collect();
        Ok(Self { settings: Settings::load(&project.checkout, Some(&names))?, ..project })
    }

    /// With the default settings, whatever their file says.
    pub fn without_settings(checkout: Checkout) -> Result<Self, Error> {
        let file = checkout.roles_file();
        let text = read_text(&file)?.ok_or_else(|| Error::NoRoles(file.clone()))?;
        let mut roles = roles::parse(&text).map_err(|bad| bad.in_file(file))?;
        for role in &mut roles {
            // Two spellings of one directory must make one mailbox.
            if let Ok(real) = role.worktree.canonicalize() {
                role.worktree = real;
            }
        }
        Ok(Self { checkout, roles, settings: Settings::default() })
    }

    pub fn role(&self, name: &RoleName) -> Result<&Role, Error> {
        self.roles.iter().find(|role| role.name == *name).ok_or_else(|| Error::UnknownRole {
            name: name.clone(),
            known: RoleName::join(self.roles.iter().map(|role| &role.name), ", "),
        })
    }

    pub fn roles_in<'a>(&'a self, worktree: &'a Path) -> impl Iterator<Item = &'a Role> {
        self.roles.iter().filter(move |role| role.worktree == worktree)
    }

    /// The role's worktree that `dir` is in. A worktree of no role is not part of the one around it.
    pub fn worktree_containing(&self, dir: &Path) -> Option<&Path> {
        let of_a_role =
            |dir: &Path| self.roles.iter().map(|role| role.worktree.as_path()).find(|&worktree| worktree == dir);
        let is_top =
            |dir: &&Path| of_a_role(dir).is_some() || Checkout::of_worktree(dir).as_ref() == Some(&self.checkout);
        of_a_role(dir.ancestors().find(is_top)?)
    }
}

/// The text of a file that may be absent.
fn read_text(file: &Path) -> Result<Option<String>, Error> {
    match std::fs::read_to_string(file) {
        Ok(text) => Ok(Some(text)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(Error::Unreadable { file: file.to_owned(), cause }),
    }
}
