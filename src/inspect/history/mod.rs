//! The hops of each handoff, read from the stored headers.

pub mod find;
pub mod hops;
