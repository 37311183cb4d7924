//! The life of a draft: started, written, let go of, judged.
//!
//! A step that finds a mailbox locked changes nothing, so that its call can be made again.

use std::path::Path;
use std::sync::Arc;

use super::draft::{Draft, Drafts, Filed, SharedDraft, Stage};
use super::{Backing, Error, Limit, NotAllowed, Result};
use crate::handoff::{EarlyCheck, MAX_DRAFT_BYTES, Verdict, is_finished, name};
use crate::queue::mailbox::failed;
use crate::queue::send::{self, arrive};
use crate::queue::{self, Author, Forbidden, LockWait, Origin, Receipt, RefusalCause, Submission};
use crate::store::layout;

/// A new draft at `path`. Unless it truncates, it goes on from the unfinished one that is stored there.
pub(super) fn start(backing: &Backing, mut draft: Draft, truncates: bool, lock_wait: LockWait) -> Result<Draft> {
    let stored = backing.stored_path(&draft.path)?;
    let Some(text) = backing.mailbox.read(&stored)? else { return Ok(draft) };
    let is_mail = !text.is_empty() && name::is_handoff(stored.as_os_str()) && (draft.is_arrival || is_finished(&text));
    // A copy that is held already changes nothing.
    let may_repeat = truncates && (!draft.is_arrival || !backing.mailbox.roles().policy.we_deliver());
    match (is_mail, truncates) {
        (true, _) if may_repeat => {}
        (true, _) => return Err(Forbidden::ProtectedMail(draft.path).into()),
        _ if draft.is_arrival => {}
        (false, true) => send::discard_unfinished(&backing.mailbox, &stored, &text, lock_wait)?,
        (false, false) => {
            (draft.text, draft.is_dirty) = (text.clone(), false);
            draft.kept = Some(Filed { path: stored, text });
        }
    }
    Ok(draft)
}

pub(super) struct Write<'a> {
    pub offset: u64,
    pub data: &'a [u8],
    pub appends: bool,
    /// How many more bytes the mount's open drafts may hold.
    pub room: usize,
}

pub(super) fn write(backing: &Backing, draft: &mut Draft, Write { offset, data, appends, room }: Write) -> Result<()> {
    let (len, limit) = (draft.text.len(), draft.size_limit());
    let start = if appends { len } else { usize::try_from(offset).unwrap_or(usize::MAX) };
    let end = start.saturating_add(data.len());
    let has_room = end.min(limit).saturating_sub(len) <= room;
    let result = match draft.stage {
        Stage::Delivered(_) if start >= len && data.trim_ascii().is_empty() => return Ok(()),
        Stage::Delivered(_) => return Err(NotAllowed::AlreadySent(draft.path.clone()).into()),
        Stage::Refused { .. } => {
            if has_room {
                draft.put_refused(offset, data, limit);
            }
            return draft.refusal();
        }
        Stage::Open if !has_room => abandon(backing, draft, Limit::Memory.into()),
        Stage::Open => {
            // One byte past the limit is how the judge knows.
            draft.put(start, data, limit + 1);
            draft.modified = backing.clock().file_time();
            match end > limit {
                true => refuse_as_too_large(backing, draft),
                false if data.contains(&b'\n') => check_early(backing, draft),
                false => Ok(()),
            }
        }
    };
    if let Stage::Refused { last_write, .. } = &mut draft.stage {
        *last_write = Some((offset, data.len()));
    }
    result
}

fn refuse_as_too_large(backing: &Backing, draft: &mut Draft) -> Result<()> {
    if draft.text.len() > MAX_DRAFT_BYTES && !draft.is_arrival {
        let judged = judge(backing, draft, LockWait::Brief);
        if !draft.is_open() {
            return judged;
        }
    }
    draft.text.truncate(MAX_DRAFT_BYTES);
    abandon(backing, draft, Limit::Size.into())
}

/// Refuses the write that finishes a bad line, since most writers ignore an error from `close`.
fn check_early(backing: &Backing, draft: &mut Draft) -> Result<()> {
    let Some(mut check) = draft.early_check.take().filter(|_| !draft.is_arrival) else { return Ok(()) };
    let submission = submission(draft, LockWait::Brief);
    let outcome = backing.serve(|service| {
        if !service
            .swarm
            .with_rules(service.mailbox, submission.author, |rules| check.is_hopeless(submission.text, rules))
        {
            return None;
        }
        check = EarlyCheck::default();
        // Git may answer differently the second time.
        let verdict @ Verdict::Invalid(_) = service.judge(&submission) else { return None };
        Some(service.send(verdict, &submission))
    });
    draft.early_check = Some(check);
    match outcome {
        // A write cannot wait for a lock. The close will refuse the draft.
        None | Some(Err(queue::Error::Locked(_))) => Ok(()),
        Some(outcome) => conclude(backing, draft, outcome.map(Some).map_err(Error::from)),
    }
}

