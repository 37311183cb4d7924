//! Handles writes to drafts. Each line is checked as it is written, and the draft is sent when its last writer closes.
//!
//! A step that finds a mailbox locked changes nothing, so that its call can be retried.

use std::sync::Arc;

use jiff::Timestamp;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::draft::{DraftBuffer, DraftStage, SharedDraft, StoredDraft};
use super::nodes::NodeKind;
use super::tree::Tree;
use super::{Backing, CallContext, Error, HandleId, Limit, NodeId, NotAllowed, Result, SetAttr};
use crate::handoff::{EarlyCheck, Verdict, name, starts_with_id_header};
use crate::queue::mailbox::failed;
use crate::queue::send::{self, arrive, receipts};
use crate::queue::{self, Author, Forbidden, LockWait, Origin, Receipt, RefusalCause, Submission};
use crate::service::Service;
use crate::store::layout;
use crate::sys::{Close, Opener, Thread};

/// The ledger's record of a handle whose draft has been submitted. `SentAt` has the send's `created_at`.
#[derive(Serialize, Deserialize)]
pub(super) enum SavedWriter {
    SentAt(Timestamp),
}

impl SavedWriter {
    /// Answers a `close` for the daemon that has died: it succeeds only if that daemon had sent the draft.
    pub fn flush(&self, backing: &Backing, lock_wait: LockWait) -> Result<()> {
        let Self::SentAt(at) = *self;
        receipts::result_of_send_at(&backing.mailbox, at, lock_wait)?.map(drop).ok_or(Error::Stale)
    }
}

/// One open file through which a draft is written. Several may share a draft.
pub(super) struct DraftWriter {
    pub draft: SharedDraft,
    handle: HandleId,
    node: NodeId,
    appends: bool,
    opener: Opener,
    state: WriterState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WriterState {
    Open,
    /// The writer has closed the file, but its `close` has not returned yet because a mailbox is locked.
    AwaitingVerdict,
    Closed,
}

impl DraftWriter {
    /// Opens a draft for writing. A truncating open starts a new send; any other open continues the text at that path.
    pub fn open(
        tree: &mut Tree,
        handle: HandleId,
        node: NodeId,
        flags: OFlags,
        permissions: u32,
        call: CallContext,
    ) -> Result<Self> {
        let path = tree.nodes.get(node)?.path.clone();
        let truncates = flags.contains(OFlags::TRUNC);
        let draft = match tree.drafts.get(&path) {
            Some(draft) if !truncates => draft,
            _ => {
                let empty = DraftBuffer::new(path, node.0, permissions, tree.backing.clock().file_time());
                start(&tree.backing, empty, truncates, call.lock_wait)?.into_shared()
            }
        };
        tree.nodes.get_mut(node)?.kind = NodeKind::Draft(Arc::downgrade(&draft));
        tree.drafts.insert(&draft);
        draft.lock().writers += 1;
        draft.lock().writer_dir = call.thread.working_dir();
        let appends = flags.contains(OFlags::APPEND);
        let opener = Opener::new(call.thread);
        Ok(Self { draft, handle, node, appends, opener, state: WriterState::Open })
    }

    /// Writes `data` into the draft. `room` is how many more bytes the mount's open drafts may hold.
    pub fn write(&mut self, tree: &mut Tree, offset: u64, data: &[u8], room: usize, by: Thread) -> Result<()> {
        self.opener.record_writer(by);
        tree.backing.ledger.remove(self.handle.0);
        let result = self.add_text(&tree.backing, offset, data, room);
        if matches!(result, Err(Error::DraftRefused(_))) {
            tree.drafts.remove(&self.draft);
        }
        result
    }

