//! Runs a command under a keeper: a small process that ends all of the command's descendants.
//!
//! Agent programs start shell commands in sessions of their own, which a signal to a process group misses. The keeper
//! is a subreaper, so it inherits every orphan, and knows that they are this command's.
//!
//! The keeper's stderr is a socket to its parent. It reports an errno or 0 when it starts the command, and the
//! command's status once all has ended. A negative number in between is followed by that many bytes of the command's
//! stderr, which saves the parent a descriptor. When the parent shuts the socket, or dies, the keeper ends the command.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, PipeReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, wait};

use super::child::input_file;
use super::confine;
use super::process::{self, Process, own_command};
use super::wait::{is_readable_within, poll_within};

pub const COMMAND: &str = "keep";
/// How long a command has between SIGTERM and SIGKILL.
const COMMAND_GRACE: Duration = Duration::from_secs(3);
/// The same for the processes that are left once the command has exited.
const LEFTOVER_GRACE: Duration = Duration::from_millis(200);
/// How long to wait for killed processes. One that is another user's, or is stuck in the kernel, may never end.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

const LABEL_FLAG: &str = "--label";
/// The most reads of a pipe after the command's end: enough to drain it, yet a surviving writer cannot hold us up.
const MAX_LAST_READS: usize = 128;
const READ_BYTES: usize = 8 << 10;

#[derive(Default)]
pub struct KeeperOptions {
    /// Marks the keeper of a confined command, for `labels_above`.
    pub label: Option<String>,
    /// Whether the command's stderr stays apart from its stdout.
    pub splits_output: bool,
}

#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// A running command, as the keeper's parent sees it.
pub struct Job {
    keeper: Child,
    socket: Arc<UnixStream>,
    /// The pipe for the command's stdout, and for its stderr unless that stays apart.
    output: PipeReader,
}

/// Ends a `Job` from another thread.
pub struct StopHandle(Arc<UnixStream>);

impl Job {
    /// Returns the command that starts `program` under a keeper. Arguments, directory and environment are passed on.
    pub fn command(program: &OsStr, options: &KeeperOptions) -> Command {
        let mut command = own_command();
        command.arg(COMMAND).args(options.label.iter().flat_map(|label| [LABEL_FLAG, label]));
        command.args(options.splits_output.then_some("--split")).arg("--").arg(program);
        command
    }

    /// Starts a command from `Job::command`, with `input` on its stdin.
    pub fn start(mut command: Command, input: &[u8]) -> io::Result<(Self, StopHandle)> {
        let (output, writer) = io::pipe()?;
        let (ours, theirs) = UnixStream::pair()?;
        command.stdin(input_file(input)?).stdout(writer).stderr(OwnedFd::from(theirs)).process_group(0);
        let mut keeper = command.spawn()?;
        // Close our copies of the keeper's descriptors, or its death would not show as the end of the socket.
        drop(command);
        let socket = Arc::new(ours);
        match read_report(&socket) {
            Some(0) => Ok((Self { keeper, socket: socket.clone(), output }, StopHandle(socket))),
            errno => {
                let status = keeper.wait()?;
                Err(errno.map_or_else(|| io::Error::other(status.to_string()), io::Error::from_raw_os_error))
            }
        }
    }

    /// Passes the output to `on_output` until the command and its descendants have ended. Returns how the command
    /// ended, and whether it is certain that no descendant is left.
    pub fn finish(mut self, mut on_output: impl FnMut(Stream, &[u8])) -> io::Result<(ExitStatus, bool)> {
        let mut buffer = [0; READ_BYTES];
        let report = loop {
            let mut sources = [PollFd::new(&self.output, PollFlags::IN), PollFd::new(&*self.socket, PollFlags::IN)];
            poll_within(&mut sources, None)?;
            let [has_output, has_report] = sources.map(|source| !source.revents().is_empty());
            let len = if has_output { self.output.read(&mut buffer)? } else { 0 };
            on_output(Stream::Stdout, &buffer[..len]);
            if len > 0 && !has_report {
                continue;
            }
            match read_report(&self.socket) {
                Some(negative @ ..0) => {
                    let piece = &mut buffer[..READ_BYTES.min(negative.unsigned_abs() as usize)];
                    if (&*self.socket).read_exact(piece).is_ok() {
                        on_output(Stream::Stderr, piece);
                    }
                }
                report => break report,
            }
        };
        read_pending(&self.output, MAX_LAST_READS, |bytes| on_output(Stream::Stdout, bytes))?;
        let keeper_status = self.keeper.wait()?;
        Ok((report.map_or(keeper_status, ExitStatus::from_raw), report.is_some() && process::CAN_ADOPT_ORPHANS))
    }
}

