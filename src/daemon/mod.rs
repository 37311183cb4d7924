//! The one process that serves a project: its mounts, its plain outboxes and its wake-ups.

pub mod guardian;
pub mod launch;
pub mod logging;
mod mounting;
mod server;
mod shared;
mod socket;
mod stores;
pub mod upkeep;
mod watch;

pub use self::server::Daemon;
