//! Files, through `/proc`, `statx` and leases.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, OFlags, StatxFlags, makedev, statx};

use crate::sys::files::{Identity, Writers};

/// Opens a file only to point at it, which needs no permission and asks no FUSE daemon.
pub const POINT_AT: OFlags = OFlags::PATH;

/// A path that leads to exactly this open file, wherever it is now and whatever is mounted over it.
pub fn path_to(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// A path that leads to a file which another process has open.
pub fn path_through(pid: i32, fd: RawFd) -> Option<PathBuf> {
    Some(format!("/proc/{pid}/fd/{fd}").into())
}

/// The path by which to watch an open directory. The usual one may lead into a mount.
pub fn path_to_watch(dir: &File, _usual: PathBuf) -> PathBuf {
    path_to(dir)
}

/// A POSIX lock and an `flock` on one directory have nothing to do with each other here.
pub const LOCKS_ARE_SEPARATE: bool = true;

/// The program that shows who holds a lock.
pub const LOCK_FINDER: &str = "lslocks";

/// Where an open file is now.
pub fn location_of(fd: impl AsFd) -> io::Result<Option<PathBuf>> {
    fs::read_link(path_to(fd)).map(Some)
}

/// These ask only the kernel, since the daemon behind a mount may be dead or suspended.
impl Identity {
    pub fn of(fd: impl AsFd) -> io::Result<Self> {
        Self::ask(fd, Path::new(""), AtFlags::EMPTY_PATH)
    }

    pub fn at(path: &Path) -> io::Result<Self> {
        Self::ask(CWD, path, AtFlags::SYMLINK_NOFOLLOW)
    }

    fn ask(dir: impl AsFd, path: &Path, flags: AtFlags) -> io::Result<Self> {
        let stat = statx(dir, path, flags | AtFlags::STATX_DONT_SYNC, StatxFlags::INO)?;
        Ok(Self { device: makedev(stat.stx_dev_major, stat.stx_dev_minor), inode: stat.stx_ino })
    }
}

pub fn is_on_btrfs(fd: impl AsFd) -> io::Result<bool> {
    const BTRFS_MAGIC: u32 = 0x9123_683e;
    // The field's type differs between platforms, and a magic number has 32 bits on all of them.
    Ok(rustix::fs::fstatfs(fd)?.f_type as u32 == BTRFS_MAGIC)
}

/// Has the disk begin on what was written. Files that are then synced together share one commit of the journal.
pub fn start_writing_out(file: &File) {
    // SAFETY: the call takes an open descriptor and integers. Whatever fails here fails the sync too.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

/// `fallocate`, with the flags that a caller gave it.
#[cfg(feature = "fuse")]
pub fn allocate(file: &File, flags: u32, offset: u64, len: u64) -> io::Result<()> {
    Ok(rustix::fs::fallocate(file, rustix::fs::FallocateFlags::from_bits_retain(flags), offset, len)?)
}

/// The kernel refuses a read lease on a file that is open for writing. Closing `file` ends the lease.
pub fn writers_of(file: File) -> Writers {
    /// The libc crate lacks this. It is the same on every Linux architecture but PA-RISC.
    const F_SETSIG: libc::c_int = 10;
    // inotify tells of a close a moment before the writer's access ends, so a refusal is tried again.
    for millis in [0, 1, 3, 10] {
        sleep(Duration::from_millis(millis));
        // SAFETY: both calls take an open descriptor and integers. The first makes the signal
        // for a broken lease SIGURG, which is ignored, instead of SIGIO, which would kill us.
        let result = unsafe {
            libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG);
            libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK)
        };
        if result != -1 {
            return Writers::None;
        }
        if io::Error::last_os_error().kind() != io::ErrorKind::WouldBlock {
            return Writers::Unknown;
        }
    }
    Writers::Some
}

/// A lease has said all that can be known.
pub fn search_for_writers(_: &Path) -> Writers {
    Writers::Unknown
}

/// Being open for writing is enough for `writers_of`.
pub fn mark_as_held(_: &File) -> io::Result<()> {
    Ok(())
}

/// A word that differs after each restart of the machine, and so after each loss of power.
pub fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}
