//! Finding out what became of a draft after it was sent or refused.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;

use super::submission::{Origin, Receipt, Submission};
use crate::handoff::name::{self, StandardName};
use crate::handoff::{Failure, header};
use crate::queue::mailbox::send_log::Renaming;
use crate::queue::mailbox::{LockWait, Locked, Mailbox, Refusal, RefusalCause, Result};
use crate::store::layout::RECEIPTS;
use crate::store::{Folder, Store};

/// How long a draft's name is remembered, for an agent that writes it into the outbox and then runs `send` on it.
const REMEMBERED_FOR: Duration = Duration::from_secs(5 * 60);

/// Records the name under which a draft is about to be stored, for `stored_name_of`.
pub(super) fn record_name(locked: &Locked, submission: &Submission, stored: &OsStr) -> io::Result<()> {
    let at = locked.mailbox.clock().file_time();
    let renaming = Renaming { draft: submission.name.to_owned(), stored: stored.to_owned(), at };
    match submission.origin {
        // A later command cannot see this process's memory, so a draft from a plain outbox is recorded on the disk.
        Origin::Outbox(_) if !name::is_sealed(submission.name) => {
            let mut renamings = saved_renamings(locked.store)?;
            renaming.add_to(&mut renamings);
            locked.store.write(Path::new(RECEIPTS), &serde_json::to_vec(&renamings)?)?;
        }
        _ => locked.mailbox.send_log.add_renaming(renaming),
    }
    Ok(())
}

/// Reads the saved renamings. The file is never synced: after a crash, its sends are too old to be asked about.
fn saved_renamings(store: &Store) -> io::Result<Vec<Renaming>> {
    Ok(store.read(Path::new(RECEIPTS))?.and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default())
}

/// The stored name of the draft that was recently called `draft` in the outbox.
pub fn stored_name_of(mailbox: &Mailbox, draft: &OsStr, lock_wait: LockWait) -> Result<Option<OsString>> {
    let locked = mailbox.lock(lock_wait)?;
    let saved = saved_renamings(locked.store)?.into_iter().find(|renaming| renaming.draft == draft);
    let latest = mailbox.send_log.renaming_of(draft).into_iter().chain(saved).max_by_key(|renaming| renaming.at);
    let recent = latest.filter(|renaming| mailbox.clock().age_of(renaming.at) < REMEMBERED_FOR);
    Ok(recent.map(|renaming| renaming.stored).or_else(|| name::is_sealed(draft).then(|| draft.to_owned())))
}

/// The name of the send whose `created_at` is `at`. This scans all of `sent/`, so use it only when a response was lost.
pub fn name_created_at(mailbox: &Mailbox, at: Timestamp, lock_wait: LockWait) -> Result<Option<OsString>> {
    let locked = mailbox.lock(lock_wait)?;
    for folder in [Folder::Outbox, Folder::Failed, Folder::Sent] {
        for entry in locked.store.list(folder.path())? {
            if StandardName::parse(&entry.name).is_some_and(|name| name.ticket.time.as_second() >= at.as_second())
                && let Some(headers) = locked.store.read_headers(&folder.join(&entry.name))?
                && headers.has_stamp(header::CREATED_AT, at)
            {
                // The sending process may have died before its sync.
                locked.store.sync(folder.path())?;
                return Ok(Some(entry.name));
            }
        }
    }
    Ok(None)
}

/// The result of the send that is stored as `name`, if there is one. A refusal is returned as an error.
pub fn result_of(mailbox: &Mailbox, name: &OsStr) -> Result<Option<Receipt>> {
    // Check the outbox first, since a send can move out of it but never into it.
    for path in [Folder::Outbox.join(name), Folder::Sent.join(name)] {
        if mailbox.store.exists(&path)? {
            return Ok(Some(Receipt { path, lacking: None }));
        }
    }
    let path = Folder::Failed.join(name);
    let Some(report) = mailbox.store.report_on(&path)? else { return Ok(None) };
    match report.failure {
        Failure::PartlyDelivered => Ok(Some(Receipt { path, lacking: Some(report) })),
        Failure::Undelivered => Err(Refusal { path, report, cause: RefusalCause::Unreachable }.into()),
        Failure::Invalid | Failure::NotStored => Err(Refusal { path, report, cause: RefusalCause::Invalid }.into()),
        Failure::GivenUp | Failure::Cancelled | Failure::Damaged => Ok(None),
    }
}
