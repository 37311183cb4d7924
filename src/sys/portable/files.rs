//! File helpers for systems other than Linux: identifying a file, and detecting whether it is being written.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rustix::fs::{FlockOperation, OFlags, flock};
use rustix::io::Errno;

use crate::sys::child::run_with_timeout;
use crate::sys::files::{FileId, Writers};

pub const PATH_ONLY: OFlags = OFlags::RDONLY;

/// On macOS an `flock` blocks a POSIX lock, even in the same process.
pub const LOCKS_ARE_SEPARATE: bool = false;

pub const LOCK_FINDER: &str = "lsof";

impl FileId {
    pub fn of(fd: impl AsFd) -> io::Result<Self> {
        File::from(fd.as_fd().try_clone_to_owned()?).metadata().map(Self::from_metadata)
    }

    pub fn at(path: &Path) -> io::Result<Self> {
        path.symlink_metadata().map(Self::from_metadata)
    }

    fn from_metadata(metadata: Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino() }
    }
}

pub fn is_on_btrfs(_: impl AsFd) -> io::Result<bool> {
    Ok(false)
}

/// Does nothing: the fsync that follows writes everything.
pub fn start_writeback(_: &File) {}

/// Takes an exclusive `flock`, so that `writers_of` reports the file as being written for as long as `file` is open.
pub fn mark_as_being_written(file: &File) -> io::Result<()> {
    Ok(flock(file, FlockOperation::LockExclusive)?)
}

/// Checks for a writer's `flock`, as taken by `mark_as_being_written`. Returns `Unknown` if there is none.
pub fn writers_of(file: File) -> Writers {
    match flock(&file, FlockOperation::NonBlockingLockShared) {
        Err(Errno::WOULDBLOCK) => Writers::Present,
        _ => Writers::Unknown,
    }
}

/// Searches every process's open files with `lsof`, which can take a tenth of a second.
pub fn search_for_writers(file: &Path) -> Writers {
    const TIME_LIMIT: Duration = Duration::from_secs(3);
    // Look for write access in the output of `lsof -F a`: `aw` means write-only, and `au` means read-write.
    match run_with_timeout(Command::new("lsof").args(["-w", "-F", "a", "--"]).arg(file), TIME_LIMIT) {
        Ok(listed) if listed.lines().any(|field| matches!(field, "aw" | "au")) => Writers::Present,
        Ok(_) => Writers::Absent,
        Err(error) if error.is_silent_failure() => Writers::Absent,
        Err(_) => Writers::Unknown,
    }
}

/// An id that changes with each reboot.
pub fn boot_id() -> io::Result<String> {
    Ok(format!("booted-{}", sysinfo::System::boot_time()))
}
