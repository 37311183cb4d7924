//! Runs git for a role within its confinement, and prepares what its confined commands need.

use anyhow::{Result, anyhow};

use super::RunEvent;
use super::role::RoleRunner;
use crate::project::git::{creation, shared_files};
use crate::project::{Project, RoleKind};
use crate::sys::child;
use crate::sys::confine::Ruleset;
use crate::sys::text::printable_path;

impl RoleRunner<'_> {
    pub fn make_worktree(&mut self) -> Result<()> {
        self.ruleset = None;
        let checkout = self.context.checkout;
        self.context.limit_git_calls(|| {
            self.link_git_files()?;
            Ok(creation::make(checkout, &self.role, self.confinement.as_ref()).map(drop)?)
        })
    }

    /// Runs `work` once few enough roles are running git. Each git that it starts has the role's confinement.
    pub fn with_git<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.context.limit_git_calls(|| {
            self.link_git_files()?;
            let ruleset = self.take_ruleset()?;
            let result = child::confined(ruleset.as_ref().map(Ruleset::try_clone).transpose()?, || work(self))?;
            self.ruleset = ruleset;
            Ok(result)
        })
    }

    /// Returns the kernel's rules for the role, or `None` if it is not confined.
    pub fn take_ruleset(&mut self) -> Result<Option<Ruleset>> {
        let Some(confinement) = &self.confinement else { return Ok(None) };
        Ok(Some(self.ruleset.take().map_or_else(|| confinement.for_attempt(), Ok)?))
    }

    /// Puts in place what a confined command needs besides its worktree.
    pub fn prepare_confinement(&self, project: &Project) -> Result<()> {
        let Some(confinement) = &self.confinement else { return Ok(()) };
        for path in confinement.missing_paths().map(printable_path) {
            self.emit(RunEvent::Warning(anyhow!("{path} is in run.writable, but has to exist to be allowed")));
        }
        project.checkout.copy_setup_for_confined()?;
        if self.needs_daemon() { self.context.ensure_daemon(project) } else { Ok(()) }
    }

    /// Whether the role's commands can send mail only through the daemon.
    pub fn needs_daemon(&self) -> bool {
        self.confinement.is_some() && self.role.kind == RoleKind::Agent
    }

    fn link_git_files(&self) -> Result<()> {
        if self.confinement.is_none() { Ok(()) } else { Ok(shared_files::link(&self.context.checkout.git_dir)?) }
    }
}
