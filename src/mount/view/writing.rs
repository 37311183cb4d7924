//! The steps in a draft's life: start, write, close and judge.
//!
//! A step that finds a mailbox locked changes nothing, so that its call can be retried.

use std::path::Path;
use std::sync::Arc;

use super::draft::{DraftBuffer, Drafts, SharedDraft, Stage, StoredDraft};
use super::{Backing, Error, Limit, NotAllowed, Result};
use crate::handoff::{EarlyCheck, MAX_DRAFT_BYTES, Verdict, is_finished, name};
use crate::queue::mailbox::failed;
use crate::queue::send::{self, arrive};
use crate::queue::{self, Author, Forbidden, LockWait, Origin, Receipt, RefusalCause, Submission};
use crate::service::Service;
use crate::store::layout;

/// Prepares a new draft. Unless the open truncates, the draft continues the unfinished text stored at its path.
pub(super) fn start(
    backing: &Backing,
    mut draft: DraftBuffer,
    truncates: bool,
    lock_wait: LockWait,
) -> Result<DraftBuffer> {
    let stored = backing.stored_path(&draft.path)?;
    let Some(text) = backing.mailbox.read(&stored)? else { return Ok(draft) };
    let is_mail = !text.is_empty() && name::is_handoff(stored.as_os_str()) && (draft.is_arrival || is_finished(&text));
    // Writing the same mail again is allowed, since a duplicate copy changes nothing.
    let allows_duplicate = truncates && (!draft.is_arrival || !backing.mailbox.roles().policy.we_deliver());
    match (is_mail, truncates) {
        (true, _) if allows_duplicate => {}
        (true, _) => return Err(Forbidden::ProtectedMail(draft.path).into()),
        _ if draft.is_arrival => {}
        (false, true) => send::discard_unfinished(&backing.mailbox, &stored, &text, lock_wait)?,
        (false, false) => {
            draft.text = text.clone();
            draft.is_dirty = false;
            draft.unfinished = Some(StoredDraft { path: stored, text });
        }
    }
    Ok(draft)
}

/// Writes `data` into a draft. `room` is how many more bytes the mount's open drafts may hold.
pub(super) fn write(
    backing: &Backing,
    draft: &mut DraftBuffer,
    offset: u64,
    data: &[u8],
    appends: bool,
    room: usize,
) -> Result<()> {
    let len = draft.text.len();
    let limit = draft.size_limit();
    let start = if appends { len } else { usize::try_from(offset).unwrap_or(usize::MAX) };
    let end = start.saturating_add(data.len());
    let has_room = end.min(limit).saturating_sub(len) <= room;
    let result = match draft.stage {
        Stage::Delivered(_) if start >= len && data.trim_ascii().is_empty() => return Ok(()),
        Stage::Delivered(_) => return Err(NotAllowed::AlreadySent(draft.path.clone()).into()),
        Stage::Refused { .. } => {
            if has_room {
                draft.append_after_refusal(offset, data, limit);
            }
            return draft.check_not_refused();
        }
        Stage::Open if !has_room => abandon(backing, draft, Limit::Memory.into()),
        Stage::Open => {
            // Keep one byte past the limit, so that the judge sees that the draft is too large.
            draft.write_at(start, data, limit + 1);
            draft.modified = backing.clock().file_time();
            if end > limit {
                refuse_as_too_large(backing, draft)
            } else if !draft.is_arrival && data.contains(&b'\n') {
                check_early(backing, draft)
            } else {
                Ok(())
            }
        }
    };
    if let Stage::Refused { last_write, .. } = &mut draft.stage {
        *last_write = Some((offset, data.len()));
    }
    result
}

fn refuse_as_too_large(backing: &Backing, draft: &mut DraftBuffer) -> Result<()> {
    if draft.text.len() > MAX_DRAFT_BYTES && !draft.is_arrival {
        let judged = submit(backing, draft, LockWait::Brief);
        if !draft.is_open() {
            return judged;
        }
    }
    draft.text.truncate(MAX_DRAFT_BYTES);
    abandon(backing, draft, Limit::Size.into())
}

/// Refuses the write that finishes a bad line, since most writers ignore an error from `close`.
fn check_early(backing: &Backing, draft: &mut DraftBuffer) -> Result<()> {
    let Some(mut check) = draft.early_check.take() else { return Ok(()) };
    let submission = submission(draft, LockWait::Brief);
    let outcome = backing.serve(|service @ Service { swarm, mailbox, .. }| {
        if !swarm.with_rules(mailbox, submission.author, |rules| check.is_hopeless(submission.text, rules)) {
            return None;
        }
        check = EarlyCheck::default();
        // The full check asks git again, and may find the draft valid after all.
        let verdict @ Verdict::Invalid(_) = service.judge(&submission) else { return None };
        Some(service.send(verdict, &submission))
    });
    draft.early_check = Some(check);
    match outcome {
        // A write cannot wait for a lock. The close will refuse the draft.
        None | Some(Err(queue::Error::Locked(_))) => Ok(()),
        Some(outcome) => record_outcome(backing, draft, outcome.map(Some).map_err(Error::from)),
    }
}

/// Sends, stores or refuses a draft once its last writer has closed it.
pub(super) fn finish_if_closed(
    backing: &Backing,
    drafts: &mut Drafts,
    shared: &SharedDraft,
    lock_wait: LockWait,
) -> Result<()> {
    let mut draft = shared.lock();
    if draft.writers > 0 || matches!(draft.stage, Stage::Delivered(_)) {
        return Ok(());
    }
    let result = match (draft.is_dirty, draft.is_open()) {
        (false, _) => Ok(()),
        (true, false) => amend_refused(backing, &mut draft, lock_wait),
        (true, true) if draft.is_arrival => receive(backing, &mut draft, lock_wait),
        (true, true) => submit(backing, &mut draft, lock_wait),
    };
    if result.as_ref().is_err_and(|error| must_wait(error, lock_wait)) {
        return result;
    }
    draft.is_dirty = false;
    let lingers = matches!(&draft.stage, Stage::Delivered(Some(receipt)) if receipt.path != draft.path);
    drop(draft);
    if lingers {
        drafts.keep_lingering(shared);
    } else {
        drafts.remove(shared);
    }
    result
}

