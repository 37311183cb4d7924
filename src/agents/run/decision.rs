//! Decides what happens to a task when its command exits without running `done` or `fail`. Nothing here does I/O.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use crate::queue::Unsent;
use crate::sys::text::{format_duration, printable_path};

pub enum CommandEnd {
    Exited(ExitStatus),
    SetupFailed(ExitStatus),
    /// The command was not started, for a reason that lies with the task.
    NotStarted(String),
    RunKilled,
    TimedOut(Duration),
    Cancelled,
    Interrupted,
}

impl CommandEnd {
    pub fn is_success(&self) -> bool {
        matches!(self, Self::Exited(status) if status.success())
    }
}

/// What is known of an attempt once its command has ended.
pub struct Ended {
    pub end: CommandEnd,
    /// The end of the command's output.
    pub output: Vec<u8>,
    pub unsent: Option<Unsent>,
    /// Whether the disk was full or the settings were bad.
    pub is_hindered: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum NextStep {
    /// Mark the task as done.
    Complete,
    /// Return the task to the queue without counting an attempt. The string is the reason.
    Release(&'static str),
    /// Keep the task for `delay`, then return it and count the attempt. After its last attempt, the task fails.
    PutBack { cause: String, delay: Duration },
}

/// Chooses a task's next step from how its attempt has `ended`, and from its earlier `attempts` of `limit`.
pub fn decide(ended: &Ended, must_finish: bool, attempts: u32, limit: u32) -> NextStep {
    let cause = match (&ended.end, &ended.unsent) {
        (CommandEnd::Cancelled, _) => return NextStep::Release("it was cancelled"),
        (CommandEnd::Interrupted, _) => return NextStep::Release("it was interrupted"),
        (CommandEnd::TimedOut(timeout), _) => format!("it timed out at {}", format_duration(*timeout)),
        (CommandEnd::RunKilled, _) => "`run` was killed".to_owned(),
        (CommandEnd::NotStarted(reason), _) => reason.clone(),
        (CommandEnd::SetupFailed(status), _) => format!("run.setup failed with {}", describe(*status)),
        (CommandEnd::Exited(status), _) if !status.success() => describe(*status),
        (_, Some(draft)) => format!("it left {} unsent ({})", printable_path(&draft.path), draft.reason),
        (_, None) if must_finish => "it exited without ending its task".to_owned(),
        (_, None) => return NextStep::Complete,
    };
    if ended.is_hindered {
        return NextStep::Release("the disk was full, or the settings were bad");
    }
    let is_last = attempts.saturating_add(1) >= limit;
    let needs_pause = !is_last && !matches!(ended.end, CommandEnd::RunKilled);
    NextStep::PutBack { cause, delay: if needs_pause { backoff(attempts) } else { Duration::ZERO } }
}

fn describe(status: ExitStatus) -> String {
    status.code().map_or_else(|| format!("signal {}", status.signal().unwrap_or(0)), |code| format!("exit code {code}"))
}

/// Returns the delay before the next attempt. It doubles from one second up to five minutes.
pub fn backoff(earlier_attempts: u32) -> Duration {
    Duration::from_secs(2_u64.saturating_pow(earlier_attempts).min(5 * 60))
}