/// Acts on a draft, if nobody is writing it any more.
pub(super) fn settle(backing: &Backing, drafts: &mut Drafts, shared: &SharedDraft, lock_wait: LockWait) -> Result<()> {
    let mut draft = shared.lock();
    if draft.writers > 0 || matches!(draft.stage, Stage::Delivered(_)) {
        return Ok(());
    }
    let result = match (draft.is_dirty, draft.is_open()) {
        (false, _) => Ok(()),
        (true, false) => amend_refused(backing, &mut draft, lock_wait),
        (true, true) if draft.is_arrival => receive(backing, &mut draft, lock_wait),
        (true, true) => judge(backing, &mut draft, lock_wait),
    };
    if result.as_ref().is_err_and(|error| must_wait(error, lock_wait)) {
        return result;
    }
    draft.is_dirty = false;
    let lingers = matches!(&draft.stage, Stage::Delivered(Some(receipt)) if receipt.path != draft.path);
    drop(draft);
    if lingers {
        drafts.let_linger(shared)
    } else {
        drafts.unname(shared)
    }
    result
}

/// Whether a call that has failed in this way is to be made again.
pub(super) fn must_wait(error: &Error, lock_wait: LockWait) -> bool {
    matches!((error, lock_wait), (Error::Later(_), _) | (Error::Queue(queue::Error::Locked(_)), LockWait::Brief))
}

fn submission(draft: &Draft, lock_wait: LockWait) -> Submission<'_> {
    let author = Author { dir: draft.writer_dir.as_deref(), ..Author::default() };
    Submission { author, ..Submission::new(layout::file_name(&draft.path), &draft.text, Origin::Written, lock_wait) }
}

fn receive(backing: &Backing, draft: &mut Draft, lock_wait: LockWait) -> Result<()> {
    let received = arrive::receive(&backing.queue.swarm(), &backing.mailbox, &draft.path, &draft.text, lock_wait);
    match received.map_err(Error::from) {
        // Some tools create a file, close it, and only then write it.
        Ok(()) if draft.text.is_empty() => Ok(()),
        Ok(()) => conclude(backing, draft, Ok(None)),
        Err(error) if must_wait(&error, lock_wait) => Err(error),
        // Its recipient still has it, so there is nothing to keep.
        Err(error @ Error::Queue(queue::Error::Forbidden(Forbidden::HeldElsewhere(_)))) => {
            conclude(backing, draft, Err(error))
        }
        Err(error) => abandon(backing, draft, error),
    }
}

fn judge(backing: &Backing, draft: &mut Draft, lock_wait: LockWait) -> Result<()> {
    let submission = submission(draft, lock_wait);
    let (report, result) = match backing.serve(|service| service.judge(&submission)) {
        Verdict::Empty(report) => (report, Ok(())),
        Verdict::Unfinished(report) => (report, Err(Error::Unfinished)),
        verdict => {
            return match backing.serve(|service| service.send(verdict, &submission)).map_err(Error::from) {
                Err(error) if must_wait(&error, lock_wait) => Err(error),
                outcome => conclude(backing, draft, outcome.map(Some)),
            };
        }
    };
    let path = send::keep_unfinished(&backing.mailbox, &submission, &report)?;
    let earlier = draft.kept.replace(Filed { path: path.clone(), text: draft.text.clone() });
    earlier.filter(|earlier| earlier.path != path).inspect(|earlier| discard(backing, earlier));
    result
}

/// Gives up on a draft for a reason that is not in its text, and keeps the text in `failed/`.
pub(super) fn abandon(backing: &Backing, draft: &mut Draft, cause: Error) -> Result<()> {
    send::abandon(&backing.mailbox, &submission(draft, LockWait::Brief), &cause);
    conclude(backing, draft, Err(cause))
}

fn conclude(backing: &Backing, draft: &mut Draft, outcome: Result<Option<Receipt>>) -> Result<()> {
    // After trouble with the disk, the earlier text may be all that is stored of it.
    if !matches!(outcome, Err(Error::Queue(queue::Error::Disk(_) | queue::Error::Locked(_)))) {
        draft.kept.take().inspect(|kept| discard(backing, kept));
    }
    draft.is_dirty = false;
    draft.stage = match outcome {
        Ok(receipt) => Stage::Delivered(receipt),
        Err(cause) => {
            let filed = invalid_at(&cause).map(|path| Filed { path: path.to_owned(), text: draft.text.clone() });
            Stage::Refused { cause: Arc::new(cause), filed, last_write: None }
        }
    };
    draft.refusal()
}

fn invalid_at(error: &Error) -> Option<&Path> {
    match error {
        Error::Queue(queue::Error::Refused(refusal)) if refusal.cause == RefusalCause::Invalid => Some(&refusal.path),
        _ => None,
    }
}

fn discard(backing: &Backing, Filed { path, text }: &Filed) {
    if let Err(error) = send::discard_unfinished(&backing.mailbox, path, text, LockWait::LastTry) {
        log::warn!("cannot remove the unfinished {}: {error}", path.display());
    }
}

/// A line-by-line writer is refused at its first bad line. Its report should cover all of its text.
fn amend_refused(backing: &Backing, draft: &mut Draft, lock_wait: LockWait) -> Result<()> {
    if !matches!(&draft.stage, Stage::Refused { filed: Some(filed), .. } if filed.text != draft.text) {
        return Ok(());
    }
    if let Verdict::Invalid(report) = backing.serve(|service| service.judge(&submission(draft, lock_wait)))
        && let Stage::Refused { filed: Some(filed), .. } = &mut draft.stage
    {
        failed::amend(&backing.mailbox, &filed.path, &filed.text, &draft.text, &report, lock_wait)?;
        filed.text.clone_from(&draft.text);
    }
    Ok(())
}
