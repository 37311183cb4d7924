//! Hearing of changes in directories.

use std::ffi::OsStr;

pub use super::platform::watch::{WATCH_CURE, Watches};

/// What to hear of. Each kind includes names that are moved in or out, or removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Files that a writer has closed or, where that cannot be told, has written to.
    Finished,
    /// Names that are made.
    Made,
    MadeAndFinished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WatchId(pub(super) i32);

pub enum Event<'a> {
    /// `is_finished` says that a writer has closed the file, or that it came by a rename.
    Name { watch: WatchId, name: &'a OsStr, is_finished: bool },
    /// The watched directory itself has moved or gone.
    Gone(WatchId),
    /// Events were lost.
    Overflow,
}
