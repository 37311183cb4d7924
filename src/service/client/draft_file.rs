//! Prepares a draft file for `send`. The file's location decides whether it is kept, removed after sending or refused.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::daemon::DAEMON_TIMEOUT;
use crate::handoff::MAX_STORED_BYTES;
use crate::service::{Call, Error};
use crate::store::{Entry, layout};
use crate::sys::text::printable_path;
use crate::sys::wait::with_timeout;

pub struct DraftFile {
    pub call: Call,
    /// The draft file that the caller must delete after a successful send, if any.
    pub to_remove: Option<PathBuf>,
}

impl DraftFile {
    /// Reads a draft that has no file, such as standard input.
    pub fn from_stream(input: impl Read) -> io::Result<Self> {
        Ok(Self { call: Call::Send { name: "draft".into(), text: read_draft(input)? }, to_remove: None })
    }

    /// Prepares `file` to be sent by the role of `worktree`.
    pub fn at(file: &Path, worktree: &Path) -> Result<Self, Error> {
        let unreadable = |error: io::Error| Error::unreadable(file, error);
        let Some(real) = resolved_path(file).map_err(unreadable)? else {
            return File::open(file).and_then(Self::from_stream).map_err(unreadable);
        };
        let entry = match layout::split_at_store(&real) {
            Some((owner, path)) if owner == worktree => {
                return Ok(Self { call: Call::SendFile { path: path.into() }, to_remove: None });
            }
            Some((_, path)) => Entry::of(path),
            None => Entry::Plain,
        };
        if entry.is_send() {
            let file = printable_path(file);
            let reason = format!("{file} is in another role's outbox, and is sent from there; it was not sent again");
            return Err(Error::NotAllowed { reason });
        }
        let name: OsString = layout::file_name(file).to_owned();
        let text = with_timeout(DAEMON_TIMEOUT, move || read_draft(File::open(real)?)).map_err(unreadable)?;
        // Only an ordinary file is removed after sending. Another role's mail and failed sends must stay.
        Ok(Self { call: Call::Send { name, text }, to_remove: (entry == Entry::Plain).then(|| file.to_owned()) })
    }

    /// Whether `file` is a draft in some role's outbox, from where it is sent even if this command fails.
    pub fn is_in_an_outbox(file: &Path) -> bool {
        let real = resolved_path(file).ok().flatten();
        real.is_some_and(|real| layout::split_at_store(&real).is_some_and(|(_, path)| Entry::of(path).is_send()))
    }
}

/// Resolves the symlinks in `file`, even if the file was just removed. `None` for a pipe, a device or a descriptor.
fn resolved_path(file: &Path) -> io::Result<Option<PathBuf>> {
    let file = std::path::absolute(file)?;
    if file.starts_with("/dev/fd") || file == Path::new("/dev/stdin") {
        return Ok(None);
    }
    // Use a timeout, because `stat` hangs if the file is in a mount whose daemon is suspended.
    with_timeout(DAEMON_TIMEOUT, move || match file.metadata() {
        Ok(found) if !found.is_file() => Ok(None),
        _ => file
            .canonicalize()
            .or_else(|_| Ok(layout::parent(&file).canonicalize()?.join(layout::file_name(&file))))
            .map(Some),
    })
}

/// Reads a draft up to one byte past the size limit, so that validation can detect an oversized draft.
fn read_draft(input: impl Read) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    input.take(MAX_STORED_BYTES as u64 + 1).read_to_end(&mut text)?;
    Ok(text)
}
