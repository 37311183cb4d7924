//! Running other programs without ever waiting on them for good.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process_group, pidfd_open};

use crate::handoff::text::{printable, printable_path, shortened};

const MAX_OUTPUT_BYTES: u64 = 1 << 20;

/// Runs `command` and returns what it printed. The error is a sentence about why it failed.
pub fn output_within(command: &mut Command, limit: Duration) -> Result<String, String> {
    let program = printable_path(command.get_program());
    run(command, limit).map_err(|error| format!("{program}: {error}"))
}

fn run(command: &mut Command, limit: Duration) -> io::Result<String> {
    // Files, not pipes: a tmux client passes its output to the server, which may never close it.
    let capture = || memfd_create("output", MemfdFlags::CLOEXEC).map(File::from);
    let (stdout, stderr) = (capture()?, capture()?);
    command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let mut child = command.process_group(0).spawn()?;
    let pid = Pid::from_child(&child);
    let exited = pidfd_open(pid, PidfdFlags::empty())
        .map_err(io::Error::from)
        .and_then(|exit| is_readable_within(exit, Some(limit)));
    if !matches!(exited, Ok(true)) {
        kill_process_group(pid, Signal::KILL)?;
    }
    let status = child.wait()?;
    if !exited? {
        return Err(io::Error::other(format!("no answer within {} s", limit.as_secs())));
    }
    if !status.success() {
        let complaint = printable(&shortened(contents(stderr)?.trim(), 200));
        return Err(io::Error::other(if complaint.is_empty() { status.to_string() } else { complaint }));
    }
    contents(stdout)
}

fn contents(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Waits for `fd` to have something to read. A pidfd does when its process has ended.
pub fn is_readable_within(fd: impl AsFd, limit: Option<Duration>) -> io::Result<bool> {
    poll_within(&mut [PollFd::new(&fd, PollFlags::IN)], limit)
}

/// `poll`, carrying on through signals. False means that the time ran out.
pub fn poll_within(fds: &mut [PollFd], limit: Option<Duration>) -> io::Result<bool> {
    let start = Instant::now();
    loop {
        let left = limit.and_then(|limit| Timespec::try_from(limit.saturating_sub(start.elapsed())).ok());
        match poll(fds, left.as_ref()) {
            Err(Errno::INTR) => {}
            ready => return Ok(ready? > 0),
        }
    }
}
