//! The drafts that have a name: those being written, and those just delivered.

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::draft::SharedDraft;
use crate::sys::Clock;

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
