//! The one narrow trait that all of the queue's I/O passes, so that tests can fail it and cut its power.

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
    /// A link, pipe, socket or device. It is never opened.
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
    /// Use the directory that is at the store's path now. If there is none, make it, though never its worktree.
    Create,
    /// Use the directory that is at the store's path now.
    Find,
    /// Fail unless the path still leads to the directory of last time. A mount cannot move to another.
    Keep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attachment {
    Same,
    /// Another directory than last time: nothing that was known of it holds.
    New,
}

/// Paths are relative to the store, and no link in one is followed.
///
/// No change is durable until it is synced. Syncing a file keeps its bytes. Syncing a directory
/// keeps the changes to its entries, and a rename is kept or lost as a whole.
pub trait Disk: Send + Sync {
    /// Finds the store's directory, which may have been removed or replaced since the last call.
    fn attach(&self, how: Attach) -> io::Result<Attachment>;
    /// Keeps other handoff-fs processes out until `unlock`. False means that one of them has the lock.
    fn try_lock(&self) -> io::Result<bool>;
    fn unlock(&self);
    /// A word that stays the same only for as long as no unsynced change can have been lost.
    fn boot_id(&self) -> io::Result<String>;

    fn stat(&self, path: &Path) -> io::Result<Stat>;
    fn list(&self, dir: &Path) -> io::Result<Vec<DirEntry>>;
    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>>;
    fn writers(&self, path: &Path) -> Writers;
    /// As `writers`, where a slow answer is better than none.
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
    /// Sets the time of the last change to now.
    fn touch(&self, path: &Path) -> io::Result<()>;
    /// Keeps the file open for writing while the result lives, which `writers` tells any process.
    fn hold_open(&self, path: &Path) -> io::Result<Box<dyn Send>>;

    fn sync(&self, path: &Path) -> io::Result<()>;
    /// Starts a sync, which the returned function waits for.
    fn start_sync(&self, path: &Path) -> FinishSync;
}
