//! Following mail: the state of each copy, its answers, and finding it by name.

pub mod answers;
pub mod handoffd_queue;
pub mod lookup;
pub mod outcomes;
pub mod state;
pub mod urgent;
pub mod waits;
