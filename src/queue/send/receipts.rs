//! Recording whether each send was accepted or refused, and looking that result up later.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;

use super::{Origin, Receipt, Submission};
use crate::handoff::{Failure, Report, StandardName, header, name};
use crate::queue::mailbox::transition::{Cause, move_file};
use crate::queue::mailbox::{
    DraftRename, Error, LockWait, Locked, Mailbox, RefusalCause, RefusedSend, Result, UnsavedFailure, failed,
};
use crate::store::layout::{self, RECEIPTS};
use crate::store::{Folder, Overwrite};
use crate::sys::text::printable_path;

/// Records the file name that a draft is about to be stored under, so that `stored_name_of` can look it up.
pub(super) fn record_stored_name(locked: &Locked, submission: &Submission, stored: &OsStr) -> io::Result<()> {
    let at = locked.mailbox.clock().file_time();
    let rename = DraftRename { draft: submission.name.to_owned(), stored: stored.to_owned(), at };
    match submission.origin {
        // Record a draft from an unmounted outbox on the disk, since a later command cannot see this process's memory.
        // No sync is needed: after a crash, these sends are too old to be asked about.
        Origin::Outbox(_) if !name::is_sealed(submission.name) => {
            let mut renames = locked.mailbox.read_json(RECEIPTS)?.unwrap_or_default();
            rename.add_to(&mut renames);
            locked.store.write(Path::new(RECEIPTS), &serde_json::to_vec(&renames)?)?;
        }
        _ => rename.add_to(&mut locked.mailbox.send_log.renames.lock()),
    }
    Ok(())
}

/// Returns the file name under which a recent draft was stored, given the name `draft` that it had in the outbox.
fn stored_name_of(locked: &Locked, draft: &OsStr) -> io::Result<Option<OsString>> {
    /// How long a draft's name is remembered, for an agent that writes it into the outbox and then runs `send` on it.
    const REMEMBERED_FOR: Duration = Duration::from_secs(5 * 60);
    let mailbox = locked.mailbox;
    let all = [mailbox.read_json(RECEIPTS)?.unwrap_or_default(), mailbox.send_log.renames.lock().clone()].concat();
    let latest = all.into_iter().rev().filter(|rename| rename.draft == draft).max_by_key(|rename| rename.at);
    let recent = latest.filter(|rename| mailbox.clock().age_of(rename.at) < REMEMBERED_FOR);
    Ok(recent.map(|rename| rename.stored).or_else(|| name::is_sealed(draft).then(|| draft.to_owned())))
}

/// Finds the file name of the send created at `at`. This scans all of `sent/`, so use it only after a lost response.
pub(super) fn find_send_created_at(mailbox: &Mailbox, at: Timestamp, lock_wait: LockWait) -> Result<Option<OsString>> {
    let locked = mailbox.lock(lock_wait)?;
    for folder in [Folder::Outbox, Folder::Failed, Folder::Sent] {
        for entry in locked.store.list(folder.path())? {
            if StandardName::parse(&entry.name).is_some_and(|name| name.ticket.time.as_second() >= at.as_second())
                && let Some(headers) = locked.store.read_headers(&folder.join(&entry.name))?
                && headers.has_stamp(header::CREATED_AT, at)
            {
                // Sync the folder before reporting the send, since the sending process may have died before doing so.
                locked.store.sync(folder.path())?;
                return Ok(Some(entry.name));
            }
        }
    }
    Ok(None)
}

/// The result of the send created at `at`, if there is one. A refusal is returned as an error.
pub fn result_of_send_at(mailbox: &Mailbox, at: Timestamp, lock_wait: LockWait) -> Result<Option<Receipt>> {
    find_send_created_at(mailbox, at, lock_wait)?.map_or(Ok(None), |name| result_of(mailbox, &name))
}

/// The result of the send that is stored as `name`, if there is one. A refusal is returned as an error.
pub fn result_of(mailbox: &Mailbox, name: &OsStr) -> Result<Option<Receipt>> {
    // Check the outbox first, since a send can move out of it but never into it.
    for path in [Folder::Outbox.join(name), Folder::Sent.join(name)] {
        if mailbox.store.exists(&path)? {
            return Ok(Some(Receipt { path, partial_failure: None }));
        }
    }
    let path = Folder::Failed.join(name);
    let Some(report) = mailbox.store.read_report(&path)? else { return Ok(None) };
    match report.failure {
        Failure::PartlyDelivered => Ok(Some(Receipt { path, partial_failure: Some(report) })),
        Failure::Undelivered => Err(RefusedSend { path, report, cause: RefusalCause::Unreachable }.into()),
        Failure::Invalid | Failure::NotStored => Err(RefusedSend { path, report, cause: RefusalCause::Invalid }.into()),
        Failure::GivenUp | Failure::Cancelled | Failure::Damaged | Failure::NotStarted | Failure::FollowedUp => {
            Ok(None)
        }
    }
}

/// Fails if the submission's file was sent or rewritten by another process between being read and being locked.
pub(super) fn check_unchanged(locked: &Locked, submission: &Submission) -> Result<()> {
    let Some(file) = submission.origin.file() else { return Ok(()) };
    let is_unchanged = locked.store.read(file)?.is_some_and(|text| text == submission.text);
    if is_unchanged { Ok(()) } else { Err(Error::Vanished(file.to_owned())) }
}

