//! What lies behind a view. It holds no state of the view's own.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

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
