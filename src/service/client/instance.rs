//! The locks that allow one daemon for each project, and the clean-up after a daemon has died.
//!
//! The locks are on git's common directory itself, so there is no file to clean away or go stale.
//! An `flock` keeps a second daemon out until the daemon and its holder have both ended. Each of the two also has a
//! POSIX read lock on one byte, which can be queried without being taken, and tells other processes its pid.
//! On systems where the two kinds of lock conflict, the POSIX locks are on a file in that directory.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use rustix::fs::{FlockOperation, flock};
use rustix::io::retry_on_intr;
use rustix::process::Pid;

use crate::project::Checkout;
use crate::store::if_present;
use crate::sys::files::{LOCK_FINDER, LOCKS_ARE_SEPARATE};
use crate::sys::mounts::{self, Mounted};
use crate::sys::{Clock, LockOwner, lock, socket};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot lock {}: {cause}; see which process holds it with `{LOCK_FINDER}`", git_dir.display())]
    Lock { git_dir: PathBuf, cause: io::Error },
    #[error("cannot unmount {}: {cause}", point.display())]
    Unmount { point: PathBuf, cause: io::Error },
    #[error("cannot list the mounts: {0}")]
    MountTable(io::Error),
}

/// The two processes that share the daemon lock. Each number is the byte that the process locks.
#[derive(Clone, Copy)]
pub enum Part {
    Daemon = 0,
    Holder = 1,
}

/// Finds one of the two processes. Neither may call this, or `running`: closing the file would drop its POSIX lock.
pub fn find(checkout: &Checkout, part: Part) -> io::Result<Option<LockOwner>> {
    if_present(File::open(pid_lock_path(checkout)))?.map_or(Ok(None), |file| lock::owner_of_byte(&file, part as u8))
}

/// Finds the project's running daemon. If the holder is about to start one, this waits for that.
pub fn running(checkout: &Checkout) -> io::Result<Option<LockOwner>> {
    /// This is longer than the holder goes on trying.
    const TIMEOUT: Duration = Duration::from_secs(5);
    let clock = Clock::system();
    let start = clock.instant();
    loop {
        let daemon = find(checkout, Part::Daemon)?;
        if daemon.is_some() || find(checkout, Part::Holder)?.is_none() || clock.since(start) > TIMEOUT {
            return Ok(daemon);
        }
        clock.back_off(start, Duration::from_millis(20));
    }
}

/// Blocks until the daemon and its holder have both ended.
pub fn await_end(checkout: &Checkout) -> io::Result<()> {
    let git_dir = File::open(&checkout.git_dir)?;
    retry_on_intr(|| flock(&git_dir, FlockOperation::LockExclusive))?;
    // Closing would not do: a child that another thread is starting may have a copy of the descriptor.
    Ok(flock(&git_dir, FlockOperation::Unlock)?)
}

fn pid_lock_path(checkout: &Checkout) -> PathBuf {
    if LOCKS_ARE_SEPARATE { checkout.git_dir.clone() } else { checkout.git_dir.join("handoff-fs.daemon") }
}

/// Removes the file that has the pid's lock, on systems that need one. No daemon may be running.
pub fn remove_pid_lock(checkout: &Checkout) -> io::Result<()> {
    if LOCKS_ARE_SEPARATE { Ok(()) } else { if_present(std::fs::remove_file(pid_lock_path(checkout))).map(drop) }
}

/// Returns the daemon's socket name. It includes the pid, since a killed daemon's socket can briefly outlast its lock.
pub fn socket_name(checkout: &Checkout, daemon: Pid) -> io::Result<String> {
    let git_dir = checkout.git_dir.metadata()?;
    Ok(format!("handoff-fs/{}/{}/{daemon}", git_dir.dev(), git_dir.ino()))
}

/// Asks the daemon, if it is reachable, to rescan its project. A connection with no request is the signal for that.
pub fn request_rescan(checkout: &Checkout) {
    if let Ok(Some(LockOwner { pid: Some(pid) })) = find(checkout, Part::Daemon) {
        let _ = socket_name(checkout, pid).and_then(|name| socket::connect(&name, pid));
    }
}

/// The daemon lock. Only a process that has it may mount and unmount a project.
pub struct Instance {
    git_dir: File,
    pid_lock: File,
}

impl Instance {
    /// Takes the daemon lock, or returns `None` if a daemon is running. Waits while one is starting or cleaning up.
    pub fn acquire(checkout: &Checkout, clock: &Clock) -> Result<Option<Self>, Error> {
        const TIMEOUT: Duration = Duration::from_secs(15);
        let start = clock.instant();
        let acquire = || -> io::Result<Option<Self>> {
            let git_dir = File::open(&checkout.git_dir)?;
            loop {
                match flock(&git_dir, FlockOperation::NonBlockingLockExclusive) {
                    Ok(()) => return Self::shared(checkout, git_dir.into()).map(Some),
                    Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error.into()),
                    Err(_) if find(checkout, Part::Daemon)?.is_some() => return Ok(None),
                    Err(error) if clock.since(start) > TIMEOUT => return Err(error.into()),
                    Err(_) => clock.sleep(Duration::from_millis(2)),
                }
            }
        };
        acquire().map_err(|cause| Error::Lock { git_dir: checkout.git_dir.clone(), cause })
    }

    /// Shares the lock of another process, which has passed on its `lock_fd`.
    pub fn shared(checkout: &Checkout, lock_fd: OwnedFd) -> io::Result<Self> {
        let place = pid_lock_path(checkout);
        if !place.exists() {
            File::create(&place)?;
        }
        Ok(Self { git_dir: lock_fd.into(), pid_lock: File::open(place)? })
    }

    /// The descriptor that has the `flock`. Closing a copy of it would drop this process's POSIX lock.
    pub fn lock_fd(&self) -> BorrowedFd<'_> {
        self.git_dir.as_fd()
    }

    /// Whether git's directory, which has the lock, has been deleted.
    pub fn is_deleted(&self) -> bool {
        self.git_dir.metadata().is_ok_and(|dir| dir.nlink() == 0)
    }

    pub fn publish_pid(&self, part: Part) -> io::Result<()> {
        lock::lock_byte(&self.pid_lock, part as u8)
    }
}

/// Lists a project's mounts, including dead mounts from before the project's directory was moved.
pub fn mounts_of(checkout: &Checkout) -> Result<Vec<Mounted>, Error> {
    let is_ours = |mounted: &Mounted| {
        mounted.project == checkout.root || mounted.point.starts_with(&checkout.root) && mounts::is_dead(&mounted.point)
    };
    Ok(mounts::list().map_err(Error::MountTable)?.into_iter().filter(is_ours).collect())
}

/// Unmounts every mount that a dead daemon left behind. The caller must hold the daemon lock (`Instance`).
pub fn clear_mounts(checkout: &Checkout) -> Result<(), Error> {
    clear_mounts_except(checkout, |_| false)
}

pub fn clear_mounts_except(checkout: &Checkout, is_kept: impl Fn(&Mounted) -> bool) -> Result<(), Error> {
    let detach =
        |Mounted { point, .. }: Mounted| mounts::detach(&point).map_err(|cause| Error::Unmount { point, cause });
    // Try every mount before reporting the first error.
    let unwanted = mounts_of(checkout)?.into_iter().rev().filter(|mounted| !is_kept(mounted));
    let results: Vec<Result<(), Error>> = unwanted.map(detach).collect();
    results.into_iter().collect()
}
