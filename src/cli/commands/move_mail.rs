use anyhow::{Result, bail};

use crate::cli::Globals;
use crate::cli::controls::{self, Subject};
use crate::handoff::{Priority, RoleName};
use crate::inspect::history::targets;
use crate::service::Control;

/// Give waiting mail to another role, or another priority
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs move 000042_from_coder --to QA --priority 10")]
pub struct MoveArgs {
    /// A handoff's id, or its number
    id: String,
    /// The role that is to have it
    #[arg(long, value_name = "ROLE", required_unless_present = "priority")]
    to: Option<RoleName>,
    /// 0 to 99, lowest first
    #[arg(long, value_name = "N")]
    priority: Option<Priority>,
    /// Only this role's copy
    #[arg(long = "role", value_name = "ROLE")]
    only: Option<RoleName>,
}

pub fn run(globals: &Globals, MoveArgs { id, to, priority, only }: MoveArgs) -> Result<()> {
    let project = globals.project()?;
    let mut change = String::new();
    if let Some(to) = &to {
        project.recipient(to)?;
        change = format!(" to {to}");
    }
    change.extend(priority.map(|priority| format!(" at priority {priority}")));
    let hops = controls::find(&project, Subject::Id(&id), only.as_ref())?.hops;
    for hop in targets::to_move(&hops, &id, to.is_some())? {
        let control = match (to.clone().filter(|to| to.as_str() != hop.to), priority) {
            (Some(to), _) => Control::Redirect { id: hop.id.clone(), to, priority },
            (None, Some(priority)) => Control::Reorder { id: hop.id.clone(), priority },
            (None, None) => bail!("it waits for {} already", hop.to),
        };
        controls::send(&project, &hop.to, control)?;
        controls::print_hop("MOVED", hop, &change)?;
    }
    Ok(())
}
