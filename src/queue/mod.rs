//! Sending, claiming, moving and recovering mail: the same code for the mount and the commands.
//!
//! `docs/architecture.md` has the states and transitions. `docs/durability.md` says why each sync is there.

pub mod arrive;
pub mod audit;
pub mod claim;
mod commit_check;
mod deliver;
mod error;
pub mod failed;
mod index;
mod local_roles;
mod locks;
mod mailbox;
mod mend;
pub mod moves;
pub mod outbox;
pub mod receipts;
pub mod recover;
mod refuse;
pub mod send;
mod send_log;
mod sequence;
mod signal;
mod submission;
pub mod survey;
mod swarm;
mod transition;
pub mod unsent;
mod work;

#[cfg(test)]
mod tests;

pub use error::{Error, Forbidden, Refusal, RefusalCause, Result};
pub use local_roles::Reader;
pub use mailbox::{LOCK_PATIENCE, Listener, Mailbox, Patience, Runner};
pub use submission::{Origin, Receipt, Submission};
pub use swarm::{Author, Queue, Swarm};
pub use unsent::Unsent;
pub use work::{Assignment, Item, Work};
