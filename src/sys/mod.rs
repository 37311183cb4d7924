//! Wraps the operating system: files, processes, mounts, sockets, the clock, and text that is safe for terminals.
//!
//! Where systems differ, `linux/` and `portable/` define the same names. `portable/` is for macOS, and cannot mount.
//! The feature `portable` selects that code on Linux too, so that it can be tested there.

pub mod channel;
pub mod child;
mod clock;
pub mod confine;
mod exit;
pub mod files;
pub mod keeper;
pub mod lock;
pub mod mounts;
pub mod process;
pub mod terminal;
pub mod text;
pub mod wait;
pub mod watch;

#[cfg(all(target_os = "linux", any(feature = "fuse", not(feature = "portable"))))]
#[path = "linux/mod.rs"]
mod platform;
#[cfg(not(all(target_os = "linux", any(feature = "fuse", not(feature = "portable")))))]
#[path = "portable/mod.rs"]
mod platform;

#[cfg(all(feature = "fuse", not(target_os = "linux")))]
compile_error!("only Linux can mount; build with --no-default-features");

pub use self::clock::Clock;
pub use self::lock::{LockOwner, ProcessLock};
#[cfg(feature = "fuse")]
pub use platform::thread::{Close, Opener, Thread};
pub use platform::{HAS_MOUNTS, socket};
