//! What we ask of the operating system beyond plain POSIX files. Every call that only Linux has is here.

pub mod child;
mod clock;
pub mod files;
mod lock;
pub mod mounts;
pub mod process;
pub mod socket;
pub mod terminal;
mod thread;
pub mod wait;
pub mod watch;

pub use clock::Clock;
pub use lock::ProcessLock;
pub use thread::{Opener, Thread};
