//! The mailbox of a role on another machine. Its copies move as that machine reports, so outcomes need no special case.
//!
//! A copy is stamped `relay.left` before it is first published, and `relay.heard` once the other machine has
//! stored it. Between the two stamps it is published repeatedly, since the server may lose it.

use std::path::{Path, PathBuf};

use jiff::Timestamp;

use crate::handoff::{Failure, Handoff, RemoteState, RemoteStatus, Report, RoleName};
use crate::queue::mailbox::stamping::restamp;
use crate::queue::mailbox::transition::{Cause, Mail, folder_for, transition};
use crate::queue::mailbox::{CopyId, Forbidden, HeldCopy, LockWait, Locked, Mailbox, Result, failed};
use crate::store::Folder;

/// Stamps the waiting mail at `path` with `relay.left`. Returns false if the mail is no longer there.
pub fn depart(mailbox: &Mailbox, path: &Path, lock_wait: LockWait) -> Result<bool> {
    let locked = &mut mailbox.lock(lock_wait)?;
    let Some(headers) = locked.store.read_headers(path)? else { return Ok(false) };
    if headers.left_at().is_none() {
        restamp(locked, path, |handoff| handoff.mark_left(mailbox.clock().now()))?;
    }
    // If a crash lost the stamp, mail that the other machine is working on could be cancelled here.
    locked.store.sync(Folder::New.path())?;
    Ok(true)
}

/// Bounces mail that cannot be relayed, or that was refused when it left at `left_at`. Returns its path in `failed/`.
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
    fail_as_bounced(locked, &path, reason).map(Some)
}

fn fail_as_bounced(locked: &mut Locked, path: &Path, reason: &str) -> Result<PathBuf> {
    transition(locked, Mail::File(path), Folder::Failed.path(), &Cause::Bounced(RemoteState::given_up(reason)))
}

/// Moves a copy to match the status that the other machine reports. Returns its path, if anything changed.
pub fn hear(mailbox: &Mailbox, status: &RemoteStatus, lock_wait: LockWait) -> Result<Option<PathBuf>> {
    let locked = &mut mailbox.lock(lock_wait)?;
    let copy = CopyId { id: status.id.clone(), role: status.address.clone() };
    let Some(HeldCopy { folder, path, headers: Some(headers) }) = locked.index().copy(&copy)? else { return Ok(None) };
    // A server that was killed may deliver an old status again.
    if folder == Folder::Moved || headers.heard_at() > Some(status.seen_at) {
        return Ok(None);
    }
    if status.progress == RemoteState::Gone {
        let is_lost = headers.heard_at().is_some() && folder != Folder::Completed;
        let reason = format!("the machine of {} no longer has it", copy.role);
        return if is_lost { fail_as_bounced(locked, &path, &reason).map(Some) } else { Ok(None) };
    }
    let target = folder_for(&status.progress);
    let earlier = failed::work_at(locked.store, &path)?.map(|work| work.report);
    // A failure that was dismissed on this machine stays dismissed.
    let is_dismissed = |report: &Report| report.failure == Failure::Cancelled;
    let is_report_current = earlier.as_ref().is_some_and(is_dismissed) || earlier == status.progress.report();
    if folder == target && headers.agrees_with(status) && is_report_current {
        return Ok(None);
    }
    transition(locked, Mail::File(&path), target.path(), &Cause::Heard(Box::new(status.clone()))).map(Some)
}

/// Refuses a control on mail that has left. It would change only the local copy, so it must run on the other machine.
pub(super) fn check_has_not_left(mailbox: &Mailbox, role: &RoleName, headers: Option<&Handoff>) -> Result<()> {
    match headers.filter(|headers| has_left(mailbox, headers)) {
        Some(headers) => Err(Forbidden::HasLeft(CopyId { id: headers.id().to_owned(), role: role.clone() }).into()),
        None => Ok(()),
    }
}

pub fn has_left(mailbox: &Mailbox, headers: &Handoff) -> bool {
    mailbox.is_elsewhere() && headers.left_at().is_some()
}
