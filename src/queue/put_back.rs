//! Putting work back in the queue, or failing it once it has had `tasks.max_attempts`.

use std::path::PathBuf;

use super::error::Result;
use super::mailbox::Locked;
use super::stamping::restamp;
use super::transition::{Cause, Mail, remove_batch_if_empty, transition};
use crate::handoff::{Failure, Handoff, Report};
use crate::store::Folder;

/// `why` ends a sentence about the attempt. Returns the paths in `failed/` of what has had its last attempt.
pub(super) fn put_back(locked: &mut Locked, mail: Mail, why: Option<&str>) -> Result<Vec<PathBuf>> {
    let (mut failed, files) = (Vec::new(), mail.files(locked.store)?);
    if let Some(most) = locked.roles.settings.tasks.max_attempts.filter(|_| locked.roles.policy.supervises) {
        for file in &files {
            let Some(attempts) = locked.store.head(file)?.map(|head| head.attempts().saturating_add(1)) else {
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

fn reason(attempts: u32, why: Option<&str>) -> String {
    let tries = if attempts == 1 { "1 attempt".to_owned() } else { format!("{attempts} attempts") };
    format!("{}, after {tries} (max_attempts)", why.unwrap_or("its reader put it back"))
}
