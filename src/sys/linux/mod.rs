//! The Linux versions of the platform-specific helpers for files, processes, sockets, threads and directory watches.

pub mod confine;
pub mod files;
pub mod process;
pub mod socket;
#[cfg(feature = "fuse")]
pub mod thread;
pub mod watch;

pub const HAS_MOUNTS: bool = true;
