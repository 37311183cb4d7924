//! One attempt at a task: start the command, wait for it, then end the task or put it back.

use std::cell::Cell;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant, SystemTime};
use std::{env, io, thread};

use anyhow::{Context, Result, anyhow};

use self::AttemptOutcome::{Done, GivenUp, OutOfAttempts, PutBack};
use super::decision::{CommandEnd, NextStep, backoff, decide};
use super::{RunContext, RunEvent};
use crate::agents::prompt::{self, Audience};
use crate::handoff::{State, header};
use crate::project::attempt_logs::AttemptLog;
use crate::project::{Project, Role};
use crate::queue::{FailedAttempt, Unsent, UnsentState};
use crate::service::{Agent, Call, Error, Message, Next, ROLE_VARIABLE, Watch, Work, print};
use crate::sys::child::Job;
use crate::sys::text::printable;

/// The polling interval at which a running attempt checks for a signal, a timeout or a mailbox change.
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(100);
const KILL_GRACE: Duration = Duration::from_secs(3);
const DEFAULT_MAX_ATTEMPTS: u32 = 3;
pub(super) const RETRY_DELAY: Duration = Duration::from_secs(1);

/// What became of a task after an attempt, with the reason.
pub enum AttemptOutcome {
    Done,
    PutBack(String),
    /// The command ran `fail`, or a person cancelled the task.
    GivenUp(String),
    OutOfAttempts(String),
}

pub(super) struct TaskAttempt<'a> {
    pub context: &'a RunContext<'a>,
    pub role: &'a Role,
    pub agent: &'a Agent,
    pub work: &'a Work,
    /// How many times this `handoff-fs run` process has seen the task return to the queue.
    pub put_backs: u32,
    pub watcher: &'a Sender<Watch>,
    /// When a check last found the task missing from `in_process/`. Used to limit how often the mailbox is read.
    pub task_lost_at: Cell<Option<Instant>>,
}

