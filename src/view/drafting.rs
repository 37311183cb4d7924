//! The life of a draft: opened, written, let go of, judged.

use std::io;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::closer::{Opener, Thread};
use super::draft::{Draft, Filed, SharedDraft, Stage};
use super::nodes::{Body, NodeId};
use super::{Handle, HandleId, View};
use crate::handoff::{EarlyCheck, MAX_DRAFT_BYTES, MAX_STORED_BYTES, Verdict, is_finished, name};
use crate::queue::{Receipt, SendError, Submission};
use crate::store::{Disk, if_present, layout};

const MAX_OPEN_DRAFTS: usize = 256;
const MAX_OPEN_DRAFT_BYTES: usize = 64 << 20;
pub(super) const DEFAULT_PERMISSIONS: u32 = 0o644;

#[derive(Clone)]
pub(super) struct DraftHandle {
    pub draft: SharedDraft,
    node: NodeId,
    appends: bool,
    /// `None` for a reader.
    opener: Option<Opener>,
    has_let_go: bool,
}

/// Whether what is written to `path` is held back until it is whole.
pub(super) fn is_drafted(path: &Path) -> bool {
    layout::is_send(path) || layout::is_arrival(path)
}

fn size_limit(path: &Path) -> usize {
    if layout::is_arrival(path) { MAX_STORED_BYTES } else { MAX_DRAFT_BYTES }
}

fn errno_of(error: &io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(Errno::IO)
}

impl View {
    pub(super) fn open_to_read(&mut self, node: NodeId, draft: SharedDraft) -> io::Result<HandleId> {
        self.add_handle(Handle::Draft(DraftHandle { draft, node, appends: false, opener: None, has_let_go: true }))
    }

    /// Each truncating open is a send of its own. Any other joins the text that the name has.
    pub(super) fn open_to_write(
        &mut self,
        node: NodeId,
        flags: OFlags,
        permissions: u32,
        thread: Thread,
    ) -> io::Result<HandleId> {
        if self.writing_handles().count() >= MAX_OPEN_DRAFTS {
            return Err(Errno::MFILE.into());
        }
        let path = self.nodes.get(node)?.path.clone();
        let draft = match self.drafts.at(&path).filter(|_| !flags.contains(OFlags::TRUNC)) {
            Some(draft) => draft,
            None => self.start_draft(&path, node.0, permissions, flags.contains(OFlags::TRUNC))?,
        };
        let (appends, opener) = (flags.contains(OFlags::APPEND), Some(Opener::new(thread)));
        let id = self.add_handle(Handle::Draft(DraftHandle {
            draft: draft.clone(),
            node,
            appends,
            opener,
            has_let_go: false,
        }))?;
        self.nodes.get_mut(node)?.body = Body::Draft(Arc::downgrade(&draft));
        self.drafts.name(&draft);
        draft.lock().writers += 1;
        Ok(id)
    }

    fn start_draft(&mut self, path: &Path, inode: u64, permissions: u32, truncate: bool) -> io::Result<SharedDraft> {
        let mut draft = Draft::new(path.to_owned(), inode, permissions);
        let stored = self.stored_path(path);
        if let Some(text) = if_present(self.directory.read(&stored, MAX_DRAFT_BYTES + 1))? {
            let is_mail = !text.is_empty()
                && name::is_handoff(stored.as_os_str())
                && (layout::is_arrival(path) || is_finished(&text));
            // SwarmForge's daemon writes a copy again when it retries. One that is held already changes nothing.
            let may_repeat =
                truncate && (layout::is_send(path) || !self.mailbox.residents().settings.delivers_itself());
            match (is_mail, truncate) {
                (true, _) if may_repeat => {}
                (true, _) => return Err(Errno::PERM.into()),
                _ if layout::is_arrival(path) => {}
                (false, true) => self.mailbox.discard_unfinished(&stored, &text)?,
                (false, false) => {
                    (draft.text, draft.is_dirty, draft.kept) = (text.clone(), false, Some(Filed { path: stored, text }))
                }
            }
        }
        Ok(Arc::new(Mutex::new(draft)))
    }

    fn writing_handles(&self) -> impl Iterator<Item = &DraftHandle> {
        self.handles.values().filter_map(|handle| match handle {
            Handle::Draft(handle) if handle.opener.is_some() => Some(handle),
            _ => None,
        })
    }

