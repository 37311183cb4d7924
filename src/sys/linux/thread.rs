//! Inspects the thread that made a filesystem call on a mount, to learn for example whether it still has a draft open.
//!
//! Nothing here may `stat` or open one of that thread's files if it could be on the mount: the daemon would have to
//! serve that call itself, and would deadlock.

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
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::sys::wait::{has_no_reader, with_timeout};

/// A thread's id, which is 0 for a thread in a pid namespace that we cannot see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Thread(pub u32);

/// The thread and the process that opened a draft.
///
/// FUSE reports each close of each duplicate descriptor, and marks none as the last. The final release comes
/// too late, when the writer has already moved on. So we check which descriptors the closer still has open.
#[derive(Clone, Copy, Debug)]
pub struct Opener {
    thread: Thread,
    process: Option<Pid>,
}

impl Opener {
    pub fn new(thread: Thread) -> Self {
        Self { thread, process: thread.process() }
    }

    /// Whether `closer` is in the opener's process, and that process no longer has any of `inodes` open for writing.
    /// Returns false if `/proc` cannot tell, since a draft that is sent early loses the rest of its text.
    pub fn has_closed_all(self, closer: Thread, inodes: [u64; 2]) -> bool {
        // Match by process as well as by thread: Node.js opens, writes and closes one file on three different threads.
        let is_opener = self.process.is_some() && (closer == self.thread || closer.process() == self.process);
        is_opener && closer.can_write_to(inodes).map_or_else(|_| closer.is_exiting(), |can_write| !can_write)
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
        let first_thread =
            Pid::from_raw(self.0.try_into().ok()?).filter(|&id| pidfd_open(id, PidfdFlags::empty()).is_ok());
        first_thread.or_else(|| Pid::from_raw(proc_field(&read_first_lines(CWD, status).ok()?, "Tgid:")?.parse().ok()?))
    }

    pub fn working_dir(self) -> Option<PathBuf> {
        fs::read_link(self.proc_path("cwd").ok()?).ok()
    }

    pub fn is_git(self) -> bool {
        self.proc_path("comm").and_then(fs::read_to_string).is_ok_and(|name| name.trim_end() == "git")
    }

    fn can_write_to(self, inodes: [u64; 2]) -> io::Result<bool> {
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
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the thread is exiting, and so will write no more. Its descriptors may be unreadable by then.
    fn is_exiting(self) -> bool {
        const PF_EXITING: u32 = 4;
        let Ok(stat) = self.proc_path("stat").and_then(fs::read_to_string) else { return false };
        let flags = stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(6)?.parse::<u32>().ok());
        flags.is_some_and(|flags| flags & PF_EXITING != 0)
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
                let pidfd = self.process().and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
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
