//! Putting work back in the queue, or failing it once it has had `tasks.max_attempts`.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::handoff::{Failure, Handoff, Report};
use crate::queue::mailbox::stamping::restamp;
use crate::queue::mailbox::transition::{Cause, Mail, remove_batch_if_empty, transition};
use crate::queue::mailbox::{Locked, Result};
use crate::store::Folder;

/// An attempt that has not ended its task.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FailedAttempt {
    /// How it ended, if that is known.
    pub why: Option<String>,
    /// The limit to use if the settings have none.
    pub default_limit: Option<u32>,
}

/// Returns the paths in `failed/` of what has had its last attempt.
pub(in crate::queue) fn put_back(locked: &mut Locked, mail: Mail, attempt: &FailedAttempt) -> Result<Vec<PathBuf>> {
    let (mut failed, files, why) = (Vec::new(), mail.files(locked.store)?, attempt.why.as_deref());
    let limit = locked.roles.settings.tasks.max_attempts.or(attempt.default_limit);
    if let Some(most) = limit.filter(|_| locked.roles.policy.we_deliver()) {
        for file in &files {
            let Some(attempts) = locked.store.read_headers(file)?.map(|headers| headers.attempts().saturating_add(1))
            else {
                continue;
            };
            if attempts >= most {
                restamp(locked, file, Handoff::count_attempt)?;
                let cause = Cause::Failed(Report::new(Failure::GivenUp, vec![reason(attempts, why)]));
                failed.push(transition(locked, Mail::File(file), Folder::Failed.path(), &cause)?);
            }
        }
    }
    match (mail, files.first()) {
        (_, Some(file)) if failed.len() == files.len() => remove_batch_if_empty(locked, file)?,
        _ => drop(transition(locked, mail, Folder::New.path(), &Cause::PutBack)?),
    }
    Ok(failed)
}

/// Puts work back that was interrupted through no fault of its own, so no attempt is counted.
pub(in crate::queue) fn release(locked: &mut Locked, mail: Mail) -> Result<()> {
    for file in mail.files(locked.store)? {
        transition(locked, Mail::File(&file), Folder::New.path(), &Cause::Released)?;
        remove_batch_if_empty(locked, &file)?;
    }
    Ok(())
}

fn reason(attempts: u32, why: Option<&str>) -> String {
    let tries = if attempts == 1 { "1 attempt".to_owned() } else { format!("{attempts} attempts") };
    format!("{}, after {tries} (max_attempts)", why.unwrap_or("its reader put it back"))
}
