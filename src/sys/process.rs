//! Other processes, and this one as a daemon.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Resource, Rlimit, Signal, getrlimit, pidfd_open, pidfd_send_signal, setrlimit};

use super::wait::is_readable_within;

/// A process that can be signalled with no fear that its pid has gone to another.
pub struct Process(OwnedFd);

impl Process {
    /// `None` if it has ended.
    pub fn open(pid: Pid) -> io::Result<Option<Self>> {
        match pidfd_open(pid, PidfdFlags::empty()) {
            Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => Ok(None),
            opened => Ok(Some(Self(opened?))),
        }
    }

    /// Asks it to end, and kills it if it has not after `grace`.
    pub fn stop(&self, grace: Duration) -> io::Result<()> {
        for signals in [[Signal::TERM, Signal::CONT], [Signal::KILL, Signal::KILL]] {
            match signals.into_iter().try_for_each(|signal| pidfd_send_signal(&self.0, signal)) {
                Err(Errno::SRCH) => return Ok(()),
                sent => sent?,
            }
            if is_readable_within(&self.0, Some(grace))? {
                return Ok(());
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

/// Every process that we can see.
pub fn all() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

/// How a process was started.
pub struct Invocation {
    /// For a script that was run by its `#!` line, this is the script's name.
    pub name: String,
    pub words: Vec<PathBuf>,
    /// A path that leads to its working directory.
    pub dir: PathBuf,
}

impl Invocation {
    pub fn of(pid: Pid) -> Option<Self> {
        let process = PathBuf::from(format!("/proc/{pid}"));
        let line = fs::read(process.join("cmdline")).ok()?;
        let words = line.split(|&byte| byte == 0).filter(|word| !word.is_empty());
        Some(Self {
            name: String::from_utf8_lossy(&fs::read(process.join("comm")).ok()?).trim_end().to_owned(),
            words: words.map(|word| OsStr::from_bytes(word).into()).collect(),
            dir: process.join("cwd"),
        })
    }
}

/// This program again, even if its file has been replaced since it started.
pub fn myself() -> Command {
    let program = std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or_else(|| "/proc/self/exe".into());
    let mut command = Command::new(program);
    command.arg0("handoff-fs").current_dir("/");
    command
}

/// Closes every descriptor but the standard three.
///
/// # Safety
///
/// Nothing in this process may own such a descriptor.
pub unsafe fn close_inherited_descriptors() {
    // SAFETY: the call takes integers, and the caller has promised that no descriptor is in use.
    unsafe { libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, 0) };
}

/// Raises the limit on open files, and keeps memory small.
pub fn tune_for_daemon() {
    let files = getrlimit(Resource::Nofile);
    let _the_default_serves_most =
        setrlimit(Resource::Nofile, Rlimit { current: files.maximum.map(|most| most.min(1 << 16)), ..files });
    // fuser takes a 16 MB buffer for each mount. Left to adapt, glibc would zero them by hand and make them resident.
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes two integers, and glibc guards its own state with a lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}

/// glibc would give each thread a heap of its own, and keep what each has freed.
#[cfg(feature = "relay")]
pub fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes two integers, and glibc guards its own state with a lock.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Whether this process has CAP_SYS_ADMIN, which root needs for mounting.
#[cfg(feature = "fuse")]
pub fn may_administer() -> bool {
    use rustix::thread::{CapabilitySet, capabilities};
    capabilities(None).map_or(true, |sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}
