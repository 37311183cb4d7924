//! Putting work back in the queue, or failing it once it has had `tasks.max_attempts`.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::handoff::{Handoff, Report};
use crate::queue::mailbox::stamping::restamp;
use crate::queue::mailbox::transition::{Cause, Mail, remove_batch_if_empty, transition};
use crate::queue::mailbox::{Locked, Result};
use crate::store::Folder;

/// An attempt that stopped without completing or failing its task.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FailedAttempt {
    /// How the attempt ended, if that is known.
    pub why: Option<String>,
    /// The most attempts to allow if `tasks.max_attempts` is not set.
    pub default_limit: Option<u32>,
}

/// Puts `mail` back, counting an attempt. Files that have had their last attempt fail, and their paths are returned.
pub(super) fn put_back(locked: &mut Locked, mail: Mail, attempt: &FailedAttempt) -> Result<Vec<PathBuf>> {
    let files = mail.files(locked.store)?;
    let mut failed = Vec::new();
    if locked.roles.policy.we_deliver()
        && let Some(limit) = locked.roles.settings.tasks.max_attempts.or(attempt.default_limit)
    {
        for file in &files {
            let Some(headers) = locked.store.read_headers(file)? else { continue };
            let attempts = headers.attempts().saturating_add(1);
            if attempts >= limit {
                restamp(locked, file, Handoff::count_attempt)?;
                let why = attempt.why.as_deref().unwrap_or("its reader put it back");
                let cause = Cause::Failed(Report::out_of_attempts(why, attempts));
                failed.push(transition(locked, Mail::File(file), Folder::Failed.path(), &cause)?);
            }
        }
    }
    match files.first() {
        Some(file) if failed.len() == files.len() => remove_batch_if_empty(locked, file)?,
        _ => drop(transition(locked, mail, Folder::New.path(), &Cause::PutBack)?),
    }
    Ok(failed)
}

/// Returns interrupted work to the queue without counting an attempt.
pub(super) fn release(locked: &mut Locked, mail: Mail) -> Result<()> {
    for file in mail.files(locked.store)? {
        transition(locked, Mail::File(&file), Folder::New.path(), &Cause::Released)?;
        remove_batch_if_empty(locked, &file)?;
    }
    Ok(())
}
