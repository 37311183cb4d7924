//! Accepting a send: recording it durably in the outbox, so that recovery completes it after a crash. Two ways exist.
//!
//! The usual way is a *pledge*: a private hard link in the outbox to the sender's staged file. The link's name holds a
//! hash of the text, so recovery can tell a whole file from a torn one. So the file and the link are synced together.
//!
//! Any other send is renamed into the outbox, which takes one round of syncs before the rename and one after.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use super::{Error, Locked, Result};
use crate::store::{FileKind, Folder, Overwrite, Staged, Store, layout};

pub struct Pledge(PathBuf);

impl Pledge {
    /// Links the staged file into the outbox. Returns `None` if that fails, as on a filesystem without hard links.
    pub fn make(file: &Staged, name: &OsStr, text: &[u8]) -> Option<Self> {
        let path = layout::pledge_path(name, text);
        file.link(&path).ok().map(|()| Self(path))
    }

    pub fn withdraw(self, store: &Store) -> Result<()> {
        store.remove_file(&self.0).and_then(|()| store.sync(Folder::Outbox.path())).map_err(Error::InDoubt)
    }

    /// Deletes the pledge once every recipient has its copy. No fsync is needed: recovery never delivers twice.
    pub fn discharge(self, store: &Store) -> io::Result<()> {
        store.remove_file(&self.0)
    }

    /// Renames the pledge to an ordinary outbox file, for recovery to send. Deletes it if a crash corrupted its text.
    pub fn redeem(self, locked: &mut Locked) -> io::Result<()> {
        let Self(path) = self;
        let store = locked.store;
        let Some(name) = layout::send_name_of_pledge(layout::file_name(&path)) else { return Ok(()) };
        let Some(text) = store.read(&path)? else { return Ok(()) };
        if layout::pledge_path(name, &text) != path {
            return store.remove_file(&path);
        }
        // Sync the pledged file, since its sender may have been killed before doing so.
        store.sync(&path)?;
        // Remove the send's record from `sent/`. Recovery puts it back, or in `failed/` if a recipient lacks a copy.
        let sent = Folder::Sent.join(name);
        if store.read(&sent)?.is_some_and(|record| record == text) {
            store.remove_file(&sent)?;
            locked.index().refresh(&sent)?;
        }
        // Sync `sent/` even if nothing was removed: an earlier process may have removed the record and died unsynced.
        store.sync(Folder::Sent.path())?;
        store.rename(&path, &Folder::Outbox.join(name), Overwrite::Yes)
    }
}

/// Lists the pledges in the outbox. If the caller holds the mailbox lock, each belongs to an interrupted send.
pub fn pledges(store: &Store) -> io::Result<Vec<Pledge>> {
    let files = store.list(Folder::Outbox.path())?.into_iter().filter(|entry| entry.kind == FileKind::File);
    let pledges = files.filter(|entry| layout::send_name_of_pledge(&entry.name).is_some());
    Ok(pledges.map(|entry| Pledge(Folder::Outbox.join(entry.name))).collect())
}

pub fn requeue_pledges(locked: &mut Locked) -> io::Result<()> {
    pledges(locked.store)?.into_iter().try_for_each(|pledge| pledge.redeem(locked))
}

/// Accepts a send by durably renaming its file to the outbox path `pending`. An error leaves no new send behind.
pub fn by_rename(store: &Store, file: Staged, source: Option<&Path>, pending: &Path) -> Result<()> {
    let was_pending = store.exists(pending)?;
    // Replace the draft with its sealed form before renaming it. If both existed after a
    // crash, recovery would send the message twice.
    file.place(source.unwrap_or(pending), Overwrite::Yes)?;
    if let Some(source) = source.filter(|&source| source != pending) {
        store.rename(source, pending, Overwrite::Yes)?;
    }
    let Err(error) = store.sync(Folder::Outbox.path()) else { return Ok(()) };
    if !was_pending {
        let withdrawn = match source {
            Some(source) => store.rename(pending, source, Overwrite::No),
            None => store.remove_file(pending),
        };
        withdrawn.and_then(|()| store.sync(Folder::Outbox.path())).map_err(Error::InDoubt)?;
    }
    Err(error.into())
}