impl TaskAttempt<'_> {
    pub fn run(&self) -> Result<AttemptOutcome> {
        let work = self.work;
        let timer = Instant::now();
        let started_at = SystemTime::now();
        let job = self.start().inspect_err(|_| _ = self.put_back(work, None))?;
        self.emit(RunEvent::Started { work, attempt: earlier_attempts(work).map(|count| count.saturating_add(1)) });
        let (end, output) = self.wait_for(job).inspect_err(|_| _ = self.put_back(work, None))?;
        let took = timer.elapsed();
        let outcome = self.end_attempt(end, &output, started_at).with_context(|| self.role.name.to_string())?;
        self.emit(RunEvent::Ended { work, took, outcome: &outcome });
        Ok(outcome)
    }

    /// Reports `event` to the run's event handler. Errors are ignored, so that the attempt continues.
    fn emit(&self, event: RunEvent) {
        let _ = (self.context.on_event)(&self.role.name, event);
    }

    fn start(&self) -> Result<Job> {
        let RunContext { project, options, .. } = self.context;
        let (program, arguments) = options.command.split_first().context("the command is empty")?;
        // Reload the project, since the agent's instructions list the roles, and those may have changed.
        let reloaded = Project::load(project.checkout.clone());
        let instructions = prompt::instructions(reloaded.as_ref().unwrap_or(project), self.role, Audience::OneTask)?;
        let input = format!("{instructions}\n{}", print::next(&Next::Work(self.work.clone())));
        // Look for a relative program path in the current directory first. Otherwise it is relative to the worktree.
        let from_here = std::path::absolute(program).ok().filter(|path| program.contains('/') && path.exists());
        let mut command = Command::new(from_here.as_deref().unwrap_or(Path::new(program)));
        command.args(arguments).current_dir(&self.role.worktree).env(ROLE_VARIABLE, self.role.name.as_str());
        let own_dir = prompt::current_executable()?.parent().map(Path::to_owned);
        if let Ok(path) = env::join_paths(env::split_paths(&env::var_os("PATH").unwrap_or_default()).chain(own_dir)) {
            command.env("PATH", path);
        }
        Job::start(command, input.as_bytes()).with_context(|| format!("cannot start {program}"))
    }

    /// Logs the command's output until it exits or has to be killed. Returns how it ended, and the output's tail.
    fn wait_for(&self, mut job: Job) -> io::Result<(CommandEnd, Vec<u8>)> {
        let RunContext { project, options, coordinator, .. } = self.context;
        let ids: Vec<&str> = self.work.messages().iter().map(Message::id).collect();
        let mut output = AttemptLog::create(&project.checkout, &self.role.name, &ids).unwrap_or_else(|error| {
            self.emit(RunEvent::Warning(anyhow!("the output of this attempt is not kept: {error}")));
            AttemptLog::without_file()
        });
        let start = Instant::now();
        let mut stop = None;
        while stop.is_none() && !job.follow(self.cap_for_heartbeat(STOP_POLL_INTERVAL), |bytes| output.add(bytes))? {
            let timed_out = options.timeout.filter(|&timeout| start.elapsed() >= timeout);
            stop = self.reason_to_stop().or(timed_out.map(CommandEnd::TimedOut));
        }
        // Kill the process group of a stopped or failed command, so that its children cannot disturb a retry.
        if stop.is_some() || !job.succeeded()? {
            job.kill_group(KILL_GRACE, |bytes| output.add(bytes))?;
        }
        let status = job.wait()?;
        // Count a failure during an interrupt as interrupted: the signal may have killed the command first.
        if stop.is_none() && !status.success() && coordinator.is_interrupted() {
            stop = Some(CommandEnd::Interrupted);
        }
        Ok((stop.unwrap_or(CommandEnd::Exited(status)), output.finish()))
    }

    /// Sleeps for `delay` while keeping the task claimed. Returns early on an interrupt or a cancellation.
    fn hold_task(&self, delay: Duration) {
        let start = Instant::now();
        while start.elapsed() < delay && self.reason_to_stop().is_none() {
            thread::sleep(self.cap_for_heartbeat(STOP_POLL_INTERVAL).min(delay.saturating_sub(start.elapsed())));
        }
    }

    /// Caps a polling `interval` at a quarter of `tasks.stale_after`, so that heartbeats are frequent enough.
    fn cap_for_heartbeat(&self, interval: Duration) -> Duration {
        self.context.project.settings.tasks.stale_after.map_or(interval, |limit| interval.min(limit / 4))
    }

    /// Checks for an interrupt or a cancelled task. Rereads the mailbox only after the watcher thread returns.
    fn reason_to_stop(&self) -> Option<CommandEnd> {
        let coordinator = &self.context.coordinator;
        if coordinator.is_interrupted() {
            return Some(CommandEnd::Interrupted);
        }
        // Limit the rate of checks once the command has ended its task: watching an ended task returns at once.
        let is_too_soon = self.task_lost_at.get().is_some_and(|at| at.elapsed() < self.cap_for_heartbeat(RETRY_DELAY));
        if is_too_soon || !coordinator.begin_watch(&self.role.name) {
            return None;
        }
        let _ = self.watcher.send(Watch::Cancellation(ids(self.work)));
        let names: Vec<_> = self.work.messages().iter().map(|message| message.path().file_name()).collect();
        let is_cancelled = match self.agent.reader_status() {
            Ok(status) => {
                self.task_lost_at.set(status.work.is_none_or(|held| ids(&held) != ids(self.work)).then(Instant::now));
                status.cancelled.iter().any(|path| names.contains(&path.file_name()))
            }
            Err(error) => matches!(error, Error::NoRole { .. }),
        };
        is_cancelled.then_some(CommandEnd::Cancelled)
    }

    /// Completes or requeues the task after its command exits, unless the command or the user already did.
    fn end_attempt(&self, end: CommandEnd, output: &[u8], started_at: SystemTime) -> Result<AttemptOutcome, Error> {
        let status = with_retries(|| self.agent.reader_status())?;
        let own_ids = ids(self.work);
        let held = status.work.filter(|held| ids(held).iter().any(|id| own_ids.contains(id)));
        let Some(held) = held else { return self.outcome_from_mailbox() };
        let has_succeeded = matches!(end, CommandEnd::Exited(exit) if exit.success());
        let unsent = if has_succeeded { self.send_leftover_drafts(status.pending.unsent, started_at) } else { None };
        let must_finish = self.context.project.settings.run.must_finish;
        let attempts = earlier_attempts(&held).unwrap_or(0);
        let outcome = match decide(end, unsent.as_ref(), must_finish, attempts, self.max_attempts()) {
            NextStep::Release(reason) => return self.put_back(&held, None).map(|_| PutBack(reason.to_owned())),
            NextStep::Complete => {
                let done = || self.agent.finish_by(Call::Done { only: ids(&held).pop(), result: None });
                with_retries(done).map(|_| Done)
            }
            NextStep::PutBack { cause, delay } => {
                self.hold_task(delay);
                let tail = last_lines(output);
                let reason = if tail.is_empty() { cause } else { format!("{cause}: {tail}") };
                self.put_back(&held, Some(reason))
            }
        };
        match outcome {
            // These errors can mean that the user cancelled or retried the task meanwhile, so look up its outcome.
            Err(Error::NothingInProcess { .. } | Error::NotCurrent { .. } | Error::AnswerLost { .. }) => {
                self.outcome_from_mailbox()
            }
            outcome => outcome,
        }
    }

    /// Looks up the outcome of a task that its command or the user has already moved out of `in_process/`.
    fn outcome_from_mailbox(&self) -> Result<AttemptOutcome, Error> {
        let states = with_retries(|| self.agent.states_of(ids(self.work)))?;
        if let Some((_, reason)) = states.iter().find(|(state, _)| *state == State::Failed) {
            return Ok(GivenUp(reason.clone().unwrap_or_default()));
        }
        if !states.iter().any(|(state, _)| state.is_open()) {
            return Ok(Done);
        }
        let reason = "it went back to the queue while its command ran".to_owned();
        // Fail the task at the attempt limit, or a command that always requeues it would be restarted forever.
        if self.put_backs + 1 >= self.max_attempts()
            && let Next::Work(again) = with_retries(|| self.agent.next())?
            && ids(&again) == ids(self.work)
            && let failed @ OutOfAttempts(_) = self.put_back(&again, Some(reason.clone()))?
        {
            return Ok(failed);
        }
        self.hold_task(backoff(self.put_backs));
        Ok(PutBack(reason))
    }

    /// Sends drafts that the command left waiting for a daemon. Returns the newest draft that remains unsent.
    fn send_leftover_drafts(&self, mut drafts: Vec<Unsent>, started_at: SystemTime) -> Option<Unsent> {
        /// Tolerance for comparing file times, which come from a coarser clock than `SystemTime::now`.
        const CLOCK_SLACK: Duration = Duration::from_millis(10);
        // Keep only this attempt's drafts. Skip undelivered mail: it counts as sent, and a retry would duplicate it.
        drafts.retain(|draft| draft.since + CLOCK_SLACK >= started_at && draft.state != UnsentState::Undelivered);
        let send = |draft: &Unsent| self.agent.send_by(Call::SendFile { path: draft.path.clone().into() });
        drafts.retain(|draft| draft.state != UnsentState::NeedsDaemon || send(draft).is_err());
        drafts.pop()
    }

    /// Requeues `work`. A `failure` reason counts as an attempt, and fails the task if no attempts are left.
    fn put_back(&self, work: &Work, failure: Option<String>) -> Result<AttemptOutcome, Error> {
        let reason = failure.clone().unwrap_or_default();
        let attempt = failure.map(|why| FailedAttempt { why: Some(why), default_limit: Some(DEFAULT_MAX_ATTEMPTS) });
        let call = Call::PutBack { only: ids(work).pop().unwrap_or_default(), attempt };
        let failed = with_retries(|| self.agent.finish_by(call.clone()))?;
        Ok(if failed.paths().is_empty() { PutBack(reason) } else { OutOfAttempts(reason) })
    }

    fn max_attempts(&self) -> u32 {
        self.context.project.settings.tasks.max_attempts.unwrap_or(DEFAULT_MAX_ATTEMPTS)
    }
}

