//! Sending, claiming, moving and recovering mail: the same code for the mount and the commands.
//!
//! `docs/architecture.md` has the states and transitions. `docs/durability.md` says why each sync is there.

pub mod follow;
pub mod mailbox;
pub mod recovery;
pub mod send;
pub mod work;

#[cfg(test)]
mod tests;

pub use self::mailbox::error::{Error, Forbidden, NoMatch, Refusal, RefusalCause, Result};
pub use self::mailbox::in_process::{Assignment, Item, Work};
pub use self::mailbox::index::CopyId;
pub use self::mailbox::listeners::Listener;
pub use self::mailbox::local_roles::Reader;
pub use self::mailbox::swarm::{Author, Queue, Swarm};
pub use self::mailbox::{LOCK_PATIENCE, Mailbox, Patience, Runner};
pub use self::send::submission::{Origin, Receipt, Submission};
pub use self::send::unsent::Unsent;