    fn add_text(&self, backing: &Backing, offset: u64, data: &[u8], room: usize) -> Result<()> {
        let draft = &mut *self.draft.lock();
        let len = draft.text.len();
        let limit = draft.size_limit(backing);
        let start = if self.appends { len } else { usize::try_from(offset).unwrap_or(usize::MAX) };
        let end = start.saturating_add(data.len());
        let has_room = end.min(limit).saturating_sub(len) <= room;
        let result = match draft.stage {
            DraftStage::Delivered(_) if start >= len && data.trim_ascii().is_empty() => return Ok(()),
            DraftStage::Delivered(_) => return Err(NotAllowed::AlreadySent(draft.path.clone()).into()),
            DraftStage::Refused { .. } => {
                if has_room {
                    draft.append_after_refusal(offset, data, limit);
                }
                return draft.check_not_refused();
            }
            DraftStage::Open if !has_room => abandon(backing, draft, Limit::Memory.into()),
            DraftStage::Open => {
                // Keep one byte past the size limit, so that validation sees that the draft is too large.
                draft.write_at(start, data, limit + 1);
                draft.modified = backing.clock().file_time();
                if end > limit {
                    refuse_as_too_large(backing, draft)
                } else if !draft.is_arrival && data.contains(&b'\n') {
                    validate_finished_lines(backing, draft)
                } else {
                    Ok(())
                }
            }
        };
        if let DraftStage::Refused { last_write, .. } = &mut draft.stage {
            *last_write = Some((offset, data.len()));
        }
        draft.update_mirror(&backing.mirrors);
        result
    }

    /// Handles a `close` of one descriptor. The opener's last `close` submits the draft, and fails if it is refused.
    pub fn flush(&mut self, tree: &mut Tree, call: CallContext) -> Result<()> {
        if self.state == WriterState::Open {
            let inodes = [self.node.0, self.draft.lock().inode];
            match self.opener.judge_close(call.thread, inodes) {
                Close::Last => self.close(),
                Close::ByKill => self.abandon(tree, Error::WriterKilled),
                Close::NotLast => {}
            }
        }
        if self.state == WriterState::AwaitingVerdict {
            self.finish(tree, call.lock_wait)?;
        }
        self.draft.lock().check_not_refused()
    }

    /// Handles FUSE's `release`, which comes once no process has the draft open. The kernel discards the result.
    pub fn release(&mut self, tree: &mut Tree, lock_wait: LockWait) -> Result<()> {
        self.close();
        self.finish(tree, lock_wait)
    }

    /// Fails the draft and saves its text in `failed/`, unless that text is in a file already.
    pub fn abandon(&self, tree: &mut Tree, cause: Error) {
        let mut draft = self.draft.lock();
        if draft.is_open() && draft.is_dirty {
            // Ignore the result: `abandon` always returns the error that was passed to it.
            let _ = abandon(&tree.backing, &mut draft, cause);
        }
        if !draft.is_open() {
            drop(draft);
            tree.drafts.remove(&self.draft);
        }
    }

    fn close(&mut self) {
        self.draft.lock().writers -= usize::from(self.state == WriterState::Open);
        self.state = WriterState::AwaitingVerdict;
    }

