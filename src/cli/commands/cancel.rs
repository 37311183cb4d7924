use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

use crate::cli::controls::{self, Found, Subject};
use crate::cli::{Globals, screen};
use crate::handoff::{Remark, RoleName, Ticket};
use crate::inspect::history::{line, targets};
use crate::inspect::{Hop, Snapshot};
use crate::project::run_record::current_attempts;
use crate::queue::CopyState;
use crate::queue::work::cancel_lines::{CancelResult, CancelledCopy};
use crate::service::{Agent, Control};

/// Fail open mail and all that it has led to, or dismiss a failure
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs cancel cave-setup -m 'wrong cave'")]
pub struct CancelArgs {
    /// A handoff's id or a task's name
    #[arg(value_name = "ID|TASK", required_unless_present = "all")]
    subject: Option<String>,
    /// All mail
    #[arg(long, conflicts_with = "subject")]
    all: bool,
    /// Only this role's copy, and nothing that it has led to
    #[arg(long = "role", value_name = "ROLE")]
    only: Option<RoleName>,
    /// Why, for its reader and its sender
    #[arg(short, long, value_name = "REASON", allow_hyphen_values = true)]
    message: Option<Remark>,
}

pub fn run(globals: &Globals, args: CancelArgs) -> Result<()> {
    let project = &globals.project()?;
    let subject = args.subject.as_deref().map_or(Subject::All, Subject::TaskOrId);
    let Found { hops, snapshot } = controls::find(project, subject, args.only.as_ref())?;
    let cancel_lines = || cancel_lines(&controls::any_agent(project, snapshot.as_ref())?, &hops, args.message.as_ref());
    let lone_mail = match &snapshot {
        Some(snapshot) if args.only.is_none() => lone_mail(snapshot, &hops)?,
        _ => None,
    };
    if args.only.is_none() && lone_mail.is_none() && cancel_lines()? {
        return Ok(());
    }
    let chosen = targets::to_cancel(&hops, args.subject.as_deref())?;
    if chosen.is_empty() {
        return screen::print("There is nothing to cancel.\n");
    }
    let control = |ids| Control::Cancel { ids, reason: args.message.clone() };
    let label = |hop: &Hop| if hop.state.is_open() { "CANCELLED" } else { "DISMISSED" };
    let applied = controls::apply(project, &chosen, control, label);
    // Its reader may have sent more, or ended it, until the moment that it was cancelled.
    if let Some((snapshot, id)) = snapshot.as_ref().zip(lone_mail)
        && (applied.is_err() || line::children_of(snapshot, id)?.iter().any(|child| !child.is_notice()))
        && cancel_lines()?
    {
        return Ok(());
    }
    applied
}

/// Returns the id of `hops` if they are of one handoff that is all of its line, and that `run` is not working on.
/// Such mail is cancelled without reading its line, which means reading all the mail that has been sent since.
fn lone_mail<'a>(snapshot: &Snapshot, hops: &'a [Hop]) -> Result<Option<&'a str>> {
    let Some(Hop { id, .. }) = hops.first() else { return Ok(None) };
    let attempts = current_attempts(&snapshot.swarm.project.checkout);
    let is_plain = Ticket::from_id(id).is_some()
        && hops.iter().all(|hop| hop.id == *id && !hop.has_left && hop.state != CopyState::NotHeld)
        && !attempts.iter().any(|attempt| attempt.mail.contains(id))
        && !snapshot.mailboxes.iter().any(|(_, access)| access.hides_mail());
    Ok((is_plain && line::children_of(snapshot, id)?.is_empty()).then_some(id))
}

/// Cancels the lines that begin with `hops`, and returns whether there was anything to do.
fn cancel_lines(agent: &Agent, hops: &[Hop], reason: Option<&Remark>) -> Result<bool> {
    /// Keeps a request below its size limit.
    const MAX_IDS: usize = 10_000;
    let ids = Vec::from_iter(hops.iter().map(|hop| hop.id.clone()).collect::<BTreeSet<_>>());
    let mut has_changed = false;
    // Keep each error until its copy is cancelled. After a failed sync, the next call finds nothing left to report.
    let mut out_of_reach = BTreeMap::new();
    // The newest go first, so that no blocked mail is set off by the end of what it waits for.
    for ids in ids.rchunks(MAX_IDS) {
        // A task may send more until the moment that it is cancelled.
        loop {
            let mut has_changed_more = false;
            for CancelledCopy { id, role, subject, result } in agent.cancel_lines(ids, reason)? {
                let label = match result {
                    CancelResult::Cancelled => "CANCELLED",
                    CancelResult::Dismissed => "DISMISSED",
                    CancelResult::Stopped => "STOPPED",
                    CancelResult::OutOfReach(why) => {
                        out_of_reach.insert((id, role), why);
                        continue;
                    }
                };
                controls::print_copy(label, &id, role.as_str(), &subject)?;
                out_of_reach.remove(&(id, role));
                has_changed_more = true;
            }
            if !has_changed_more {
                break;
            }
            has_changed = true;
        }
    }
    let reasons: BTreeSet<String> = out_of_reach.into_values().collect();
    ensure!(reasons.is_empty(), "{}", Vec::from_iter(reasons).join("; "));
    Ok(has_changed)
}
