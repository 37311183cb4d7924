//! The lock and the record of a `role add` or `role remove`.
//!
//! Such a change moves a mailbox, and edits two files. The record says where the mail is after each of those steps,
//! so a change that is cut short hides no mail, and can be finished by repeating it.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::paths::dir_entries;
use super::state::write_or_remove;
use super::{Checkout, STORE_DIR};
use crate::handoff::RoleName;
use crate::sys::{Clock, ProcessLock, files};

const LOCK: &str = "roles.lock";
const RECORDS: &str = "role-changes";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RoleChange {
    Add,
    /// The worktree is given from the main checkout if it is inside, so that it moves with the project.
    Remove {
        worktree: PathBuf,
    },
}

impl Checkout {
    /// Waits for any other change to the roles. Read the roles only afterwards.
    pub fn lock_roles(&self) -> io::Result<ProcessLock> {
        /// Each change that is ahead may have to check out a large worktree.
        const TIMEOUT: Duration = Duration::from_secs(30 * 60);
        let clock = Clock::system();
        let start = clock.instant();
        loop {
            self.make_state_dir(&self.state_dir())?;
            match ProcessLock::take(&self.state_path(LOCK))? {
                Some(lock) => return Ok(lock),
                None if clock.since(start) < TIMEOUT => clock.back_off(start, Duration::from_millis(50)),
                None => return Err(io::Error::other("another command is still changing the roles; let it end")),
            }
        }
    }

    /// Whether a mailbox may be between two places, so that its mail only seems to be gone.
    pub fn is_changing_roles(&self) -> bool {
        ProcessLock::is_held(&self.state_path(LOCK))
    }

    pub fn unfinished_change(&self, name: &RoleName) -> Option<RoleChange> {
        Some(match serde_json::from_slice(&files::read(self.record_of(name)).ok()?).ok()? {
            RoleChange::Remove { worktree } => {
                RoleChange::Remove { worktree: self.root.join(worktree).components().collect() }
            }
            add => add,
        })
    }

    pub fn names_with_unfinished_change(&self) -> Vec<RoleName> {
        dir_entries(&self.state_path(RECORDS)).filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    pub fn begin_addition(&self, name: &RoleName) -> io::Result<()> {
        self.record(name, &RoleChange::Add)
    }

    pub fn begin_removal(&self, name: &RoleName, worktree: &Path) -> io::Result<()> {
        self.record(
            name,
            &RoleChange::Remove { worktree: worktree.strip_prefix(&self.root).unwrap_or(worktree).into() },
        )?;
        self.make_state_dir(&self.mailbox_dir(name))
    }

    fn record(&self, name: &RoleName, change: &RoleChange) -> io::Result<()> {
        let dir = self.state_path(RECORDS);
        self.make_state_dir(&dir)?;
        files::replace(&self.record_of(name), &serde_json::to_vec(change)?)?;
        fs::File::open(dir)?.sync_all()
    }

    pub fn end_change(&self, name: &RoleName) -> io::Result<()> {
        write_or_remove(&self.record_of(name), None)
    }

    /// Returns the worktree into which an unfinished addition has moved the mailbox of `name`.
    pub(super) fn worktree_after_addition(&self, name: &RoleName) -> Option<PathBuf> {
        let is_adding = self.unfinished_change(name) == Some(RoleChange::Add);
        is_adding.then(|| self.default_worktree(name)).filter(|worktree| has_store(worktree))
    }

    /// Returns the directory that has the mailbox of the former role `name` at this moment.
    pub(super) fn place_of_former_role(&self, name: &RoleName) -> PathBuf {
        let usual = self.mailbox_dir(name);
        match self.unfinished_change(name) {
            // A copy of the project must not use a worktree of the original.
            Some(RoleChange::Remove { worktree })
                if !has_store(&usual) && worktree.is_dir() && self.other_project_at(&worktree).is_none() =>
            {
                worktree
            }
            _ => self.worktree_after_addition(name).unwrap_or(usual),
        }
    }

    fn record_of(&self, name: &RoleName) -> PathBuf {
        self.state_path(RECORDS).join(name.as_str())
    }
}

fn has_store(dir: &Path) -> bool {
    dir.join(STORE_DIR).exists()
}
