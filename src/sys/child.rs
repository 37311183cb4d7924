//! Running other programs without ever waiting on them for good.

use std::fs::File;
use std::io::{self, PipeReader, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};

use super::process::{end_with_us, exit_of, scratch_file};
use super::text::{printable, printable_path, truncated};
use super::wait::{is_readable_within, poll_within};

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

impl Error {
    /// Whether it failed without a word, which is how some programs say that they found nothing.
    #[cfg_attr(target_os = "linux", allow(dead_code, reason = "only `portable/` asks"))]
    pub fn is_silent_failure(&self) -> bool {
        matches!(self.cause, Cause::Failed(status) if status.code() == Some(1))
    }
}

/// Runs `command` and returns what it printed.
pub fn run_with_timeout(command: &mut Command, limit: Duration) -> Result<String, Error> {
    run(command, limit).map_err(|cause| Error { program: printable_path(command.get_program()), cause })
}

fn run(command: &mut Command, limit: Duration) -> Result<String, Cause> {
    // These are files because a tmux client passes its output to the server, which may never close a pipe.
    let (stdout, stderr) = (scratch_file()?, scratch_file()?);
    command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let mut child = command.process_group(0).spawn()?;
    let pid = Pid::from_child(&child);
    let exited = exit_of(&child).and_then(|exit| is_readable_within(exit, Some(limit)));
    if !matches!(exited, Ok(true)) {
        kill_process_group(pid, Signal::KILL).map_err(io::Error::from)?;
    }
    let status = child.wait()?;
    if !exited? {
        return Err(Cause::TimedOut(limit));
    }
    if !status.success() {
        let complaint = printable(&truncated(&contents(stderr)?.split_whitespace().collect::<Vec<_>>().join(" "), 200));
        return Err(if complaint.is_empty() { Cause::Failed(status) } else { Cause::Complained(complaint) });
    }
    Ok(contents(stdout)?)
}

/// A command in a process group of its own, whose output is read as it comes.
pub struct Job {
    child: Child,
    exit: OwnedFd,
    /// `None` once every writer has closed it.
    output: Option<PipeReader>,
}

impl Job {
    pub fn start(mut command: Command, input: &[u8]) -> io::Result<Self> {
        let (mut stdin, (output, writer)) = (scratch_file()?, io::pipe()?);
        stdin.write_all(input).and_then(|()| stdin.rewind())?;
        command.stdin(stdin).stdout(writer.try_clone()?).stderr(writer).process_group(0);
        end_with_us(&mut command);
        let child = command.spawn()?;
        Ok(Self { exit: exit_of(&child)?, child, output: Some(output) })
    }

    /// Passes on its output until it exits, or for `limit`. Returns whether it has exited.
    pub fn follow(&mut self, limit: Duration, mut take: impl FnMut(&[u8])) -> io::Result<bool> {
        /// More than a pipe holds. What the command has left running may go on writing for ever.
        const MAX_READS_AFTER_EXIT: usize = 32;
        let (start, mut buffer, mut reads_after_exit) = (Instant::now(), vec![0; 64 << 10], 0);
        loop {
            let mut sources = vec![PollFd::new(&self.exit, PollFlags::IN)];
            sources.extend(self.output.as_ref().map(|output| PollFd::new(output, PollFlags::IN)));
            poll_within(&mut sources, Some(limit.saturating_sub(start.elapsed())))?;
            let [has_exited, has_output] = [0, 1].map(|at| sources.get(at).is_some_and(|it| !it.revents().is_empty()));
            match self.output.as_mut().filter(|_| has_output).map(|output| output.read(&mut buffer)).transpose()? {
                Some(0) => self.output = None,
                Some(len) => take(&buffer[..len]),
                None => {}
            }
            reads_after_exit += usize::from(has_exited);
            if has_exited && (!has_output || reads_after_exit > MAX_READS_AFTER_EXIT)
                || !has_exited && start.elapsed() >= limit
            {
                return Ok(has_exited);
            }
        }
    }

    /// Ends its whole group: politely, and after `grace` by force.
    pub fn end_group(&mut self, grace: Duration, take: impl FnMut(&[u8])) -> io::Result<()> {
        // The leader has not been waited for, so the group's id is still ours.
        let group = Pid::from_child(&self.child);
        let _all_may_have_ended = [Signal::TERM, Signal::CONT].map(|signal| kill_process_group(group, signal));
        let followed = self.follow(grace, take);
        let _all_may_have_ended = kill_process_group(group, Signal::KILL);
        followed.map(drop)
    }

    /// How it has exited, leaving its group's id in use.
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
