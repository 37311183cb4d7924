//! The loop that `handoff-fs run` runs for each role: claim a task, run the command on it, and repeat.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::mpsc::{Sender, channel};
use std::thread;

use anyhow::{Context, Result, bail};

use super::attempt::{RETRY_DELAY, TaskAttempt, ids, is_transient, with_retries};
use super::{AttemptOutcome, RunContext, RunEvent};
use crate::project::{Role, attempt_logs};
use crate::service::{Agent, Control, Error, Next, WaitState, Watch, Work, print};
use crate::sys::ProcessLock;

/// A role is paused after this many tasks fail in a row, since that suggests a broken setup.
const MAX_FAILURE_STREAK: usize = 3;
const ATTEMPTS_BETWEEN_PRUNINGS: u64 = 50;

/// Runs the tasks of `role` until the run stops or the role is removed. Returns whether any task failed.
pub(super) fn serve(context: &RunContext, role: &Role, _lock: ProcessLock) -> Result<bool> {
    let agent = Agent::for_role_in_checkout(&context.project.checkout, role);
    let put_backs = HashMap::new();
    let mut runner = RoleRunner { context, role, agent, attempts: 0, failure_streak: 0, any_failed: false, put_backs };
    match runner.claim_and_attempt() {
        Err(error) if matches!(error.downcast_ref(), Some(Error::NoRole { .. })) => {
            context.coordinator.remove_role(&role.name);
            (context.on_event)(&role.name, RunEvent::RoleRemoved)?;
        }
        result => result.inspect_err(|_| context.coordinator.stop())?,
    }
    Ok(runner.any_failed)
}

struct RoleRunner<'a> {
    context: &'a RunContext<'a>,
    role: &'a Role,
    agent: Agent,
    attempts: u64,
    failure_streak: usize,
    any_failed: bool,
    /// How many times each task has returned to the queue, keyed by handoff id.
    put_backs: HashMap<String, u32>,
}

impl RoleRunner<'_> {
    fn claim_and_attempt(&mut self) -> Result<()> {
        let RunContext { options, coordinator, on_event, .. } = self.context;
        let name = &self.role.name;
        let watcher = self.spawn_watcher()?;
        let mut last_error = None;
        while let Some(generation) = coordinator.generation() {
            match self.agent.next() {
                Ok(Next::Work(work)) => self.attempt(&work, &watcher)?,
                Ok(Next::Idle(_)) => {
                    if coordinator.begin_watch(name) {
                        watcher.send(Watch::Work)?;
                    }
                    coordinator.wait_idle(name, generation, options.until_idle);
                }
                Ok(ambiguous) => bail!("{name}: {}", print::next(&ambiguous).trim_end().replace('\n', " ")),
                Err(error) if is_transient(&error) => {
                    if last_error.replace(error.to_string()) != Some(error.to_string()) {
                        on_event(name, RunEvent::Retrying(&error))?;
                    }
                    thread::sleep(RETRY_DELAY);
                }
                Err(error) => return Err(error).with_context(|| name.to_string()),
            }
        }
        Ok(())
    }

    /// Starts a thread that waits for mailbox changes on request. It changes no mail, so it need not be joined.
    fn spawn_watcher(&self) -> Result<Sender<Watch>> {
        let (sender, watches) = channel();
        let agent = Agent::for_role_in_checkout(&self.context.project.checkout, self.role);
        let coordinator = self.context.coordinator.clone();
        let name = self.role.name.clone();
        thread::Builder::new().name("watcher".to_owned()).spawn(move || {
            let mut state = WaitState::default();
            for watch in watches {
                if agent.watch(&mut state, watch).is_err() {
                    thread::sleep(RETRY_DELAY);
                }
                coordinator.end_watch(&name);
            }
        })?;
        Ok(sender)
    }

    fn attempt(&mut self, work: &Work, watcher: &Sender<Watch>) -> Result<()> {
        let put_backs = ids(work).iter().filter_map(|id| self.put_backs.get(id)).max().copied().unwrap_or(0);
        let Self { context, role, ref agent, .. } = *self;
        let outcome =
            TaskAttempt { context, role, agent, work, put_backs, watcher, task_lost_at: Cell::new(None) }.run()?;
        self.attempts += 1;
        if self.attempts.is_multiple_of(ATTEMPTS_BETWEEN_PRUNINGS) {
            attempt_logs::prune(&context.project.checkout);
        }
        for id in ids(work) {
            match outcome {
                AttemptOutcome::PutBack(_) => *self.put_backs.entry(id).or_default() += 1,
                _ => _ = self.put_backs.remove(&id),
            }
        }
        match &outcome {
            AttemptOutcome::OutOfAttempts(last) if self.failure_streak + 1 >= MAX_FAILURE_STREAK => self.pause(last)?,
            AttemptOutcome::OutOfAttempts(_) => self.failure_streak += 1,
            AttemptOutcome::Done | AttemptOutcome::GivenUp(_) => self.failure_streak = 0,
            AttemptOutcome::PutBack(_) => {}
        }
        self.any_failed |= matches!(outcome, AttemptOutcome::GivenUp(_) | AttemptOutcome::OutOfAttempts(_));
        context.coordinator.record_attempt();
        Ok(())
    }

    /// Pauses the role after a streak of failures. `last` is the reason for the last failure.
    fn pause(&mut self, last: &str) -> Result<()> {
        self.failure_streak = 0;
        let reason = format!("{MAX_FAILURE_STREAK} tasks in a row have failed, the last with: {last}; put that right");
        let pause = Control::Pause { reason: Some(reason.parse().map_err(anyhow::Error::msg)?) };
        with_retries(|| self.agent.control(pause.clone()))?;
        (self.context.on_event)(&self.role.name, RunEvent::Paused { reason: &reason })
    }
}