/// Whether a call that failed with `error` should be parked and retried.
pub(super) fn must_wait(error: &Error, lock_wait: LockWait) -> bool {
    matches!((error, lock_wait), (Error::Later(_), _) | (Error::Queue(queue::Error::Locked(_)), LockWait::Brief))
}

fn submission(draft: &DraftBuffer, lock_wait: LockWait) -> Submission<'_> {
    let author = Author { dir: draft.writer_dir.as_deref(), ..Author::default() };
    Submission { author, ..Submission::new(layout::file_name(&draft.path), &draft.text, Origin::Written, lock_wait) }
}

fn receive(backing: &Backing, draft: &mut DraftBuffer, lock_wait: LockWait) -> Result<()> {
    let received = arrive::receive(&backing.queue.swarm(), &backing.mailbox, &draft.path, &draft.text, lock_wait);
    match received.map_err(Error::from) {
        // Some tools create a file, close it, and only then write it.
        Ok(()) if draft.text.is_empty() => Ok(()),
        Ok(()) => record_outcome(backing, draft, Ok(None)),
        Err(error) if must_wait(&error, lock_wait) => Err(error),
        // The recipient still has this mail, so no copy needs to be kept in `failed/`.
        Err(error @ Error::Queue(queue::Error::Forbidden(Forbidden::HeldElsewhere(_)))) => {
            record_outcome(backing, draft, Err(error))
        }
        Err(error) => abandon(backing, draft, error),
    }
}

/// Sends or refuses a draft. A draft that is empty or lacks a header is stored as unfinished instead.
fn submit(backing: &Backing, draft: &mut DraftBuffer, lock_wait: LockWait) -> Result<()> {
    let submission = submission(draft, lock_wait);
    let (report, result) = match backing.serve(|service| service.judge(&submission)) {
        Verdict::Empty(report) => (report, Ok(())),
        Verdict::Unfinished(report) => (report, Err(Error::Unfinished)),
        verdict => {
            return match backing.serve(|service| service.send(verdict, &submission)).map_err(Error::from) {
                Err(error) if must_wait(&error, lock_wait) => Err(error),
                outcome => record_outcome(backing, draft, outcome.map(Some)),
            };
        }
    };
    let path = send::keep_unfinished(&backing.mailbox, &submission, &report)?;
    if let Some(earlier) = draft.unfinished.replace(StoredDraft { path: path.clone(), text: draft.text.clone() })
        && earlier.path != path
    {
        discard(backing, &earlier);
    }
    result
}

/// Gives up on a draft for a reason that is not in its text, and keeps the text in `failed/`.
pub(super) fn abandon(backing: &Backing, draft: &mut DraftBuffer, cause: Error) -> Result<()> {
    send::abandon(&backing.mailbox, &submission(draft, LockWait::Brief), &cause);
    record_outcome(backing, draft, Err(cause))
}

/// Marks a draft as delivered or refused, and returns the refusal if there is one.
fn record_outcome(backing: &Backing, draft: &mut DraftBuffer, outcome: Result<Option<Receipt>>) -> Result<()> {
    // After a disk or lock error, the unfinished copy may be the only stored text, so it is kept.
    let keeps_unfinished = matches!(outcome, Err(Error::Queue(queue::Error::Disk(_) | queue::Error::Locked(_))));
    if !keeps_unfinished && let Some(unfinished) = draft.unfinished.take() {
        discard(backing, &unfinished);
    }
    draft.is_dirty = false;
    draft.stage = match outcome {
        Ok(receipt) => Stage::Delivered(receipt),
        Err(cause) => {
            let stored =
                invalid_draft_path(&cause).map(|path| StoredDraft { path: path.to_owned(), text: draft.text.clone() });
            Stage::Refused { cause: Arc::new(cause), stored, last_write: None }
        }
    };
    draft.check_not_refused()
}

/// Returns where in `failed/` a draft is stored, if `error` refused it as invalid.
fn invalid_draft_path(error: &Error) -> Option<&Path> {
    match error {
        Error::Queue(queue::Error::Refused(refusal)) if refusal.cause == RefusalCause::Invalid => Some(&refusal.path),
        _ => None,
    }
}

fn discard(backing: &Backing, StoredDraft { path, text }: &StoredDraft) {
    if let Err(error) = send::discard_unfinished(&backing.mailbox, path, text, LockWait::LastTry) {
        log::warn!("cannot remove the unfinished {}: {error}", path.display());
    }
}

/// Updates a refused draft and its report in `failed/` with the text that was written after the first bad line.
fn amend_refused(backing: &Backing, draft: &mut DraftBuffer, lock_wait: LockWait) -> Result<()> {
    if !matches!(&draft.stage, Stage::Refused { stored: Some(stored), .. } if stored.text != draft.text) {
        return Ok(());
    }
    if let Verdict::Invalid(report) = backing.serve(|service| service.judge(&submission(draft, lock_wait)))
        && let Stage::Refused { stored: Some(stored), .. } = &mut draft.stage
    {
        failed::amend(&backing.mailbox, &stored.path, &stored.text, &draft.text, &report, lock_wait)?;
        stored.text.clone_from(&draft.text);
    }
    Ok(())
}
