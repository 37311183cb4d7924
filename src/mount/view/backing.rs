//! What a mount needs to serve its calls: the mailbox, the real directory beneath it, and a memory limit.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::ledger::Ledger;
use super::mirror::Mirrors;
use super::{Limit, Result};
use crate::agents::WakeErrors;
use crate::queue::{Mailbox, Queue, send};
use crate::service::Service;
use crate::store::{Directory, Disk, Entry, if_present, layout};
use crate::sys::Clock;

#[derive(Clone)]
pub struct Backing {
    pub queue: Arc<Queue>,
    pub mailbox: Arc<Mailbox>,
    /// The directory beneath the mount. Calls on plain files pass through to it.
    pub directory: Arc<Directory>,
    pub wake_errors: Arc<WakeErrors>,
    pub(super) budget: Budget,
    pub(super) ledger: Arc<Ledger>,
    pub(super) mirrors: Arc<Mirrors>,
}

impl Backing {
    /// `ledger` is an empty in-memory file, or the one that the mount's last daemon wrote.
    pub fn new(
        queue: Arc<Queue>,
        mailbox: Arc<Mailbox>,
        directory: Arc<Directory>,
        wake_errors: Arc<WakeErrors>,
        ledger: File,
    ) -> io::Result<Self> {
        let ledger = Arc::new(Ledger::open(ledger)?);
        let mirrors = Arc::new(Mirrors::new(mailbox.clone(), directory.clone()));
        Ok(Self { queue, mailbox, directory, wake_errors, budget: Budget::default(), ledger, mirrors })
    }

    pub fn clock(&self) -> &Clock {
        self.queue.clock()
    }

    /// Runs `act` with a `Service` for this mailbox, built from the current roles and settings.
    pub(super) fn serve<T>(&self, act: impl FnOnce(Service) -> T) -> T {
        act(Service::new(&self.queue.swarm(), &self.mailbox))
    }

    /// Returns the store's path for the file that the mount shows at `path`.
    pub(super) fn stored_path(&self, path: &Path) -> io::Result<PathBuf> {
        send::stored_path(&self.mailbox, path)
    }

    /// Removes the unfinished draft that is stored for `path`, if there is one.
    pub(super) fn remove_unfinished(&self, path: &Path) -> io::Result<()> {
        if Entry::of(path).is_send() {
            if_present(self.directory.remove_file(&layout::unfinished_path(path)))?;
        }
        Ok(())
    }
}

const BUDGET_BYTES: usize = 64 << 20;

/// Limits the total memory held by a mount's open virtual files, directory listings and control requests.
#[derive(Clone, Default)]
pub struct Budget(Arc<AtomicUsize>);

impl Budget {
    /// Fails if the memory budget is used up. Call this before building a file's contents, since building them may
    /// claim mail. The last file that is built may therefore exceed the budget.
    pub fn check(&self) -> Result<()> {
        if self.0.load(Relaxed) < BUDGET_BYTES { Ok(()) } else { Err(Limit::Memory.into()) }
    }

    /// Counts `bytes` against the budget until the result is dropped.
    pub fn charge<T>(&self, value: T, bytes: usize) -> MemoryCharged<T> {
        self.0.fetch_add(bytes, Relaxed);
        MemoryCharged { value, bytes, budget: self.clone() }
    }

    pub fn charge_bytes(&self, text: Vec<u8>) -> MemoryCharged<Vec<u8>> {
        let bytes = text.capacity();
        self.charge(text, bytes)
    }
}

/// A value whose memory counts against a `Budget`.
pub struct MemoryCharged<T> {
    pub value: T,
    bytes: usize,
    budget: Budget,
}

impl<T> Drop for MemoryCharged<T> {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.bytes, Relaxed);
    }
}