    pub(super) fn write_draft(&mut self, handle: &DraftHandle, offset: u64, data: &[u8]) -> io::Result<()> {
        let in_memory: usize = self.writing_handles().map(|handle| handle.draft.lock().text.len()).sum();
        let mut draft = handle.draft.lock();
        let (len, limit) = (draft.text.len(), size_limit(&draft.path));
        let start = if handle.appends { len } else { usize::try_from(offset).unwrap_or(usize::MAX) };
        let end = start.saturating_add(data.len());
        let has_room = in_memory + end.min(limit).saturating_sub(len) <= MAX_OPEN_DRAFT_BYTES;
        let refusal = match draft.stage {
            Stage::Delivered(_) if start >= len && data.trim_ascii().is_empty() => return Ok(()),
            Stage::Delivered(_) => return Err(Errno::PERM.into()),
            Stage::Refused { errno, .. } => {
                if has_room {
                    draft.put_refused(offset, data, limit);
                }
                return Err(errno.into());
            }
            Stage::Open if !has_room => {
                self.abandon(&mut draft, "the open drafts of this mailbox hold too much; write it again", Errno::NOMEM)
            }
            Stage::Open => {
                // One byte past the limit is how the judge knows.
                draft.put(start, data, limit + 1);
                match end > limit {
                    true => self.refuse_as_too_large(&mut draft),
                    false if data.contains(&b'\n') => self.check_early(&mut draft),
                    false => Ok(()),
                }
            }
        };
        if let Stage::Refused { last_write, .. } = &mut draft.stage {
            *last_write = Some((offset, data.len()));
        }
        drop(draft);
        refusal.inspect_err(|_| self.drafts.unname(&handle.draft))
    }

    fn refuse_as_too_large(&mut self, draft: &mut Draft) -> io::Result<()> {
        if draft.text.len() > MAX_DRAFT_BYTES && layout::is_send(&draft.path) {
            return self.judge(draft);
        }
        draft.text.truncate(MAX_DRAFT_BYTES);
        self.abandon(draft, "a write went past the size limit", Errno::FBIG)
    }

    /// Refuses the write that finishes a bad line, since most writers ignore an error from `close`.
    fn check_early(&mut self, draft: &mut Draft) -> io::Result<()> {
        let swarm = self.queue.swarm();
        let Some(check) = draft.early_check.as_mut().filter(|_| layout::is_send(&draft.path)) else { return Ok(()) };
        if !swarm.with_rules(&self.mailbox, None, |rules| check.is_hopeless(&draft.text, rules)) {
            return Ok(());
        }
        let submission = Submission::new(layout::file_name(&draft.path), &draft.text);
        let verdict @ Verdict::Invalid(_) = swarm.judge(&self.mailbox, &submission) else {
            // Git answered differently the second time.
            draft.early_check = Some(EarlyCheck::default());
            return Ok(());
        };
        let outcome = swarm.act_on(verdict, &self.mailbox, submission);
        self.conclude(draft, outcome)
    }

    /// Truncating to nothing starts a new send, even on a name that has just been delivered.
    pub(super) fn resize_draft(
        &mut self,
        node: NodeId,
        shared: &SharedDraft,
        len: u64,
        by: Option<HandleId>,
    ) -> io::Result<()> {
        let mut draft = shared.lock();
        let len = usize::try_from(len).ok().filter(|&len| len <= size_limit(&draft.path)).ok_or(Errno::FBIG)?;
        match draft.stage {
            Stage::Refused { errno, .. } => return Err(errno.into()),
            Stage::Open if len > 0 || draft.writers <= 1 || by.is_none() => {
                draft.resize(len);
                return Ok(());
            }
            _ if len == draft.text.len() => return Ok(()),
            _ if len > 0 || layout::is_arrival(&draft.path) => return Err(Errno::PERM.into()),
            _ => {}
        }
        let fresh = Arc::new(Mutex::new(Draft::new(draft.path.clone(), draft.inode, draft.permissions)));
        if let Some(Handle::Draft(handle)) = by.and_then(|id| self.handles.get_mut(&id)) {
            draft.writers -= usize::from(!handle.has_let_go);
            (handle.draft, handle.has_let_go, fresh.lock().writers) = (fresh.clone(), false, 1);
        }
        drop(draft);
        self.nodes.get_mut(node)?.body = Body::Draft(Arc::downgrade(&fresh));
        self.drafts.name(&fresh);
        self.settle(&fresh)
    }

    /// One of possibly many closes. The one that leaves the opener with no descriptor gets the verdict.
    pub fn flush(&mut self, id: HandleId, closer: Thread) -> io::Result<()> {
        let Some(Handle::Draft(handle)) = self.handles.get_mut(&id) else { return Ok(()) };
        let (Some(opener), shared) = (handle.opener, handle.draft.clone()) else { return Ok(()) };
        let inodes = [handle.node.0, shared.lock().inode];
        if !handle.has_let_go && opener.has_let_go(closer, inodes) {
            handle.has_let_go = true;
            shared.lock().writers -= 1;
            self.settle(&shared)?;
        }
        shared.lock().refusal()
    }

    /// The final close, by whoever held the file last. Nobody hears the result.
    pub(super) fn release_draft(&mut self, handle: &DraftHandle) -> io::Result<()> {
        handle.draft.lock().writers -= usize::from(!handle.has_let_go);
        if handle.opener.is_some() { self.settle(&handle.draft) } else { Ok(()) }
    }

