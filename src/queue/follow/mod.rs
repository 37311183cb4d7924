//! Tracking mail after it is sent: the state of each copy, its answers, and lookup by id or task name.

pub mod answers;
pub mod handoffd_queue;
pub mod lookup;
pub mod outcomes;
pub mod state;
pub mod urgent;
pub mod waits;
