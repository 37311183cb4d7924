use anyhow::{Context, Result};

use crate::agents::prompt;
use crate::cli::{Globals, agent, screen};
use crate::handoff::RoleName;

/// Print the instructions for a role's agent
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs prompt QA")]
pub struct PromptArgs {
    /// That of the caller if absent
    role: Option<RoleName>,
}

pub fn run(globals: &Globals, args: PromptArgs) -> Result<()> {
    let project = globals.project()?;
    let agent = agent::open(&globals.dir()?, args.role.or(globals.role.clone()), None)?;
    let role = prompt::role_in_worktree(&project, agent.worktree(), agent.role().map(RoleName::as_str));
    let role = role.context("several roles work here; name one")?;
    screen::print_raw(prompt::instructions(&project, role, prompt::Audience::Session)?.as_bytes())
}
