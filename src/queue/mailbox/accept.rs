//! The two ways in which a send is committed. After either, recovery finds it in the outbox and carries it through.
//!
//! The usual way is a pledge: a second, private name for the sender's staged file, in the outbox. That name holds a
//! hash of the text, so recovery can tell a whole file from a torn one. The file and the name therefore need no order,
//! and are synced together.
//!
//! Any other send is renamed into the outbox, which takes a round of syncs before it and one after.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use super::{Error, Locked, Result};
use crate::store::{FileKind, Folder, Overwrite, Staged, Store, layout};

pub(in crate::queue) struct Pledge(PathBuf);

impl Pledge {
    /// `None` if the link cannot be made, as on a filesystem that has none.
    pub fn make(file: &Staged, name: &OsStr, text: &[u8]) -> Option<Self> {
        let path = layout::pledge_path(name, text);
        file.link(&path).ok().map(|()| Self(path))
    }

    pub fn withdraw(self, store: &Store) -> Result<()> {
        store.remove_file(&self.0).and_then(|()| store.sync(Folder::Outbox.path())).map_err(Error::InDoubt)
    }

    /// For a send that has reached everyone. If a crash brings the pledge back, recovery finds nobody who lacks it.
    pub fn discharge(self, store: &Store) -> io::Result<()> {
        store.remove_file(&self.0)
    }

    /// Turns it into a send that waits in the outbox under its own name, unless a crash has torn it.
    pub fn redeem(self, locked: &mut Locked) -> io::Result<()> {
        let (store, Self(path)) = (locked.store, self);
        let (Some(name), Some(text)) = (layout::subject_of_pledge(layout::file_name(&path)), store.read(&path)?) else {
            return Ok(());
        };
        if layout::pledge_path(name, &text) != path {
            return store.remove_file(&path);
        }
        // Its sender may have been killed before the first round.
        store.sync(&path)?;
        // It goes to `sent/` again, or to `failed/` if someone turns out to lack it.
        let sent = Folder::Sent.join(name);
        if store.read(&sent)?.is_some_and(|record| record == text) {
            store.remove_file(&sent)?;
            locked.index().refresh(&sent)?;
        }
        // This is done even if it had gone, since whoever removed it may have died before its sync.
        store.sync(Folder::Sent.path())?;
        store.rename(&path, &Folder::Outbox.join(name), Overwrite::Yes)
    }
}

/// The pledges in the outbox. Under the lock, each belongs to a send that was interrupted.
pub(in crate::queue) fn pledges(store: &Store) -> io::Result<Vec<Pledge>> {
    let files = store.list(Folder::Outbox.path())?.into_iter().filter(|entry| entry.kind == FileKind::File);
    let pledges = files.filter(|entry| layout::subject_of_pledge(&entry.name).is_some());
    Ok(pledges.map(|entry| Pledge(Folder::Outbox.join(entry.name))).collect())
}

pub(in crate::queue) fn redeem_pledges(locked: &mut Locked) -> io::Result<()> {
    pledges(locked.store)?.into_iter().try_for_each(|pledge| pledge.redeem(locked))
}

/// Puts a synced file at `pending` in the outbox for good, or else leaves no send behind.
pub(in crate::queue) fn by_rename(store: &Store, file: Staged, source: Option<&Path>, pending: &Path) -> Result<()> {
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
