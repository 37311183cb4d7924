//! Filing a send that will not go out.

use std::path::PathBuf;

use super::receipts;
use super::submission::{Origin, Submission};
use crate::handoff::{Failure, MAX_DRAFT_BYTES, Report};
use crate::queue::mailbox::transition::{Cause, Mail, transition};
use crate::queue::mailbox::{Error, Locked, Refusal, RefusalCause, Result, failed};
use crate::store::{Folder, layout};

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
