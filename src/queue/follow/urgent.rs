//! What a busy reader should see at once: urgent mail, answers, and that its work has been cancelled.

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

#[derive(Debug)]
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

/// Records which reader to tell about a file in `failed/`. The file's report says whether it was cancelled, and why.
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
    let paths = if wants_mail { index.waiting_where(&reader.role, |it| it.is_urgent_or_answer)? } else { Vec::new() };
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
        // A named worker may be reading the role's own virtual file, which names no worker.
        let may_be_theirs = owner.role == reader.role && reader.worker.is_none() && !index.has_work(reader)?;
        if (owner == *reader || may_be_theirs)
            && let Some(work) = failed::work_at(&mailbox.store, &path)?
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

/// Records that `reader` must be told that its work is cancelled. The work is about to move to `path`.
pub(in crate::queue) fn record_cancellation(locked: &Locked, reader: Reader, path: PathBuf) -> io::Result<()> {
    const MAX_KEPT: usize = 1000;
    let mut records: Vec<CancelRecord> = locked.mailbox.read_json(layout::CANCELLED)?.unwrap_or_default();
    records.retain(|record| record.path != path);
    records.drain(..records.len().saturating_sub(MAX_KEPT));
    records.push(CancelRecord { reader, path });
    save_records(locked.store, &records)
}

/// Forgets the cancellations of `reader`, which no longer matter once it claims other work.
pub(in crate::queue) fn forget_cancellations(locked: &Locked, reader: &Reader) -> io::Result<()> {
    let records: Vec<CancelRecord> = locked.mailbox.read_json(layout::CANCELLED)?.unwrap_or_default();
    let (own, others): (Vec<_>, Vec<_>) = records.into_iter().partition(|record| record.reader == *reader);
    if own.is_empty() { Ok(()) } else { save_records(locked.store, &others) }
}

fn save_records(store: &Store, records: &[CancelRecord]) -> io::Result<()> {
    let path = Path::new(layout::CANCELLED);
    match records {
        [] => store.remove_file(path),
        // No fsync is needed: after a power cut, no reader is still working.
        _ => store.stage(&serde_json::to_vec(records)?)?.place(path, Overwrite::Yes),
    }
}