impl StopHandle {
    pub fn stop(&self) {
        // An error means that the keeper has exited already.
        let _ = self.0.shutdown(Shutdown::Write);
    }
}

fn read_report(mut socket: &UnixStream) -> Option<i32> {
    let mut bytes = [0; 4];
    socket.read_exact(&mut bytes).ok().map(|()| i32::from_ne_bytes(bytes))
}

/// Passes on what `pipe` holds, in at most `max_reads` pieces, without blocking. Returns false at the pipe's end.
fn read_pending(mut pipe: &PipeReader, max_reads: usize, mut on_piece: impl FnMut(&[u8])) -> io::Result<bool> {
    let mut buffer = [0; READ_BYTES];
    for _ in 0..max_reads {
        if !is_readable_within(pipe, Some(Duration::ZERO))? {
            break;
        }
        match pipe.read(&mut buffer)? {
            0 => return Ok(false),
            len => on_piece(&buffer[..len]),
        }
    }
    Ok(true)
}

/// The keeper's `main`. `words` are the program and its arguments.
pub fn run(options: &KeeperOptions, words: &[OsString]) -> io::Result<()> {
    let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let parent = UnixStream::from(io::stderr().as_fd().try_clone_to_owned()?);
    // Ignore an error from a report: the parent has died, and the command must be ended all the same.
    let report = |number: i32| _ = (&parent).write_all(&number.to_ne_bytes());
    let (signals, signal_writer) = UnixStream::pair()?;
    let is_signalled = Arc::new(AtomicBool::new(false));
    for signal in process::stop_signals() {
        signal_hook::flag::register(signal, is_signalled.clone())?;
        signal_hook::low_level::pipe::register(signal, signal_writer.try_clone()?)?;
    }
    signal_hook::low_level::pipe::register(libc::SIGCHLD, signal_writer)?;
    process::adopt_orphans()?;

    let mut command = Command::new(program);
    command.args(arguments).stderr(io::stdout()).process_group(0);
    process::kill_on_parent_exit(&mut command);
    if options.label.is_some() {
        confine::shield_parent(&mut command)?;
    }
    let mut stderr = None;
    if options.splits_output {
        let (reader, writer) = io::pipe()?;
        command.stderr(writer);
        stderr = Some(reader);
    }
    let spawned = command.spawn().inspect_err(|error| report(error.raw_os_error().unwrap_or(libc::EINVAL)));
    drop(command);
    let Ok(child) = spawned else { return Ok(()) };
    report(0);
    let pass_on = |piece: &[u8]| {
        report(-(piece.len() as i32));
        let _ = (&parent).write_all(piece);
    };
    let mut family = Family { command: Pid::from_child(&child), status: None, has_children: true, signals };
    while family.status.is_none() && !is_signalled.load(Relaxed) && !family.wait(&parent, stderr.as_ref())? {
        stderr.take_if(|pipe| !read_pending(pipe, 1, pass_on).unwrap_or(false));
    }
    family.end()?;
    if let Some(pipe) = &stderr {
        read_pending(pipe, MAX_LAST_READS, pass_on)?;
    }
    report(family.status.unwrap_or(libc::SIGKILL));
    Ok(())
}

/// The command and its descendants.
struct Family {
    command: Pid,
    /// The command's raw wait status, once it has been reaped.
    status: Option<i32>,
    has_children: bool,
    /// Readable after a signal, such as the one for a child's exit.
    signals: UnixStream,
}

impl Family {
    /// Sleeps until there is a signal or something on `stderr`, or `parent` is shut. Returns true in the last case.
    fn wait(&mut self, parent: &UnixStream, stderr: Option<&PipeReader>) -> io::Result<bool> {
        let mut sources = vec![PollFd::new(&self.signals, PollFlags::IN), PollFd::new(parent, PollFlags::IN)];
        sources.extend(stderr.map(|pipe| PollFd::new(pipe, PollFlags::IN)));
        poll_within(&mut sources, None)?;
        let is_shut = !sources[1].revents().is_empty();
        self.reap_within(Duration::ZERO).map(|()| is_shut)
    }

