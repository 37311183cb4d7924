//! Helpers for inspecting and stopping other processes, and for setting up this process as a daemon.

use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::{fs, io};

use rustix::io::Errno;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit, test_kill_process};

pub use super::exit::{Process, exit_fd};
pub use super::platform::process::*;

/// The command line and the working directory of a process.
pub struct Invocation {
    /// The program's name or, for a script that was run by its `#!` line, the script's name.
    pub name: String,
    pub words: Vec<PathBuf>,
    /// A path that leads to the working directory.
    pub dir: PathBuf,
}

/// What the processes of a group are waiting for.
pub struct Waits {
    /// One of them is in a call that can wait for input, or the kernel does not say.
    pub may_want_input: bool,
    /// One of their threads is known to be blocked in a read of a terminal.
    pub is_reading_terminal: bool,
}

/// Whether `wchan`, the kernel function in which a thread sleeps, is the one for a read of a terminal.
pub(super) fn is_terminal_wait(wchan: &str) -> bool {
    wchan.contains("wait_woken") || wchan.contains("tty_read")
}

/// A command that runs this program again, even if its file has been replaced since it started.
pub fn own_command() -> Command {
    let program = std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or_else(|| "/proc/self/exe".into());
    command_of(&program)
}

/// A command that runs a build of handoff-fs under its usual name, and keeps no directory busy.
pub fn command_of(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.arg0("handoff-fs").current_dir("/");
    command
}

/// The signals that ask a program to stop. SIGHUP is left out if it is being ignored, as under `nohup`.
pub fn stop_signals() -> Vec<libc::c_int> {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action, the call only fills in the current one. Zeroes are a valid value too.
    let handler = unsafe {
        libc::sigaction(libc::SIGHUP, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction
    };
    [libc::SIGINT, libc::SIGTERM].into_iter().chain((handler != libc::SIG_IGN).then_some(libc::SIGHUP)).collect()
}

/// Leaves the caller's session and closes what was inherited from it. Holding that would keep the caller's pipes open,
/// or its mounts busy, for as long as this process runs.
///
/// # Safety
///
/// Nothing in this process may own a descriptor but the standard three.
pub unsafe fn detach() -> io::Result<()> {
    let entries = fs::read_dir("/dev/fd").into_iter().flatten().flatten();
    let open: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|&descriptor| descriptor > 2) {
        // SAFETY: the caller has promised that it is unused. Closing the listing's descriptor twice is harmless.
        unsafe { libc::close(descriptor) };
    }
    Ok(rustix::process::setsid().map(drop)?)
}

pub fn exists(pid: Pid) -> bool {
    test_kill_process(pid) != Err(Errno::SRCH)
}

/// Raises this process's limit on open files, tunes malloc to keep its resident memory small, and avoids forks.
pub fn tune_for_daemon() -> io::Result<()> {
    let files = getrlimit(Resource::Nofile);
    // Ask for the hard limit, up to 65,536. macOS reports no hard limit, but refuses more than 10,240.
    let current = Some(files.maximum.map_or(10_240, |most| most.min(1 << 16)));
    // Ignore a failure to raise the limit: the default is enough for most projects.
    let _ = setrlimit(Resource::Nofile, Rlimit { current, ..files });
    // fuser allocates 16 MB for each mount. A fixed mmap threshold keeps glibc from zeroing it and making it resident.
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes two integers, and glibc guards its own state with a lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
    avoid_forks();
    // Catch SIGXFSZ, so that a write past `ulimit -f` fails instead of killing the process.
    signal_hook::flag::register(libc::SIGXFSZ, Arc::default()).map(drop)
}

/// Limits glibc to one malloc arena. Otherwise each thread gets its own, and freed memory stays in each.
pub fn limit_malloc_arenas() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes two integers, and glibc guards its own state with a lock.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
