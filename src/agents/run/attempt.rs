//! One attempt: starting the command on a task, and seeing how it ends.

use std::io;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::Plan;
use super::crew::Seat;
use crate::agents::prompt::{self, Audience};
use crate::cli::agent::ROLE_VARIABLE;
use crate::cli::screen;
use crate::project::attempt_logs::Output;
use crate::project::{Project, Role};
use crate::service::{Agent, Error, Message, Next, Work, print};
use crate::sys::child::Job;
use crate::sys::text::{format_duration, printable};

/// How soon a cancellation or a signal is acted on.
const TICK: Duration = Duration::from_millis(100);
const GRACE: Duration = Duration::from_secs(3);

/// Why we ended a command, or a pause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stop {
    TimedOut(Duration),
    Cancelled,
    Interrupted,
}

pub(super) struct Ended {
    pub status: Result<ExitStatus, Stop>,
    /// The end of its output, as one line.
    pub last_words: String,
}

pub(super) struct Attempt<'a> {
    pub plan: &'a Plan,
    pub role: &'a Role,
    pub agent: &'a Agent,
    pub seat: &'a Seat,
    pub work: &'a Work,
}

impl Attempt<'_> {
    pub fn start(&self) -> Result<Job> {
        let (program, arguments) = self.plan.command.split_first().context("the command is empty")?;
        // Roles come and go while `run` lasts.
        let project = Project::load(self.plan.project.checkout.clone());
        let instructions =
            prompt::instructions(project.as_ref().unwrap_or(&self.plan.project), self.role, Audience::OneTask)?;
        let input = format!("{instructions}\n{}", print::next(&Next::Work(self.work.clone())));
        // A path is meant from where `run` was started, unless only the worktree has it.
        let from_here = std::path::absolute(program).ok().filter(|path| program.contains('/') && path.exists());
        let mut command = Command::new(from_here.as_deref().unwrap_or(Path::new(program)));
        command.args(arguments).current_dir(&self.role.worktree).env(ROLE_VARIABLE, self.role.name.as_str());
        let (own_path, path) = (prompt::own_path()?, std::env::var_os("PATH").unwrap_or_default());
        command.envs(
            std::env::join_paths(std::env::split_paths(&path).chain(own_path.parent().map(Path::to_owned)))
                .map(|path| ("PATH", path)),
        );
        Job::start(command, input.as_bytes()).with_context(|| format!("cannot start {program}"))
    }

    pub fn follow(&self, mut job: Job) -> io::Result<Ended> {
        let ids: Vec<&str> = self.work.messages().iter().map(Message::id).collect();
        let mut output = Output::create(&self.plan.project.checkout, &self.role.name, &ids).unwrap_or_else(|error| {
            let _nobody_may_be_reading = screen::warn(&format!("the output of this attempt is not kept: {error}"));
            Output::unkept()
        });
        let (start, mut stop) = (Instant::now(), None);
        while stop.is_none() && !job.follow(self.tick(), |bytes| output.add(bytes))? {
            stop = self.reason_to_stop().or(self
                .plan
                .timeout
                .filter(|&limit| start.elapsed() >= limit)
                .map(Stop::TimedOut));
        }
        // What a failed command has left running would get in the way of the next attempt.
        if stop.is_some() || !job.succeeded()? {
            job.end_group(GRACE, |bytes| output.add(bytes))?;
        }
        let status = job.wait()?;
        // A signal to our whole group of processes may have reached the command first.
        let stop = stop.or((!status.success() && self.seat.is_interrupted()).then_some(Stop::Interrupted));
        Ok(Ended { status: stop.map_or(Ok(status), Err), last_words: last_words(&output.finish()) })
    }

    /// Keeps the task for `length`, unless there is a reason to stop.
    pub fn pause(&self, length: Duration) {
        let start = Instant::now();
        while start.elapsed() < length && self.reason_to_stop().is_none() {
            std::thread::sleep(self.tick().min(length.saturating_sub(start.elapsed())));
        }
    }

    fn tick(&self) -> Duration {
        self.plan.project.settings.tasks.stale_after.map_or(TICK, |limit| TICK.min(limit / 4))
    }

    /// Asking is also the sign of life.
    fn reason_to_stop(&self) -> Option<Stop> {
        if self.seat.is_interrupted() {
            return Some(Stop::Interrupted);
        }
        let is_ours =
            |path: &Path| self.work.messages().iter().any(|message| message.path().file_name() == path.file_name());
        match self.agent.reader_status() {
            Ok(reader_status) => reader_status.cancelled.iter().any(|path| is_ours(path)).then_some(Stop::Cancelled),
            Err(error) => matches!(error, Error::NoRole { .. }).then_some(Stop::Cancelled),
        }
    }
}

impl std::fmt::Display for Stop {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::TimedOut(limit) => write!(f, "it timed out at {}", format_duration(*limit)),
            Self::Cancelled => write!(f, "it was cancelled"),
            Self::Interrupted => write!(f, "it was interrupted"),
        }
    }
}

fn last_words(output: &[u8]) -> String {
    const MAX_LINES: usize = 3;
    const MAX_CHARS: usize = 240;
    let text = anstream::adapter::strip_str(&String::from_utf8_lossy(output)).to_string();
    let mut lines: Vec<&str> =
        text.rsplit(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty()).take(MAX_LINES).collect();
    lines.reverse();
    let line = lines.join(" / ");
    match line.char_indices().nth_back(MAX_CHARS) {
        Some((at, _)) => format!("…{}", printable(&line[at..])),
        None => printable(&line),
    }
}
