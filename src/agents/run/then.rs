//! Runs `land.then` once the branch has moved, until it succeeds. Its failure holds up no landing.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};

use super::RunEvent;
use super::command::follow;
use super::decision::{backoff, describe};
use super::role::{RoleRunner, Signal};
use super::settle::short_tail;
use crate::project::LandSettings;
use crate::project::git::{remove_git_variables, without_prompts};
use crate::service::client::instance;
use crate::sys::keeper::{Job, KeeperOptions};
use crate::sys::text::format_duration;

const TIMEOUT: Duration = Duration::from_secs(10 * 60);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);
const MAX_OUTPUT_BYTES: usize = 8 << 10;

/// When to try again after a failure.
#[derive(Clone, Copy)]
pub(super) struct Retry {
    pub at: Instant,
    earlier_failures: u32,
}

pub(super) fn run_if_due(runner: &mut RoleRunner, settings: &LandSettings) -> Result<()> {
    let checkout = runner.context.checkout;
    if !runner.record.owes_then || runner.then_retry.is_some_and(|retry| retry.at > Instant::now()) {
        return Ok(());
    }
    // A kill may have come just before the first landing.
    let has_branch = checkout.repository().commit_of_branch(&settings.branch)?.is_some();
    let error = settings.then.as_deref().filter(|_| has_branch).and_then(|words| run(runner, words).err());
    if error.is_some() && runner.context.is_stopping() {
        return Ok(());
    }
    let failure = error.map(|error| format!("land.then has failed: {error:#}"));
    if let Some(text) =
        failure.as_ref().filter(|_| failure != runner.record.then_failure || runner.then_retry.is_none())
    {
        runner.emit(RunEvent::Warning(anyhow!("{text}; trying again")));
    }
    let earlier_failures = runner.then_retry.map_or(0, |retry| retry.earlier_failures.saturating_add(1));
    let at = Instant::now() + backoff(earlier_failures).min(MAX_RETRY_DELAY);
    runner.then_retry = failure.is_some().then_some(Retry { at, earlier_failures });
    runner.record.owes_then = failure.is_some();
    let has_changed = std::mem::replace(&mut runner.record.then_failure, failure).is_some() != runner.record.owes_then;
    runner.save_record()?;
    if has_changed {
        // Have the daemon look for problems, so that it raises the alert.
        instance::request_rescan(checkout);
    }
    Ok(())
}

fn run(runner: &mut RoleRunner, words: &[String]) -> Result<()> {
    let (program, arguments) = words.split_first().context("it is empty")?;
    let mut command = Job::command(program.as_ref(), &KeeperOptions::default());
    without_prompts(remove_git_variables(&mut command)).args(arguments).current_dir(&runner.context.checkout.root);
    let job = Job::start(command, b"").with_context(|| format!("cannot start {program}"))?;
    let mut output = Vec::new();
    let keep_the_end = |_, bytes: &[u8]| {
        output.extend(bytes);
        output.drain(..output.len().saturating_sub(MAX_OUTPUT_BYTES));
    };
    let deadline = Instant::now() + TIMEOUT;
    let (finished, ()) = follow(runner, job, keep_the_end, |runner| {
        let next_signal = || runner.signals.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        while !runner.context.is_stopping() && !matches!(next_signal(), Ok(Signal::CommandEnded) | Err(_)) {}
    })?;
    let (status, _) = finished?;
    match short_tail(&output) {
        _ if status.success() => Ok(()),
        _ if Instant::now() >= deadline => bail!("it timed out at {}", format_duration(TIMEOUT)),
        tail if tail.is_empty() => bail!(describe(status)),
        tail => bail!("{}: {tail}", describe(status)),
    }
}
