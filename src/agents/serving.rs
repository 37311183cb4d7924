//! One `run` for each role. Its lock can be asked about without being taken, and ends with its process.

use std::fs::File;
use std::io;

use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, fcntl_getlk};

use super::presence::file;
use crate::handoff::RoleName;
use crate::project::Checkout;

/// The right to serve a role.
pub struct Serving {
    _locked: File,
}

impl Serving {
    /// `None` if another `run` has the role.
    pub fn begin(checkout: &Checkout, role: &RoleName) -> io::Result<Option<Self>> {
        checkout.make_agents_dir()?;
        let lock = File::options().append(true).create(true).open(file(checkout, role, "run"))?;
        match fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN | Errno::ACCESS) => Ok(None),
            locked => Ok(locked.map(|()| Some(Self { _locked: lock }))?),
        }
    }
}

/// Never call this in `run` itself: closing any descriptor of the file would drop its lock.
pub fn is_served(checkout: &Checkout, role: &RoleName) -> bool {
    let holder = |lock: File| fcntl_getlk(lock, &Flock::from(FlockType::WriteLock)).ok().flatten();
    File::open(file(checkout, role, "run")).ok().and_then(holder).is_some()
}
