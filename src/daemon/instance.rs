//! One daemon for each project.
//!
//! Both locks are on git's common directory itself, so there is no file to clean away or go stale.
//! An `flock` keeps a second daemon out, until the guardian too has ended. A POSIX read lock, which
//! can be asked about without being taken, tells everyone else the daemon's pid.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::fs::{FlockOperation, fcntl_lock, flock};
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, Pid, PidfdFlags, Signal, fcntl_getlk, pidfd_open, pidfd_send_signal};

use crate::project::Checkout;
use crate::project::child::is_readable_within;

/// A daemon that is running. Its pid is unknown if it is outside our pid namespace.
#[derive(Clone, Copy, Debug)]
pub struct Running {
    pub pid: Option<Pid>,
}

/// Never call this in the daemon: closing any descriptor of the directory would drop its POSIX lock.
pub fn running(checkout: &Checkout) -> io::Result<Option<Running>> {
    holder(&File::open(&checkout.git_dir)?)
}

fn holder(git_dir: &File) -> io::Result<Option<Running>> {
    Ok(fcntl_getlk(git_dir, &Flock::from(FlockType::WriteLock))?.map(|lock| Running { pid: lock.pid }))
}

/// The right to mount and unmount a project.
pub struct Instance(File);

impl Instance {
    /// `None` if a daemon is running. Waits out one that is just starting or being cleared up after.
    pub fn acquire(checkout: &Checkout) -> Result<Option<Self>> {
        const PATIENCE: Duration = Duration::from_secs(15);
        let git_dir =
            File::open(&checkout.git_dir).with_context(|| format!("cannot open {}", checkout.git_dir.display()))?;
        let start = Instant::now();
        loop {
            match flock(&git_dir, FlockOperation::NonBlockingLockExclusive) {
                Ok(()) => return Ok(Some(Self(git_dir))),
                Err(Errno::WOULDBLOCK) if holder(&git_dir)?.is_some() => return Ok(None),
                Err(Errno::WOULDBLOCK) if start.elapsed() < PATIENCE => sleep(Duration::from_millis(2)),
                Err(error) => bail!(
                    "cannot lock {}: {error}; see which process holds it with `lslocks`",
                    checkout.git_dir.display()
                ),
            }
        }
    }

    /// A descriptor that holds the `flock` for as long as it is open. Close it before `announce`.
    pub(super) fn share(&self) -> io::Result<File> {
        self.0.try_clone()
    }

    pub(super) fn announce(&self) -> io::Result<()> {
        Ok(fcntl_lock(&self.0, FlockOperation::NonBlockingLockShared)?)
    }
}

/// A process that can be signalled with no fear that its pid has gone to another.
pub struct Process(OwnedFd);

impl Process {
    /// `None` if it has ended.
    pub fn open(pid: Pid) -> io::Result<Option<Self>> {
        match pidfd_open(pid, PidfdFlags::empty()) {
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => Ok(None),
            opened => Ok(Some(Self(opened?))),
        }
    }

    /// Asks it to end, and kills it if it has not after `grace`.
    pub fn stop(&self, grace: Duration) -> io::Result<()> {
        for signals in [[Signal::TERM, Signal::CONT], [Signal::KILL, Signal::KILL]] {
            match signals.into_iter().try_for_each(|signal| pidfd_send_signal(&self.0, signal)) {
                Err(Errno::SRCH) => return Ok(()),
                sent => sent?,
            }
            if is_readable_within(&self.0, Some(grace))? {
                return Ok(());
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}
