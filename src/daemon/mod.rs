//! The daemon: one process for each project, which serves mounts, delivers from unmounted outboxes and wakes agents.

pub mod guardian;
pub mod launch;
pub mod logging;
mod mounting;
mod plans;
mod server;
mod shared;
mod socket;
mod stores;
pub mod upkeep;
mod watch;

pub use self::server::Daemon;
