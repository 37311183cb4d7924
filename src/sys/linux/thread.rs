//! Inspects the thread that made a filesystem call on a mount, to learn for example whether it still has a draft open.
//!
//! Nothing here may `stat` or open one of that thread's files if it could be on the mount: the daemon would have to
//! serve that call itself, and would deadlock.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use rustix::fs::{CWD, FileType, Mode, OFlags, RawDir, openat};
use rustix::path::Arg;
use rustix::process::{Pid, PidfdGetfdFlags, RawPid, pidfd_getfd};
use serde::{Deserialize, Serialize};

use super::process::open_pidfd;
use crate::sys::wait::{has_no_reader, with_timeout};

/// A thread's id, which is 0 for a thread in a pid namespace that we cannot see.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Thread(pub u32);

/// The process that opened a draft, and the others that have written to it through the same open file.
///
/// FUSE reports each close of each duplicate descriptor, and marks none as the last. The final release comes
/// too late, when the writer has already moved on. So we check which descriptors the closer still has open.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Opener {
    thread: Thread,
    process: Option<RawPid>,
    /// The latest other threads to have written, each with its process.
    others: VecDeque<(Thread, Option<RawPid>)>,
}

/// What the close of one descriptor means for a draft.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Close {
    /// More text may come. This is also the answer if `/proc` cannot tell, since a draft sent early loses the rest.
    NotLast,
    /// The opener's process no longer has the draft open for writing.
    Last,
    /// A signal has killed the opener or another writer, so the text may be cut short.
    ByKill,
}

enum Descriptors {
    /// The process has no descriptors at all, as when it exits.
    None,
    OnlyOtherFiles,
    Draft,
}

impl Opener {
    pub fn new(thread: Thread) -> Self {
        Self { thread, process: thread.raw_process(), others: VecDeque::new() }
    }

    pub fn record_writer(&mut self, writer: Thread) {
        const MAX_OTHERS: usize = 64;
        if writer != self.thread && self.others.iter().all(|&(thread, _)| thread != writer) {
            self.others.truncate(MAX_OTHERS - 1);
            self.others.push_front((writer, writer.raw_process()));
        }
    }

    /// Judges a close by the thread `closer`. The draft is known by any of `inodes`.
    pub fn judge_close(&self, closer: Thread, inodes: [u64; 2]) -> Close {
        // Match by process as well as by thread: Node.js opens, writes and closes one file on three different threads.
        let process = if closer == self.thread { self.process } else { closer.raw_process() };
        if process.is_none() {
            return Close::NotLast;
        }
        if process != self.process {
            let has_written = self.others.iter().any(|&(_, writer)| writer == process);
            return if has_written && closer.close_by_exit() == Some(Close::ByKill) {
                Close::ByKill
            } else {
                Close::NotLast
            };
        }
        match closer.descriptors(inodes) {
            Ok(Descriptors::Draft) => Close::NotLast,
            Ok(Descriptors::OnlyOtherFiles) => Close::Last,
            Ok(Descriptors::None) => closer.close_by_exit().unwrap_or(Close::Last),
            Err(_) => closer.close_by_exit().unwrap_or(Close::NotLast),
        }
    }
}

impl Thread {
    fn proc_path(self, name: &str) -> io::Result<PathBuf> {
        // Check once that `/proc` belongs to our pid namespace. Otherwise its thread ids would name the wrong threads.
        static IS_OURS: OnceLock<bool> = OnceLock::new();
        let is_ours = || fs::read_link("/proc/self").is_ok_and(|pid| pid == Path::new(&std::process::id().to_string()));
        if self.0 == 0 || !IS_OURS.get_or_init(is_ours) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        Ok(format!("/proc/{}/{name}", self.0).into())
    }

    pub fn process(self) -> Option<Pid> {
        let status = self.proc_path("status").ok()?;
        // If `pidfd_open` succeeds, this is a main thread, whose id is the pid. That is cheaper than reading `status`.
        let first_thread = Pid::from_raw(self.0.try_into().ok()?).filter(|&id| open_pidfd(id).is_some());
        first_thread.or_else(|| Pid::from_raw(proc_field(&read_first_lines(CWD, status).ok()?, "Tgid:")?.parse().ok()?))
    }

    fn raw_process(self) -> Option<RawPid> {
        self.process().map(Pid::as_raw_pid)
    }

    pub fn working_dir(self) -> Option<PathBuf> {
        fs::read_link(self.proc_path("cwd").ok()?).ok()
    }

