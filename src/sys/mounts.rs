//! The mounts of handoff-fs: listing them, and removing them.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use super::platform::mounts::*;
use super::wait::with_timeout;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mounted {
    pub point: PathBuf,
    /// The main checkout of the project that it serves.
    pub project: PathBuf,
    pub device: u64,
}

/// Whether the daemon behind a mount is gone. The kernel says so at once, so one that is silent is alive.
pub fn is_dead(point: &Path) -> bool {
    let point = point.to_owned();
    with_timeout(Duration::from_secs(1), move || Ok(rustix::fs::statfs(point)?))
        .is_err_and(|error| is_disconnected(&error))
}

/// Whether a call failed because the mount that it was made on has ended.
pub fn is_disconnected(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotConnected | io::ErrorKind::ConnectionAborted)
}
