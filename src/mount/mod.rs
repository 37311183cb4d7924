//! The mounted mailbox: the tree that agents see, and the FUSE adapter that serves it.

pub mod fuse;
#[cfg(feature = "fuse")]
pub mod view;
