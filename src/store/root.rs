//! Finds and opens a store's real directory, and recognizes it later, when it may have been replaced or mounted over.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{self as posix, Mode, OFlags};

use super::{Attach, if_present, layout};
use crate::sys::files::{self, FileId};
use crate::sys::mounts;

pub(super) const NO_LINKS: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);
pub(super) const DIR_OPEN_FLAGS: OFlags = NO_LINKS.union(files::PATH_ONLY).union(OFlags::DIRECTORY);
pub(super) const DIR_MODE: Mode = Mode::from_raw_mode(0o777);

#[derive(Debug, thiserror::Error)]
#[error("another handoff-fs is mounted over it; run `handoff-fs doctor`")]
struct CoveredByMount;

/// Whether `error` means that a handoff-fs mount, live or dead, hides the store's directory.
pub fn is_covered_by_mount(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<CoveredByMount>())
}

pub(super) struct Root {
    pub fd: Arc<File>,
    pub is_on_btrfs: bool,
    identity: FileId,
    /// The directory's path when it was opened, according to the kernel.
    location: Option<PathBuf>,
    /// The device number of the handoff-fs mount that was last seen covering this directory.
    mount_device: Option<u64>,
    /// Whether the directory was opened by the store's own path, with no mount over it.
    was_uncovered: bool,
}

impl Root {
    /// Opens `path`, which may lead beneath a mount, or be the mount itself.
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::new(posix::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into(), false)
    }

    /// Opens the store of `worktree` by its own path. Fails if a mount covers it.
    pub fn find(worktree: &Path, how: Attach) -> io::Result<Self> {
        let mut dir = posix::open(worktree, DIR_OPEN_FLAGS.difference(OFlags::NOFOLLOW), Mode::empty())?;
        let worktree_device = FileId::of(&dir)?.device;
        for name in Path::new(layout::STORE_DIR) {
            let step = || Ok(posix::openat(&dir, name, DIR_OPEN_FLAGS, Mode::empty())?);
            if how == Attach::Create && if_present(step())?.is_none() {
                match posix::mkdirat(&dir, name, DIR_MODE) {
                    Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                    made => made?,
                }
                reopen(&dir)?.sync_all()?;
            }
            dir = step()?;
        }
        let device = FileId::of(&dir)?.device;
        if device != worktree_device && mounts::is_our_device(device)? {
            return Err(io::Error::other(CoveredByMount));
        }
        Self::new(reopen(&dir)?, true)
    }

    fn new(dir: File, was_uncovered: bool) -> io::Result<Self> {
        let identity = FileId::of(&dir)?;
        let location = files::location_of(&dir)?;
        let is_on_btrfs = files::is_on_btrfs(&dir)?;
        Ok(Self { fd: Arc::new(dir), is_on_btrfs, identity, location, mount_device: None, was_uncovered })
    }

    /// Whether `seen`, which is what the store's path leads to now, is this directory or a handoff-fs mount over it.
    pub fn is_at_or_beneath(&mut self, seen: FileId) -> io::Result<bool> {
        if seen == self.identity || Some(seen.device) == self.mount_device {
            return Ok(true);
        }
        let has_moved = files::location_of(&self.fd)? != self.location;
        if has_moved || !mounts::is_our_device(seen.device)? {
            return Ok(false);
        }
        self.mount_device = Some(seen.device);
        Ok(true)
    }

    /// Returns the directory's device number, if it was opened with no mount over it.
    pub fn uncovered_device(&self) -> Option<u64> {
        self.was_uncovered.then_some(self.identity.device)
    }
}

/// Turns a descriptor that only names a directory into one that can be synced and locked.
fn reopen(dir: &OwnedFd) -> io::Result<File> {
    Ok(posix::openat(dir, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?.into())
}
