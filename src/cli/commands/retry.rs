use anyhow::Result;

use crate::cli::{Globals, controls};
use crate::handoff::RoleName;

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
    controls::retry(globals.project()?, &args.subject, args.only)
}
