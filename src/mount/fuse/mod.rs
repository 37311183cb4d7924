//! The kernel's side: mounting, unmounting, and translating its calls for the view. No rules live here.

#[cfg(not(feature = "fuse"))]
mod absent;
#[cfg(feature = "fuse")]
mod access;
#[cfg(feature = "fuse")]
mod adapter;
#[cfg(feature = "fuse")]
mod mount;
mod obstacle;
#[cfg(feature = "fuse")]
mod replies;

#[cfg(not(feature = "fuse"))]
pub use self::absent::{Mount, check_access};
#[cfg(feature = "fuse")]
pub use {access::check_access, mount::Mount};
