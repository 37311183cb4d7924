//! Finding and stopping SwarmForge's daemon, `handoffd`, and taking over its pid file so that handoff-fs replaces it.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use rustix::process::Pid;

use crate::project::Checkout;
use crate::store::if_present;
use crate::sys::files::{self, ReplaceOptions, replace_with};
use crate::sys::process::{self, Invocation, Process};

/// The time that `handoffd` gets to exit, as in SwarmForge's own stop script.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// The pid in `handoffd.pid`, whoever wrote it.
fn recorded_pid(checkout: &Checkout) -> Option<Pid> {
    let number: i32 = files::read_to_string(checkout.pid_file()).ok()?.trim().parse().ok()?;
    Pid::from_raw(number.max(0))
}

/// Returns the pid in `handoffd.pid`, if that process is SwarmForge's daemon for this project.
pub fn running(checkout: &Checkout) -> Option<Pid> {
    let pid = recorded_pid(checkout)?;
    handoffd_dir_args(pid)?.iter().all(|dir| *dir == checkout.root).then_some(pid)
}

/// Every process that is SwarmForge's daemon for this project, whatever the pid file says.
pub fn all_running(checkout: &Checkout) -> Vec<Pid> {
    let recorded = running(checkout);
    let serves_this_project = |pid: Pid| handoffd_dir_args(pid).is_some_and(|dirs| dirs.contains(&checkout.root));
    process::all().filter(|&pid| Some(pid) == recorded || serves_this_project(pid)).collect()
}

/// Returns the directory arguments of process `pid` if it runs SwarmForge's daemon, and not, say, an editor on it.
fn handoffd_dir_args(pid: Pid) -> Option<Vec<PathBuf>> {
    const SCRIPTS: [&str; 3] = ["handoffd.bb", "handoffd.bb.before-handoff-fs", "handoffd"];
    const INTERPRETERS: [&str; 6] = ["bb", "sh", "bash", "dash", "zsh", "python3"];
    let Invocation { name, words, dir } = Invocation::of(pid)?;
    let is_named =
        |word: &Path, names: &[&str]| word.file_name().is_some_and(|name| names.iter().any(|wanted| name == *wanted));
    let script = words.iter().take(3).position(|word| is_named(word, &SCRIPTS))?;
    let is_run = script == 0 || name.starts_with("handoffd") || is_named(words.first()?, &INTERPRETERS);
    let dirs = words.iter().skip(script + 1).filter_map(|word| dir.join(word).canonicalize().ok());
    is_run.then(|| dirs.filter(|path| path.is_dir()).collect())
}

/// Stops SwarmForge's daemon, if it is running, and takes over its pid file.
pub fn take_over(checkout: &Checkout) -> io::Result<()> {
    // Open a handle on the process before checking what it is, so that its pid cannot be reused before it is stopped.
    if let Some(pid) = recorded_pid(checkout)
        && let Some(process) = Process::open(pid)
        && running(checkout) == Some(pid)
    {
        log::info!("stopping SwarmForge's handoffd, pid {pid}");
        process.stop(STOP_TIMEOUT)?;
    }
    if_present(fs::remove_file(checkout.stop_file()))?;
    write_pid(checkout)
}

pub fn write_pid(checkout: &Checkout) -> io::Result<()> {
    fs::create_dir_all(checkout.daemon_dir())?;
    let options = ReplaceOptions { skip_sync: true, ..ReplaceOptions::default() };
    replace_with(&checkout.pid_file(), format!("{}\n", std::process::id()).as_bytes(), options)
}

/// Removes `handoffd.pid`, unless the pid in it belongs to a running SwarmForge daemon.
pub fn remove_pid(checkout: &Checkout) -> io::Result<()> {
    if running(checkout).is_none() {
        if_present(fs::remove_file(checkout.pid_file()))?;
    }
    Ok(())
}
