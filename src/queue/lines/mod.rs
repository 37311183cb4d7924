//! Lines: a handoff with all that descends from it. Nothing here changes mail.
//!
//! There is no record of a line. It is read from the `parent` stamps and the folders, into a graph that is a cache.

mod facts;
mod in_use;
pub mod own;
mod reading;
mod results;
mod state;

pub(in crate::queue) use self::facts::read_facts;
pub use self::in_use::mail_in_use;
pub use self::reading::{Lines, Scope, earliest_descendant};
pub use self::results::Wait;
pub use self::state::{Evaluation, FollowUp, LineState};
pub use crate::queue::mailbox::graph::{FileFacts, Id, Node};
