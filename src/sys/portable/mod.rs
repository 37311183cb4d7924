//! The portable implementation, which uses POSIX, the crates `notify` and `sysinfo`, and the programs `lsof` and `ps`.
//! Each public item is documented in `linux/`, and here only where it behaves differently.

pub mod confine;
pub mod files;
pub mod process;
pub mod socket;
pub mod watch;

pub const HAS_MOUNTS: bool = false;
