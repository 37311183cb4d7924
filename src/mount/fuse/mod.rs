//! Connects a mailbox to the kernel through FUSE: mounts it, unmounts it, and passes filesystem calls to `view`.

#[cfg(feature = "fuse")]
mod adapter;
#[cfg(feature = "fuse")]
mod mount;
#[cfg(feature = "fuse")]
mod replies;

#[cfg(not(feature = "fuse"))]
pub use self::absent::{Mount, check_access};
#[cfg(feature = "fuse")]
pub use self::mount::{Mount, check_access};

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
    use std::path::Path;
    use std::sync::Arc;

    use super::CannotMount;
    use crate::agents::wake::WakeErrors;
    use crate::queue::{Mailbox, Queue};
    use crate::store::Directory;
    use crate::sys::mounts::Mounted;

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
        pub fn new(
            _: Arc<Queue>,
            _: Arc<Mailbox>,
            _: Arc<Directory>,
            _: Arc<WakeErrors>,
            _: impl FnOnce(),
        ) -> Result<Self, CannotMount> {
            Err(no_fuse())
        }

        pub fn is_live_at(&self, _: &Path, _: &[Mounted]) -> bool {
            match *self {}
        }

        pub fn unmount(self) -> io::Result<()> {
            match self {}
        }
    }
}
