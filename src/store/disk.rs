//! The one narrow trait that all of the queue's I/O passes, so that tests can fail it and cut its power.

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::handoff::name;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    File,
    Directory,
    /// A link, pipe, socket or device. It is never opened.
    Other,
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub name: OsString,
    pub kind: FileKind,
    pub inode: u64,
}

impl Entry {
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

impl Stat {
    /// If the clock has stepped back, how far: such a file is not fresh either.
    pub fn age(&self) -> Duration {
        self.modified.elapsed().unwrap_or_else(|ahead| ahead.duration())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overwrite {
    Yes,
    /// Fail with EEXIST.
    No,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfMissing {
    /// Make the store's directory, though never its worktree.
    Create,
    Fail,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attachment {
    Same,
    /// Another directory than last time: nothing that was known of it holds.
    New,
}

pub type FinishSync = Box<dyn FnOnce() -> io::Result<()>>;

/// Paths are relative to the store, and no link in one is followed.
///
/// No change is durable until it is synced. Syncing a file keeps its bytes. Syncing a directory
/// keeps the changes to its entries, and a rename is kept or lost as a whole.
pub trait Disk: Send + Sync {
    /// Finds the store's directory, which may have been removed or replaced since the last call.
    fn attach(&self, if_missing: IfMissing) -> io::Result<Attachment>;
    /// Keeps other handoff-fs processes out until `unlock`.
    fn lock(&self) -> io::Result<()>;
    fn unlock(&self);

    fn stat(&self, path: &Path) -> io::Result<Stat>;
    fn list(&self, dir: &Path) -> io::Result<Vec<Entry>>;
    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>>;
    /// Whether some process has the file open for writing.
    fn has_writer(&self, path: &Path) -> bool;

    /// Creates the file, or overwrites it in place.
    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()>;
    fn set_modified(&self, path: &Path, time: SystemTime) -> io::Result<()>;
    fn rename(&self, from: &Path, to: &Path, overwrite: Overwrite) -> io::Result<()>;
    fn remove_file(&self, path: &Path) -> io::Result<()>;
    fn make_dir(&self, path: &Path) -> io::Result<()>;
    fn remove_dir(&self, path: &Path) -> io::Result<()>;

    fn sync(&self, path: &Path) -> io::Result<()>;
    /// Starts a sync, which the returned function waits for.
    fn start_sync(&self, path: &Path) -> FinishSync;
}
