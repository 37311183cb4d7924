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

pub use self::mailbox::{
    Assignment, BlockedReader, CopyId, Error, Forbidden, Item, LOCK_TIMEOUT, LockWait, Mailbox, NoMatch, ProcessKind,
    Queue, Reader, Refusal, RefusalCause, Result, Swarm, Work,
};
pub use self::send::unsent::Unsent;
pub use self::send::{Author, Origin, Receipt, Submission};
