//! Finds, inspects and stops other processes on Linux.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{
    Pid, PidfdFlags, Signal, getpid, pidfd_open, set_child_subreaper, set_parent_process_death_signal,
};

use crate::sys::process::{Invocation, Waits, is_terminal_wait};

/// Opens a pidfd: a descriptor that becomes readable when the process exits. Old kernels and some sandboxes have none.
pub(in crate::sys) fn open_pidfd(pid: Pid) -> Option<OwnedFd> {
    pidfd_open(pid, PidfdFlags::empty()).ok()
}

/// Returns when the process started, or `None` if it has exited.
pub(in crate::sys) fn start_time(pid: Pid) -> Option<u64> {
    let is_running = stat_field::<char>(pid, STATE_FIELD)? != 'Z';
    if is_running { stat_field(pid, START_TIME_FIELD) } else { None }
}

/// Returns the pid of every process that is visible in `/proc`.
pub fn all() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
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

static AVOIDS_FORKS: AtomicBool = AtomicBool::new(false);

/// Makes this process start its commands without a fork, as the daemon must. A fork write-protects its memory.
/// If it is then killed, a FUSE call that it is reading fails with EIO instead of passing to the next daemon.
pub fn avoid_forks() {
    AVOIDS_FORKS.store(true, Relaxed);
}

/// Makes the command get SIGTERM when the thread that spawns it ends, as it does when this process is killed.
/// That needs a fork, so it does nothing after `avoid_forks`.
pub fn kill_on_parent_exit(command: &mut Command) {
    if AVOIDS_FORKS.load(Relaxed) {
        return;
    }
    // SAFETY: the closure makes one system call. It takes no lock and allocates nothing.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
}

pub const CAN_ADOPT_ORPHANS: bool = true;

/// Makes this process the parent of each descendant whose own parent dies.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(set_child_subreaper(Some(getpid()))?)
}

/// Whether the process was started with `entry`, which is `NAME=value`, in its environment.
pub fn has_variable(pid: Pid, entry: &str) -> bool {
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    environment.split(|&byte| byte == 0).any(|found| found == entry.as_bytes())
}

/// Creates an in-memory file for a command's input or output, which works on a full disk too.
pub fn scratch_file() -> io::Result<File> {
    Ok(memfd_create("output", MemfdFlags::CLOEXEC)?.into())
}

/// The foreground process group of the terminal that `pid` is in.
pub fn foreground_group(pid: Pid) -> Option<Pid> {
    pid_field(pid, FOREGROUND_FIELD)
}

pub fn parent_of(pid: Pid) -> Option<Pid> {
    pid_field(pid, PARENT_FIELD)
}

pub fn waits_of(group: Pid) -> Waits {
    const OTHER_INPUT_WAITS: [&str; 4] = ["poll", "select", "futex", "io_cqring"];
    let members: Vec<PathBuf> = all()
        .filter(|&pid| pid_field(pid, GROUP_FIELD) == Some(group))
        .map(|pid| format!("/proc/{pid}").into())
        .collect();
    let wchan = |dir: &PathBuf| fs::read_to_string(dir.join("wchan")).ok().filter(|wchan| wchan != "0");
    let is_input_wait =
        |wchan: &String| is_terminal_wait(wchan) || OTHER_INPUT_WAITS.iter().any(|it| wchan.contains(it));
    let of_processes: Vec<String> = members.iter().filter_map(wchan).collect();
    let threads = members.iter().flat_map(|dir| fs::read_dir(dir.join("task")).into_iter().flatten().flatten());
    Waits {
        may_want_input: of_processes.is_empty() || of_processes.iter().any(is_input_wait),
        is_reading_terminal: threads.filter_map(|thread| wchan(&thread.path())).any(|it| is_terminal_wait(&it)),
    }
}

// The indexes of fields in `/proc/PID/stat`, counting from 0 at the first field after the process name.
const STATE_FIELD: usize = 0;
const PARENT_FIELD: usize = 1;
const GROUP_FIELD: usize = 2;
const FOREGROUND_FIELD: usize = 5;
const START_TIME_FIELD: usize = 19;

fn stat_field<T: FromStr>(pid: Pid, index: usize) -> Option<T> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    String::from_utf8_lossy(&stat).rsplit_once(") ")?.1.split(' ').nth(index)?.parse().ok()
}

fn pid_field(pid: Pid, index: usize) -> Option<Pid> {
    Pid::from_raw(stat_field::<i32>(pid, index)?.max(0))
}

/// Whether this process has CAP_SYS_ADMIN, which root needs for mounting.
#[cfg(feature = "fuse")]
pub fn has_cap_sys_admin() -> bool {
    use rustix::thread::{CapabilitySet, capabilities};
    capabilities(None).map_or(true, |sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}

/// Unmaps the pages of code and constants that this process has touched so far, for one that will now sleep for long.
/// They are clean pages of the program's files, and come back when they are needed.
pub fn release_clean_pages() {
    let read_only_file = |line: &str| {
        let (start, end) = line.split_once(" r-").filter(|(_, rest)| rest.contains('/'))?.0.split_once('-')?;
        usize::from_str_radix(start, 16).ok().zip(usize::from_str_radix(end, 16).ok())
    };
    let (mut clean, mut range) = (Vec::new(), None);
    for line in fs::read_to_string("/proc/self/smaps").unwrap_or_default().lines() {
        match line.split_once(':') {
            // The loader has written to some pages before it made them read-only.
            Some(("Anonymous" | "Swap", size)) if size.trim() != "0 kB" => range = None,
            Some(("VmFlags", _)) => clean.extend(range.take()),
            _ => range = range.or_else(|| read_only_file(line)),
        }
    }
    for (start, end) in clean {
        // SAFETY: the range maps a file and has never been written, so the same bytes are read in again.
        unsafe { libc::madvise(start as *mut libc::c_void, end - start, libc::MADV_DONTNEED) };
    }
}
