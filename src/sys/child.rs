//! Running other programs, always with a timeout.

use std::fs::File;
use std::io::{self, PipeReader, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};

use super::process::{exit_fd, kill_on_parent_exit, scratch_file};
use super::text::{printable, printable_path, truncated};
use super::wait::{is_readable_within, poll_within};

const MAX_OUTPUT_BYTES: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{program}: {cause}")]
pub struct Error {
    program: String,
    cause: RunFailure,
}

#[derive(Debug, thiserror::Error)]
enum RunFailure {
    #[error(transparent)]
    CannotRun(#[from] io::Error),
    #[error("no answer within {} s", .0.as_secs())]
    TimedOut(Duration),
    #[error("{0}")]
    Stderr(String),
    #[error("{0}")]
    Failed(ExitStatus),
}

impl Error {
    /// Whether the program exited with 1 and no message, which is how `lsof` says that it found nothing.
    #[cfg_attr(target_os = "linux", allow(dead_code, reason = "only `portable/` asks"))]
    pub fn is_silent_failure(&self) -> bool {
        matches!(self.cause, RunFailure::Failed(status) if status.code() == Some(1))
    }
}

/// Runs `command` and returns its stdout. Kills its process group and fails if it runs longer than `limit`.
pub fn run_with_timeout(command: &mut Command, limit: Duration) -> Result<String, Error> {
    run(command, limit).map_err(|cause| Error { program: printable_path(command.get_program()), cause })
}

fn run(command: &mut Command, limit: Duration) -> Result<String, RunFailure> {
    // Capture output in files, not pipes: tmux hands its stdout to its server, which may keep a pipe open for ever.
    let stdout = scratch_file()?;
    let stderr = scratch_file()?;
    command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let mut child = command.process_group(0).spawn()?;
    let pid = Pid::from_child(&child);
    let exited = exit_fd(&child).and_then(|exit| is_readable_within(exit, Some(limit)));
    if !matches!(exited, Ok(true)) {
        kill_process_group(pid, Signal::KILL).map_err(io::Error::from)?;
    }
    let status = child.wait()?;
    if !exited? {
        return Err(RunFailure::TimedOut(limit));
    }
    if !status.success() {
        let message = printable(&truncated(&contents(stderr)?.split_whitespace().collect::<Vec<_>>().join(" "), 200));
        return Err(if message.is_empty() { RunFailure::Failed(status) } else { RunFailure::Stderr(message) });
    }
    Ok(contents(stdout)?)
}

/// A command in a process group of its own, whose output is read as it comes.
pub struct Job {
    child: Child,
    exit: OwnedFd,
    /// The pipe for stdout and stderr, or `None` once every writer has closed it.
    output: Option<PipeReader>,
}

impl Job {
    pub fn start(mut command: Command, input: &[u8]) -> io::Result<Self> {
        let mut stdin = scratch_file()?;
        let (output, writer) = io::pipe()?;
        stdin.write_all(input).and_then(|()| stdin.rewind())?;
        command.stdin(stdin).stdout(writer.try_clone()?).stderr(writer).process_group(0);
        kill_on_parent_exit(&mut command);
        let child = command.spawn()?;
        Ok(Self { exit: exit_fd(&child)?, child, output: Some(output) })
    }

    /// Passes the output to `on_output` until the command exits or `limit` passes. Returns whether it has exited.
    pub fn follow(&mut self, limit: Duration, mut on_output: impl FnMut(&[u8])) -> io::Result<bool> {
        /// The most reads after the command exits: enough to drain a pipe, yet a background writer cannot hold us up.
        const MAX_READS_AFTER_EXIT: usize = 32;
        let start = Instant::now();
        let mut buffer = vec![0; 64 << 10];
        let mut reads_after_exit = 0;
        loop {
            let mut sources = vec![PollFd::new(&self.exit, PollFlags::IN)];
            sources.extend(self.output.as_ref().map(|output| PollFd::new(output, PollFlags::IN)));
            poll_within(&mut sources, Some(limit.saturating_sub(start.elapsed())))?;
            let has_exited = !sources[0].revents().is_empty();
            let has_output = sources.get(1).is_some_and(|output| !output.revents().is_empty());
            if has_output && let Some(output) = &mut self.output {
                match output.read(&mut buffer)? {
                    0 => self.output = None,
                    len => on_output(&buffer[..len]),
                }
            }
            reads_after_exit += usize::from(has_exited);
            let is_drained = !has_output || reads_after_exit > MAX_READS_AFTER_EXIT;
            if has_exited && is_drained || !has_exited && start.elapsed() >= limit {
                return Ok(has_exited);
            }
        }
    }

    /// Sends SIGTERM to the command's process group, and SIGKILL after `grace`.
    pub fn kill_group(&mut self, grace: Duration, on_output: impl FnMut(&[u8])) -> io::Result<()> {
        // Use the child's pid as the group id. The child has not been reaped, so that id cannot have been reused.
        let group = Pid::from_child(&self.child);
        // Send SIGTERM, and SIGCONT to wake stopped processes. Ignore errors: the group may have exited already.
        let _ = [Signal::TERM, Signal::CONT].map(|signal| kill_process_group(group, signal));
        let followed = self.follow(grace, on_output);
        let _ = kill_process_group(group, Signal::KILL);
        followed.map(drop)
    }

    /// Whether the command exited with 0. The process is not reaped, so its group's id stays reserved.
    pub fn succeeded(&self) -> io::Result<bool> {
        let status = waitid(WaitId::Pid(Pid::from_child(&self.child)), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT)?;
        Ok(status.and_then(|status| status.exit_status()) == Some(0))
    }

    pub fn wait(mut self) -> io::Result<ExitStatus> {
        self.child.wait()
    }
}

fn contents(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
