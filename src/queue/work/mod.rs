//! What readers and the person do with mail that has arrived.

pub mod archive;
pub mod claim;
pub mod controls;
pub mod elsewhere;
pub mod finish;
pub mod moves;
pub mod pools;
pub mod put_back;
pub mod redirect;
pub mod relayed;
mod selection;

pub mod pending {
    pub use super::claim::PendingWork;
}
#[cfg(test)]
pub mod stale {
    pub use super::finish::take_away;
    pub use crate::daemon::upkeep::Silences;
}