    /// Submits the draft, if this was its last writer.
    fn finish(&mut self, tree: &mut Tree, lock_wait: LockWait) -> Result<()> {
        // Record the send's time first, so that the next daemon could find out whether it took effect.
        let mut draft = self.draft.lock();
        if draft.writers == 0 && draft.is_open() && draft.is_dirty {
            let now = tree.backing.clock().now();
            draft.sent_at = Some(now);
            draft.update_mirror(&tree.backing.mirrors);
            tree.backing.ledger.set(self.handle.0, &SavedWriter::SentAt(now));
        }
        drop(draft);
        let result = finish_if_closed(tree, &self.draft, lock_wait);
        if !result.as_ref().is_err_and(|error| error.should_retry(lock_wait)) {
            self.state = WriterState::Closed;
        }
        result
    }
}

/// Sets a draft's attributes. Truncating to zero starts a new send, even if the draft has just been delivered.
pub(super) fn set_attr(
    tree: &mut Tree,
    node: NodeId,
    shared: &SharedDraft,
    writer: Option<&mut DraftWriter>,
    change: SetAttr,
) -> Result<()> {
    let mut draft = shared.lock();
    draft.permissions = change.permissions.map_or(draft.permissions, |mode| mode & 0o7777);
    draft.modified = change.modified.unwrap_or(draft.modified);
    let SetAttr { len: Some(len), handle, .. } = change else { return Ok(()) };
    let now = tree.backing.clock().file_time();
    let len = usize::try_from(len).ok().filter(|&len| len <= draft.size_limit(&tree.backing)).ok_or(Limit::Size)?;
    match draft.stage {
        DraftStage::Refused { .. } => return draft.check_not_refused(),
        DraftStage::Open if len > 0 || draft.writers <= 1 || handle.is_none() => {
            draft.resize(len);
            draft.modified = now;
            draft.update_mirror(&tree.backing.mirrors);
            return Ok(());
        }
        _ if len == draft.text.len() => return Ok(()),
        _ if len > 0 || draft.is_arrival => return Err(NotAllowed::AlreadySent(draft.path.clone()).into()),
        _ => {}
    }
    let empty = DraftBuffer::new(draft.path.clone(), draft.inode, draft.permissions, now);
    let fresh = DraftBuffer { writer_dir: draft.writer_dir.clone(), ..empty }.into_shared();
    if let Some(writer) = writer {
        draft.writers -= usize::from(writer.state == WriterState::Open);
        writer.draft = fresh.clone();
        writer.state = WriterState::Open;
        fresh.lock().writers = 1;
    }
    drop(draft);
    tree.nodes.get_mut(node)?.kind = NodeKind::Draft(Arc::downgrade(&fresh));
    tree.drafts.insert(&fresh);
    finish_if_closed(tree, &fresh, LockWait::LastTry)
}

/// Prepares a new draft. Unless the open truncates, the draft continues the unfinished text stored at its path.
fn start(backing: &Backing, mut draft: DraftBuffer, truncates: bool, lock_wait: LockWait) -> Result<DraftBuffer> {
    let stored = backing.stored_path(&draft.path)?;
    let Some(text) = backing.mailbox.store.read(&stored)? else { return Ok(draft) };
    let is_mail =
        !text.is_empty() && name::is_handoff(stored.as_os_str()) && (draft.is_arrival || starts_with_id_header(&text));
    // Let a truncating open rewrite existing mail where that only makes a duplicate, which changes nothing.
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

fn refuse_as_too_large(backing: &Backing, draft: &mut DraftBuffer) -> Result<()> {
    let limit = draft.size_limit(backing);
    if draft.text.len() > limit && !draft.is_arrival {
        let judged = submit(backing, draft, LockWait::Brief);
        if !draft.is_open() {
            return judged;
        }
    }
    draft.text.truncate(limit);
    abandon(backing, draft, Limit::Size.into())
}

/// Checks the draft's finished lines and fails the `write` on a bad one, since most programs ignore `close` errors.
fn validate_finished_lines(backing: &Backing, draft: &mut DraftBuffer) -> Result<()> {
    let Some(mut check) = draft.early_check.take() else { return Ok(()) };
    let submission = submission(draft, LockWait::Brief);
    let outcome = backing.serve(|service @ Service { swarm, mailbox, .. }| {
        if !swarm.with_rules(mailbox, submission.author, |rules| check.is_already_invalid(submission.text, rules)) {
            return None;
        }
        check = EarlyCheck::default();
        // Confirm with the full validation, which asks git again and may find the draft valid after all.
        let verdict @ Verdict::Invalid(_) = service.judge(&submission) else { return None };
        Some(service.send(verdict, &submission))
    });
    draft.early_check = Some(check);
    match outcome {
        // Let the write succeed if it is valid or the mailbox is locked. Writes cannot wait, so `close` refuses later.
        None | Some(Err(queue::Error::Locked(_))) => Ok(()),
        Some(outcome) => record_outcome(backing, draft, outcome.map(Some).map_err(Error::from)),
    }
}

/// Sends, stores or refuses a draft once its last writer has closed it.
fn finish_if_closed(tree: &mut Tree, shared: &SharedDraft, lock_wait: LockWait) -> Result<()> {
    let Tree { backing, drafts, .. } = tree;
    let mut draft = shared.lock();
    if draft.writers > 0 || matches!(draft.stage, DraftStage::Delivered(_)) {
        return Ok(());
    }
    let result = match (draft.is_dirty, draft.is_open()) {
        (false, _) => Ok(()),
        (true, false) => update_refused_draft(backing, &mut draft, lock_wait),
        (true, true) if draft.is_arrival => receive(backing, &mut draft, lock_wait),
        (true, true) => submit(backing, &mut draft, lock_wait),
    };
    if result.as_ref().is_err_and(|error| error.should_retry(lock_wait)) {
        return result;
    }
    draft.mark_clean();
    let lingers = matches!(&draft.stage, DraftStage::Delivered(Some(receipt)) if receipt.path != draft.path);
    drop(draft);
    if lingers {
        drafts.keep_visible_after_send(shared);
    } else {
        drafts.remove(shared);
    }
    result
}

fn submission(draft: &DraftBuffer, lock_wait: LockWait) -> Submission<'_> {
    let author = Author { dir: draft.writer_dir.as_deref(), ..Author::default() };
    Submission {
        author,
        created_at: draft.sent_at,
        ..Submission::new(layout::file_name(&draft.path), &draft.text, Origin::Written, lock_wait)
    }
}

fn receive(backing: &Backing, draft: &mut DraftBuffer, lock_wait: LockWait) -> Result<()> {
    let received = arrive::receive(&backing.queue.swarm(), &backing.mailbox, &draft.path, &draft.text, lock_wait);
    match received.map_err(Error::from) {
        // Do not mark an empty file as delivered: some tools create a file, close it, and only then write it.
        Ok(()) if draft.text.is_empty() => Ok(()),
        Ok(()) => record_outcome(backing, draft, Ok(None)),
        Err(error) if error.should_retry(lock_wait) => Err(error),
        // Refuse without saving a copy in `failed/`, because the recipient still has this mail.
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
                Err(error) if error.should_retry(lock_wait) => Err(error),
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

/// Fails a draft for an outside reason, such as an unmount or a memory limit, and saves its text in `failed/`.
fn abandon(backing: &Backing, draft: &mut DraftBuffer, cause: Error) -> Result<()> {
    send::abandon(&backing.mailbox, &submission(draft, LockWait::Brief), &cause);
    record_outcome(backing, draft, Err(cause))
}

/// Marks a draft as delivered or refused, and returns the refusal if there is one.
fn record_outcome(backing: &Backing, draft: &mut DraftBuffer, outcome: Result<Option<Receipt>>) -> Result<()> {
    // Keep the unfinished draft's file after a disk or lock error, since it may be the only copy of the text on disk.
    let keeps_unfinished = matches!(outcome, Err(Error::Queue(queue::Error::Disk(_) | queue::Error::Locked(_))));
    if !keeps_unfinished && let Some(unfinished) = draft.unfinished.take() {
        discard(backing, &unfinished);
    }
    draft.mark_clean();
    draft.stage = match outcome {
        Ok(receipt) => DraftStage::Delivered(receipt),
        Err(cause) => {
            let stored = match &cause {
                Error::Queue(queue::Error::Refused(refusal)) if refusal.cause == RefusalCause::Invalid => {
                    Some(StoredDraft { path: refusal.path.clone(), text: draft.text.clone() })
                }
                _ => None,
            };
            DraftStage::Refused { cause: Arc::new(cause), stored, last_write: None }
        }
    };
    draft.check_not_refused()
}

fn discard(backing: &Backing, StoredDraft { path, text }: &StoredDraft) {
    if let Err(error) = send::discard_unfinished(&backing.mailbox, path, text, LockWait::LastTry) {
        log::warn!("cannot remove the unfinished {}: {error}", path.display());
    }
}

/// Updates a refused draft and its report in `failed/` with the text that was written after the first bad line.
fn update_refused_draft(backing: &Backing, draft: &mut DraftBuffer, lock_wait: LockWait) -> Result<()> {
    if !matches!(&draft.stage, DraftStage::Refused { stored: Some(stored), .. } if stored.text != draft.text) {
        return Ok(());
    }
    if let Verdict::Invalid(report) = backing.serve(|service| service.judge(&submission(draft, lock_wait)))
        && let DraftStage::Refused { stored: Some(stored), .. } = &mut draft.stage
    {
        failed::update(&backing.mailbox, &stored.path, &stored.text, &draft.text, &report, lock_wait)?;
        stored.text.clone_from(&draft.text);
    }
    Ok(())
}
