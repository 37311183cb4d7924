use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use crate::cli::controls::{self, Found, Subject};
use crate::cli::{Globals, screen};
use crate::handoff::RoleName;
use crate::inspect::history::targets;
use crate::project::Project;
use crate::project::run_record::AttemptId;
use crate::queue::CopyState;
use crate::service::{Call, Control, ROLE_VARIABLE};

/// Have mail done again, or delivered to whoever lacks it
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  handoff-fs retry cave-setup\n  handoff-fs retry --failed")]
pub struct RetryArgs {
    /// A handoff's id, or a task's name for the step where it stopped
    #[arg(value_name = "ID|TASK", required_unless_present = "failed")]
    subject: Option<String>,
    /// All that has failed, and has a `!` line for that
    #[arg(long, conflicts_with = "subject")]
    failed: bool,
    /// Only this role's copy
    #[arg(long = "role", value_name = "ROLE")]
    only: Option<RoleName>,
}

pub fn run(globals: &Globals, args: RetryArgs) -> Result<()> {
    let project = &globals.project()?;
    let Found { hops, snapshot } =
        controls::find(project, args.subject.as_deref().map_or(Subject::All, Subject::TaskOrId), args.only.as_ref())?;
    let chosen = match &args.subject {
        Some(subject) => targets::to_retry(&hops, subject)?,
        None => targets::all_failed(snapshot.as_ref().map(|it| it.swarm.as_ref()), &hops)?,
    };
    if chosen.is_empty() {
        return screen::print("Nothing has failed.\n");
    }
    let (undelivered, held): (Vec<_>, Vec<_>) = chosen.into_iter().partition(|hop| hop.state == CopyState::NotHeld);
    let by_agent = is_called_by_agent(globals, project)?;
    controls::apply(project, &held, |ids| Control::Retry { ids, by_agent }, |_| "RETRIED")?;
    // Resend each undelivered handoff once: that delivers it to every recipient that lacks it.
    let sends: BTreeMap<_, _> = undelivered.iter().map(|hop| (&hop.id, hop)).collect();
    for (id, hop) in sends {
        let call = Call::SendFile { path: hop.path_in_store.clone().into() };
        let sent = controls::agent(project, &hop.from)?.send_by(call)?;
        ensure!(sent.problems().is_empty(), "{id} is still not with everyone: {}", sent.problems().join("; "));
        undelivered.iter().filter(|hop| hop.id == *id).try_for_each(|hop| controls::print_hop("DELIVERED", hop, ""))?;
    }
    Ok(())
}

/// Whether the caller is an agent. In the main checkout it is taken to be the person, even if a role lives there.
fn is_called_by_agent(globals: &Globals, project: &Project) -> Result<bool> {
    let named = globals.role.clone().or_else(|| std::env::var(ROLE_VARIABLE).ok()?.parse().ok());
    let is_in_own_worktree =
        project.worktree_containing(&globals.dir()?).is_some_and(|top| top != project.checkout.root);
    let is_attempt = AttemptId::of_this_process(&project.checkout).is_some();
    Ok(is_attempt || named.map_or(is_in_own_worktree, |role| !project.is_human(&role)))
}
