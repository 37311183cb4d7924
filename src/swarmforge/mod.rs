//! All that exists only for SwarmForge's own scripts and daemon.

pub mod board;
pub mod handoffd;
pub mod helpers;
pub mod leftovers;
pub mod policy;
#[cfg(feature = "fuse")]
pub mod restamps;
pub mod sequence_lock;
mod version;

pub use self::policy::Policy;
pub use self::version::Version;
