//! Cancelling mail, retrying it, and putting back work whose reader has gone silent. Each is idempotent.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use jiff::Timestamp;

use super::finish::{FailedAttempt, put_back};
use super::{elsewhere, pools};
use crate::handoff::{Failure, Remark, Report, header};
use crate::queue::follow::urgent;
use crate::queue::mailbox::transition::{Cause, Mail, move_file, remove_batch_if_empty, transition};
use crate::queue::mailbox::{CopyId, HeldCopy, LockWait, Locked, Mailbox, Reader, Result, Swarm, failed};
use crate::queue::send::notices;
use crate::store::{Folder, layout};
use crate::sys::text::{format_duration, printable_path};

/// Cancels `copies`: moves unfinished ones to `failed/`, and marks failed ones as seen. Returns their ids and paths.
pub fn cancel(locked: &mut Locked, copies: &[CopyId], reason: Option<&Remark>) -> Result<Vec<(String, PathBuf)>> {
    let mut cancelled = Vec::new();
    for (copy, held) in repair_and_find(locked, copies)? {
        let path = cancel_held(locked, copy, &held, Report::cancelled(false, reason), reason)?;
        cancelled.extend(path.map(|path| (copy.id.clone(), path)));
    }
    Ok(cancelled)
}

/// Fails an open copy with `report`, or dismisses its failure. Returns its path in `failed/`, or `None` if it is done.
pub(super) fn cancel_held(
    locked: &mut Locked,
    copy: &CopyId,
    held: &HeldCopy,
    report: Report,
    reason: Option<&Remark>,
) -> Result<Option<PathBuf>> {
    if held.folder == Folder::Failed {
        let dismiss = |it: Report| if it.failure == Failure::Cancelled { it } else { it.dismissed(reason) };
        return replace_report(locked, &held.path, dismiss).map(Some);
    }
    if !Folder::OPEN.contains(&held.folder) {
        return Ok(None);
    }
    elsewhere::reject_if_relayed(locked.mailbox, &copy.role, held.headers.as_ref())?;
    if let (Folder::InProcess, Some(headers)) = (held.folder, &held.headers) {
        let reader = Reader { role: copy.role.clone(), worker: headers.worker() };
        let path = Folder::Failed.join(layout::truncated_name(layout::file_name(&held.path)));
        urgent::record_cancellation(locked, reader, path)?;
    }
    move_file(locked, &held.path, &Cause::Failed(report)).map(Some)
}

/// Gives the failed copy at `path` another report, and returns its path.
pub(super) fn replace_report(locked: &mut Locked, path: &Path, change: impl Fn(Report) -> Report) -> Result<PathBuf> {
    let earlier = failed::read_failed_work(locked.store, path)?.map(|work| work.report);
    let Some(report) = earlier.clone().map(change).filter(|report| Some(report) != earlier.as_ref()) else {
        // Sync anyway: the process that wrote the report may have crashed before its fsync.
        locked.store.sync(Folder::Failed.path())?;
        return Ok(path.to_owned());
    };
    if layout::parent(path) == Folder::Failed.path() {
        failed::write_report(locked.store, path, &report)?;
        locked.index().refresh(path)?;
        return Ok(path.to_owned());
    }
    // Move the file out of its batch to give it its own report, since a batch has one report for all its files.
    move_file(locked, path, &Cause::Failed(report))
}

/// Returns the path of each of `copies` that is completed or failed.
pub fn ended_paths(mailbox: &Mailbox, copies: &[CopyId]) -> Result<Vec<PathBuf>> {
    let held = mailbox.index()?.copies(copies)?.into_values();
    Ok(held.filter(|held| matches!(held.folder, Folder::Failed | Folder::Completed)).map(|held| held.path).collect())
}

/// Makes the copies wait again, and resets their count of attempts. Returns their ids.
pub fn retry(locked: &mut Locked, copies: &[CopyId], at: Timestamp, by_agent: bool) -> Result<Vec<String>> {
    let mut retried = Vec::new();
    for (copy, held) in repair_and_find(locked, copies)? {
        let HeldCopy { folder, path, headers: Some(headers) } = held else { continue };
        if folder == Folder::Moved {
            continue;
        }
        elsewhere::reject_if_relayed(locked.mailbox, &copy.role, Some(&headers))?;
        if matches!(folder, Folder::New | Folder::Blocked) || headers.has_stamp(header::RETRIED_AT, at) {
            locked.store.sync(layout::parent(&path))?;
        } else {
            let has_after = !locked.roles.settings.kinds.after_of(&headers).is_empty();
            let target = if has_after { Folder::Blocked } else { Folder::New };
            transition(locked, Mail::File(&path), target.path(), &Cause::Retried { at, by_agent })?;
            remove_batch_if_empty(locked, &path)?;
        }
        retried.push(copy.id.clone());
    }
    Ok(retried)
}

fn repair_and_find<'a>(locked: &mut Locked, copies: &'a [CopyId]) -> Result<Vec<(&'a CopyId, HeldCopy)>> {
    locked.repair_inbox()?;
    let mut found = locked.index().copies(copies)?;
    Ok(copies.iter().filter_map(|copy| Some((copy, found.remove(copy)?))).collect())
}

/// Puts back the work at `path`, whose reader has been silent for `limit`, unless a newer heartbeat has arrived.
pub fn time_out(swarm: &Swarm, mailbox: &Mailbox, path: &Path, heartbeat: SystemTime, limit: Duration) -> Result<()> {
    let mut locked = mailbox.lock(LockWait::Brief)?;
    if locked.store.stat(path)?.is_none_or(|stat| stat.modified != heartbeat) {
        return Ok(());
    }
    let why = format!("its reader gave no sign of life for {}", format_duration(limit));
    let failed = put_back(&mut locked, Mail::at(path), &FailedAttempt { why: Some(why.clone()), default_limit: None })?;
    drop(locked);
    log::warn!("{} was taken away: {why}", printable_path(mailbox.path().join(path)));
    notices::try_to_send(swarm, mailbox, &failed, false);
    pools::try_return_to_pool(swarm, mailbox);
    Ok(())
}
