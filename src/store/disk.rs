//! Defines `Disk`, the trait for all of the queue's file I/O, so that tests can inject errors and power cuts.

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::time::SystemTime;

use crate::handoff::name;
use crate::sys::files::{FinishSync, Writers};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    File,
    Directory,
    /// A symlink, pipe, socket or device. These are never opened.
    Other,
}

#[derive(Clone, Debug)]
pub struct DirEntry {
    pub name: OsString,
    pub kind: FileKind,
    pub inode: u64,
}

impl DirEntry {
    pub fn is_batch(&self) -> bool {
        self.kind == FileKind::Directory && name::is_batch(&self.name) && !name::is_handoff(&self.name)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Stat {
    pub kind: FileKind,
    pub len: u64,
    pub modified: SystemTime,
    pub device: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overwrite {
    Yes,
    /// Fail with `AlreadyExists` if the target name is taken.
    No,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attach {
    /// Open the store's directory, creating it if it is missing. The worktree itself is never created.
    Create,
    /// Open whichever directory is at the store's path now, even if it has been replaced.
    Find,
    /// Keep the open directory, and fail if the store's path no longer leads to it. A mount cannot switch directories.
    Keep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attachment {
    Same,
    /// The store's directory is not the one that was open before, so all cached state is invalid.
    New,
}

/// The file operations on one store. Paths are relative to the store, and symlinks are never followed.
///
/// No change is durable until it is synced. Syncing a file keeps its bytes. Syncing a directory
/// keeps the changes to its entries, and a rename is kept or lost as a whole.
pub trait Disk: Send + Sync {
    /// Finds the store's directory, which may have been removed or replaced since the last call.
    fn attach(&self, how: Attach) -> io::Result<Attachment>;
    /// Locks out other handoff-fs processes until `unlock`. Returns false if another process has the lock.
    fn try_lock(&self) -> io::Result<bool>;
    fn unlock(&self);
    /// Whether `attach` found a plain directory, which a mount has covered since.
    fn is_newly_covered(&self) -> bool {
        false
    }
    /// Returns an id that changes whenever unsynced changes may have been lost, as after a reboot.
    fn boot_id(&self) -> io::Result<String>;

    fn stat(&self, path: &Path) -> io::Result<Stat>;
    fn list(&self, dir: &Path) -> io::Result<Vec<DirEntry>>;
    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>>;
    fn writers(&self, path: &Path) -> Writers;
    /// Checks whether any process has the file open for writing, with a slow search if `writers` cannot tell.
    fn search_for_writers(&self, path: &Path) -> Writers {
        self.writers(path)
    }

    /// Creates the file, or overwrites it in place.
    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;
    /// Creates a file with `bytes`, which the caller will sync next. Fails with `AlreadyExists` if the name is taken.
    fn create(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;
    fn rename(&self, from: &Path, to: &Path, overwrite: Overwrite) -> io::Result<()>;
    fn link(&self, file: &Path, second_name: &Path) -> io::Result<()>;
    fn remove_file(&self, path: &Path) -> io::Result<()>;
    fn make_dir(&self, path: &Path) -> io::Result<()>;
    fn remove_dir(&self, path: &Path) -> io::Result<()>;
    /// Sets the modification time to now.
    fn touch(&self, path: &Path) -> io::Result<()>;
    /// Keeps the file open for writing until the result is dropped. Any process can detect that with `writers`.
    fn hold_open(&self, path: &Path) -> io::Result<Box<dyn Send>>;

    fn sync(&self, path: &Path) -> io::Result<()>;
    /// Starts an fsync of `path` in the background. Call the returned function to wait for it.
    fn start_sync(&self, path: &Path) -> FinishSync;
}
