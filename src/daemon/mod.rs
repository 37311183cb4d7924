//! The one process that serves a project: its mounts, its plain outboxes and its wake-ups.

mod alarm;
pub mod guardian;
pub mod launch;
pub mod logging;
mod mounting;
mod outboxes;
mod server;
mod socket;
mod stores;
pub mod upkeep;
mod watch;

pub use self::server::Daemon;
