use anyhow::Result;

use crate::cli::{Globals, controls};
use crate::handoff::RoleName;

/// End a pause
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs resume")]
pub struct ResumeArgs {
    /// All of them if absent
    #[arg(value_name = "ROLE")]
    roles: Vec<RoleName>,
}

pub fn run(globals: &Globals, args: ResumeArgs) -> Result<()> {
    controls::pause(&globals.project()?, &args.roles, false)
}