pub(super) fn ids(work: &Work) -> Vec<String> {
    work.messages().iter().map(Message::id).map(str::to_owned).collect()
}

fn earlier_attempts(work: &Work) -> Option<u32> {
    work.messages().iter().filter_map(|message| message.header(header::ATTEMPTS)?.parse().ok()).min()
}

/// Returns the end of a command's output as one printable line.
pub(super) fn last_lines(output: &[u8]) -> String {
    const MAX_LINES: usize = 3;
    const MAX_CHARS: usize = 240;
    let text = anstream::adapter::strip_str(&String::from_utf8_lossy(output)).to_string();
    let lines: Vec<&str> = text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty()).collect();
    let line = lines[lines.len().saturating_sub(MAX_LINES)..].join(" / ");
    match line.char_indices().nth_back(MAX_CHARS) {
        Some((at, _)) => format!("…{}", printable(&line[at..])),
        None => printable(&line),
    }
}

/// Returns whether `error` is worth retrying, as after a daemon restart, a full disk or a typo in the settings.
pub(super) fn is_transient(error: &Error) -> bool {
    matches!(error, Error::Locked { .. } | Error::NoAnswer { .. } | Error::Disk { .. } | Error::Project(_))
}

pub(super) fn with_retries<T>(call: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
    const MAX_TRIES: usize = 30;
    for _ in 1..MAX_TRIES {
        match call() {
            Err(error) if is_transient(&error) => thread::sleep(RETRY_DELAY),
            result => return result,
        }
    }
    call()
}
