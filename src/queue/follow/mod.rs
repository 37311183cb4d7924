//! Following mail: how each copy stands, its answers, and finding it by name.

pub mod answers;
pub mod handoffd_queue;
pub mod lookup;
pub mod outcomes;
pub mod trail;
pub mod urgent;
pub mod waits;
