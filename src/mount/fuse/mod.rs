//! Connects a mailbox to the kernel through FUSE: mounts it, unmounts it, and passes filesystem calls to `view`.

#[cfg(feature = "fuse")]
mod adapter;
#[cfg(feature = "fuse")]
mod mount;
#[cfg(feature = "fuse")]
mod replies;
#[cfg(feature = "fuse")]
mod resume;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

#[cfg(not(feature = "fuse"))]
pub use self::absent::{Mount, check_access};
#[cfg(feature = "fuse")]
pub use self::mount::{Mount, check_access};

use crate::agents::WakeErrors;
use crate::queue::{Mailbox, Queue};
use crate::store::Directory;

/// Daemons with the same number can take over each other's mounts. It must change with the answer to the kernel's
/// INIT, and with the records of the ledger.
pub const MOUNT_PROTOCOL: u32 = 1;

/// What a mount serves.
#[cfg_attr(not(feature = "fuse"), expect(dead_code))]
pub struct Served {
    pub queue: Arc<Queue>,
    pub mailbox: Arc<Mailbox>,
    pub directory: Arc<Directory>,
    pub wake_errors: Arc<WakeErrors>,
}

/// All that another daemon needs to take over a mount.
#[derive(Clone)]
pub struct KeptMount {
    pub facts: MountFacts,
    /// The FUSE connection, the directory beneath the mount, and the ledger.
    pub files: [Arc<OwnedFd>; 3],
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct MountFacts {
    pub device: u64,
    offer: KernelOffer,
}

/// The version and the capabilities in the kernel's INIT request, which it sends only once for each mount.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct KernelOffer {
    major: u32,
    minor: u32,
    flags: u64,
}

/// Why a mailbox cannot be mounted, and how to fix that.
#[derive(Debug, thiserror::Error)]
#[error("{problem}; {cure}")]
pub struct CannotMount {
    pub problem: String,
    pub cure: String,
}

impl CannotMount {
    fn new(problem: impl Into<String>, cure: &str) -> Self {
        let fallback = "Or do without: `handoff-fs mount --no-fuse`, with the commands `send`, `next` and `done`.";
        Self { problem: problem.into(), cure: format!("{cure}. {fallback}") }
    }
}

/// A stub for builds without the feature `fuse`, in which every mount fails.
#[cfg(not(feature = "fuse"))]
mod absent {
    use std::io;
    use std::time::Instant;

    use super::{CannotMount, KeptMount, Served};

    pub fn check_access() -> Result<(), CannotMount> {
        Err(no_fuse())
    }

    fn no_fuse() -> CannotMount {
        let cure = "install it with its default features, on Linux";
        CannotMount::new("this handoff-fs was built without FUSE", cure)
    }

    /// A stand-in for builds without FUSE. The enum is empty because `Mount::new` always fails in such a build.
    pub enum Mount {}

    impl Mount {
        pub fn new(_: Served, _: impl FnOnce()) -> Result<Self, CannotMount> {
            Err(no_fuse())
        }

        pub fn resume(_: Served, _: &KeptMount, _: impl FnOnce()) -> io::Result<Self> {
            Err(io::Error::other(no_fuse()))
        }

        pub fn kept(&self) -> &KeptMount {
            match *self {}
        }

        pub fn freeze(&self, _: Instant) {
            match *self {}
        }

        pub fn has_ended(&self) -> bool {
            match *self {}
        }

        pub fn unmount(self) -> io::Result<()> {
            match self {}
        }
    }
}