    fn end(&mut self) -> io::Result<()> {
        self.signal_all(&[Signal::TERM, Signal::CONT]);
        self.reap_until(COMMAND_GRACE, |family| family.status.is_some())?;
        self.reap_until(LEFTOVER_GRACE, |family| !family.has_children)?;
        let start = Instant::now();
        // Kill repeatedly, since a process may fork between the listing and the signal.
        while self.has_children && start.elapsed() < KILL_TIMEOUT {
            self.signal_all(&[Signal::KILL]);
            self.reap_within(Duration::from_millis(50))?;
        }
        Ok(())
    }

    fn signal_all(&self, signals: &[Signal]) {
        let pids = if self.has_children { descendants() } else { Vec::new() };
        // Ignore errors: a process may have exited since it was listed.
        for &signal in signals {
            pids.iter().for_each(|&pid| _ = kill_process(pid, signal));
        }
    }

    fn reap_until(&mut self, limit: Duration, is_over: fn(&Self) -> bool) -> io::Result<()> {
        let start = Instant::now();
        while !is_over(self) && start.elapsed() < limit {
            self.reap_within(limit.saturating_sub(start.elapsed()))?;
        }
        Ok(())
    }

    /// Waits up to `limit` for a signal, and then reaps every child that has exited.
    fn reap_within(&mut self, limit: Duration) -> io::Result<()> {
        if is_readable_within(&self.signals, Some(limit))? {
            let _count = self.signals.read(&mut [0; 256])?;
        }
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.command => self.status = Some(status.as_raw()),
                Ok(Some(_)) => {}
                none_has_exited => {
                    self.has_children = none_has_exited.is_ok();
                    return Ok(());
                }
            }
        }
    }
}

fn descendants() -> Vec<Pid> {
    let mut children: HashMap<Option<Pid>, Vec<Pid>> = HashMap::new();
    process::all().for_each(|pid| children.entry(process::parent_of(pid)).or_default().push(pid));
    let mut found = children.remove(&Some(getpid())).unwrap_or_default();
    let mut visited = 0;
    while let Some(&pid) = found.get(visited) {
        found.extend(children.remove(&Some(pid)).unwrap_or_default());
        visited += 1;
    }
    found
}

/// Returns the label of each keeper that `pid` descends from, or `None` if that process has gone.
///
/// Unlike a variable, this cannot be shed: a process whose parent exits becomes the keeper's own child.
pub fn labels_above(pid: Pid) -> Option<Vec<String>> {
    let label_of = |pid: Pid| match process::Invocation::of(pid)?.words.as_slice() {
        [_, command, flag, label, ..] if command == COMMAND && flag == LABEL_FLAG => label.to_str().map(str::to_owned),
        _ => None,
    };
    let ancestors = std::iter::successors(process::parent_of(pid), |&pid| process::parent_of(pid));
    let labels = ancestors.filter_map(label_of).collect();
    process::exists(pid).then_some(labels)
}

/// Ends each process that has `name=value` in its environment. This finds those whose keeper is gone.
pub fn end_processes_with(name: &str, value: &str) -> io::Result<()> {
    /// The most searches. Another is needed only if a process has forked during the last one.
    const MAX_ROUNDS: usize = 10;
    let entry = format!("{name}={value}");
    for _ in 0..MAX_ROUNDS {
        let marked: Vec<Pid> =
            process::all().filter(|&pid| pid != getpid() && process::has_variable(pid, &entry)).collect();
        if marked.is_empty() {
            break;
        }
        for pid in marked {
            // A keeper that is still alive needs time to end its own command first.
            let is_keeper =
                process::Invocation::of(pid).is_some_and(|it| it.words.get(1).is_some_and(|word| word == COMMAND));
            let grace = if is_keeper { COMMAND_GRACE * 2 } else { LEFTOVER_GRACE };
            if let Some(process) = Process::open(pid)
                && process::has_variable(pid, &entry)
            {
                // One that is slow to die is found again. One that cannot be killed must not stop the role.
                let _ = process.stop(grace);
            }
        }
    }
    Ok(())
}
