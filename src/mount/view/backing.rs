//! The resources behind a view: its mailbox, and its memory budget.

use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{Limit, Result};
use crate::agents::wake::WakeErrors;
use crate::queue::{Mailbox, Queue, send};
use crate::service::Service;
use crate::store::{Directory, Disk, Entry, if_present, layout};
use crate::sys::Clock;

#[derive(Clone)]
pub struct Backing {
    pub queue: Arc<Queue>,
    pub mailbox: Arc<Mailbox>,
    /// The mailbox's own directory. Plain files pass through to it.
    pub directory: Arc<Directory>,
    pub wake_errors: Arc<WakeErrors>,
}

impl Backing {
    pub fn clock(&self) -> &Clock {
        self.queue.clock()
    }

    /// Lends the service, with the roles and settings as they are now.
    pub(super) fn serve<T>(&self, act: impl FnOnce(Service) -> T) -> T {
        act(Service::new(&self.queue.swarm(), &self.mailbox))
    }

    /// Where the file that is seen at `path` is in the store.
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

const MAX_BYTES: usize = 64 << 20;

#[derive(Clone, Default)]
pub(super) struct Budget(Arc<AtomicUsize>);

impl Budget {
    /// Ask before making a text, since making it may claim mail. So the last one may go past the bound.
    pub fn check(&self) -> Result<()> {
        if self.0.load(Relaxed) < MAX_BYTES { Ok(()) } else { Err(Limit::Memory.into()) }
    }

    /// Counts `bytes` for as long as the result lives.
    pub fn hold<T>(&self, value: T, bytes: usize) -> Held<T> {
        self.0.fetch_add(bytes, Relaxed);
        Held { value, bytes, budget: self.clone() }
    }

    pub fn hold_text(&self, text: Vec<u8>) -> Held<Vec<u8>> {
        let bytes = text.capacity();
        self.hold(text, bytes)
    }
}

pub(super) struct Held<T> {
    value: T,
    bytes: usize,
    budget: Budget,
}

impl<T> Deref for Held<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for Held<T> {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.bytes, Relaxed);
    }
}
