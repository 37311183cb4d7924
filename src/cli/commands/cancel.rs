use anyhow::Result;

use crate::cli::controls::{self, Subject};
use crate::cli::{Globals, screen};
use crate::handoff::{Remark, RoleName};
use crate::inspect::Hop;
use crate::inspect::history::targets;
use crate::service::Control;

/// Fail mail that is waiting or in process, or dismiss a failure
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs cancel cave-setup -m 'wrong cave'")]
pub struct CancelArgs {
    /// A handoff's id or a task's name
    #[arg(value_name = "ID|TASK", required_unless_present = "all")]
    subject: Option<String>,
    /// All mail
    #[arg(long, conflicts_with = "subject")]
    all: bool,
    /// Only this role's copy
    #[arg(long = "role", value_name = "ROLE")]
    only: Option<RoleName>,
    /// Why, for its reader and its sender
    #[arg(short, long, value_name = "REASON", allow_hyphen_values = true)]
    message: Option<Remark>,
}

pub fn run(globals: &Globals, args: CancelArgs) -> Result<()> {
    let project = &globals.project()?;
    let hops =
        controls::find(project, args.subject.as_deref().map_or(Subject::All, Subject::TaskOrId), args.only.as_ref())?;
    let chosen = targets::to_cancel(&hops, args.subject.as_deref())?;
    if chosen.is_empty() {
        return screen::print("There is nothing to cancel.\n");
    }
    let control = |ids| Control::Cancel { ids, reason: args.message.clone() };
    let label = |hop: &Hop| if hop.state.is_open() { "CANCELLED" } else { "DISMISSED" };
    controls::apply(project, &chosen, control, label)
}
