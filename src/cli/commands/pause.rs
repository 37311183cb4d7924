use anyhow::Result;

use crate::cli::{Globals, controls};
use crate::handoff::RoleName;

/// Have roles claim nothing more; their mail still arrives
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs pause coder QA")]
pub struct PauseArgs {
    /// All of them if absent
    #[arg(value_name = "ROLE")]
    roles: Vec<RoleName>,
}

pub fn run(globals: &Globals, args: PauseArgs) -> Result<()> {
    controls::pause(&globals.project()?, &args.roles, true)
}
