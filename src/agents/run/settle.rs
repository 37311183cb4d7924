//! Ends a task, or puts it back, once its attempt is over and its work has been kept.

use anyhow::Result;

use self::AttemptOutcome::{Deferred, Done, GivenUp, OutOfAttempts, PutBack};
use super::attempt::ids;
use super::command::{TaskState, task_state};
use super::decision::{Ended, NextStep, backoff, decide};
use super::role::RoleRunner;
use super::workspace;
use crate::handoff::{Progress, Remark, State, header};
use crate::project::Project;
use crate::queue::FailedAttempt;
use crate::service::{Agent, Call, Error, Next, Work};
use crate::sys::text::printable;

const DEFAULT_MAX_ATTEMPTS: u32 = 3;

/// What became of a task after an attempt, with the reason.
pub enum AttemptOutcome {
    Done,
    Deferred,
    PutBack(String),
    /// The command ran `fail`, a person cancelled the task, or it could not be started.
    GivenUp(String),
    OutOfAttempts(String),
}

/// `held` is what is still in process of `work`.
pub(super) fn settle(
    runner: &mut RoleRunner,
    project: &Project,
    work: &Work,
    held: Option<Work>,
    ended: &Ended,
    progress: Progress,
) -> Result<AttemptOutcome> {
    let limit = project.settings.tasks.max_attempts.unwrap_or(DEFAULT_MAX_ATTEMPTS);
    let Some(held) = held else { return outcome_from_mailbox(runner, work, limit, &progress) };
    let attempts = earlier_attempts(&held).unwrap_or(0);
    let record = |runner: &mut RoleRunner, end: &str| {
        record_progress(runner, &ids(work), &Progress { attempt_end: Some(end.to_owned()), ..progress.clone() })
    };
    let outcome = match decide(ended, runner.context.settings_of(project, &runner.role).must_finish, attempts, limit) {
        NextStep::Complete => {
            let done = Call::Done { only: ids(&held).pop(), result: None, uncommitted: progress.uncommitted.clone() };
            runner.call(|agent| agent.finish_by(done.clone())).map(|_| Done)
        }
        NextStep::CompleteLanding(commit) => {
            let result = Some(remark(&format!("landed {commit}"))?);
            let landed = Progress { commit: Some(commit), uncommitted: None, ..progress.clone() };
            runner.call(|agent| agent.record_attempt(&ids(work), &landed))?;
            let done = Call::Done { only: ids(&held).pop(), result, uncommitted: None };
            runner.call(|agent| agent.finish_by(done.clone())).map(|_| Done)
        }
        NextStep::Fail(reason) => {
            let fail = Call::Fail { only: ids(&held).pop(), reason: remark(&reason)? };
            runner.call(|agent| agent.finish_by(fail.clone())).map(|_| GivenUp(reason))
        }
        NextStep::Release(reason) => {
            record(runner, reason)?;
            put_back(runner, &held, None).map(|_| PutBack(reason.to_owned()))
        }
        NextStep::PutBack { cause, delay } => {
            let tail = &ended.output;
            let reason = if tail.is_empty() { cause } else { format!("{cause}: {tail}") };
            record(runner, &reason)?;
            runner.sleep_until(delay, || task_state(runner, &held).is_ok_and(|state| state != TaskState::InProcess));
            put_back(runner, &held, Some(reason))
        }
    };
    match outcome.as_ref().map_err(anyhow::Error::downcast_ref) {
        // These errors can mean that the user cancelled or retried the task meanwhile, so look up its outcome.
        Err(Some(Error::NothingInProcess { .. } | Error::NotCurrent { .. } | Error::AnswerLost { .. })) => {
            outcome_from_mailbox(runner, work, limit, &progress)
        }
        _ => outcome,
    }
}

fn remark(text: &str) -> Result<Remark> {
    let fitting = (0..=Remark::MAX_BYTES).rev().find_map(|end| text.get(..end)).unwrap_or_default();
    fitting.parse().map_err(anyhow::Error::msg)
}

/// Stamps the mail with where its work stopped, and keeps the commit that it then names as its result.
pub(super) fn record_progress(runner: &mut RoleRunner, ids: &[String], progress: &Progress) -> Result<()> {
    let results = runner.call(|agent| agent.record_attempt(ids, progress))?;
    runner.persevere(|runner| workspace::keep_results(runner, &results))
}

/// Looks up the outcome of a task that its command or the user has already moved out of `in_process/`.
fn outcome_from_mailbox(
    runner: &mut RoleRunner,
    work: &Work,
    limit: u32,
    progress: &Progress,
) -> Result<AttemptOutcome> {
    record_progress(runner, &ids(work), progress)?;
    let states = runner.call(|agent| agent.states_of(ids(work)))?;
    if let Some((_, reason)) = states.iter().find(|(state, _)| *state == State::Failed) {
        return Ok(GivenUp(reason.clone().unwrap_or_default()));
    }
    if states.is_empty() {
        return Ok(GivenUp("its mail has been deleted".to_owned()));
    }
    if states.iter().all(|(state, _)| *state == State::Deferred) {
        return Ok(Deferred);
    }
    if !states.iter().any(|(state, _)| state.is_open()) {
        return Ok(Done);
    }
    let reason = "it went back to the queue while its command ran".to_owned();
    runner.call(|agent| {
        agent.record_attempt(&ids(work), &Progress { attempt_end: Some(reason.clone()), ..Progress::default() })
    })?;
    let put_backs = ids(work).iter().filter_map(|id| runner.put_backs.get(id)).max().copied().unwrap_or(0);
    // Fail the task at the attempt limit, or a command that always requeues it would be restarted forever.
    if put_backs + 1 >= limit
        && let Next::Work(again) = runner.call(Agent::next)?
        && ids(&again) == ids(work)
        && let failed @ OutOfAttempts(_) = put_back(runner, &again, Some(reason.clone()))?
    {
        return Ok(failed);
    }
    runner.sleep(backoff(put_backs));
    Ok(PutBack(reason))
}

/// Requeues `work`. A `failure` reason counts as an attempt, and fails the task if no attempts are left.
pub(super) fn put_back(runner: &mut RoleRunner, work: &Work, failure: Option<String>) -> Result<AttemptOutcome> {
    let reason = failure.clone().unwrap_or_default();
    let attempt = failure.map(|why| FailedAttempt { why: Some(why), default_limit: Some(DEFAULT_MAX_ATTEMPTS) });
    let call = Call::PutBack { only: ids(work).pop().unwrap_or_default(), attempt };
    let failed = runner.call(|agent| agent.finish_by(call.clone()))?;
    Ok(if failed.paths().is_empty() { PutBack(reason) } else { OutOfAttempts(reason) })
}

pub(super) fn earlier_attempts(work: &Work) -> Option<u32> {
    work.messages().iter().filter_map(|message| message.header(header::ATTEMPTS)?.parse().ok()).min()
}

pub(super) fn short_tail(output: &[u8]) -> String {
    last_lines(output, 3, 240)
}

/// Returns the end of a command's output as one printable line.
pub(super) fn last_lines(output: &[u8], max_lines: usize, max_chars: usize) -> String {
    let text = anstream::adapter::strip_str(&String::from_utf8_lossy(output)).to_string();
    let lines: Vec<&str> = text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty()).collect();
    let line = lines[lines.len().saturating_sub(max_lines)..].join(" / ");
    match line.char_indices().nth_back(max_chars) {
        Some((at, _)) => format!("…{}", printable(&line[at..])),
        None => printable(&line),
    }
}
