//! Runs one command of an attempt under a keeper, and ends it if its time is up or its task has gone.

use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use anyhow::{Context, Result, anyhow};

use super::attempt::{ids, is_same_work, note_usage};
use super::decision::CommandEnd;
use super::output::Output;
use super::role::{RoleRunner, Signal};
use super::{RunEvent, holding, launch};
use crate::handoff::State;
use crate::project::attempt_logs::AttemptLog;
use crate::project::run_record::{ATTEMPT_VARIABLE, Stage};
use crate::project::{Launch, RunSettings};
use crate::service::{Error, Work};
use crate::sys::keeper::{self, Job, StopHandle, Stream};

/// How long a command may go on after it has ended its task.
const MAX_TIME_AFTER_TASK: Duration = Duration::from_secs(20);
/// A command gives no reports, so its limit counts as passed once it has run for this long.
const TIME_TO_PASS_LIMIT: Duration = Duration::from_secs(60);
const RECHECK_DELAY: Duration = Duration::from_secs(1);

/// The commands of one attempt, which share a log and a time limit.
pub(super) struct Commands<'a> {
    pub work: &'a Work,
    pub settings: &'a RunSettings,
    pub started: Instant,
    pub timeout: Option<Duration>,
    pub output: Output,
}

/// How a task stands while its command runs.
#[derive(PartialEq, Eq)]
pub(super) enum TaskState {
    InProcess,
    Ended,
    /// The task was cancelled, retried or put back, so the command must stop.
    Withdrawn,
}

impl Commands<'_> {
    /// Runs `launch` in the role's worktree, and returns once it and all that it has started have ended.
    pub fn run(&mut self, runner: &mut RoleRunner, launch: &Launch, input: &str) -> Result<CommandEnd> {
        let attempt = runner.record.attempt.clone().context("no attempt is under way")?;
        let context = runner.context;
        let job = context.limit_git_calls(|| {
            let command = launch::command(runner, &attempt, self.settings, launch)?;
            Job::start(command, input.as_bytes())
                .with_context(|| format!("cannot start {}", launch::program_of(launch)))
        })?;
        runner.clear_trouble();
        let mut output = mem::take(&mut self.output);
        output.log.get_or_insert_with(|| self.create_log(runner));
        output.program = if let Launch::Agent(program) = launch { Some(program) } else { None };
        let signals = runner.signal_sender.clone();
        let on_output = |stream, bytes: &[u8]| {
            let had_answered = output.has_answered;
            let used_before = output.usage();
            output.add(stream, bytes);
            if output.usage() != used_before {
                let _ = signals.send(Signal::Used(output.usage()));
            }
            if output.has_answered && !had_answered {
                let _ = signals.send(Signal::ModelAnswered);
            }
        };
        let (finished, reason_to_stop) =
            follow(runner, job, on_output, |runner| self.wait_for_reason_to_stop(runner, launch))?;
        output.end_command();
        launch::usage_file(&attempt).inspect(|file| output.add_report_file(file));
        self.output = output;
        if !finished.as_ref().is_ok_and(|&(_, has_ended_all)| has_ended_all) {
            keeper::end_processes_with(ATTEMPT_VARIABLE, attempt.id.as_str())?;
        }
        let (status, _) = finished?;
        // Count a failure during an interrupt as interrupted: the signal may have killed the command first.
        let is_interrupted = !status.success() && runner.context.is_stopping();
        Ok(reason_to_stop.unwrap_or(if is_interrupted { CommandEnd::Interrupted } else { CommandEnd::Exited(status) }))
    }

    fn create_log(&self, runner: &RoleRunner) -> AttemptLog {
        AttemptLog::create(runner.context.checkout, &runner.role.name, &ids(self.work)).unwrap_or_else(|error| {
            runner.emit(RunEvent::Warning(anyhow!("the output of this attempt is not kept: {error}")));
            AttemptLog::default()
        })
    }

    /// Sleeps until the command ends, which gives `None`, or until it has to be stopped.
    fn wait_for_reason_to_stop(&self, runner: &mut RoleRunner, launch: &Launch) -> Option<CommandEnd> {
        let is_trying = runner.limit_try.is_some() && self.settings.launch.as_ref() == Some(launch);
        let mut passes_at =
            (is_trying && self.settings.program().is_none()).then(|| Instant::now() + TIME_TO_PASS_LIMIT);
        let times_out_at = self.timeout.and_then(|timeout| self.started.checked_add(timeout));
        let mut overstays_at = None;
        let mut check_at = None;
        loop {
            let is_past = |time: Option<Instant>| time.is_some_and(|time| time <= Instant::now());
            if runner.context.is_stopping() {
                return Some(CommandEnd::Interrupted);
            } else if is_past(times_out_at) {
                return self.timeout.map(CommandEnd::TimedOut);
            } else if is_past(overstays_at) {
                return Some(CommandEnd::Cancelled);
            } else if is_past(passes_at) {
                passes_at = None;
                holding::lift(runner);
            }
            // Signals that are queued come first, so that a burst of changes costs one check.
            let deadline = [times_out_at, overstays_at, check_at, passes_at].into_iter().flatten().min();
            match runner
                .signals
                .recv_timeout(deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now())))
            {
                Ok(Signal::CommandEnded) => return None,
                Ok(Signal::ModelAnswered) => holding::lift(runner),
                Ok(Signal::Used(usage)) => note_usage(runner, usage),
                Ok(Signal::MailChanged) => check_at = Some(Instant::now()),
                Err(_) if is_past(check_at) => {
                    check_at = None;
                    match task_state(runner, self.work) {
                        Ok(TaskState::InProcess) => overstays_at = None,
                        Ok(TaskState::Ended) => _ = overstays_at.get_or_insert(Instant::now() + MAX_TIME_AFTER_TASK),
                        Ok(TaskState::Withdrawn) => {
                            // Refuse the command's sends from now on. If this cannot be written, it still ends soon.
                            let _ = runner.set_stage(Stage::Over);
                            return Some(CommandEnd::Cancelled);
                        }
                        Err(_) => check_at = Some(Instant::now() + RECHECK_DELAY),
                    }
                }
                _ => {}
            }
        }
    }
}

