//! All that exists only for SwarmForge's own scripts and daemon.

pub mod board;
pub mod handoffd;
pub mod helpers;
pub mod leftovers;
pub mod mode;
#[cfg(feature = "fuse")]
pub mod restamps;
pub mod sequence_lock;
mod version;

pub use self::mode::Policy;
pub use self::version::Version;
