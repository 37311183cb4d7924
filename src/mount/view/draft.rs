//! Texts being written to `outbox/` or `inbox/new/`. They are kept in memory, so that nobody sees part of one.

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use super::{Attributes, Error, Result};
use crate::handoff::{EarlyCheck, MAX_DRAFT_BYTES, MAX_STORED_BYTES};
use crate::queue::Receipt;
use crate::store::Entry;
use crate::sys::Clock;

pub(super) const DEFAULT_PERMISSIONS: u32 = 0o644;

pub(super) type SharedDraft = Arc<Mutex<Draft>>;

pub(super) struct Draft {
    pub path: PathBuf,
    /// Whether it is written straight into `inbox/new/`, rather than sent.
    pub is_arrival: bool,
    /// The working directory of its last writer, which tells which worktree `HEAD` means.
    pub writer_dir: Option<PathBuf>,
    pub inode: u64,
    pub permissions: u32,
    pub modified: SystemTime,
    pub text: Vec<u8>,
    pub stage: Stage,
    /// The handles whose openers have not let go.
    pub writers: usize,
    /// Whether the text has changed since it was last judged.
    pub is_dirty: bool,
    /// `None` once the text has been written out of order, so that its lines may yet change.
    pub early_check: Option<EarlyCheck>,
    /// The unfinished draft in the store that this one continues.
    pub kept: Option<Filed>,
}

/// A copy of the text in the store, as it was put there.
pub(super) struct Filed {
    pub path: PathBuf,
    pub text: Vec<u8>,
}

pub(super) enum Stage {
    Open,
    /// Mail written into `inbox/new/` has no receipt.
    Delivered(Option<Receipt>),
    /// Every further call gets `cause`. `last_write` is the offset and length of the last one that did.
    Refused {
        cause: Arc<Error>,
        filed: Option<Filed>,
        last_write: Option<(u64, usize)>,
    },
}

impl Draft {
    pub fn new(path: PathBuf, inode: u64, permissions: u32, modified: SystemTime) -> Self {
        Self {
            is_arrival: Entry::of(&path).is_arrival(),
            path,
            writer_dir: None,
            inode,
            permissions,
            modified,
            text: Vec::new(),
            stage: Stage::Open,
            writers: 0,
            is_dirty: true,
            early_check: Some(EarlyCheck::default()),
            kept: None,
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.stage, Stage::Open)
    }

    /// The error that every call gets once the draft has been refused.
    pub fn refusal(&self) -> Result<()> {
        if let Stage::Refused { cause, .. } = &self.stage { Err(Error::DraftRefused(cause.clone())) } else { Ok(()) }
    }

    pub fn size_limit(&self) -> usize {
        if self.is_arrival { MAX_STORED_BYTES } else { MAX_DRAFT_BYTES }
    }

    pub fn attributes(&self) -> Attributes {
        Attributes::in_memory(self.inode, self.permissions, self.text.len() as u64, self.modified)
    }

    pub fn shared(self) -> SharedDraft {
        Arc::new(Mutex::new(self))
    }

    /// Writes `data` at `offset`, as far as `limit` allows.
    pub fn put(&mut self, offset: usize, data: &[u8], limit: usize) {
        if offset != self.text.len() {
            self.early_check = None;
        }
        let end = offset.saturating_add(data.len()).min(limit);
        if offset < end {
            self.text.resize(self.text.len().max(end), 0);
            self.text[offset..end].copy_from_slice(&data[..end - offset]);
        }
        self.is_dirty = true;
    }

    pub fn resize(&mut self, len: usize) {
        self.early_check = (len <= self.text.len()).then(EarlyCheck::default);
        self.text.resize(len, 0);
        self.is_dirty = true;
    }

    /// Keeps what a writer goes on writing after a refusal, so that `failed/` gets its whole text.
    ///
    /// A failed write does not move the offset. Python then tries the same bytes again, and a shell sends its next line.
    pub fn put_refused(&mut self, offset: u64, data: &[u8], limit: usize) {
        let Stage::Refused { last_write, .. } = &mut self.stage else { return };
        let repeated =
            last_write.replace((offset, data.len())).filter(|&(earlier, _)| earlier == offset).map(|(_, len)| len);
        let retry_from = repeated
            .and_then(|len| self.text.len().checked_sub(len))
            .filter(|&from| data.starts_with(&self.text[from..]));
        self.put(retry_from.unwrap_or(self.text.len()), data, limit);
    }
}

/// How long a delivered name still answers, for editors and agent tools that check their own writes.
const LINGER: Duration = Duration::from_secs(5);
const MAX_LINGERING: usize = 4096;
const MAX_LINGERING_BYTES: usize = 16 << 20;

pub(super) struct Drafts {
    clock: Clock,
    named: HashMap<PathBuf, SharedDraft>,
    lingering: VecDeque<(Instant, usize, SharedDraft)>,
    lingering_bytes: usize,
}

impl Drafts {
    pub fn new(clock: Clock) -> Self {
        Self { clock, named: HashMap::new(), lingering: VecDeque::new(), lingering_bytes: 0 }
    }

    pub fn at(&mut self, path: &Path) -> Option<SharedDraft> {
        self.expire();
        self.named.get(path).cloned()
    }

    /// Gives `draft` its name. Whoever had it goes on without one.
    pub fn name(&mut self, draft: &SharedDraft) {
        self.named.insert(draft.lock().path.clone(), draft.clone());
    }

    pub fn unlink(&mut self, path: &Path) -> Option<SharedDraft> {
        self.named.remove(path)
    }

    /// Takes away the name of `draft`, if it still has it.
    pub fn unname(&mut self, draft: &SharedDraft) {
        let path = draft.lock().path.clone();
        if self.named.get(&path).is_some_and(|named| Arc::ptr_eq(named, draft)) {
            self.named.remove(&path);
        }
    }

    pub fn let_linger(&mut self, draft: &SharedDraft) {
        let bytes = draft.lock().text.capacity();
        self.lingering_bytes += bytes;
        self.lingering.push_back((self.clock.instant(), bytes, draft.clone()));
        self.expire();
    }

    /// Done on the way past rather than by a timer, so that an idle mount never wakes.
    fn expire(&mut self) {
        while let Some((since, ..)) = self.lingering.front() {
            if self.clock.since(*since) < LINGER
                && self.lingering.len() <= MAX_LINGERING
                && self.lingering_bytes <= MAX_LINGERING_BYTES
            {
                return;
            }
            if let Some((_, bytes, draft)) = self.lingering.pop_front() {
                self.lingering_bytes -= bytes;
                self.unname(&draft);
            }
        }
    }

    /// The paths and inodes of the drafts being written in `dir`.
    pub fn open_in(&self, dir: &Path) -> Vec<(PathBuf, u64)> {
        let drafts = self.named.iter().filter(|(path, _)| path.parent() == Some(dir)).map(|(_, draft)| draft.lock());
        drafts.filter(|draft| draft.is_open()).map(|draft| (draft.path.clone(), draft.inode)).collect()
    }
}
