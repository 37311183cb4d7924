//! What became of a send that has left its writer's hands.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;

use super::submission::{Origin, Receipt, Submission};
use crate::handoff::name::{self, StandardName};
use crate::handoff::{Failure, header};
use crate::queue::mailbox::send_log::{Renaming, Renamings};
use crate::queue::mailbox::{LockWait, Locked, Mailbox, Refusal, RefusalCause, Result};
use crate::store::layout::RECEIPTS;
use crate::store::{Folder, Store};

/// An agent that writes a draft into the outbox and then runs `send` on it does so within this time.
const REMEMBERED_FOR: Duration = Duration::from_secs(5 * 60);

/// Notes the name under which a draft is about to be stored, for `stored_name_of`.
pub(in crate::queue) fn note(locked: &Locked, submission: &Submission, stored: &OsStr) -> io::Result<()> {
    let at = locked.mailbox.clock().file_time();
    let renaming = Renaming { draft: submission.name.to_owned(), stored: stored.to_owned(), at };
    match submission.origin {
        // A command reads a plain outbox by itself, so it needs this on the disk.
        Origin::Outbox(_) if !name::is_sealed(submission.name) => {
            let mut renamings = on_disk(locked.store)?;
            renamings.add(renaming);
            locked.store.write(Path::new(RECEIPTS), &serde_json::to_vec(&renamings)?)?;
        }
        _ => locked.mailbox.sends.lock().renamings.add(renaming),
    }
    Ok(())
}

/// The file is never synced. If a crash has torn it, its sends are too old to be asked about.
fn on_disk(store: &Store) -> io::Result<Renamings> {
    Ok(store.read(Path::new(RECEIPTS))?.and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default())
}

/// The name under which the draft that was lately called `draft` in the outbox has been stored.
pub fn stored_name_of(mailbox: &Mailbox, draft: &OsStr, lock_wait: LockWait) -> Result<Option<OsString>> {
    let locked = mailbox.lock(lock_wait)?;
    let known = [mailbox.sends.lock().renamings.of(draft), on_disk(locked.store)?.of(draft)];
    let latest = known.into_iter().flatten().max_by_key(|renaming| renaming.at);
    let recent = latest.filter(|renaming| mailbox.clock().age_of(renaming.at) < REMEMBERED_FOR);
    Ok(recent.map(|renaming| renaming.stored).or_else(|| name::is_sealed(draft).then(|| draft.to_owned())))
}

/// The name of the send whose `created_at` is `at`. This lists all of `sent/`, so it is only for a lost answer.
pub fn name_created_at(mailbox: &Mailbox, at: Timestamp, lock_wait: LockWait) -> Result<Option<OsString>> {
    let locked = mailbox.lock(lock_wait)?;
    for folder in [Folder::Outbox, Folder::Failed, Folder::Sent] {
        for entry in locked.store.list(folder.path())? {
            let is_late_enough =
                StandardName::parse(&entry.name).is_some_and(|name| name.ticket.time.as_second() >= at.as_second());
            if is_late_enough
                && locked
                    .store
                    .read_headers(&folder.join(&entry.name))?
                    .is_some_and(|headers| headers.has_stamp(header::CREATED_AT, at))
            {
                // The process that sent it may have died before its sync.
                locked.store.sync(folder.path())?;
                return Ok(Some(entry.name));
            }
        }
    }
    Ok(None)
}

/// How the send that is stored as `name` stands, if there is one. A refusal is an error here too.
pub fn result_of(mailbox: &Mailbox, name: &OsStr) -> Result<Option<Receipt>> {
    // The outbox comes first, since a send only ever leaves it.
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
