//! Failed sends: saving each in `failed/` with its report, and removing it when a later send succeeds.

use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;

use super::receipts;
use super::submission::{Origin, Receipt, Submission};
use crate::handoff::{Failure, MAX_DRAFT_BYTES, Report};
use crate::queue::mailbox::send_log::UnsavedFailure;
use crate::queue::mailbox::transition::{Cause, Mail, transition};
use crate::queue::mailbox::{Error, LockWait, Locked, Mailbox, Refusal, RefusalCause, Result, failed};
use crate::store::{Folder, layout};
use crate::sys::text::printable_path;

/// Fails if the submission's file has been sent or rewritten since it was read, which was outside the lock.
pub(super) fn check_unchanged(locked: &Locked, submission: &Submission) -> Result<()> {
    match submission.origin.file() {
        Some(file) if locked.store.read(file)?.is_none_or(|text| text != submission.text) => {
            Err(Error::Vanished(file.to_owned()))
        }
        _ => Ok(()),
    }
}

/// Saves the text and the report in `failed/`. Returns the refusal, or the error that prevented saving it.
pub(super) fn refuse(locked: &mut Locked, send: &Submission, mut report: Report, cause: RefusalCause) -> Error {
    match save_refused(locked, send, &mut report, cause) {
        Ok(path) => Refusal { path, report, cause }.into(),
        Err(error) => error,
    }
}

fn save_refused(locked: &mut Locked, send: &Submission, report: &mut Report, cause: RefusalCause) -> Result<PathBuf> {
    check_unchanged(locked, send)?;
    receipts::record_name(locked, send, layout::fitted(send.name))?;
    match send.origin {
        Origin::Retry(path) => {
            // Recipients who got the first try still have their copies.
            if locked.store.report_on(path)?.is_some_and(|earlier| earlier.failure == Failure::PartlyDelivered) {
                *report = Report::new(Failure::PartlyDelivered, report.problems.clone());
            }
            failed::explain(locked.store, path, report)?;
            Ok(path.to_owned())
        }
        Origin::Outbox(path) | Origin::Recovery(path) => {
            transition(locked, Mail::File(path), Folder::Failed.path(), &Cause::Failed(report.clone()))
        }
        Origin::Written | Origin::Renamed(_) => {
            let limit = if cause == RefusalCause::TooLarge { MAX_DRAFT_BYTES } else { usize::MAX };
            Ok(failed::save(locked, send.name, send.text.get(..limit).unwrap_or(send.text), report)?)
        }
    }
}

/// Saves a send that failed for a reason outside its text, since shells ignore an error from `close`.
/// If the disk will not take it now, it stays in memory until `save_unsaved_failures` succeeds.
pub(super) fn save_failure(mailbox: &Mailbox, name: &OsStr, text: &[u8], report: Report) {
    let text = text.get(..MAX_DRAFT_BYTES).unwrap_or(text).to_vec();
    let since = mailbox.clock().file_time();
    mailbox.send_log.add_unsaved(UnsavedFailure { name: name.to_owned(), text, report, since });
    if !save_unsaved_failures(mailbox) {
        mailbox.request_recovery();
    }
    mailbox.announce_change();
}

/// Saves the failures that are only in memory. Returns whether all are now on the disk.
pub(super) fn save_unsaved_failures(mailbox: &Mailbox) -> bool {
    if mailbox.send_log.with_unsaved(|unsaved| unsaved.is_empty()) {
        return true;
    }
    let Ok(locked) = mailbox.lock(LockWait::Brief) else { return false };
    mailbox.send_log.with_unsaved(|unsaved| {
        unsaved.retain(|failure| save_what_fits(&locked, failure).is_err());
        unsaved.is_empty()
    })
}

fn save_what_fits(locked: &Locked, UnsavedFailure { name, text, report, .. }: &UnsavedFailure) -> io::Result<()> {
    let usual = Folder::Failed.join(layout::fitted(name));
    let save = |text: &[u8]| failed::save(locked, name, text, report).is_ok();
    if locked.store.read(&usual)?.is_some_and(|saved| saved == *text) || save(text) || save(b"") {
        return Ok(());
    }
    // A full disk usually still takes empty files, and an empty report says that there was no room.
    let path = if locked.store.exists(&usual)? { failed::timestamped_path(locked, &usual) } else { usual };
    locked.store.write(&layout::error_path(&path), b"")?;
    locked.store.write(&path, b"")?;
    locked.store.sync(Folder::Failed.path())
}

/// Removes from `failed/` what this send makes obsolete: the same text under the same name, and the report of a file
/// that has left.
pub(super) fn clear_earlier_failures(home: &Locked, submission: &Submission, receipt: &Receipt) {
    let stored = Folder::Failed.join(layout::file_name(&receipt.path));
    let mut earlier = vec![Folder::Failed.join(submission.name), stored.clone()];
    if let Origin::Retry(path) = submission.origin {
        earlier.push(path.to_owned());
    }
    // After a failed sync, the send's own failure may be in `failed/` even if the receipt's path is elsewhere.
    for path in earlier.into_iter().filter(|path| receipt.lacking.is_none() || *path != stored) {
        let clear = || -> io::Result<()> {
            let Some(report) = home.store.report_on(&path)? else { return Ok(()) };
            if report.failure.is_of_a_send() && home.store.read(&path)?.is_some_and(|text| text == submission.text) {
                home.store.remove_file(&path)?;
            }
            failed::remove_orphaned_report(home.store, &path)
        };
        if let Err(error) = clear() {
            log::warn!("cannot remove the earlier failure {}: {error}", printable_path(&path));
        }
    }
}
