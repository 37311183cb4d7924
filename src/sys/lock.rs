//! A lock that shows that a process is alive, such as the one that `run` holds for each role.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, Pid, fcntl_getlk, getpid};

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
        Self::owner(path).is_some()
    }

    pub fn owner(path: &Path) -> Option<LockOwner> {
        let own_locks = OWN_LOCKS.lock();
        if own_locks.contains(path) {
            return Some(LockOwner { pid: Some(getpid()) });
        }
        let lock = fcntl_getlk(File::open(path).ok()?, &Flock::from(FlockType::WriteLock)).ok()??;
        Some(LockOwner { pid: lock.pid })
    }

    /// Replaces the contents of the locked file. They outlast the process.
    pub fn write(&self, contents: &[u8]) -> io::Result<()> {
        self.file.iter().try_for_each(|mut file| file.set_len(0).and_then(|()| file.write_all(contents)))
    }
}

/// The process that holds a lock. Its pid is unknown if it is outside our pid namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LockOwner {
    pub pid: Option<Pid>,
}

/// Takes a shared POSIX lock on one byte of `file`, which may be a directory.
pub fn lock_byte(file: &File, byte: u8) -> io::Result<()> {
    // SAFETY: `flock` consists of integers, so zeroes are valid.
    let mut lock: libc::flock = unsafe { std::mem::zeroed() };
    (lock.l_type, lock.l_whence, lock.l_start, lock.l_len) = (libc::F_RDLCK as _, libc::SEEK_SET as _, byte.into(), 1);
    // SAFETY: the descriptor is open, and the call only reads `lock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLK, &lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Finds the process that has locked a byte of `file`, other than this one.
pub fn owner_of_byte(file: &File, byte: u8) -> io::Result<Option<LockOwner>> {
    let range = Flock { start: byte.into(), length: 1, ..Flock::from(FlockType::WriteLock) };
    Ok(fcntl_getlk(file, &range)?.map(|lock| LockOwner { pid: lock.pid }))
}

impl Drop for ProcessLock {
    fn drop(&mut self) {
        let mut own_locks = OWN_LOCKS.lock();
        drop(self.file.take());
        own_locks.remove(&self.path);
    }
}
