use anyhow::Result;

use crate::agents::prompt;
use crate::cli::Globals;
use crate::cli::agent::Caller;
use crate::handoff::RoleName;

/// Print the instructions for a role's agent
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs prompt QA")]
pub struct PromptArgs {
    /// That of the caller if absent
    role: Option<RoleName>,
}

pub fn run(globals: &Globals, args: PromptArgs) -> Result<()> {
    prompt::run(&globals.project()?, &Caller { role: args.role.or(globals.role.clone()), ..globals.caller(None)? })
}
