//! Linux file helpers: identifying a file without blocking on a mount, starting writeback, and detecting writers.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, OFlags, StatxFlags, makedev, statx};

use crate::sys::files::{FileId, Writers};

/// The open flag for a handle that cannot read or write. It needs no permission and sends no request to a FUSE daemon.
pub const PATH_ONLY: OFlags = OFlags::PATH;

/// On Linux, a POSIX lock and an `flock` on the same directory are independent.
pub const LOCKS_ARE_SEPARATE: bool = true;

/// The program that error messages suggest for finding out which process holds a lock.
pub const LOCK_FINDER: &str = "lslocks";

/// Reads a file's device and inode from the kernel's cache only, since a mount's daemon may be dead or suspended.
impl FileId {
    pub fn of(fd: impl AsFd) -> io::Result<Self> {
        Self::from_statx(fd, Path::new(""), AtFlags::EMPTY_PATH)
    }

    pub fn at(path: &Path) -> io::Result<Self> {
        Self::from_statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW)
    }

    fn from_statx(dir: impl AsFd, path: &Path, flags: AtFlags) -> io::Result<Self> {
        let stat = statx(dir, path, flags | AtFlags::STATX_DONT_SYNC, StatxFlags::INO)?;
        Ok(Self { device: makedev(stat.stx_dev_major, stat.stx_dev_minor), inode: stat.stx_ino })
    }
}

pub fn is_on_btrfs(fd: impl AsFd) -> io::Result<bool> {
    const BTRFS_MAGIC: u32 = 0x9123_683e;
    // Cast `f_type` to `u32`: its type differs between platforms, but filesystem magic numbers always fit in 32 bits.
    Ok(rustix::fs::fstatfs(fd)?.f_type as u32 == BTRFS_MAGIC)
}

/// Starts writeback without waiting, so that files which are then synced together share one journal transaction.
pub fn start_writeback(file: &File) {
    // SAFETY: the call takes an open descriptor and integers. Whatever fails here fails the sync too.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

/// Calls `fallocate` on `file`, passing the raw `flags` through unchanged.
#[cfg(feature = "fuse")]
pub fn allocate(file: &File, flags: u32, offset: u64, len: u64) -> io::Result<()> {
    Ok(rustix::fs::fallocate(file, rustix::fs::FallocateFlags::from_bits_retain(flags), offset, len)?)
}

/// Detects writers by taking a read lease, which the kernel refuses if the file is open for writing.
/// Closing `file` ends the lease.
pub fn writers_of(file: File) -> Writers {
    /// The `fcntl` command that picks a lease's signal. The libc crate lacks it; it is 10 everywhere but on PA-RISC.
    const F_SETSIG: libc::c_int = 10;
    // Retry the lease a few times: inotify reports a close slightly before the kernel drops the writer's access.
    for millis in [0, 1, 3, 10] {
        sleep(Duration::from_millis(millis));
        // SAFETY: both calls take an open descriptor and integers. The first makes the signal
        // for a broken lease SIGURG, which is ignored, instead of SIGIO, which would kill us.
        let result = unsafe {
            libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG);
            libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK)
        };
        if result != -1 {
            return Writers::Absent;
        }
        if io::Error::last_os_error().kind() != io::ErrorKind::WouldBlock {
            return Writers::Unknown;
        }
    }
    Writers::Present
}

/// Always returns `Unknown`. Linux has no slower search that could find writers that `writers_of` missed.
pub fn search_for_writers(_: &Path) -> Writers {
    Writers::Unknown
}

/// Does nothing, because `writers_of` detects any file that is open for writing.
pub fn mark_as_being_written(_: &File) -> io::Result<()> {
    Ok(())
}

/// An id that changes with each reboot, and so after each power cut.
pub fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}
