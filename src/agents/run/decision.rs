//! Decides what happens to a task when its command exits without running `done` or `fail`. Nothing here does I/O.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use crate::queue::Unsent;
use crate::sys::text::{format_duration, printable_path};

#[derive(Clone, Copy)]
pub enum CommandEnd {
    Exited(ExitStatus),
    TimedOut(Duration),
    Cancelled,
    Interrupted,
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

/// Chooses a task's next step from how its command ended, any `unsent` draft, and its earlier `attempts` of `limit`.
pub fn decide(end: CommandEnd, unsent: Option<&Unsent>, must_finish: bool, attempts: u32, limit: u32) -> NextStep {
    let cause = match end {
        CommandEnd::Cancelled => return NextStep::Release("it was cancelled"),
        CommandEnd::Interrupted => return NextStep::Release("it was interrupted"),
        CommandEnd::TimedOut(timeout) => format!("it timed out at {}", format_duration(timeout)),
        CommandEnd::Exited(status) => match (status.code(), unsent) {
            (Some(0), Some(draft)) => format!("it left {} unsent ({})", printable_path(&draft.path), draft.reason),
            (Some(0), None) if must_finish => "it exited without ending its task".to_owned(),
            (Some(0), None) => return NextStep::Complete,
            (Some(code), _) => format!("exit code {code}"),
            (None, _) => format!("signal {}", status.signal().unwrap_or(0)),
        },
    };
    let is_last = attempts.saturating_add(1) >= limit;
    NextStep::PutBack { cause, delay: if is_last { Duration::ZERO } else { backoff(attempts) } }
}

/// Returns the delay before the next attempt. It doubles from one second up to five minutes.
pub fn backoff(earlier_attempts: u32) -> Duration {
    Duration::from_secs(2_u64.saturating_pow(earlier_attempts).min(5 * 60))
}
