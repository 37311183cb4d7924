//! The one process that serves a project: its mounts, its plain outboxes and its wake-ups.

mod alarm;
mod alerts;
pub mod control;
pub mod guardian;
mod keeper;
pub mod launch;
pub mod logging;
mod mounting;
mod outboxes;
mod server;
mod stores;
mod watch;

pub use mounting::Selection;
pub use server::Daemon;
