//! The one process that serves a project: its mounts, its plain outboxes and its wake-ups.

pub mod control;
pub mod guardian;
pub mod handoffd;
pub mod instance;
pub mod launch;
mod logging;
mod mounting;
mod outboxes;
mod server;
mod watch;

pub use mounting::Selection;
pub use server::Daemon;
