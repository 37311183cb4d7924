//! Writes the copy of an open draft that `queue::send::open_drafts` rescues if the daemon dies.
//!
//! The files are used again and again, so that a send pays for no new file.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};

use crate::queue::Mailbox;
use crate::queue::send::open_drafts::{self, Header, TEXT_OFFSET};
use crate::service::request::join;
use crate::store::{Directory, Disk};

const MAX_IDLE_FILES: usize = 4;
/// A file that has held a longer text is deleted instead of being used again.
const MAX_REUSED_BYTES: usize = 64 << 10;

/// The files that one mount has for copies.
pub struct Mirrors {
    mailbox: Arc<Mailbox>,
    directory: Arc<Directory>,
    boot_id: OnceLock<String>,
    /// How many files have been made, and those that are not in use.
    files: Mutex<(usize, Vec<(PathBuf, File)>)>,
}

impl Mirrors {
    pub fn new(mailbox: Arc<Mailbox>, directory: Arc<Directory>) -> Self {
        Self { mailbox, directory, boot_id: OnceLock::new(), files: Mutex::default() }
    }

    pub(super) fn take(self: &Arc<Self>) -> io::Result<Mirror> {
        let (count, idle) = &mut *self.files.lock();
        let mut create = || {
            *count += 1;
            let path = open_drafts::own_path(&self.mailbox, *count);
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
            self.directory.open_file(&path, flags, Mode::from_raw_mode(0o666)).map(|file| (path, file))
        };
        let file = Some(idle.pop().map_or_else(&mut create, Ok)?);
        Ok(Mirror { mirrors: self.clone(), file, copied: 0, longest: 0 })
    }

    pub(super) fn remove_idle_files(&self) {
        self.files.lock().1.drain(..).for_each(|(path, _)| _ = self.directory.remove_file(&path));
    }
}

/// The copy of one draft. Dropping it marks the draft as no longer open.
pub(super) struct Mirror {
    mirrors: Arc<Mirrors>,
    file: Option<(PathBuf, File)>,
    /// How many bytes at the start of the draft are in the file as they are.
    copied: usize,
    longest: usize,
}

impl Mirror {
    pub fn record_change_at(&mut self, offset: usize) {
        self.copied = self.copied.min(offset);
    }

    pub fn update(&mut self, name: &OsStr, text: &[u8], sent_at: Option<Timestamp>) -> io::Result<()> {
        let Some((_, file)) = &self.file else { return Ok(()) };
        self.longest = self.longest.max(text.len());
        file.write_all_at(text.get(self.copied..).unwrap_or_default(), (TEXT_OFFSET + self.copied) as u64)?;
        self.copied = text.len();
        let boot_id = self.mirrors.boot_id.get_or_init(|| self.mirrors.directory.boot_id().unwrap_or_default());
        let header = Header { boot_id: boot_id.clone(), name: name.to_owned(), len: text.len(), sent_at };
        file.write_all_at(&join(&header, &[])?, 0)
    }
}

impl Drop for Mirror {
    fn drop(&mut self) {
        let Some((path, file)) = self.file.take() else { return };
        let idle = &mut self.mirrors.files.lock().1;
        if idle.len() < MAX_IDLE_FILES && self.longest <= MAX_REUSED_BYTES && file.write_all_at(b"\n", 0).is_ok() {
            idle.push((path, file));
        } else if let Err(error) = self.mirrors.directory.remove_file(&path) {
            log::debug!("cannot remove {}: {error}", path.display());
        }
    }
}
