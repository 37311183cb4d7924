//! Finding what a busy reader should be told at once: urgent mail, answers, and cancellations of its work.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::handoff::{Failure, WorkerName, header};
use crate::queue::mailbox::transition::restamp;
use crate::queue::mailbox::{Error, Item, LockWait, Locked, Mailbox, Reader, Result, failed};
use crate::store::{Overwrite, Store, layout};

#[derive(Debug, Default)]
pub struct UrgentItems {
    pub cancelled: Vec<CancelledWork>,
    pub mail: Vec<Item>,
}

/// Work that was cancelled while its reader had it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CancelledWork {
    /// The cancelled file, in `failed/`.
    pub path: PathBuf,
    pub subject: String,
    pub reason: String,
    pub worker: Option<WorkerName>,
}

impl UrgentItems {
    pub fn is_empty(&self) -> bool {
        self.cancelled.is_empty() && self.mail.is_empty()
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.cancelled.iter().map(|work| &work.path).chain(self.mail.iter().map(|item| &item.path))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum UrgentFilter {
    /// Cancellations, urgent mail, and also answers that are not urgent.
    All,
    /// Cancellations and urgent mail that have not been shown yet.
    Unshown,
    Cancellations,
    UnshownCancellations,
}

/// A saved reminder to tell `reader` that its work was cancelled. The reason is in the report of the file at `path`.
#[derive(Serialize, Deserialize)]
struct CancelRecord {
    reader: Reader,
    path: PathBuf,
}

pub fn list(mailbox: &Mailbox, reader: &Reader, which: UrgentFilter) -> io::Result<UrgentItems> {
    const MAX_SHOWN: usize = 100;
    let mut index = mailbox.index()?;
    let roles = mailbox.roles();
    let mut urgent = UrgentItems::default();
    let wants_mail = matches!(which, UrgentFilter::All | UrgentFilter::Unshown);
    let paths = if wants_mail { index.find_waiting(&reader.role, |it| it.is_urgent_or_answer)? } else { Vec::new() };
    for path in paths {
        if urgent.mail.len() < MAX_SHOWN
            && let Some(Ok(handoff)) = mailbox.store.load(&path)?
            && (which == UrgentFilter::All
                || roles.settings.kinds.is_urgent(&handoff) && handoff.get(header::SHOWN_AT).is_none())
        {
            urgent.mail.push(Item { path, handoff });
        }
    }
    let records: Vec<CancelRecord> = mailbox.read_json(layout::CANCELLED)?.unwrap_or_default();
    for CancelRecord { reader: owner, path } in records {
        // An idle role also sees its workers' cancellations: a worker may read the role's virtual file, without a name.
        let may_be_theirs = owner.role == reader.role && reader.worker.is_none() && !index.has_work(reader)?;
        if (owner == *reader || may_be_theirs)
            && let Some(work) = failed::read_failed_work(&mailbox.store, &path)?
            && work.report.failure == Failure::Cancelled
            && let Some(headers) = work.headers
            && (matches!(which, UrgentFilter::All | UrgentFilter::Cancellations)
                || headers.get(header::SHOWN_AT).is_none())
        {
            let subject = headers.subject().to_owned();
            urgent.cancelled.push(CancelledWork { path, subject, reason: work.report.summary(), worker: owner.worker });
        }
    }
    Ok(urgent)
}

pub fn mark_shown(mailbox: &Mailbox, urgent: &UrgentItems, lock_wait: LockWait) -> Result<()> {
    let now = mailbox.clock().now();
    for path in urgent.paths() {
        match restamp(&mut mailbox.lock(lock_wait)?, path, |handoff| handoff.mark_shown(now)) {
            Err(Error::Vanished(_)) => {}
            stamped => stamped?,
        }
    }
    Ok(())
}

/// Saves a reminder to tell `reader` that its work is cancelled. `path` is where the work will be in `failed/`.
pub(in crate::queue) fn record_cancellation(locked: &Locked, reader: Reader, path: PathBuf) -> io::Result<()> {
    const MAX_KEPT: usize = 1000;
    let mut records: Vec<CancelRecord> = locked.mailbox.read_json(layout::CANCELLED)?.unwrap_or_default();
    records.retain(|record| record.path != path);
    records.drain(..records.len().saturating_sub(MAX_KEPT));
    records.push(CancelRecord { reader, path });
    save_records(locked.store, &records)
}

/// Deletes the cancellation records of `reader`, which no longer matter once it claims other work.
pub(in crate::queue) fn forget_cancellations(locked: &Locked, reader: &Reader) -> io::Result<()> {
    let records: Vec<CancelRecord> = locked.mailbox.read_json(layout::CANCELLED)?.unwrap_or_default();
    let (own, others): (Vec<_>, Vec<_>) = records.into_iter().partition(|record| record.reader == *reader);
    if own.is_empty() { Ok(()) } else { save_records(locked.store, &others) }
}

fn save_records(store: &Store, records: &[CancelRecord]) -> io::Result<()> {
    let path = Path::new(layout::CANCELLED);
    match records {
        [] => store.remove_file(path),
        // Save the records without an fsync: after a power cut, no reader is still working and needs to be told.
        _ => store.stage(&serde_json::to_vec(records)?)?.place(path, Overwrite::Yes),
    }
}
