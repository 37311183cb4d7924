//! `sent`, and the waiting half of `send --wait`.

use std::collections::BTreeSet;
use std::process::ExitCode;

use anyhow::Result;

use crate::cli::agent::{exit_code, show};
use crate::cli::{Globals, NEEDS_ATTENTION, screen};
use crate::handoff::WorkerName;
use crate::service::request::{Call, MailFilter};
use crate::service::{Agent, Error, Outcomes, print};

/// Show what has become of the mail that you sent
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs sent cave-setup --wait")]
pub struct SentArgs {
    /// Only this mail, with its answers
    #[arg(value_name = "ID|TASK|last")]
    subject: Option<String>,
    /// Block until none of it is open; exit with 3 if any failed
    #[arg(long)]
    wait: bool,
    /// Ask as this worker
    #[arg(long, value_name = "NAME")]
    worker: Option<WorkerName>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(globals: &Globals, SentArgs { subject, wait, worker, json }: SentArgs) -> Result<ExitCode> {
    let agent = globals.caller(worker)?.open()?;
    let filter = MailFilter::of(subject.as_deref());
    let result = match wait {
        true => await_outcomes(&agent, filter),
        false => agent.outcomes_by(Call::Outcomes(filter)).map(|outcomes| (outcomes, false)),
    };
    let render = if json { print::outcomes_as_json } else { print::outcomes };
    let reply = result.as_ref().map_or_else(print::failure, |(outcomes, _)| print::success(render(outcomes)));
    show(&agent, &reply)?;
    Ok(if matches!(result, Ok((_, true))) { NEEDS_ATTENTION.into() } else { exit_code(reply.exit) })
}

/// The send has been made, so whatever goes wrong now must not look like a reason to make it again.
pub fn await_send(agent: &Agent, id: Option<String>) -> ExitCode {
    let waited = id.ok_or(Error::OlderDaemon).and_then(|id| agent.await_outcomes(MailFilter::Ids(vec![id]), true));
    let _output_is_broken = match &waited {
        Ok(outcomes) => show(agent, &print::success(print::outcomes(outcomes))),
        Err(error) => screen::warn(&format!("it was sent, but cannot be waited for: {error}")),
    };
    if waited.is_ok_and(|outcomes| !has_failure(&outcomes)) { ExitCode::SUCCESS } else { NEEDS_ATTENTION.into() }
}

fn has_failure(outcomes: &Outcomes) -> bool {
    outcomes.all().iter().any(|outcome| outcome.state.is_failure())
}

/// Also says whether anything that was waited for has failed.
fn await_outcomes(agent: &Agent, filter: MailFilter) -> Result<(Outcomes, bool), Error> {
    let before = agent.outcomes_by(Call::PeekOutcomes(filter.clone()))?;
    if filter != MailFilter::All {
        // The ids are fixed now, so that a later send does not change what `last` means.
        let ids: BTreeSet<String> = before.outcomes.into_iter().map(|outcome| outcome.id).collect();
        let after = agent.await_outcomes(MailFilter::Ids(ids.into_iter().collect()), true)?;
        let has_failed = has_failure(&after);
        return Ok((after, has_failed));
    }
    // Yesterday's failures are not waited for. One that came just before the wait began is.
    let open = before.outcomes.iter().filter(|outcome| outcome.state.is_open());
    let awaited: Vec<_> = open.chain(before.outcomes.last()).collect();
    let since = awaited.iter().filter_map(|outcome| outcome.created_at).min();
    let after = agent.await_outcomes(MailFilter::All, true)?;
    let is_recent = |outcome: &&crate::Outcome| outcome.failed_at.max(outcome.created_at) >= since;
    let mut has_failed = after.outcomes.iter().filter(is_recent).any(|outcome| outcome.state.is_failure());
    // What has ended is listed only if it is among the latest.
    let listed: BTreeSet<&String> = after.outcomes.iter().map(|outcome| &outcome.id).collect();
    let unlisted: BTreeSet<&String> =
        awaited.iter().map(|outcome| &outcome.id).filter(|id| !listed.contains(id)).collect();
    if !has_failed && !unlisted.is_empty() {
        has_failed = has_failure(
            &agent.outcomes_by(Call::PeekOutcomes(MailFilter::Ids(unlisted.into_iter().cloned().collect())))?,
        );
    }
    Ok((after, has_failed))
}