/// Refuses a send: keeps its text, then returns the refusal (or a disk error) as `Err`.
///
/// The text goes to `failed/`, where it is reported until somebody deals with it. A writer that is told of its
/// mistake has dealt with it, so its text is only kept in `outbox/tmp/`.
pub(super) fn refuse<T>(locked: &mut Locked, send: &Submission, mut report: Report, cause: RefusalCause) -> Result<T> {
    check_unchanged(locked, send)?;
    let text = if cause == RefusalCause::TooLarge { locked.roles.policy.cut_to_limit(send.text) } else { send.text };
    let needs_no_record = send.writer_is_told && cause != RefusalCause::Unreachable;
    if !needs_no_record {
        record_stored_name(locked, send, layout::truncated_name(send.name))?;
    }
    let path = match send.origin {
        Origin::Written if needs_no_record => {
            let kept = layout::refused_path(send.name);
            locked.store.stage(text)?.place(&kept, Overwrite::Yes)?;
            kept
        }
        Origin::Renamed(path) if needs_no_record => path.to_owned(),
        Origin::Outbox(path) if needs_no_record => set_aside(locked, path, send.name)?,
        Origin::Retry(path) => {
            // Keep the status "partly delivered" if an earlier try had it: those recipients still have their copies.
            if locked.store.read_report(path)?.is_some_and(|earlier| earlier.failure == Failure::PartlyDelivered) {
                report = Report::new(Failure::PartlyDelivered, report.problems);
            }
            failed::write_report(locked.store, path, &report)?;
            path.to_owned()
        }
        Origin::Outbox(path) | Origin::Recovery(path) => move_file(locked, path, &Cause::Failed(report.clone()))?,
        Origin::Written | Origin::Renamed(_) => failed::save(locked, send.name, text, &report)?,
    };
    Err(RefusedSend { path, report, cause }.into())
}

/// Moves the refused draft at `path` to where nothing sends or reports it, and returns its new path.
fn set_aside(locked: &mut Locked, path: &Path, name: &OsStr) -> io::Result<PathBuf> {
    let kept = layout::refused_path(name);
    locked.store.rename(path, &kept, Overwrite::Yes)?;
    locked.index().refresh(path)?;
    locked.store.sync(layout::parent(&kept))?;
    locked.store.sync(layout::parent(path))?;
    Ok(kept)
}

/// Returns the result of the recent send that was named `draft` in the outbox, for a caller that tells its writer.
pub fn result_of_draft(mailbox: &Mailbox, draft: &OsStr, lock_wait: LockWait) -> Result<Option<Receipt>> {
    let locked = &mut mailbox.lock(lock_wait)?;
    let Some(stored_name) = stored_name_of(locked, draft)? else { return Ok(None) };
    match result_of(mailbox, &stored_name) {
        Err(Error::Refused(refusal))
            if refusal.cause == RefusalCause::Invalid && locked.store.exists(&refusal.path)? =>
        {
            let path = set_aside(locked, &refusal.path, draft)?;
            failed::remove_orphaned_report(locked.store, &refusal.path)?;
            Err(RefusedSend { path, ..refusal }.into())
        }
        result => result,
    }
}

/// Writes to `failed/` the failed sends that are held only in memory. Returns whether all are now on the disk.
pub(super) fn save_unsaved_failures(mailbox: &Mailbox) -> bool {
    if mailbox.send_log.unsaved.lock().is_empty() {
        return true;
    }
    let Ok(locked) = mailbox.lock(LockWait::Brief) else { return false };
    let mut unsaved = mailbox.send_log.unsaved.lock();
    unsaved.retain(|failure| save_failure_or_stub(&locked, failure).is_err());
    unsaved.is_empty()
}

fn save_failure_or_stub(locked: &Locked, UnsavedFailure { name, text, report, .. }: &UnsavedFailure) -> io::Result<()> {
    let usual = Folder::Failed.join(layout::truncated_name(name));
    let save = |text: &[u8]| failed::save(locked, name, text, report).is_ok();
    if locked.store.read(&usual)?.is_some_and(|saved| saved == *text) || save(text) || save(b"") {
        return Ok(());
    }
    // Fall back to empty files, which a full disk usually still accepts. An empty report means that there was no room.
    let path = if locked.store.exists(&usual)? { failed::timestamped_path(locked, &usual) } else { usual };
    locked.store.write(&layout::error_path(&path), b"")?;
    locked.store.write(&path, b"")?;
    locked.store.sync(Folder::Failed.path())
}

/// Cleans up `failed/` after a send is accepted: deletes earlier failed tries with the same name and text, and any
/// report of theirs whose file is gone.
pub(super) fn clear_earlier_failures(home: &Locked, submission: &Submission, receipt: &Receipt) {
    let stored = Folder::Failed.join(layout::file_name(&receipt.path));
    let mut earlier = vec![Folder::Failed.join(submission.name), stored.clone()];
    if let Origin::Retry(path) = submission.origin {
        earlier.push(path.to_owned());
    }
    // Skip this send's own failure file, which a partial delivery or a failed sync may have left in `failed/`.
    for path in earlier.into_iter().filter(|path| receipt.partial_failure.is_none() || *path != stored) {
        let clear = || -> io::Result<()> {
            let Some(report) = home.store.read_report(&path)? else { return Ok(()) };
            if report.failure.is_send_failure() && home.store.read(&path)?.is_some_and(|text| text == submission.text) {
                home.store.remove_file(&path)?;
            }
            failed::remove_orphaned_report(home.store, &path)
        };
        if let Err(error) = clear() {
            log::warn!("cannot remove the earlier failure {}: {error}", printable_path(&path));
        }
    }
}
