//! Sending, claiming, moving and recovering mail: the same code for the mount and the commands.
//!
//! `docs/architecture.md` has the states and transitions. `docs/durability.md` says why each sync is there.

pub mod follow;
pub mod kept_refs;
pub mod lines;
pub mod mailbox;
pub mod recovery;
pub mod send;
pub mod work;

#[cfg(test)]
mod tests;

pub use self::follow::lookup::{Days, MailFile};
pub use self::follow::outcomes::Senders;
pub use self::follow::urgent::UrgentFilter;
pub use self::follow::waits::WaitGuard;
pub use self::mailbox::heartbeat::Heartbeat;
pub use self::mailbox::transition::Move;
pub use self::mailbox::{
    Assignment, BlockedReader, CopyId, CopyState, CurrentWork, Error, Forbidden, Item, LOCK_TIMEOUT, LockWait, Mailbox,
    NoMatch, ProcessKind, Queue, Reader, RefusalCause, RefusedSend, Result, Swarm,
};
pub use self::send::outbox::Sweep;
pub use self::send::unsent::{Unsent, UnsentState};
pub use self::send::{Author, Origin, Receipt, Submission};
pub use self::work::claim::PendingWork;
pub use self::work::elsewhere::Reception;
pub use self::work::finish::FailedAttempt;
