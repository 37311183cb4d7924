//! Tests through real mounts that need exact system calls, or more load than a shell gives.

#[path = "../support/mod.rs"]
mod support;

mod calls;
mod kills;
mod limits;
mod restarts;
mod stress;

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::IntoRawFd;
use std::path::Path;

use rustix::io::Errno;
use rustix::process::Pid;
use support::Swarm;

fn note(to: &str, message: &str) -> String {
    format!("type: note\nto: {to}\npriority: 50\nmessage: {message}\n")
}

/// Dropping a `File` would lose the error.
fn close(file: File) -> io::Result<()> {
    // SAFETY: the descriptor was ours alone, and is not used again.
    if unsafe { libc::close(file.into_raw_fd()) } == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn write_checked(path: &Path, text: &str) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(text.as_bytes())?;
    close(file)
}

#[track_caller]
fn errno<T: std::fmt::Debug>(result: io::Result<T>) -> Errno {
    Errno::from_io_error(&result.unwrap_err()).unwrap()
}

/// The texts of the handoffs in `dir`, in the order of their names.
fn handoffs_in(dir: &Path) -> Vec<String> {
    let mut files: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.extension().is_some_and(|end| end == "handoff"));
    files.sort();
    files.iter().map(|file| fs::read_to_string(file).unwrap()).collect()
}

fn messages_in(dir: &Path) -> Vec<String> {
    let message = |text: &String| text.lines().find_map(|line| line.strip_prefix("message: ")).unwrap().to_owned();
    handoffs_in(dir).iter().map(message).collect()
}

fn daemon_pid(swarm: &Swarm) -> Pid {
    Pid::from_raw(swarm.sh("daemon_pid").trim().parse().unwrap()).unwrap()
}
