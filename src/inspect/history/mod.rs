//! The hops of each handoff, read from the stored headers.

pub mod find;
pub mod hops;
pub mod targets;

#[cfg(test)]
mod tests;
