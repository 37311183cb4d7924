use anyhow::Result;

use crate::cli::{Globals, controls};
use crate::handoff::{Priority, RoleName};

/// Give waiting mail to another role, or another priority
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs move 000042_from_coder --to QA --priority 10")]
pub struct MoveArgs {
    /// A handoff's id, or a part of it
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

pub fn run(globals: &Globals, args: MoveArgs) -> Result<()> {
    controls::move_mail(globals.project()?, &args.id, args.only, args.to, args.priority)
}
