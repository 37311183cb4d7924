//! A lock that shows that a process is alive, such as the one that `run` holds for each role.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, fcntl_getlk};

/// The files that this process has locked. It must not open one again: closing any descriptor of it drops the lock.
static OWN_LOCKS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

/// An exclusive POSIX file lock. It is released when its process exits, and others can test it without taking it.
pub struct ProcessLock {
    path: PathBuf,
    file: Option<File>,
}

impl ProcessLock {
    /// Takes the lock, or returns `None` if it is held.
    pub fn take(path: &Path) -> io::Result<Option<Self>> {
        let mut own_locks = OWN_LOCKS.lock();
        if own_locks.contains(path) {
            return Ok(None);
        }
        let file = File::options().append(true).create(true).open(path)?;
        match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN | Errno::ACCESS) => return Ok(None),
            locked => locked?,
        }
        own_locks.insert(path.to_owned());
        Ok(Some(Self { path: path.to_owned(), file: Some(file) }))
    }

    /// Whether any process holds the lock, this one included.
    pub fn is_held(path: &Path) -> bool {
        let own_locks = OWN_LOCKS.lock();
        let holder = |lock: File| fcntl_getlk(lock, &Flock::from(FlockType::WriteLock)).ok().flatten();
        own_locks.contains(path) || File::open(path).ok().and_then(holder).is_some()
    }
}

impl Drop for ProcessLock {
    fn drop(&mut self) {
        let mut own_locks = OWN_LOCKS.lock();
        drop(self.file.take());
        own_locks.remove(&self.path);
    }
}
