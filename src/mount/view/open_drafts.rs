//! The handles that are open for writing drafts. A draft is judged when its last writer closes it.

use std::collections::HashMap;
use std::sync::Arc;

use rustix::fs::OFlags;

use super::draft::{DraftBuffer, SharedDraft, Stage};
use super::nodes::NodeKind;
use super::tree::Tree;
use super::writing::{self, must_wait};
use super::{CallContext, Error, HandleId, Limit, NodeId, NotAllowed, Result};
use crate::queue::LockWait;
use crate::sys::Opener;

const MAX_OPEN_DRAFTS: usize = 256;
const MAX_OPEN_DRAFT_BYTES: usize = 64 << 20;

struct DraftWriter {
    draft: SharedDraft,
    node: NodeId,
    appends: bool,
    opener: Opener,
    state: WriterState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WriterState {
    Open,
    /// The opener has closed the file, and that close is waiting for a locked mailbox.
    AwaitingVerdict,
    Closed,
}

impl DraftWriter {
    fn close(&mut self) {
        self.draft.lock().writers -= usize::from(self.state == WriterState::Open);
        self.state = WriterState::AwaitingVerdict;
    }

    fn finish_if_closed(&mut self, tree: &mut Tree, lock_wait: LockWait) -> Result<()> {
        let result = writing::finish_if_closed(&tree.backing, &mut tree.drafts, &self.draft, lock_wait);
        if !result.as_ref().is_err_and(|error| must_wait(error, lock_wait)) {
            self.state = WriterState::Closed;
        }
        result
    }
}

#[derive(Default)]
pub(super) struct OpenDrafts(HashMap<HandleId, DraftWriter>);

impl OpenDrafts {
    pub fn draft_of(&self, handle: HandleId) -> Option<&SharedDraft> {
        self.0.get(&handle).map(|writer| &writer.draft)
    }

    /// Opens a draft for writing. A truncating open starts a new send; any other open continues the text at that path.
    pub fn open(
        &mut self,
        tree: &mut Tree,
        handle: HandleId,
        node: NodeId,
        flags: OFlags,
        permissions: u32,
        context: CallContext,
    ) -> Result<()> {
        if self.0.len() >= MAX_OPEN_DRAFTS {
            return Err(Limit::Drafts.into());
        }
        let path = tree.nodes.get(node)?.path.clone();
        let truncates = flags.contains(OFlags::TRUNC);
        let draft = match tree.drafts.at(&path) {
            Some(draft) if !truncates => draft,
            _ => {
                let empty = DraftBuffer::new(path, node.0, permissions, tree.backing.clock().file_time());
                writing::start(&tree.backing, empty, truncates, context.lock_wait)?.into_shared()
            }
        };
        tree.nodes.get_mut(node)?.kind = NodeKind::Draft(Arc::downgrade(&draft));
        tree.drafts.insert(&draft);
        draft.lock().writers += 1;
        draft.lock().writer_dir = context.thread.working_dir();
        let appends = flags.contains(OFlags::APPEND);
        let opener = Opener::new(context.thread);
        self.0.insert(handle, DraftWriter { draft, node, appends, opener, state: WriterState::Open });
        Ok(())
    }

    pub fn write(&self, tree: &mut Tree, handle: HandleId, offset: u64, data: &[u8]) -> Result<()> {
        let writer = self.0.get(&handle).ok_or(Error::BadHandle)?;
        let in_memory: usize = self.0.values().map(|writer| writer.draft.lock().text.len()).sum();
        let room = MAX_OPEN_DRAFT_BYTES.saturating_sub(in_memory);
        let result = writing::write(&tree.backing, &mut writer.draft.lock(), offset, data, writer.appends, room);
        if matches!(result, Err(Error::DraftRefused(_))) {
            tree.drafts.remove(&writer.draft);
        }
        result
    }

    /// Truncates or extends a draft. Truncating to zero starts a new send, even if the draft has just been delivered.
    pub fn resize(
        &mut self,
        tree: &mut Tree,
        node: NodeId,
        shared: &SharedDraft,
        len: u64,
        handle: Option<HandleId>,
    ) -> Result<()> {
        let mut draft = shared.lock();
        let now = tree.backing.clock().file_time();
        let len = usize::try_from(len).ok().filter(|&len| len <= draft.size_limit()).ok_or(Limit::Size)?;
        match draft.stage {
            Stage::Refused { .. } => return draft.check_not_refused(),
            Stage::Open if len > 0 || draft.writers <= 1 || handle.is_none() => {
                draft.resize(len);
                draft.modified = now;
                return Ok(());
            }
            _ if len == draft.text.len() => return Ok(()),
            _ if len > 0 || draft.is_arrival => return Err(NotAllowed::AlreadySent(draft.path.clone()).into()),
            _ => {}
        }
        let empty = DraftBuffer::new(draft.path.clone(), draft.inode, draft.permissions, now);
        let fresh = DraftBuffer { writer_dir: draft.writer_dir.clone(), ..empty }.into_shared();
        if let Some(writer) = handle.and_then(|handle| self.0.get_mut(&handle)) {
            draft.writers -= usize::from(writer.state == WriterState::Open);
            writer.draft = fresh.clone();
            writer.state = WriterState::Open;
            fresh.lock().writers = 1;
        }
        drop(draft);
        tree.nodes.get_mut(node)?.kind = NodeKind::Draft(Arc::downgrade(&fresh));
        tree.drafts.insert(&fresh);
        writing::finish_if_closed(&tree.backing, &mut tree.drafts, &fresh, LockWait::LastTry)
    }

    /// Handles one `close`, of which a handle may get many. The close of the opener's last descriptor gets the verdict.
    pub fn flush(&mut self, tree: &mut Tree, handle: HandleId, context: CallContext) -> Result<()> {
        let Some(writer) = self.0.get_mut(&handle) else { return Ok(()) };
        let inodes = [writer.node.0, writer.draft.lock().inode];
        if writer.state == WriterState::Open && writer.opener.has_let_go(context.thread, inodes) {
            writer.close();
        }
        if writer.state == WriterState::AwaitingVerdict {
            writer.finish_if_closed(tree, context.lock_wait)?;
        }
        writer.draft.lock().check_not_refused()
    }

    /// Handles the final close, by whichever process had the file last. The kernel discards the result.
    pub fn release(&mut self, tree: &mut Tree, handle: HandleId, lock_wait: LockWait) -> Result<()> {
        let Some(writer) = self.0.get_mut(&handle) else { return Ok(()) };
        writer.close();
        let result = writer.finish_if_closed(tree, lock_wait);
        if writer.state == WriterState::Closed {
            self.0.remove(&handle);
        }
        result
    }

    /// Saves the text of every open draft in `failed/`, for when the mount ends.
    pub fn abandon_all(&mut self, tree: &Tree) {
        for (_, writer) in self.0.drain() {
            let mut draft = writer.draft.lock();
            if draft.is_open() && draft.is_dirty {
                // `abandon` only returns the error that it is given.
                let _ = writing::abandon(&tree.backing, &mut draft, Error::Closed);
            }
        }
    }
}
