//! Drafts that are open for writing: who has each, and when the last writer has let go.

use std::collections::HashMap;
use std::sync::Arc;

use rustix::fs::OFlags;

use super::draft::{Draft, SharedDraft, Stage};
use super::nodes::Body;
use super::tree::Tree;
use super::writing::{self, Write, must_wait};
use super::{CallContext, Error, HandleId, Limit, NodeId, NotAllowed, Result};
use crate::queue::LockWait;
use crate::sys::Opener;

const MAX_OPEN_DRAFTS: usize = 256;
const MAX_OPEN_DRAFT_BYTES: usize = 64 << 20;

struct Writer {
    draft: SharedDraft,
    node: NodeId,
    appends: bool,
    opener: Opener,
    hold: Hold,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Hold {
    Holding,
    /// It has let go, and its close waits for a mailbox that is locked.
    AwaitingVerdict,
    LetGo,
}

impl Writer {
    fn let_go(&mut self) {
        self.draft.lock().writers -= usize::from(self.hold == Hold::Holding);
        self.hold = Hold::AwaitingVerdict;
    }

    fn settle(&mut self, tree: &mut Tree, lock_wait: LockWait) -> Result<()> {
        let result = writing::settle(&tree.backing, &mut tree.drafts, &self.draft, lock_wait);
        if !result.as_ref().is_err_and(|error| must_wait(error, lock_wait)) {
            self.hold = Hold::LetGo;
        }
        result
    }
}

#[derive(Default)]
pub(super) struct OpenDrafts(HashMap<HandleId, Writer>);

impl OpenDrafts {
    pub fn draft_of(&self, handle: HandleId) -> Option<&SharedDraft> {
        self.0.get(&handle).map(|writer| &writer.draft)
    }

    /// Each truncating open is a send of its own. Any other joins the text that the name has.
    pub fn open(
        &mut self,
        tree: &mut Tree,
        (handle, node): (HandleId, NodeId),
        flags: OFlags,
        permissions: u32,
        context: CallContext,
    ) -> Result<()> {
        if self.0.len() >= MAX_OPEN_DRAFTS {
            return Err(Limit::Drafts.into());
        }
        let (path, truncates) = (tree.nodes.get(node)?.path.clone(), flags.contains(OFlags::TRUNC));
        let draft = match tree.drafts.at(&path).filter(|_| !truncates) {
            Some(draft) => draft,
            None => {
                let empty = Draft::new(path, node.0, permissions, tree.backing.clock().file_time());
                writing::start(&tree.backing, empty, truncates, context.lock_wait)?.shared()
            }
        };
        tree.nodes.get_mut(node)?.body = Body::Draft(Arc::downgrade(&draft));
        tree.drafts.name(&draft);
        let mut locked = draft.lock();
        (locked.writers, locked.writer_dir) = (locked.writers + 1, context.thread.working_dir());
        drop(locked);
        let (appends, opener) = (flags.contains(OFlags::APPEND), Opener::new(context.thread));
        self.0.insert(handle, Writer { draft, node, appends, opener, hold: Hold::Holding });
        Ok(())
    }

    pub fn write(&self, tree: &mut Tree, handle: HandleId, offset: u64, data: &[u8]) -> Result<()> {
        let writer = self.0.get(&handle).ok_or(Error::BadHandle)?;
        let in_memory: usize = self.0.values().map(|writer| writer.draft.lock().text.len()).sum();
        let write =
            Write { offset, data, appends: writer.appends, room: MAX_OPEN_DRAFT_BYTES.saturating_sub(in_memory) };
        let result = writing::write(&tree.backing, &mut writer.draft.lock(), write);
        if matches!(result, Err(Error::DraftRefused(_))) {
            tree.drafts.unname(&writer.draft);
        }
        result
    }

    /// Truncating to nothing starts a new send, even on a name that has just been delivered.
    pub fn resize(
        &mut self,
        tree: &mut Tree,
        node: NodeId,
        shared: &SharedDraft,
        len: u64,
        by: Option<HandleId>,
    ) -> Result<()> {
        let (mut draft, now) = (shared.lock(), tree.backing.clock().file_time());
        let len = usize::try_from(len).ok().filter(|&len| len <= draft.size_limit()).ok_or(Limit::Size)?;
        match draft.stage {
            Stage::Refused { .. } => return draft.refusal(),
            Stage::Open if len > 0 || draft.writers <= 1 || by.is_none() => {
                draft.resize(len);
                draft.modified = now;
                return Ok(());
            }
            _ if len == draft.text.len() => return Ok(()),
            _ if len > 0 || draft.is_arrival => return Err(NotAllowed::AlreadySent(draft.path.clone()).into()),
            _ => {}
        }
        let empty = Draft::new(draft.path.clone(), draft.inode, draft.permissions, now);
        let fresh = Draft { writer_dir: draft.writer_dir.clone(), ..empty }.shared();
        if let Some(writer) = by.and_then(|handle| self.0.get_mut(&handle)) {
            draft.writers -= usize::from(writer.hold == Hold::Holding);
            (writer.draft, writer.hold, fresh.lock().writers) = (fresh.clone(), Hold::Holding, 1);
        }
        drop(draft);
        tree.nodes.get_mut(node)?.body = Body::Draft(Arc::downgrade(&fresh));
        tree.drafts.name(&fresh);
        writing::settle(&tree.backing, &mut tree.drafts, &fresh, LockWait::LastTry)
    }

    /// One of possibly many closes. The one that leaves the opener with no descriptor gets the verdict.
    pub fn flush(&mut self, tree: &mut Tree, handle: HandleId, context: CallContext) -> Result<()> {
        let Some(writer) = self.0.get_mut(&handle) else { return Ok(()) };
        let inodes = [writer.node.0, writer.draft.lock().inode];
        if writer.hold == Hold::Holding && writer.opener.has_let_go(context.thread, inodes) {
            writer.let_go();
        }
        if writer.hold == Hold::AwaitingVerdict {
            writer.settle(tree, context.lock_wait)?;
        }
        writer.draft.lock().refusal()
    }

    /// The final close, by whoever held the file last. Nobody hears the result.
    pub fn release(&mut self, tree: &mut Tree, handle: HandleId, lock_wait: LockWait) -> Result<()> {
        let Some(writer) = self.0.get_mut(&handle) else { return Ok(()) };
        writer.let_go();
        let result = writer.settle(tree, lock_wait);
        if writer.hold == Hold::LetGo {
            self.0.remove(&handle);
        }
        result
    }

    /// Keeps in `failed/` what the drafts hold, since the mount is ending.
    pub fn abandon_all(&mut self, tree: &Tree) {
        for (_, writer) in self.0.drain() {
            let mut draft = writer.draft.lock();
            if draft.is_open() && draft.is_dirty {
                let _the_cause_that_we_gave = writing::abandon(&tree.backing, &mut draft, Error::Closed);
            }
        }
    }
}
