//! Sending, claiming, moving and recovering mail: the same code for the mount and the commands.
//!
//! `docs/architecture.md` has the states and transitions. `docs/durability.md` says why each sync is there.

pub mod answers;
pub mod archive;
pub mod arrive;
pub mod audit;
pub mod claim;
mod commit;
mod commit_check;
pub mod controls;
mod deliver;
pub mod duties;
pub mod elsewhere;
mod error;
pub mod failed;
pub mod finish;
pub mod held;
pub mod hops;
mod index;
pub mod life;
mod listeners;
mod local_roles;
mod locks;
pub mod lookup;
mod mailbox;
mod mend;
pub mod moves;
pub mod notices;
pub mod outbox;
pub mod outcomes;
pub mod pause;
pub mod pools;
pub mod put_back;
pub mod receipts;
pub mod recover;
pub mod redirect;
mod refuse;
pub mod relayed;
mod selection;
pub mod send;
mod send_log;
mod sequence;
mod signal;
mod stamping;
mod submission;
pub mod survey;
mod swarm;
mod transition;
pub mod unsent;
pub mod urgent;
pub mod waits;
mod work;

#[cfg(test)]
mod tests;

pub use error::{Error, Forbidden, NoMatch, Refusal, RefusalCause, Result};
pub use index::CopyId;
pub use listeners::Listener;
pub use local_roles::Reader;
pub use mailbox::{LOCK_PATIENCE, Mailbox, Patience, Runner};
pub use submission::{Origin, Receipt, Submission};
pub use swarm::{Author, Queue, Swarm};
pub use unsent::Unsent;
pub use work::{Assignment, Item, Work};
