//! Who is blocked until its mail ends, so that `status` can tell when roles wait on each other.
//!
//! A waiter keeps a small file open. One that nobody has open was left by a waiter that was killed.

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
pub struct Wait {
    pub reader: Reader,
    /// `None` if it waits for all that it has sent.
    pub ids: Option<Vec<String>>,
}

/// The wait is known for as long as this lives.
pub struct Waiting {
    mailbox: Arc<Mailbox>,
    path: PathBuf,
    _open: Box<dyn Send>,
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let _the_next_waiter_removes_it = self.mailbox.store.remove_file(&self.path);
        self.mailbox.announce_change();
    }
}

pub fn begin(mailbox: &Arc<Mailbox>, wait: &Wait) -> io::Result<Waiting> {
    let (store, path) = (&mailbox.store, layout::wait_path(RandomState::new().hash_one(std::process::id())));
    for left in files(mailbox)?.iter().filter(|file| store.disk().writers(file) != Writers::Some) {
        if leftovers::is_abandoned(store, mailbox.clock(), left)? {
            store.remove_file(left)?;
        }
    }
    store.disk().write(&path, &serde_json::to_vec(wait)?)?;
    let waiting = Waiting { mailbox: mailbox.clone(), _open: store.disk().hold_open(&path)?, path };
    mailbox.announce_change();
    Ok(waiting)
}

/// Whether `handoff` is a note that a blocked sender is about to be shown as an answer. No other worker may take it.
pub(in crate::queue) fn is_awaited(mailbox: &Mailbox, role: &RoleName, handoff: &Handoff) -> io::Result<bool> {
    let roles = mailbox.roles();
    let Some(question) = roles.settings.kinds.question_of(handoff).filter(|_| handoff.kind() == NOTE) else {
        return Ok(false);
    };
    Ok(under_way(mailbox)?
        .iter()
        .any(|wait| wait.reader.role == *role && wait.ids.iter().flatten().any(|id| id == question)))
}

pub fn under_way(mailbox: &Mailbox) -> io::Result<Vec<Wait>> {
    let mut waits = Vec::new();
    for file in files(mailbox)?.iter().filter(|file| mailbox.store.disk().writers(file) == Writers::Some) {
        waits.extend(mailbox.store.read(file)?.and_then(|text| serde_json::from_slice::<Wait>(&text).ok()));
    }
    Ok(waits)
}

fn files(mailbox: &Mailbox) -> io::Result<Vec<PathBuf>> {
    let names = mailbox.store.list(Path::new(layout::INBOX))?.into_iter().map(|entry| entry.name);
    Ok(names.filter(|name| layout::is_of_a_wait(name)).map(|name| Path::new(layout::INBOX).join(name)).collect())
}
