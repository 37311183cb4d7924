//! The Linux implementation, which uses `/proc`, inotify, pidfds, leases and abstract sockets.

pub mod files;
pub mod process;
pub mod socket;
#[cfg(feature = "fuse")]
pub mod thread;
pub mod watch;

pub const HAS_MOUNTS: bool = true;
