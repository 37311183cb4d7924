//! The kernel's side: mounting, unmounting, and translating its calls for the view. No rules live here.

#[cfg(not(feature = "fuse"))]
mod absent;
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

const WITHOUT_FUSE: &str = "Or do without: `handoff-fs mount --no-fuse`, with the commands `send`, `next` and `done`.";

/// Why a mailbox cannot be mounted, and how to fix that.
#[derive(Debug, thiserror::Error)]
#[error("{problem}; {cure}")]
pub struct Obstacle {
    pub problem: String,
    pub cure: String,
}

impl Obstacle {
    fn new(problem: String, cure: &str) -> Self {
        Self { problem, cure: format!("{cure}. {WITHOUT_FUSE}") }
    }
}