    pub fn is_git(self) -> bool {
        self.proc_path("comm").and_then(fs::read_to_string).is_ok_and(|name| name.trim_end() == "git")
    }

    /// Looks for a descriptor of the thread that can write to any of `inodes`.
    fn descriptors(self, inodes: [u64; 2]) -> io::Result<Descriptors> {
        let mut found = Descriptors::None;
        let dir = File::open(self.proc_path("fdinfo")?)?;
        let mut buffer = [MaybeUninit::uninit(); 2048];
        let mut descriptors = RawDir::new(&dir, &mut buffer);
        while let Some(descriptor) = descriptors.next().transpose()? {
            if descriptor.file_type() == FileType::Directory {
                continue;
            }
            let info = match read_first_lines(&dir, descriptor.file_name()) {
                // Skip a descriptor that another thread has closed since the directory was listed.
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                info => info?,
            };
            let inode: Option<u64> = proc_field(&info, "ino:").and_then(|number| number.parse().ok());
            let flags = proc_field(&info, "flags:").and_then(|flags| i32::from_str_radix(flags, 8).ok());
            let (inode, flags) = inode.zip(flags).ok_or(io::ErrorKind::Unsupported)?;
            if inodes.contains(&inode) && flags & libc::O_ACCMODE != libc::O_RDONLY {
                return Ok(Descriptors::Draft);
            }
            found = Descriptors::OnlyOtherFiles;
        }
        Ok(found)
    }

    /// If the thread is exiting, and so will write no more, returns what its closes mean.
    fn close_by_exit(self) -> Option<Close> {
        const PF_EXITING: u64 = 4;
        // The indexes count from 0 at the first field after the process name.
        const FLAGS_FIELD: usize = 6;
        const WAIT_STATUS_FIELD: usize = 49;
        let stat = self.proc_path("stat").and_then(fs::read).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let field = |index| stat.rsplit_once(") ")?.1.split_whitespace().nth(index)?.parse::<u64>().ok();
        let is_killed = field(WAIT_STATUS_FIELD).is_some_and(|status| libc::WIFSIGNALED(status as libc::c_int));
        (field(FLAGS_FIELD)? & PF_EXITING != 0).then_some(if is_killed { Close::ByKill } else { Close::Last })
    }

    /// Whether a signal is pending for which the program has a handler. Ctrl-Z and the cgroup freezer have none.
    pub fn has_signal_to_handle(self) -> bool {
        let Ok(status) = self.proc_path("status").and_then(fs::read_to_string) else { return false };
        let mask =
            |name: &str| proc_field(&status, name).and_then(|mask| u128::from_str_radix(mask, 16).ok()).unwrap_or(0);
        (mask("SigPnd:") | mask("ShdPnd:")) & mask("SigCgt:") & !mask("SigBlk:") != 0
    }

    /// Whether the thread has ended, or nobody can read its standard output. Returns false if that is unknown.
    pub fn has_no_stdout_reader(self) -> bool {
        let (Ok(output), Ok(status)) = (self.proc_path("fd/1"), self.proc_path("status")) else { return false };
        let Ok(target) = fs::read_link(&output) else { return !status.exists() };
        match target.to_string_lossy() {
            name if name.starts_with("/dev/pts/") => name.ends_with(" (deleted)"),
            name if name.starts_with("pipe:") => {
                // Limit the wait to open the pipe: `sendfile` or `splice` may hold its lock while waiting for us.
                const TIMEOUT: Duration = Duration::from_millis(100);
                let open = move || File::options().write(true).custom_flags(libc::O_NONBLOCK).open(output);
                with_timeout(TIMEOUT, || open().map(has_no_reader)).unwrap_or(false)
            }
            // A socket cannot be opened through `/proc`, so copy it with `pidfd_getfd`, which needs ptrace permission.
            name if name.starts_with("socket:") => {
                let pidfd = self.process().and_then(open_pidfd);
                pidfd.is_some_and(|pidfd| pidfd_getfd(pidfd, 1, PidfdGetfdFlags::empty()).is_ok_and(has_no_reader))
            }
            _ => false,
        }
    }
}

/// Reads the first 256 bytes of a `/proc` file. The fields that we need come first, and a short read keeps sends fast.
fn read_first_lines(dir: impl AsFd, path: impl Arg) -> io::Result<String> {
    let mut bytes = [0; 256];
    let len = File::from(openat(dir, path, OFlags::CLOEXEC, Mode::empty())?).read(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes[..len]).into_owned())
}

fn proc_field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim)
}
