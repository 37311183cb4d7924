//! Other processes, and this one as a daemon.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use super::platform::process::*;

/// How a process was started.
pub struct Invocation {
    /// For a script that was run by its `#!` line, this is the script's name.
    pub name: String,
    pub words: Vec<PathBuf>,
    /// A path that leads to its working directory.
    pub dir: PathBuf,
}

/// This program again, even if its file has been replaced since it started.
pub fn own_command() -> Command {
    let program = std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or_else(|| "/proc/self/exe".into());
    let mut command = Command::new(program);
    command.arg0("handoff-fs").current_dir("/");
    command
}

/// Raises the limit on open files, and keeps memory small.
pub fn tune_for_daemon() {
    let files = getrlimit(Resource::Nofile);
    // macOS says that there is no maximum, and refuses more than this.
    let current = Some(files.maximum.map_or(10_240, |most| most.min(1 << 16)));
    let _the_default_serves_most = setrlimit(Resource::Nofile, Rlimit { current, ..files });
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
