//! Runs one command of an attempt under a keeper, and ends it if its time is up or its task has gone.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{Access, access};

use super::RunEvent;
use super::attempt::{ids, is_same_work};
use super::decision::CommandEnd;
use super::role::{RoleRunner, Signal};
use crate::agents::prompt;
use crate::project::attempt_logs::AttemptLog;
use crate::project::git::remove_git_variables;
use crate::project::run_record::{ATTEMPT_VARIABLE, AttemptId, Stage};
use crate::service::{Error, ROLE_VARIABLE, Work};
use crate::sys::keeper::{self, Job};

/// How long a command may go on after it has ended its task.
const MAX_TIME_AFTER_TASK: Duration = Duration::from_secs(20);
const RECHECK_DELAY: Duration = Duration::from_secs(1);

/// The commands of one attempt, which share a log and a time limit.
pub(super) struct Commands<'a> {
    pub work: &'a Work,
    pub attempt: &'a AttemptId,
    pub started: Instant,
    pub timeout: Option<Duration>,
    /// Made when the first command has started.
    pub log: Option<AttemptLog>,
}

/// How a task stands while its command runs.
#[derive(PartialEq, Eq)]
pub(super) enum TaskState {
    InProcess,
    Ended,
    /// The task was cancelled, retried or put back, so the command must stop.
    Withdrawn,
}

/// Returns the program's path for the keeper. A relative one is looked for here first, and else in the worktree.
fn locate(program: &str) -> PathBuf {
    let from_here = std::path::absolute(program).ok().filter(|path| program.contains('/') && path.exists());
    from_here.unwrap_or_else(|| program.into())
}

/// Whether the program is a file of the worktree, so that it depends on the task's commit.
pub(super) fn is_in_worktree(words: &[String]) -> bool {
    words.first().is_some_and(|program| program.contains('/') && locate(program).is_relative())
}

/// Fails if the program is not installed, so that no task is claimed only to be put back.
pub(super) fn check_exists(words: &[String]) -> Result<()> {
    let program = words.first().context("the command is empty")?;
    let places = if program.contains('/') {
        vec![locate(program)]
    } else {
        search_path()?.iter().map(|dir| dir.join(program)).collect()
    };
    let is_executable = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    ensure!(
        is_in_worktree(words) || places.iter().any(is_executable),
        "cannot start {program}: there is no such program"
    );
    Ok(())
}

/// Returns `PATH`, followed by the directory of this program.
fn search_path() -> Result<Vec<PathBuf>> {
    let own_dir = prompt::current_executable()?.parent().map(Path::to_owned);
    Ok(env::split_paths(&env::var_os("PATH").unwrap_or_default()).chain(own_dir).collect())
}

impl Commands<'_> {
    /// Runs `words` in the role's worktree, and returns once it and all that it has started have ended.
    pub fn run(&mut self, runner: &mut RoleRunner, words: &[String], input: &str) -> Result<CommandEnd> {
        let (program, arguments) = words.split_first().context("the command is empty")?;
        let mut command = Job::command(locate(program).as_os_str());
        self.set_environment(runner, command.args(arguments))?;
        let started = runner.context.limit_git_calls(|| Job::start(command, input.as_bytes()));
        let (job, handle) = started.with_context(|| format!("cannot start {program}"))?;
        runner.clear_trouble();
        let mut log = self.log.take().unwrap_or_else(|| self.create_log(runner));
        let ended = runner.signal_sender.clone();
        let (finished, reason_to_stop) = thread::scope(|scope| {
            let follower = thread::Builder::new().name("output".to_owned()).spawn_scoped(scope, || {
                let finished = job.finish(|bytes| log.add(bytes));
                ended.send(Signal::CommandEnded).map(|()| finished)
            })?;
            let reason_to_stop = self.wait_for_reason_to_stop(runner);
            handle.stop();
            let finished = follower.join().ok().and_then(Result::ok).context("the command could not be followed")?;
            anyhow::Ok((finished, reason_to_stop))
        })?;
        self.log = Some(log);
        // Discard the `CommandEnded` of a command that was stopped, which would seem to be the next one's.
        while reason_to_stop.is_some() && runner.signals.try_recv().is_ok() {}
        if !finished.as_ref().is_ok_and(|&(_, has_ended_all)| has_ended_all) {
            keeper::end_processes_with(ATTEMPT_VARIABLE, self.attempt.as_str())?;
        }
        let (status, _) = finished?;
        // Count a failure during an interrupt as interrupted: the signal may have killed the command first.
        let is_interrupted = !status.success() && runner.context.is_stopping();
        Ok(reason_to_stop.unwrap_or(if is_interrupted { CommandEnd::Interrupted } else { CommandEnd::Exited(status) }))
    }

    fn set_environment(&self, runner: &RoleRunner, command: &mut Command) -> Result<()> {
        remove_git_variables(command).current_dir(&runner.role.worktree);
        command.env(ROLE_VARIABLE, runner.role.name.as_str()).env(ATTEMPT_VARIABLE, self.attempt.as_str());
        command.envs(env::join_paths(search_path()?).ok().map(|path| ("PATH", path)));
        Ok(())
    }

    fn create_log(&self, runner: &RoleRunner) -> AttemptLog {
        AttemptLog::create(runner.context.checkout, &runner.role.name, &ids(self.work)).unwrap_or_else(|error| {
            runner.emit(RunEvent::Warning(anyhow!("the output of this attempt is not kept: {error}")));
            AttemptLog::default()
        })
    }

    /// Sleeps until the command ends, which gives `None`, or until it has to be stopped.
    fn wait_for_reason_to_stop(&self, runner: &mut RoleRunner) -> Option<CommandEnd> {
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
            }
            // Signals that are queued come first, so that a burst of changes costs one check.
            let deadline = [times_out_at, overstays_at, check_at].into_iter().flatten().min();
            match runner
                .signals
                .recv_timeout(deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now())))
            {
                Ok(Signal::CommandEnded) => return None,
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

pub(super) fn task_state(runner: &RoleRunner, work: &Work) -> Result<TaskState, Error> {
    let state = runner.try_call(|agent| {
        let status = agent.reader_status()?;
        let is_own = |path: &PathBuf| work.messages().iter().any(|it| it.path().file_name() == path.file_name());
        if status.cancelled.iter().any(is_own) {
            return Ok(TaskState::Withdrawn);
        }
        if status.work.is_some_and(|held| is_same_work(&held, &ids(work))) || status.pending.work.len() > 1 {
            return Ok(TaskState::InProcess);
        }
        let is_open = agent.states_of(ids(work))?.iter().any(|(state, _)| state.is_open());
        Ok(if is_open { TaskState::Withdrawn } else { TaskState::Ended })
    });
    if let Err(Error::NoRole { .. }) = state { Ok(TaskState::Withdrawn) } else { state }
}