/// Passes the job's output to `on_output` on another thread, while this one runs `wait`. Then ends the job, unless it
/// has ended by itself, which raises `Signal::CommandEnded`. Returns the results of `Job::finish` and of `wait`.
pub(super) fn follow<T>(
    runner: &mut RoleRunner,
    (job, handle): (Job, StopHandle),
    on_output: impl FnMut(Stream, &[u8]) + Send,
    wait: impl FnOnce(&mut RoleRunner) -> T,
) -> Result<(io::Result<(ExitStatus, bool)>, T)> {
    let signals = runner.signal_sender.clone();
    thread::scope(|scope| {
        let follower = thread::Builder::new().name("output".to_owned()).spawn_scoped(scope, || {
            let finished = job.finish(on_output);
            signals.send(Signal::CommandEnded).map(|()| finished)
        })?;
        let waited = wait(runner);
        handle.stop();
        let finished = follower.join().ok().and_then(Result::ok).context("the command could not be followed")?;
        // Discard the `CommandEnded` of a command that was stopped, which would seem to be the next one's.
        while runner.signals.try_recv().is_ok() {}
        Ok((finished, waited))
    })
}

pub(super) fn task_state(runner: &RoleRunner, work: &Work) -> Result<TaskState, Error> {
    if runner.record.attempt.as_ref().is_some_and(|attempt| attempt.id.is_stopped(runner.context.checkout)) {
        return Ok(TaskState::Withdrawn);
    }
    let state = runner.try_call(|agent| {
        let status = agent.reader_status()?;
        let is_own = |path: &PathBuf| work.messages().iter().any(|it| it.path().file_name() == path.file_name());
        if status.cancelled.iter().any(is_own) {
            return Ok(TaskState::Withdrawn);
        }
        if status.work.is_some_and(|held| is_same_work(&held, &ids(work))) || status.pending.work.len() > 1 {
            return Ok(TaskState::InProcess);
        }
        let is_back = agent.states_of(ids(work))?.iter().any(|(state, _)| state.is_open() && *state != State::Deferred);
        Ok(if is_back { TaskState::Withdrawn } else { TaskState::Ended })
    });
    if let Err(Error::NoRole { .. }) = state { Ok(TaskState::Withdrawn) } else { state }
}
