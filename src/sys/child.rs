//! Running other programs, always with a timeout.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};

use super::confine::Ruleset;
use super::process::{exit_fd, scratch_file};
use super::text::{printable, printable_path, truncated};
use super::wait::is_readable_within;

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
    fn of(command: &Command) -> impl FnOnce(RunFailure) -> Self {
        move |cause| Self { program: printable_path(command.get_program()), cause }
    }

    /// Whether the program exited with 1 and no message, which is how git and `lsof` say that they found nothing.
    pub fn is_silent_failure(&self) -> bool {
        matches!(self.cause, RunFailure::Failed(status) if status.code() == Some(1))
    }
}

thread_local! {
    static RULESET: RefCell<Option<Ruleset>> = const { RefCell::new(None) };
}

/// Runs `work`, and confines each program that it runs on this thread through this module.
pub fn confined<T>(ruleset: Option<Ruleset>, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Ruleset>);
    impl Drop for Restore {
        fn drop(&mut self) {
            RULESET.set(self.0.take());
        }
    }
    let _restore = Restore(RULESET.replace(ruleset));
    work()
}

/// Runs `command` and returns its stdout. Kills its process group and fails if it runs longer than `limit`.
pub fn run_with_timeout(command: &mut Command, limit: Duration) -> Result<String, Error> {
    run(command.stdin(Stdio::null()), limit).and_then(|stdout| Ok(contents(stdout)?)).map_err(Error::of(command))
}

/// As `run_with_timeout`, but with `input` on stdin. The output is exact and whole, as a list of file names must be.
pub fn run_with_input(command: &mut Command, input: &[u8], limit: Duration) -> Result<Vec<u8>, Error> {
    let mut capture = || {
        let mut stdout = run(command.stdin(input_file(input)?), limit)?;
        let mut bytes = Vec::new();
        stdout.rewind().and_then(|()| stdout.read_to_end(&mut bytes))?;
        Ok(bytes)
    };
    capture().map_err(Error::of(command))
}

/// How a program has ended, and what it has printed.
#[cfg(feature = "relay")]
pub struct Output {
    /// The error that `run_with_timeout` would give.
    pub result: Result<(), Error>,
    pub stdout: String,
    pub stderr: String,
}

/// As `run_with_timeout`, but keeps the output of a program that fails.
#[cfg(feature = "relay")]
pub fn run_for_output(command: &mut Command, limit: Duration) -> io::Result<Output> {
    let (stdout, stderr) = (scratch_file()?, scratch_file()?);
    let result = run_into(command.stdin(Stdio::null()), limit, &stdout, &stderr).map_err(Error::of(command));
    Ok(Output { result, stdout: contents(stdout)?, stderr: contents(stderr)? })
}

/// Returns a file that holds `input`. Unlike a pipe, it cannot block the writer if the command does not read it.
pub(super) fn input_file(input: &[u8]) -> io::Result<File> {
    let mut file = scratch_file()?;
    file.write_all(input).and_then(|()| file.rewind()).map(|()| file)
}

/// Runs `command`, and returns the file that holds its stdout.
fn run(command: &mut Command, limit: Duration) -> Result<File, RunFailure> {
    // Capture output in files, not pipes: tmux hands its stdout to its server, which may keep a pipe open for ever.
    let stdout = scratch_file()?;
    run_into(command, limit, &stdout, &scratch_file()?).map(|()| stdout)
}

fn run_into(command: &mut Command, limit: Duration, stdout: &File, stderr: &File) -> Result<(), RunFailure> {
    command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    RULESET.with_borrow(|ruleset| ruleset.iter().try_for_each(|ruleset| ruleset.apply_to(command)))?;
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
        let message = printable(&truncated(
            &contents(stderr.try_clone()?)?.split_whitespace().collect::<Vec<_>>().join(" "),
            200,
        ));
        return Err(if message.is_empty() { RunFailure::Failed(status) } else { RunFailure::Stderr(message) });
    }
    Ok(())
}

fn contents(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
