//! All of the queue's I/O goes through this trait, so that tests can inject errors and power cuts.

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
    /// Fail with `AlreadyExists`.
    No,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attach {
    /// Like `Find`, but create the directory if it is missing. The worktree itself is never created.
    Create,
    /// Use the directory that is at the store's path now.
    Find,
    /// Fail unless the path still leads to the same directory as before. A mount cannot switch directories.
    Keep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attachment {
    Same,
    /// A different directory than before, so all cached state is invalid.
    New,
}

/// Paths are relative to the store, and symlinks are never followed.
///
/// No change is durable until it is synced. Syncing a file keeps its bytes. Syncing a directory
/// keeps the changes to its entries, and a rename is kept or lost as a whole.
pub trait Disk: Send + Sync {
    /// Finds the store's directory, which may have been removed or replaced since the last call.
    fn attach(&self, how: Attach) -> io::Result<Attachment>;
    /// Locks out other handoff-fs processes until `unlock`. Returns false if another process has the lock.
    fn try_lock(&self) -> io::Result<bool>;
    fn unlock(&self);
    /// An id that changes whenever unsynced changes may have been lost, as after a reboot.
    fn boot_id(&self) -> io::Result<String>;

    fn stat(&self, path: &Path) -> io::Result<Stat>;
    fn list(&self, dir: &Path) -> io::Result<Vec<DirEntry>>;
    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>>;
    fn writers(&self, path: &Path) -> Writers;
    /// Like `writers`, but falls back on a slow search if the quick check cannot tell.
    fn search_for_writers(&self, path: &Path) -> Writers {
        self.writers(path)
    }

    /// Creates the file, or overwrites it in place.
    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;
    /// Makes a file that is about to be synced. Fails with `AlreadyExists` if its name is taken.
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
    /// Starts a sync, which the returned function waits for.
    fn start_sync(&self, path: &Path) -> FinishSync;
}
