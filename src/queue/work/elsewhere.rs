//! The mailbox of a role on another machine. Its copies move as that machine reports, so outcomes need no special case.
//!
//! A copy is stamped `relay.left` before it is first offered, and `relay.heard` once the other machine has it on
//! its disk. Between the two it is offered again and again, since the server may lose it.

use std::path::{Path, PathBuf};

use jiff::Timestamp;

use crate::handoff::{Failure, Handoff, RemoteState, RemoteStatus, Report, RoleName};
use crate::queue::mailbox::stamping::restamp;
use crate::queue::mailbox::transition::{Cause, Mail, folder_for, transition};
use crate::queue::mailbox::{CopyId, Forbidden, HeldCopy, LockWait, Locked, Mailbox, Result, failed};
use crate::store::Folder;

/// Stamps the mail that waits at `path` as having left. Returns false if it waits there no more.
pub fn depart(mailbox: &Mailbox, path: &Path, lock_wait: LockWait) -> Result<bool> {
    let locked = &mut mailbox.lock(lock_wait)?;
    let Some(headers) = locked.store.read_headers(path)? else { return Ok(false) };
    if headers.left_at().is_none() {
        restamp(locked, path, |handoff| handoff.mark_left(mailbox.clock().now()))?;
    }
    // Were the stamp lost in a crash, mail that the other machine is working on could be cancelled here.
    locked.store.sync(Folder::New.path())?;
    Ok(true)
}

/// Fails waiting mail that cannot go, or that was refused when it went at `left_at`. Returns its path in `failed/`.
pub fn give_up(
    mailbox: &Mailbox,
    copy: &CopyId,
    left_at: Option<Timestamp>,
    reason: &str,
    lock_wait: LockWait,
) -> Result<Option<PathBuf>> {
    let locked = &mut mailbox.lock(lock_wait)?;
    let Some(HeldCopy { folder, path, headers: Some(headers) }) = locked.index().copy(copy)? else { return Ok(None) };
    if !matches!(folder, Folder::New | Folder::Failed) || headers.heard_at().is_some() || headers.left_at() != left_at {
        return Ok(None);
    }
    take_back(locked, &path, reason).map(Some)
}

fn take_back(locked: &mut Locked, path: &Path, reason: &str) -> Result<PathBuf> {
    transition(locked, Mail::File(path), Folder::Failed.path(), &Cause::Bounced(RemoteState::given_up(reason)))
}

/// Moves a copy to match what its machine says. Returns its path, if that has changed anything.
pub fn hear(mailbox: &Mailbox, standing: &RemoteStatus, lock_wait: LockWait) -> Result<Option<PathBuf>> {
    let locked = &mut mailbox.lock(lock_wait)?;
    let copy = CopyId { id: standing.id.clone(), role: standing.address.clone() };
    let Some(HeldCopy { folder, path, headers: Some(headers) }) = locked.index().copy(&copy)? else { return Ok(None) };
    // A server that was killed may deliver an old report again.
    if folder == Folder::Moved || headers.heard_at() > Some(standing.seen_at) {
        return Ok(None);
    }
    if standing.progress == RemoteState::Gone {
        let is_missed = headers.heard_at().is_some() && folder != Folder::Completed;
        let reason = format!("the machine of {} no longer has it", copy.role);
        return is_missed.then(|| take_back(locked, &path, &reason)).transpose();
    }
    let target = folder_for(&standing.progress);
    let earlier = failed::work_at(locked.store, &path)?.map(|work| work.report);
    // A failure that has been dismissed here stays so.
    let is_dismissed = |report: &Report| report.failure == Failure::Cancelled;
    let has_the_report = earlier.as_ref().is_some_and(is_dismissed) || earlier == standing.progress.report();
    if folder == target && headers.agrees_with(standing) && has_the_report {
        return Ok(None);
    }
    transition(locked, Mail::File(&path), target.path(), &Cause::Heard(Box::new(standing.clone()))).map(Some)
}

/// A control on mail that has left would change only the copy here, so it has to be run on the other machine.
pub(in crate::queue) fn check_has_not_left(
    mailbox: &Mailbox,
    role: &RoleName,
    headers: Option<&Handoff>,
) -> Result<()> {
    match headers.filter(|headers| has_left(mailbox, headers)) {
        Some(headers) => Err(Forbidden::HasLeft(CopyId { id: headers.id().to_owned(), role: role.clone() }).into()),
        None => Ok(()),
    }
}

pub fn has_left(mailbox: &Mailbox, headers: &Handoff) -> bool {
    mailbox.is_elsewhere() && headers.left_at().is_some()
}
