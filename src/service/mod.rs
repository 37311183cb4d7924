//! What an agent can ask of its mailbox. It returns values and typed errors, and prints nothing.
//!
//! `Service` does the work, in the daemon for a mount and in the caller's own process otherwise.
//! `Agent` finds out which of those applies, and asks.

mod agent;
mod controls;
mod draft_file;
mod error;
pub mod format1;
mod inquiry;
mod link;
mod mailbox_service;
pub mod relaying;
pub mod request;
mod values;
mod waiting;

pub use agent::Agent;
pub use draft_file::DraftFile;
pub use error::Error;
pub use inquiry::Inquiry;
pub use mailbox_service::Service;
pub use values::{Barrier, Completed, Glance, Idle, Message, Next, Outcomes, Refusal, Sent, UnsentDraft, Urgent, Work};
pub use waiting::Vigil;
