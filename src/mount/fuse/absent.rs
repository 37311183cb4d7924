//! A stub for builds without the feature `fuse`, in which every mount fails.

use std::io;
use std::path::Path;
use std::sync::Arc;

use super::Obstacle;
use crate::agents::wake::WakeErrors;
use crate::queue::{Mailbox, Queue};
use crate::store::Directory;
use crate::sys::mounts::Mounted;

fn no_fuse() -> Obstacle {
    Obstacle::new("this handoff-fs was built without FUSE".to_owned(), "install it with its default features, on Linux")
}

pub fn check_access() -> Result<(), Obstacle> {
    Err(no_fuse())
}

/// Has no values, since `new` always fails.
pub enum Mount {}

impl Mount {
    pub fn new(
        _: Arc<Queue>,
        _: Arc<Mailbox>,
        _: Arc<Directory>,
        _: Arc<WakeErrors>,
        _: impl FnOnce(),
    ) -> Result<Self, Obstacle> {
        Err(no_fuse())
    }

    pub fn is_live_at(&self, _: &Path, _: &[Mounted]) -> bool {
        match *self {}
    }

    pub fn unmount(self) -> io::Result<()> {
        match self {}
    }
}