    /// Acts on a draft that nobody is writing any more.
    fn settle(&mut self, shared: &SharedDraft) -> io::Result<()> {
        let mut draft = shared.lock();
        if draft.writers > 0 || matches!(draft.stage, Stage::Delivered(_)) {
            return Ok(());
        }
        let result = match (std::mem::take(&mut draft.is_dirty), draft.is_open()) {
            (false, _) => Ok(()),
            (true, false) => self.amend_refused(&mut draft),
            (true, true) if layout::is_arrival(&draft.path) => self.receive(&mut draft),
            (true, true) => self.judge(&mut draft),
        };
        let lingers = matches!(&draft.stage, Stage::Delivered(Some(receipt)) if receipt.path != draft.path);
        drop(draft);
        if lingers {
            self.drafts.let_linger(shared)
        } else {
            self.drafts.unname(shared)
        }
        result
    }

    fn receive(&mut self, draft: &mut Draft) -> io::Result<()> {
        if let Err(error) = self.mailbox.lock().and_then(|mut locked| locked.receive(&draft.path, &draft.text)) {
            return self.abandon(draft, &format!("it could not be put in inbox/new/: {error}"), errno_of(&error));
        }
        if !draft.text.is_empty() {
            draft.stage = Stage::Delivered(None);
        }
        Ok(())
    }

    fn judge(&mut self, draft: &mut Draft) -> io::Result<()> {
        let swarm = self.queue.swarm();
        let submission = Submission::new(layout::file_name(&draft.path), &draft.text);
        let (report, result) = match swarm.judge(&self.mailbox, &submission) {
            Verdict::Empty(report) => (report, Ok(())),
            Verdict::Unfinished(report) => (report, Err(Errno::BADMSG.into())),
            verdict => {
                let outcome = swarm.act_on(verdict, &self.mailbox, submission);
                return self.conclude(draft, outcome);
            }
        };
        let path = self.mailbox.keep_unfinished(&draft.path, &draft.text, &report)?;
        if let Some(earlier) =
            draft.kept.replace(Filed { path: path.clone(), text: draft.text.clone() }).filter(|kept| kept.path != path)
        {
            self.mailbox.discard_unfinished(&earlier.path, &earlier.text)?;
        }
        result
    }

    fn abandon(&mut self, draft: &mut Draft, reason: &str, errno: Errno) -> io::Result<()> {
        let refusal = self.mailbox.abandon(Submission::new(layout::file_name(&draft.path), &draft.text), reason, errno);
        self.conclude(draft, Err(refusal))
    }

    fn conclude(&mut self, draft: &mut Draft, outcome: Result<Receipt, SendError>) -> io::Result<()> {
        if !matches!(outcome, Err(SendError::Io(_)))
            && let Some(kept) = draft.kept.take()
            && let Err(error) = self.mailbox.discard_unfinished(&kept.path, &kept.text)
        {
            log::warn!("cannot remove the unfinished {}: {error}", kept.path.display());
        }
        draft.is_dirty = false;
        let (errno, filed) = match outcome {
            Ok(receipt) => {
                draft.stage = Stage::Delivered(Some(receipt));
                return Ok(());
            }
            Err(SendError::Refused { path, errno, .. }) => (errno, Some(Filed { path, text: draft.text.clone() })),
            Err(SendError::Io(error)) => (errno_of(&error), None),
        };
        draft.stage = Stage::Refused { errno, filed: filed.filter(|_| errno == Errno::BADMSG), last_write: None };
        Err(errno.into())
    }

    /// A line-by-line writer is refused at its first bad line. Its report should cover all of its text.
    fn amend_refused(&mut self, draft: &mut Draft) -> io::Result<()> {
        let Stage::Refused { filed: Some(filed), .. } = &mut draft.stage else { return Ok(()) };
        let submission = Submission::new(layout::file_name(&draft.path), &draft.text);
        if filed.text != draft.text
            && let Verdict::Invalid(report) = self.queue.swarm().judge(&self.mailbox, &submission)
        {
            self.mailbox.amend_failure(&filed.path, &filed.text, &draft.text, &report)?;
            filed.text.clone_from(&draft.text);
        }
        Ok(())
    }

    pub(super) fn abandon_drafts(&mut self) {
        let drafts: Vec<SharedDraft> = self.writing_handles().map(|handle| handle.draft.clone()).collect();
        for draft in &drafts {
            let mut draft = draft.lock();
            if draft.is_open() && draft.is_dirty {
                // The error is the one that we pass in, and the mailbox logs the outcome.
                let _ =
                    self.abandon(&mut draft, "the mailbox was unmounted while this was being written", Errno::NOTCONN);
            }
        }
    }
}
