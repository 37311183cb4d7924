//! Running other programs without ever waiting on them for good.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};

use super::wait::is_readable_within;
use crate::handoff::text::{printable, printable_path, shortened};

const MAX_OUTPUT_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{program}: {cause}")]
pub struct Error {
    program: String,
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error(transparent)]
    CannotRun(#[from] io::Error),
    #[error("no answer within {} s", .0.as_secs())]
    TimedOut(Duration),
    #[error("{0}")]
    Complained(String),
    #[error("{0}")]
    Failed(ExitStatus),
}

/// Runs `command` and returns what it printed.
pub fn output_within(command: &mut Command, limit: Duration) -> Result<String, Error> {
    run(command, limit).map_err(|cause| Error { program: printable_path(command.get_program()), cause })
}

fn run(command: &mut Command, limit: Duration) -> Result<String, Cause> {
    // These are files because a tmux client passes its output to the server, which may never close a pipe.
    let (stdout, stderr) = (file_in_memory()?, file_in_memory()?);
    command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let mut child = command.process_group(0).spawn()?;
    let pid = Pid::from_child(&child);
    let exited = pidfd_open(pid, PidfdFlags::empty())
        .map_err(io::Error::from)
        .and_then(|exit| is_readable_within(exit, Some(limit)));
    if !matches!(exited, Ok(true)) {
        kill_process_group(pid, Signal::KILL).map_err(io::Error::from)?;
    }
    let status = child.wait()?;
    if !exited? {
        return Err(Cause::TimedOut(limit));
    }
    if !status.success() {
        let complaint = printable(&shortened(contents(stderr)?.trim(), 200));
        return Err(if complaint.is_empty() { Cause::Failed(status) } else { Cause::Complained(complaint) });
    }
    Ok(contents(stdout)?)
}

fn file_in_memory() -> io::Result<File> {
    Ok(memfd_create("output", MemfdFlags::CLOEXEC)?.into())
}

fn contents(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
