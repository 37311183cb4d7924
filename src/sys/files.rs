//! Files by descriptor: where they are, what they are, and who is writing them.

use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;

use rustix::fs::{AtFlags, RenameFlags, renameat, renameat_with, statat};
use rustix::io::Errno;

pub use super::platform::files::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub device: u64,
    pub inode: u64,
}

/// Whether any process has a file open for writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writers {
    Some,
    None,
    /// The file is another user's, or its filesystem or the system has no leases.
    Unknown,
}

/// Renames a file, unless its new name is taken.
pub fn rename_if_free(from_dir: impl AsFd, from: &OsStr, to_dir: impl AsFd, to: &OsStr) -> io::Result<()> {
    match renameat_with(&from_dir, from, &to_dir, to, RenameFlags::NOREPLACE) {
        // Folders that are shared into a container often lack the flag. The caller's lock makes up for it.
        Err(Errno::INVAL | Errno::NOTSUP) if statat(&to_dir, to, AtFlags::SYMLINK_NOFOLLOW).is_ok() => {
            Err(Errno::EXIST.into())
        }
        Err(Errno::INVAL | Errno::NOTSUP) => Ok(renameat(from_dir, from, to_dir, to)?),
        renamed => Ok(renamed?),
    }
}
