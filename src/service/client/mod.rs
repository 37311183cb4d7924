//! The caller's side of the service: finding the daemon, and getting a request to the mail.

pub(super) mod agent;
pub mod daemon;
pub(super) mod draft_file;
pub mod instance;
mod link;
pub(super) mod waiting;
