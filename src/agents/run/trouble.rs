//! Waits out trouble that is the role's and not its task's, such as a full disk or a daemon that is restarting.

use std::mem;
use std::time::Duration;

use anyhow::Result;

use super::RunEvent;
use super::decision::backoff;
use super::role::RoleRunner;
use crate::project;
use crate::project::run_record::RunRecord;
use crate::service::{Agent, Error};
use crate::sys::files::is_disk_full;
use crate::sys::text::printable;

/// The longest wait before a role in trouble tries again. No event tells that a disk has room, or a program is back.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(4);

impl RoleRunner<'_> {
    /// Makes a call on the role's mailbox, however long it takes for trouble to pass.
    pub fn call<T>(&mut self, call: impl Fn(&Agent) -> Result<T, Error>) -> Result<T> {
        self.persevere(|runner| Ok(runner.try_call(&call)?))
    }

    /// Repeats `step` for as long as it fails for a reason that will pass, unless `run` is stopping.
    pub fn persevere<T>(&mut self, mut step: impl FnMut(&mut Self) -> Result<T>) -> Result<T> {
        let mut has_waited = false;
        loop {
            match step(self) {
                Err(error) if self.will_pass(&error) && !self.context.is_stopping() => {
                    has_waited = true;
                    let delay = self.note_trouble(&error);
                    self.sleep(delay);
                }
                Ok(value) if has_waited => {
                    self.clear_trouble();
                    return Ok(value);
                }
                result => return result,
            }
        }
    }

    /// Whether `error` is worth waiting out, as a daemon's restart, a full disk or a typo in the settings is.
    pub fn will_pass(&self, error: &anyhow::Error) -> bool {
        match error.downcast_ref() {
            _ if is_removal(error) => false,
            Some(Error::Locked { .. } | Error::NoAnswer { .. } | Error::Project(_)) => true,
            _ => error.is::<project::Error>() || self.is_disk_full(),
        }
    }

    pub fn is_disk_full(&self) -> bool {
        // The probe's file goes where git does not look, and where no watch sees it.
        [self.role.worktree.join(".swarmforge"), self.context.checkout.git_dir.join("objects")]
            .iter()
            .any(|dir| is_disk_full(dir))
    }

    /// Makes `error` the role's `!` line, and returns how long to wait before trying again.
    pub fn note_trouble(&mut self, error: &anyhow::Error) -> Duration {
        // Landlock rules hold their files open. Drop them, or deleting one of those files would not cure a full disk.
        self.ruleset = None;
        let text = printable(&format!("{error:#}"));
        if self.record.trouble.replace(text.clone()).as_ref() != Some(&text) || self.failed_tries == 0 {
            self.emit(RunEvent::Trouble(&text));
        }
        if RunRecord::load(self.context.checkout, &self.role.name) != self.record {
            let _fails_on_a_full_disk = self.save_record();
        }
        self.failed_tries = self.failed_tries.saturating_add(1);
        backoff(self.failed_tries - 1).min(MAX_RETRY_DELAY)
    }

    pub fn clear_trouble(&mut self) {
        if self.record.trouble.take().is_some() {
            let _saved_with_the_next_change = self.save_record();
        }
        if mem::take(&mut self.failed_tries) > 0 {
            self.emit(RunEvent::Cured);
        }
    }
}

/// Whether `error` says that the role is no longer one that `run` serves.
pub(super) fn is_removal(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::NoRole { .. }))
        || matches!(
            error.downcast_ref(),
            Some(project::Error::UnknownRole { .. } | project::Error::IsPool { .. } | project::Error::IsElsewhere(_))
        )
}
