//! Decides what happens to a task when its command exits without running `done` or `fail`. Nothing here does I/O.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use jiff::Timestamp;

use crate::programs::{LimitKind, Program};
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
    /// The branch of `land` is at this commit, which has the task's.
    Landed(String),
    NotLanded(String),
    /// The check has passed, but the branch or its settings have changed meanwhile.
    Outdated,
}

impl CommandEnd {
    pub fn is_success(&self) -> bool {
        matches!(self, Self::Exited(status) if status.success())
    }
}

/// The exit code with which any command can say that it has met a limit. It is `EX_TEMPFAIL`, as in mail programs.
pub const TRY_LATER: i32 = 75;

/// Something that keeps a program from working for now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limit {
    /// `None` if the command has only asked to be tried later.
    pub kind: Option<LimitKind>,
    pub message: String,
    pub resets_at: Option<Timestamp>,
}

/// Returns the limit that has ended an attempt, from how its command ended and what the `program` has `reported`.
pub fn limit_met(end: &CommandEnd, program: Option<&Program>, reported: Option<Limit>, tail: &str) -> Option<Limit> {
    let unreported = |kind| Limit { kind, message: tail.to_owned(), resets_at: None };
    match end {
        CommandEnd::Exited(status) | CommandEnd::SetupFailed(status) if status.code() == Some(TRY_LATER) => {
            reported.or(Some(unreported(None)))
        }
        CommandEnd::Exited(status) => {
            let codes = program.map_or(&[][..], |program| program.headless.exit_code_limits);
            let of_code = codes.iter().find(|(code, _)| status.code() == Some(*code)).map(|&(_, kind)| Some(kind));
            reported.map(|limit| Limit { kind: of_code.unwrap_or(limit.kind), ..limit }).or(of_code.map(unreported))
        }
        // Some programs go on trying to reach their model until they are stopped.
        CommandEnd::TimedOut(_) => reported,
        _ => None,
    }
}

/// What is known of an attempt once its command has ended.
pub struct Ended {
    pub end: CommandEnd,
    /// The end of the command's output, as one line.
    pub output: String,
    pub unsent: Option<Unsent>,
    pub has_met_limit: bool,
    /// Whether the disk was full, the settings were bad, or a confined command had no daemon.
    pub is_hindered: bool,
}

impl Ended {
    pub fn new(end: CommandEnd) -> Self {
        Self { end, output: String::new(), unsent: None, has_met_limit: false, is_hindered: false }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum NextStep {
    /// Mark the task as done.
    Complete,
    /// Mark the task as done, with this commit as what has landed.
    CompleteLanding(String),
    Fail(String),
    /// Return the task to the queue without counting an attempt. The string is the reason.
    Release(&'static str),
    /// Keep the task for `delay`, then return it and count the attempt. After its last attempt, the task fails.
    PutBack {
        cause: String,
        delay: Duration,
    },
}

/// Chooses a task's next step from how its attempt has `ended`, and from its earlier `attempts` of `limit`.
pub fn decide(ended: &Ended, must_finish: bool, attempts: u32, limit: u32) -> NextStep {
    let cause = match (&ended.end, &ended.unsent) {
        (CommandEnd::Cancelled, _) => return NextStep::Release("it was cancelled"),
        (CommandEnd::Interrupted, _) => return NextStep::Release("it was interrupted"),
        (CommandEnd::Landed(commit), _) => return NextStep::CompleteLanding(commit.clone()),
        (CommandEnd::NotLanded(reason), _) => return NextStep::Fail(reason.clone()),
        (CommandEnd::Outdated, _) => return NextStep::Release("the branch or its settings have changed meanwhile"),
        _ if ended.has_met_limit => return NextStep::Release("it met a limit, which counts no attempt"),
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
        return NextStep::Release("the disk was full, the settings were bad, or the daemon was gone");
    }
    let is_last = attempts.saturating_add(1) >= limit;
    let needs_pause = !is_last && !matches!(ended.end, CommandEnd::RunKilled);
    NextStep::PutBack { cause, delay: if needs_pause { backoff(attempts) } else { Duration::ZERO } }
}

pub fn describe(status: ExitStatus) -> String {
    status.code().map_or_else(|| format!("signal {}", status.signal().unwrap_or(0)), |code| format!("exit code {code}"))
}

/// Returns the delay before the next attempt. It doubles from one second up to five minutes.
pub fn backoff(earlier_attempts: u32) -> Duration {
    Duration::from_secs(2_u64.saturating_pow(earlier_attempts).min(5 * 60))
}
