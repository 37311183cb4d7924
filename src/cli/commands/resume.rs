use anyhow::Result;

use super::pause;
use crate::cli::Globals;
use crate::handoff::RoleName;
use crate::service::Control;

/// End a pause
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs resume")]
pub struct ResumeArgs {
    /// All of them if absent
    #[arg(value_name = "ROLE")]
    roles: Vec<RoleName>,
}

pub fn run(globals: &Globals, args: ResumeArgs) -> Result<()> {
    pause::apply_to_roles(globals, &args.roles, &Control::Resume, "RESUMED")
}
