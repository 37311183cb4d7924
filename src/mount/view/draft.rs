//! A text being written to `outbox/` or `inbox/new/`. It is in memory, so nobody sees part of it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;

use super::{Attributes, Error, Result};
use crate::handoff::{EarlyCheck, MAX_DRAFT_BYTES, MAX_STORED_BYTES};
use crate::queue::Receipt;
use crate::store::Entry;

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
