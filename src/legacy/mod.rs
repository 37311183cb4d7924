//! All that exists only for SwarmForge's own scripts and daemon.

pub mod handoffd;
pub mod leftovers;
mod policy;
#[cfg(feature = "fuse")]
pub mod restamps;
pub mod sequence_lock;

pub use policy::Policy;
