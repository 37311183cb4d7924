//! The copies of drafts that are open on a mount, so that a daemon's death cannot lose text without a trace.
//!
//! A shell ignores an error from `close`, so a writer may never learn that its draft died with the daemon. The daemon
//! therefore copies each write to a private file. Whoever finds such a file afterwards moves its text to `failed/`.
//! The files are never synced: after a power cut the writers are gone too, and the files are only deleted.

use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::receipts;
use crate::handoff::{Failure, MAX_STORED_BYTES, Report};
use crate::queue::mailbox::{LockWait, Mailbox, Result, failed};
use crate::store::{Folder, if_present, layout};

/// Where the text starts in a copy. The header comes before it, as a line of JSON. An empty line means no draft.
pub const TEXT_OFFSET: usize = 2048;

#[derive(Serialize, Deserialize)]
pub struct Header {
    pub boot_id: String,
    pub name: OsString,
    pub len: usize,
    /// The `created_at` of the send, once the draft has been submitted.
    pub sent_at: Option<Timestamp>,
}

/// Returns the path for one of this process's own copies.
#[cfg(any(feature = "fuse", test))]
pub fn own_path(home: &Mailbox, number: usize) -> PathBuf {
    use std::hash::{BuildHasher, RandomState};
    layout::open_draft_path(*home.send_log.open_drafts_owner.get_or_init(|| RandomState::new().hash_one(())), number)
}

/// Moves the text of the drafts that a dead daemon had open to `failed/`, unless it had sent them.
pub(in crate::queue) fn rescue(home: &Mailbox) -> Result<()> {
    for path in left_by_others(home)? {
        let unsent = read_unsent(home, &path)?;
        let locked = home.lock(LockWait::Brief)?;
        if let Some((name, text)) = unsent
            && locked.store.exists(&path)?
            && !is_in_failed(home, &name, &text)?
        {
            let problem = "the daemon ended while it was open, so it may be cut short; write it again".to_owned();
            failed::save(&locked, &name, &text, &Report::new(Failure::NotStored, vec![problem]))?;
        }
        if_present(locked.store.remove_file(&path))?;
    }
    Ok(())
}

fn left_by_others(home: &Mailbox) -> io::Result<Vec<PathBuf>> {
    let names = home.store.list(Path::new(""))?.into_iter().map(|entry| entry.name);
    let own = home.send_log.open_drafts_owner.get().copied();
    let is_left = |name: &OsString| layout::owner_of_open_draft(name).is_some_and(|owner| Some(owner) != own);
    Ok(names.filter(is_left).map(PathBuf::from).collect())
}

/// Returns the name and the text of the draft in a copy, if it has one that was not sent.
fn read_unsent(home: &Mailbox, path: &Path) -> Result<Option<(OsString, Vec<u8>)>> {
    let bytes = if_present(home.store.disk().read(path, TEXT_OFFSET + MAX_STORED_BYTES))?.unwrap_or_default();
    let line = bytes.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let Ok(Header { boot_id, name, len, sent_at }) = serde_json::from_slice(line) else { return Ok(None) };
    let find_send = |at| receipts::find_send_created_at(home, at, LockWait::Brief);
    let is_unsent = boot_id == home.store.disk().boot_id()?
        && Path::new(&name).file_name() == Some(&name)
        && sent_at.map(find_send).transpose()?.flatten().is_none();
    Ok(is_unsent.then(|| (name, bytes.into_iter().skip(TEXT_OFFSET).take(len).collect())))
}

fn is_in_failed(home: &Mailbox, name: &OsStr, text: &[u8]) -> io::Result<bool> {
    Ok(home.store.read(&Folder::Failed.join(layout::truncated_name(name)))?.is_some_and(|saved| saved == text))
}
