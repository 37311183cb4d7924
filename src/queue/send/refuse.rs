//! Filing a send that will not go out.

use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;

use super::receipts;
use super::submission::{Origin, Receipt, Submission};
use crate::handoff::{Failure, MAX_DRAFT_BYTES, Report};
use crate::queue::mailbox::send_log::Unfiled;
use crate::queue::mailbox::transition::{Cause, Mail, transition};
use crate::queue::mailbox::{Error, LockWait, Locked, Mailbox, Refusal, RefusalCause, Result, failed};
use crate::store::{Folder, layout};
use crate::sys::text::printable_path;

/// Fails if the submission's file has been sent or rewritten since it was read, outside the lock.
pub(in crate::queue) fn check_unchanged(locked: &Locked, submission: &Submission) -> Result<()> {
    match submission.origin.file() {
        Some(file) if locked.store.read(file)?.is_none_or(|text| text != submission.text) => {
            Err(Error::Vanished(file.to_owned()))
        }
        _ => Ok(()),
    }
}

/// Puts the text and the report in `failed/`. Returns the refusal, or whatever kept it from being filed.
pub(in crate::queue) fn refuse(
    locked: &mut Locked,
    submission: &Submission,
    mut report: Report,
    cause: RefusalCause,
) -> Error {
    match file(locked, submission, &mut report, cause) {
        Ok(path) => Refusal { path, report, cause }.into(),
        Err(error) => error,
    }
}

fn file(locked: &mut Locked, submission: &Submission, report: &mut Report, cause: RefusalCause) -> Result<PathBuf> {
    check_unchanged(locked, submission)?;
    receipts::note(locked, submission, layout::fitted(submission.name))?;
    match submission.origin {
        Origin::Retry(path) => {
            // Those who got it at the first try still have it.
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
            let cut = submission.text.get(..MAX_DRAFT_BYTES).filter(|_| cause == RefusalCause::TooLarge);
            Ok(failed::file_text(locked, submission.name, cut.unwrap_or(submission.text), report)?)
        }
    }
}

/// Leaves a trace of a send that failed for a reason outside its text, since shells ignore an error from `close`.
/// What the disk will not take now is remembered, and `file_remembered` tries it again.
pub(in crate::queue) fn leave_trace(mailbox: &Mailbox, name: &OsStr, text: &[u8], report: Report) {
    let text = text.get(..MAX_DRAFT_BYTES).unwrap_or(text).to_vec();
    let since = mailbox.clock().file_time();
    mailbox.sends.lock().add_unfiled(Unfiled { name: name.to_owned(), text, report, since });
    if !file_remembered(mailbox) {
        mailbox.request_recovery();
    }
    mailbox.announce_change();
}

/// Files the failures that are only in memory. Returns whether none is left there.
pub fn file_remembered(mailbox: &Mailbox) -> bool {
    if mailbox.sends.lock().unfiled.is_empty() {
        return true;
    }
    let Ok(mut locked) = mailbox.lock(LockWait::Brief) else { return false };
    let mut sends = mailbox.sends.lock();
    sends.unfiled.retain(|unfiled| file_as_much_as_fits(&mut locked, unfiled).is_err());
    sends.unfiled.is_empty()
}

fn file_as_much_as_fits(locked: &mut Locked, Unfiled { name, text, report, .. }: &Unfiled) -> io::Result<()> {
    let is_filed = locked.store.read(&Folder::Failed.join(layout::fitted(name)))?.is_some_and(|filed| filed == *text);
    if is_filed
        || failed::file_text(locked, name, text, report).is_ok()
        || failed::file_text(locked, name, b"", report).is_ok()
    {
        return Ok(());
    }
    // A full disk usually still takes empty files, and an empty `.error` has a meaning of its own.
    let usual = Folder::Failed.join(layout::fitted(name));
    let path = if locked.store.exists(&usual)? { failed::with_time_in_front(locked, &usual) } else { usual };
    locked.store.write(&layout::error_path(&path), b"")?;
    locked.store.write(&path, b"")?;
    locked.store.sync(Folder::Failed.path())
}

/// Removes from `failed/` what this send has made good: the same text under the same name, and the
/// `.error` of a file that has been taken out of there.
pub(in crate::queue) fn clear_earlier_failures(home: &Locked, submission: &Submission, receipt: &Receipt) {
    let mut earlier: Vec<PathBuf> =
        [submission.name, layout::file_name(&receipt.path)].map(|name| Folder::Failed.join(name)).into();
    if let Origin::Retry(path) = submission.origin {
        earlier.push(path.to_owned());
    }
    // The send's own failure may be there even if the receipt does not say so, after a sync that failed.
    let own_failure = receipt.lacking.as_ref().map(|_| Folder::Failed.join(layout::file_name(&receipt.path)));
    for path in earlier.into_iter().filter(|path| Some(path) != own_failure.as_ref()) {
        let clear = || -> io::Result<()> {
            let Some(report) = home.store.report_on(&path)? else { return Ok(()) };
            if report.failure.is_of_a_send() && home.store.read(&path)?.is_some_and(|text| text == submission.text) {
                home.store.remove_file(&path)?;
            }
            failed::drop_error_if_orphaned(home.store, &path)
        };
        if let Err(error) = clear() {
            log::warn!("cannot remove the earlier failure {}: {error}", printable_path(&path));
        }
    }
}
