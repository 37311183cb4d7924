//! Files by descriptor: where they are, what they are, and who is writing them.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use rustix::fs::{AtFlags, RenameFlags, renameat, renameat_with, statat};
use rustix::io::Errno;
use rustix::process::geteuid;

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

/// How `replace_with` writes a file.
#[derive(Clone, Copy, Default)]
pub struct ReplaceOptions {
    /// The permission bits. By default the old file's are kept.
    pub mode: Option<u32>,
    /// For a file that means nothing after a power cut, and whose writer must not wait for the disk.
    pub skip_sync: bool,
}

/// Replaces `file` atomically: readers and crashes see the old contents or the new, and a full disk leaves the old.
///
/// A link at `file` is replaced, not followed. A missing directory is made, as by `make_dir`.
pub fn replace(file: &Path, contents: &[u8]) -> io::Result<()> {
    replace_with(file, contents, ReplaceOptions::default())
}

pub fn replace_with(file: &Path, contents: &[u8], options: ReplaceOptions) -> io::Result<()> {
    let dir = file.parent().ok_or(io::ErrorKind::InvalidInput)?;
    make_dir(dir)?;
    let mut new = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(dir)?;
    if let Some(mode) = options.mode.or_else(|| Some(file.metadata().ok()?.mode())) {
        new.as_file().set_permissions(Permissions::from_mode(mode))?;
    }
    new.write_all(contents)?;
    if !options.skip_sync {
        new.as_file().sync_data()?;
    }
    give_to_owner_of(dir, new.path());
    new.persist(file).map(drop).map_err(|failure| failure.error)
}

/// Makes `dir` if it is missing. Its parent must exist, so that a removed project does not come back.
pub fn make_dir(dir: &Path) -> io::Result<()> {
    match fs::create_dir(dir) {
        Err(_) if dir.is_dir() => Ok(()),
        made => made.map(|()| give_to_owner_of(dir.parent().unwrap_or(dir), dir)),
    }
}

/// What a command under `sudo` makes must stay writable for the project's owner.
fn give_to_owner_of(dir: &Path, made: &Path) {
    if geteuid().is_root()
        && let Ok(dir) = dir.metadata()
    {
        let _it_still_serves_root = chown(made, Some(dir.uid()), Some(dir.gid()));
    }
}
