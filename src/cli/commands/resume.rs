use anyhow::{Context, Result};
use jiff::Timestamp;

use super::pause;
use crate::cli::Globals;
use crate::handoff::RoleName;
use crate::project::holds;
use crate::service::Control;

/// End a pause, and try at once whether a usage limit has passed
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs resume")]
pub struct ResumeArgs {
    /// All of them if absent
    #[arg(value_name = "ROLE")]
    roles: Vec<RoleName>,
}

pub fn run(globals: &Globals, args: ResumeArgs) -> Result<()> {
    let project = globals.project()?;
    let resumed = pause::apply_to_roles(&project, &args.roles, &Control::Resume, "RESUMED");
    let tried = holds::try_at_once(&project, &project.servable_named(&args.roles)?, Timestamp::now());
    resumed.and(tried.context("the roles that a limit holds cannot be resumed"))
}
