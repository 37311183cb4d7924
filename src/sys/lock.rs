//! A lock on a file that ends with its process, and can be asked about without being taken.

use std::fs::File;
use std::io;
use std::path::Path;

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, fcntl_getlk};

pub struct ProcessLock {
    _locked: File,
}

impl ProcessLock {
    /// `None` if another process has it.
    pub fn take(file: &Path) -> io::Result<Option<Self>> {
        let lock = File::options().append(true).create(true).open(file)?;
        match fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN | Errno::ACCESS) => Ok(None),
            locked => Ok(locked.map(|()| Some(Self { _locked: lock }))?),
        }
    }

    /// Its holder must never ask this: closing any descriptor of the file would drop the lock.
    pub fn is_held(file: &Path) -> bool {
        let holder = |lock: File| fcntl_getlk(lock, &Flock::from(FlockType::WriteLock)).ok().flatten();
        File::open(file).ok().and_then(holder).is_some()
    }
}
