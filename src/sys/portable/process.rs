//! Finds, inspects and stops other processes on systems other than Linux.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rustix::process::Pid;
use sysinfo::{ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System, UpdateKind};

use crate::sys::child::run_with_timeout;
use crate::sys::process::{Invocation, Waits, is_terminal_wait};

const PS_TIMEOUT: Duration = Duration::from_secs(3);

/// Looks up the process `pid` and passes its details to `read`. Returns `None` if it has exited.
fn inspect<T>(pid: Pid, wanted: ProcessRefreshKind, read: impl FnOnce(&sysinfo::Process) -> Option<T>) -> Option<T> {
    let mut system = System::new();
    let pid = sysinfo::Pid::from_u32(pid.as_raw_nonzero().get().cast_unsigned());
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, wanted.without_tasks());
    system.process(pid).filter(|process| process.status() != ProcessStatus::Zombie).and_then(read)
}

pub(in crate::sys) fn start_time(pid: Pid) -> Option<u64> {
    inspect(pid, ProcessRefreshKind::nothing(), |process| Some(process.start_time()))
}

fn from_sysinfo(pid: sysinfo::Pid) -> Option<Pid> {
    Pid::from_raw(pid.as_u32().try_into().ok()?)
}

/// Returns `None`: POSIX has no descriptor for a process.
pub(in crate::sys) fn open_pidfd(_: Pid) -> Option<OwnedFd> {
    None
}

pub fn all() -> impl Iterator<Item = Pid> {
    let mut system = System::new();
    system.refresh_processes_specifics(ProcessesToUpdate::All, false, ProcessRefreshKind::nothing().without_tasks());
    system.processes().keys().copied().filter_map(from_sysinfo).collect::<Vec<_>>().into_iter()
}

impl Invocation {
    pub fn of(pid: Pid) -> Option<Self> {
        let wanted = ProcessRefreshKind::nothing().with_cmd(UpdateKind::Always).with_cwd(UpdateKind::Always);
        inspect(pid, wanted, |process| {
            Some(Self {
                name: process.name().to_string_lossy().into_owned(),
                words: process.cmd().iter().map(PathBuf::from).collect(),
                dir: process.cwd().map(PathBuf::from).unwrap_or_default(),
            })
        })
    }
}

/// Does nothing: `kill_on_parent_exit` causes no fork here.
pub fn avoid_forks() {}

/// Does nothing: POSIX has no parent-death signal, so the command outlives a parent that is killed with SIGKILL.
pub fn kill_on_parent_exit(_: &mut Command) {}

pub const CAN_ADOPT_ORPHANS: bool = false;

/// Does nothing: POSIX has no subreapers, so orphans can be found only by their environment.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(())
}

pub fn has_variable(pid: Pid, entry: &str) -> bool {
    let wanted = ProcessRefreshKind::nothing().with_environ(UpdateKind::Always);
    inspect(pid, wanted, |process| Some(process.environ().iter().any(|found| found == entry))).unwrap_or(false)
}

/// Creates a temporary file for a command's input or output.
pub fn scratch_file() -> io::Result<File> {
    tempfile::tempfile()
}

pub fn foreground_group(pid: Pid) -> Option<Pid> {
    let mut ps = Command::new("ps");
    let group = run_with_timeout(ps.args(["-o", "tpgid=", "-p", &pid.to_string()]), PS_TIMEOUT).ok()?;
    Pid::from_raw(group.trim().parse::<i32>().ok()?.max(0))
}

pub fn parent_of(pid: Pid) -> Option<Pid> {
    inspect(pid, ProcessRefreshKind::nothing(), |process| from_sysinfo(process.parent()?))
}

/// Asks `ps` for the kernel function in which each process sleeps. macOS may name none, and then no read is known.
pub fn waits_of(group: Pid) -> Waits {
    let mut ps = Command::new("ps");
    let listing = run_with_timeout(ps.args(["-A", "-o", "pgid=", "-o", "wchan="]), PS_TIMEOUT).unwrap_or_default();
    let prefix = format!("{group} ");
    let mut wchans = listing.lines().filter_map(|line| line.trim_start().strip_prefix(&prefix));
    Waits { may_want_input: true, is_reading_terminal: wchans.any(is_terminal_wait) }
}

/// Does nothing: POSIX has no way to list a process's mappings.
pub fn release_clean_pages() {}
