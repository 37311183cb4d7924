//! The mailbox API for agents: send, claim, complete and wait. It returns values and typed errors, and prints nothing.
//!
//! `Service` does the work, in the daemon for a mount and in the caller's own process otherwise.
//! `Agent` is the client, which routes each call to the daemon or serves it in its own process.

pub mod client;
pub mod confined;
mod controls;
mod error;
mod handler;
mod inquiry;
pub mod print;
pub mod relaying;
pub mod request;
mod sending;
mod values;
mod working;

pub use self::client::Agent;
pub use self::client::daemon::{DAEMON_TIMEOUT, DaemonError};
pub use self::client::draft_file::DraftFile;
pub use self::client::instance::Instance;
pub use self::client::stores::{Access, OpenStores};
pub use self::error::Error;
pub use self::handler::Service;
pub use self::inquiry::Inquiry;
pub use self::print::{End, Exit, Reply};
pub use self::request::{
    Call, Control, DaemonCall, DaemonStatus, MAX_REQUEST_BYTES, MailFilter, MountSelection, Request, Response, Watch,
};
pub use self::values::{
    Barrier, Completed, Idle, Message, Next, Outcomes, ReaderStatus, Refusal, Sent, UnsentDraft, Urgent, Work,
};

/// The environment variable that names the caller's role.
pub const ROLE_VARIABLE: &str = "SWARMFORGE_ROLE";
