use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use crate::cli::controls::{self, Subject};
use crate::cli::{Globals, screen};
use crate::handoff::RoleName;
use crate::inspect::history::targets;
use crate::queue::CopyState;
use crate::service::{Call, Control};

/// Have mail done again, or delivered to whoever lacks it
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  handoff-fs retry cave-setup\n  handoff-fs retry --failed")]
pub struct RetryArgs {
    /// A handoff's id, or a task's name for the step where it stopped
    #[arg(value_name = "ID|TASK", required_unless_present = "failed")]
    subject: Option<String>,
    /// All that has failed, and was not cancelled or dismissed
    #[arg(long, conflicts_with = "subject")]
    failed: bool,
    /// Only this role's copy
    #[arg(long = "role", value_name = "ROLE")]
    only: Option<RoleName>,
}

pub fn run(globals: &Globals, args: RetryArgs) -> Result<()> {
    let project = &globals.project()?;
    let hops =
        controls::find(project, args.subject.as_deref().map_or(Subject::All, Subject::TaskOrId), args.only.as_ref())?;
    let chosen = match &args.subject {
        Some(subject) => targets::to_retry(&hops, subject)?,
        None => targets::all_failed(&hops),
    };
    if chosen.is_empty() {
        return screen::print("Nothing has failed.\n");
    }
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
