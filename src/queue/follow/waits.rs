//! Recording which senders are blocked waiting for their mail to be finished, so that `status` can detect a deadlock.
//!
//! Each waiter keeps a small file open. A file that no process has open was left by a waiter that was killed.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::handoff::{Handoff, NOTE, RoleName};
use crate::queue::mailbox::{Mailbox, Reader};
use crate::store::layout;
use crate::swarmforge::leftovers;
use crate::sys::files::Writers;

#[derive(Serialize, Deserialize)]
pub struct WaitRecord {
    pub reader: Reader,
    /// The ids of the sent mail that the reader waits for, or `None` if it waits for all that it has sent.
    pub ids: Option<Vec<String>>,
}

/// A guard that marks a sender as blocked on its mail. Dropping the guard deletes the file that records the wait.
pub struct WaitGuard {
    mailbox: Arc<Mailbox>,
    path: PathBuf,
    _open_file: Box<dyn Send>,
}

impl Drop for WaitGuard {
    fn drop(&mut self) {
        // Ignore an error in removing the wait's file: the next waiter cleans up stale files.
        let _ = self.mailbox.store.remove_file(&self.path);
        self.mailbox.announce_change();
    }
}

pub fn register(mailbox: &Arc<Mailbox>, wait: &WaitRecord) -> io::Result<WaitGuard> {
    let store = &mailbox.store;
    let path = layout::wait_path(RandomState::new().hash_one(std::process::id()));
    for file in wait_files(mailbox)?.iter().filter(|file| store.disk().writers(file) != Writers::Present) {
        if leftovers::is_abandoned(store, mailbox.clock(), file)? {
            store.remove_file(file)?;
        }
    }
    store.disk().write(&path, &serde_json::to_vec(wait)?)?;
    let waiting = WaitGuard { mailbox: mailbox.clone(), _open_file: store.disk().hold_open(&path)?, path };
    mailbox.announce_change();
    Ok(waiting)
}

/// Whether `handoff` is a note that answers mail which a sender of `role` is waiting on. No worker may claim that note.
pub(in crate::queue) fn is_awaited_answer(mailbox: &Mailbox, role: &RoleName, handoff: &Handoff) -> io::Result<bool> {
    match mailbox.roles().settings.kinds.question_of(handoff) {
        Some(question) if handoff.kind() == NOTE => {
            let own = active(mailbox)?.into_iter().filter(|wait| wait.reader.role == *role);
            Ok(own.flat_map(|wait| wait.ids).flatten().any(|id| id == question))
        }
        _ => Ok(false),
    }
}

pub fn active(mailbox: &Mailbox) -> io::Result<Vec<WaitRecord>> {
    let mut waits = Vec::new();
    for file in wait_files(mailbox)?.iter().filter(|file| mailbox.store.disk().writers(file) == Writers::Present) {
        waits.extend(mailbox.read_json::<WaitRecord>(file)?);
    }
    Ok(waits)
}

fn wait_files(mailbox: &Mailbox) -> io::Result<Vec<PathBuf>> {
    let names = mailbox.store.list(Path::new(layout::INBOX))?.into_iter().map(|entry| entry.name);
    Ok(names.filter(|name| layout::is_wait_file(name)).map(|name| Path::new(layout::INBOX).join(name)).collect())
}
