//! The daemon: one process for each project, which serves mounts, delivers from unmounted outboxes and wakes agents.
//! Beside it are the holder, which keeps it and its mounts alive, and `up`, which does that for the whole swarm.

mod deposit;
pub mod holder;
mod holder_link;
pub mod launch;
pub mod logging;
mod mounting;
mod plans;
pub mod server;
mod shared;
mod socket;
mod stores;
pub mod up;
pub mod upkeep;
mod watch;

pub use self::deposit::{DAEMON_COMMAND, HOLDER_COMMAND};
