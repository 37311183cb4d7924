use anyhow::Result;

use crate::cli::{Globals, controls};
use crate::handoff::{Remark, RoleName};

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
    controls::cancel(globals.project()?, args.subject.as_deref(), args.only, args.message)
}
