//! The locks that allow one daemon for each project, and the clean-up after a daemon has died.
//!
//! Both locks are on git's common directory itself, so there is no file to clean away or go stale.
//! An `flock` keeps a second daemon out until the daemon and its guardian process have both ended. A POSIX read lock,
//! which can be queried without being taken, tells other processes the daemon's pid. On systems where the two kinds of
//! lock conflict, the POSIX lock is on a file in that directory.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use rustix::fs::{FlockOperation, fcntl_lock, flock};
use rustix::process::{Flock, FlockType, Pid, fcntl_getlk};

use crate::project::Checkout;
use crate::store::if_present;
use crate::sys::files::{LOCK_FINDER, LOCKS_ARE_SEPARATE};
use crate::sys::mounts::{self, Mounted};
use crate::sys::{Clock, socket};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot lock {}: {cause}; see which process holds it with `{LOCK_FINDER}`", git_dir.display())]
    Lock { git_dir: PathBuf, cause: io::Error },
    #[error("cannot unmount {}: {cause}", point.display())]
    Unmount { point: PathBuf, cause: io::Error },
    #[error("cannot list the mounts: {0}")]
    MountTable(io::Error),
}

/// A daemon that is running. Its pid is unknown if it is outside our pid namespace.
#[derive(Clone, Copy, Debug)]
pub struct RunningDaemon {
    pub pid: Option<Pid>,
}

/// Finds the project's running daemon. The daemon must not call this: closing the file would drop its POSIX lock.
pub fn running(checkout: &Checkout) -> io::Result<Option<RunningDaemon>> {
    let Some(announced) = if_present(File::open(pid_lock_path(checkout)))? else { return Ok(None) };
    Ok(fcntl_getlk(announced, &Flock::from(FlockType::WriteLock))?.map(|lock| RunningDaemon { pid: lock.pid }))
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
    if let Ok(Some(RunningDaemon { pid: Some(pid) })) = running(checkout) {
        let _ = socket_name(checkout, pid).and_then(|name| socket::connect(&name, pid));
    }
}

/// The daemon lock. Only its holder may mount and unmount a project.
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
                    Ok(()) => {
                        let place = pid_lock_path(checkout);
                        if !place.exists() {
                            File::create(&place)?;
                        }
                        return Ok(Some(Self { git_dir, pid_lock: File::open(place)? }));
                    }
                    Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error.into()),
                    Err(_) if running(checkout)?.is_some() => return Ok(None),
                    Err(error) if clock.since(start) > TIMEOUT => return Err(error.into()),
                    Err(_) => clock.sleep(Duration::from_millis(2)),
                }
            }
        };
        acquire().map_err(|cause| Error::Lock { git_dir: checkout.git_dir.clone(), cause })
    }

    /// Duplicates the descriptor that holds the `flock`, for a child process. Close the copy before `publish_pid`.
    pub fn clone_lock_fd(&self) -> io::Result<File> {
        self.git_dir.try_clone()
    }

    pub fn publish_pid(&self) -> io::Result<()> {
        Ok(fcntl_lock(&self.pid_lock, FlockOperation::NonBlockingLockShared)?)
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
    let detach =
        |Mounted { point, .. }: Mounted| mounts::detach(&point).map_err(|cause| Error::Unmount { point, cause });
    // Try every mount before reporting the first error.
    let results: Vec<Result<(), Error>> = mounts_of(checkout)?.into_iter().rev().map(detach).collect();
    results.into_iter().collect()
}
