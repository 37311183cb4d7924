//! What a busy reader should see at once: urgent mail, answers, and that its work has been cancelled.

use std::io;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::handoff::{Failure, WorkerName, header};
use crate::queue::mailbox::stamping::restamp;
use crate::queue::mailbox::{Error, Item, LockWait, Locked, Mailbox, Reader, Result, failed};
use crate::store::{Overwrite, Store, layout};

const MAX_SHOWN: usize = 100;

#[derive(Debug, Default)]
pub struct Urgent {
    pub cancelled: Vec<Cancelled>,
    pub mail: Vec<Item>,
}

#[derive(Debug)]
pub struct Cancelled {
    /// In `failed/`.
    pub path: PathBuf,
    pub subject: String,
    pub reason: String,
    pub worker: Option<WorkerName>,
}

impl Urgent {
    pub fn is_empty(&self) -> bool {
        self.cancelled.is_empty() && self.mail.is_empty()
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.cancelled.iter().map(|work| &work.path).chain(self.mail.iter().map(|item| &item.path))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Which {
    /// With the answers that are not urgent.
    All,
    /// Only what no wait has shown yet.
    Unshown,
    Cancellations,
    UnshownCancellations,
}

/// Says whom to tell about a file in `failed/`. The file itself says whether it was cancelled, and why.
#[derive(Serialize, Deserialize)]
struct Pointer {
    reader: Reader,
    path: PathBuf,
}

pub fn list(mailbox: &Mailbox, reader: &Reader, which: Which) -> io::Result<Urgent> {
    let (mut index, roles, mut urgent) = (mailbox.index()?, mailbox.roles(), Urgent::default());
    let pressing =
        if matches!(which, Which::All | Which::Unshown) { index.pressing(&reader.role)? } else { Vec::new() };
    for path in pressing {
        if urgent.mail.len() < MAX_SHOWN
            && let Some(Ok(handoff)) = mailbox.store.load(&path)?
            && (which == Which::All
                || roles.settings.kinds.is_urgent(&handoff) && handoff.get(header::SHOWN_AT).is_none())
        {
            urgent.mail.push(Item { path, handoff });
        }
    }
    for Pointer { reader: told, path } in pointers(&mailbox.store)? {
        // A named worker may well read the file that has no name in it.
        let may_be_theirs = told.role == reader.role && reader.worker.is_none() && !index.has_work(reader)?;
        if (told == *reader || may_be_theirs)
            && let Some(work) = failed::work_at(&mailbox.store, &path)?
            && let Some(headers) = work.headers.filter(|_| work.report.failure == Failure::Cancelled)
            && (matches!(which, Which::All | Which::Cancellations) || headers.get(header::SHOWN_AT).is_none())
        {
            let (subject, reason) = (headers.subject().to_owned(), work.report.summary());
            urgent.cancelled.push(Cancelled { path, subject, reason, worker: told.worker });
        }
    }
    Ok(urgent)
}

pub fn mark_shown(mailbox: &Mailbox, urgent: &Urgent, lock_wait: LockWait) -> Result<()> {
    let now = mailbox.clock().now();
    for path in urgent.paths() {
        match restamp(&mut mailbox.lock(lock_wait)?, path, |handoff| handoff.mark_shown(now)) {
            Err(Error::Vanished(_)) => {}
            stamped => stamped?,
        }
    }
    Ok(())
}

fn pointers(store: &Store) -> io::Result<Vec<Pointer>> {
    Ok(store
        .read(Path::new(layout::CANCELLED))?
        .and_then(|text| serde_json::from_slice(&text).ok())
        .unwrap_or_default())
}

/// Notes that `reader` is to be told about the file that is about to be at `path`.
pub(in crate::queue) fn tell_of_cancelling(locked: &Locked, reader: Reader, path: PathBuf) -> io::Result<()> {
    const MAX_KEPT: usize = 1000;
    let mut pointers = pointers(locked.store)?;
    pointers.retain(|pointer| pointer.path != path);
    pointers.drain(..pointers.len().saturating_sub(MAX_KEPT));
    pointers.push(Pointer { reader, path });
    save(locked.store, &pointers)
}

/// A reader that has other work need not hear of the old any more.
pub(in crate::queue) fn stop_telling(locked: &Locked, reader: &Reader) -> io::Result<()> {
    let (own, others): (Vec<_>, Vec<_>) = pointers(locked.store)?.into_iter().partition(|one| one.reader == *reader);
    if own.is_empty() { Ok(()) } else { save(locked.store, &others) }
}

fn save(store: &Store, pointers: &[Pointer]) -> io::Result<()> {
    let path = Path::new(layout::CANCELLED);
    match pointers {
        [] => store.remove_file(path),
        // It is not synced: after a power cut there is no working reader left to tell.
        _ => store.stage(&serde_json::to_vec(pointers)?)?.place(path, Overwrite::Yes),
    }
}
