//! The caller's side of the service: finding the daemon, and getting a request to the mail.

pub mod agent;
pub mod daemon;
pub mod draft_file;
pub mod instance;
pub mod link;
pub mod waiting;
