//! Buffers files in memory while they are written to `outbox/` or `inbox/new/`, so that nobody sees a partial one.

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;
use parking_lot::Mutex;

use super::mirror::{Mirror, Mirrors};
use super::{Attributes, Backing, Error, Result};
use crate::handoff::{EarlyCheck, MAX_STORED_BYTES};
use crate::queue::Receipt;
use crate::store::{Entry, layout};
use crate::sys::Clock;

pub(super) const DEFAULT_PERMISSIONS: u32 = 0o644;

pub(super) type SharedDraft = Arc<Mutex<DraftBuffer>>;

pub(super) struct DraftBuffer {
    pub path: PathBuf,
    /// Whether the text is mail written straight into `inbox/new/`, rather than a draft to send.
    pub is_arrival: bool,
    /// The last writer's working directory, which decides whose `HEAD` the draft refers to.
    pub writer_dir: Option<PathBuf>,
    pub inode: u64,
    pub permissions: u32,
    pub modified: SystemTime,
    pub text: Vec<u8>,
    pub stage: DraftStage,
    /// The number of write handles on this draft that the process which opened them has not closed yet.
    pub writers: usize,
    /// Whether the draft's text has changed since it was last submitted or stored.
    pub is_dirty: bool,
    /// Checks each line as it is written. `None` after an out-of-order write, since earlier lines may then change.
    pub early_check: Option<EarlyCheck>,
    /// The incomplete draft on disk that this buffer was loaded from or last saved to, if any.
    pub unfinished: Option<StoredDraft>,
    /// The `created_at` of the send, once the draft has been submitted.
    pub sent_at: Option<Timestamp>,
    /// The copy that would outlast the daemon. There is one while the text is in no other file.
    pub mirror: Option<Mirror>,
}

/// A copy of a draft in the store, with the text that it had when it was stored.
pub(super) struct StoredDraft {
    pub path: PathBuf,
    pub text: Vec<u8>,
}

pub(super) enum DraftStage {
    Open,
    /// The text was delivered. The receipt is `None` for mail that was written straight into `inbox/new/`.
    Delivered(Option<Receipt>),
    /// The draft was refused, so later calls fail with `cause`. `last_write` is a failed write's offset and length.
    Refused {
        cause: Arc<Error>,
        stored: Option<StoredDraft>,
        last_write: Option<(u64, usize)>,
    },
}

impl DraftBuffer {
    pub fn new(path: PathBuf, inode: u64, permissions: u32, modified: SystemTime) -> Self {
        Self {
            is_arrival: Entry::of(&path).is_arrival(),
            path,
            writer_dir: None,
            inode,
            permissions,
            modified,
            text: Vec::new(),
            stage: DraftStage::Open,
            writers: 0,
            is_dirty: true,
            early_check: Some(EarlyCheck::default()),
            unfinished: None,
            sent_at: None,
            mirror: None,
        }
    }

    /// Copies the changes to the text where they would outlast the daemon.
    pub fn update_mirror(&mut self, mirrors: &Arc<Mirrors>) {
        if !(self.is_open() && self.is_dirty) || self.text.is_empty() {
            self.mirror = None;
            return;
        }
        let name = layout::file_name(&self.path);
        let updated = self.mirror.take().map_or_else(|| mirrors.take(), Ok).and_then(|mut mirror| {
            mirror.update(name, &self.text, self.sent_at)?;
            Ok(mirror)
        });
        // The write goes on without a copy. A disk that is full will fail the send, and that is reported.
        self.mirror = updated.inspect_err(|error| log::debug!("cannot copy an open draft: {error}")).ok();
    }

    /// Records that the text is in a file of its own, or no longer matters.
    pub fn mark_clean(&mut self) {
        self.is_dirty = false;
        self.sent_at = None;
        self.mirror = None;
    }

    fn mark_changed_at(&mut self, offset: usize) {
        self.is_dirty = true;
        self.mirror.iter_mut().for_each(|mirror| mirror.record_change_at(offset));
    }

    pub fn is_open(&self) -> bool {
        matches!(self.stage, DraftStage::Open)
    }

    /// Fails with the cause of the refusal, if the draft has been refused.
    pub fn check_not_refused(&self) -> Result<()> {
        let DraftStage::Refused { cause, .. } = &self.stage else { return Ok(()) };
        Err(Error::DraftRefused(cause.clone()))
    }

    pub fn size_limit(&self, backing: &Backing) -> usize {
        if self.is_arrival { MAX_STORED_BYTES } else { backing.mailbox.roles().policy.size_limit(&self.text) }
    }

