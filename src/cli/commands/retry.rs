use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use crate::cli::{Globals, controls};
use crate::handoff::RoleName;
use crate::inspect::history::targets;
use crate::queue::CopyState;
use crate::service::{Call, Control};

/// Have mail done again, or delivered to whoever lacks it
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs retry cave-setup")]
pub struct RetryArgs {
    /// A handoff's id, or a task's name for the step where it stopped
    #[arg(value_name = "ID|TASK")]
    subject: String,
    /// Only this role's copy
    #[arg(long = "role", value_name = "ROLE")]
    only: Option<RoleName>,
}

pub fn run(globals: &Globals, args: RetryArgs) -> Result<()> {
    let snapshot = controls::snapshot_for_change(globals.project()?)?;
    let project = &snapshot.swarm.project;
    let hops = targets::by_task_or_id(&snapshot, &args.subject, args.only.as_ref())?;
    let chosen = targets::to_retry(&hops, &args.subject)?;
    let (undelivered, held): (Vec<_>, Vec<_>) = chosen.into_iter().partition(|hop| hop.state == CopyState::NotHeld);
    controls::apply(project, &held, |ids| Control::Retry { ids }, |_| "RETRIED")?;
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
