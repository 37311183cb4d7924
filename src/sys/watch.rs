//! Watching directories for changes.

use std::ffi::OsStr;

pub use super::platform::watch::{WATCH_CURE, Watches};

/// The events that a watch reports. Renames and removals are always included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// A writer closed a file or, where the system reports no closes, wrote to it.
    Finished,
    /// A file or a directory was created.
    Created,
    CreatedAndFinished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WatchId(pub(super) i32);

pub enum WatchEvent<'a> {
    /// The entry `name` changed in a watched directory. `is_finished` means that it was closed or renamed into place.
    Name { watch: WatchId, name: &'a OsStr, is_finished: bool },
    /// The watched directory itself has moved or gone.
    Gone(WatchId),
    /// The watcher dropped some events, so the caller must rescan its directories.
    Overflow,
}