    pub fn attributes(&self) -> Attributes {
        Attributes::in_memory(self.inode, self.permissions, self.text.len() as u64, self.modified)
    }

    pub fn into_shared(self) -> SharedDraft {
        Arc::new(Mutex::new(self))
    }

    /// Writes `data` into the draft at `offset`, dropping any bytes that would make it longer than `limit`.
    pub fn write_at(&mut self, offset: usize, data: &[u8], limit: usize) {
        if offset != self.text.len() {
            self.early_check = None;
        }
        let end = offset.saturating_add(data.len()).min(limit);
        if offset < end {
            self.text.resize(self.text.len().max(end), 0);
            self.text[offset..end].copy_from_slice(&data[..end - offset]);
        }
        self.mark_changed_at(offset);
    }

    pub fn resize(&mut self, len: usize) {
        self.early_check = (len <= self.text.len()).then(EarlyCheck::default);
        self.text.resize(len, 0);
        self.mark_changed_at(len);
    }

    /// Keeps text that is written after a refusal, so that `failed/` gets the whole draft.
    ///
    /// A failed write does not advance the file offset, so a write at the same offset is either a retry of the same
    /// bytes (Python), which replaces them, or the next line (a shell), which is appended.
    pub fn append_after_refusal(&mut self, offset: u64, data: &[u8], limit: usize) {
        let DraftStage::Refused { last_write, .. } = &mut self.stage else { return };
        let previous = last_write.replace((offset, data.len()));
        let start = previous.filter(|&(at, _)| at == offset).and_then(|(_, len)| self.text.len().checked_sub(len));
        let retry_from = start.filter(|&start| data.starts_with(&self.text[start..]));
        self.write_at(retry_from.unwrap_or(self.text.len()), data, limit);
    }
}

/// How long a delivered draft stays readable by its name, for editors and agent tools that verify their writes.
const SENT_DRAFT_VISIBLE_FOR: Duration = Duration::from_secs(5);
const MAX_SENT_DRAFTS: usize = 4096;
const MAX_SENT_DRAFT_BYTES: usize = 16 << 20;

/// The drafts that can be looked up by path: those being written, and those just delivered.
pub(super) struct NamedDrafts {
    clock: Clock,
    named: HashMap<PathBuf, SharedDraft>,
    lingering: VecDeque<(Instant, usize, SharedDraft)>,
    lingering_bytes: usize,
}

impl NamedDrafts {
    pub fn new(clock: Clock) -> Self {
        Self { clock, named: HashMap::new(), lingering: VecDeque::new(), lingering_bytes: 0 }
    }

    pub fn get(&mut self, path: &Path) -> Option<SharedDraft> {
        self.expire();
        self.named.get(path).cloned()
    }

    /// Registers `draft` under its path. An earlier draft at that path stays open, but can no longer be looked up.
    pub fn insert(&mut self, draft: &SharedDraft) {
        self.named.insert(draft.lock().path.clone(), draft.clone());
    }

    pub fn unlink(&mut self, path: &Path) -> Option<SharedDraft> {
        self.named.remove(path)
    }

    /// Removes `draft` from the list, unless another draft has taken its path.
    pub fn remove(&mut self, draft: &SharedDraft) {
        let path = draft.lock().path.clone();
        if self.named.get(&path).is_some_and(|named| Arc::ptr_eq(named, draft)) {
            self.named.remove(&path);
        }
    }

    pub fn keep_visible_after_send(&mut self, draft: &SharedDraft) {
        let bytes = draft.lock().text.capacity();
        self.lingering_bytes += bytes;
        self.lingering.push_back((self.clock.instant(), bytes, draft.clone()));
        self.expire();
    }

    /// Forgets delivered drafts past the age, count or size limit. It runs on use, so an idle mount needs no timer.
    fn expire(&mut self) {
        while let Some((since, bytes, draft)) = self.lingering.front().cloned() {
            let fits = self.lingering.len() <= MAX_SENT_DRAFTS && self.lingering_bytes <= MAX_SENT_DRAFT_BYTES;
            if fits && self.clock.since(since) < SENT_DRAFT_VISIBLE_FOR {
                return;
            }
            self.lingering.pop_front();
            self.lingering_bytes -= bytes;
            self.remove(&draft);
        }
    }

    /// Returns the path and inode of each draft that is being written in `dir`.
    pub fn open_drafts_in(&self, dir: &Path) -> Vec<(PathBuf, u64)> {
        let drafts = self.named.iter().filter(|(path, _)| path.parent() == Some(dir)).map(|(_, draft)| draft.lock());
        drafts.filter(|draft| draft.is_open()).map(|draft| (draft.path.clone(), draft.inode)).collect()
    }
}
