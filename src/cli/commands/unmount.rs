use anyhow::Result;

use crate::cli::Globals;
use crate::handoff::RoleName;

/// Unmount, even when busy or stale, and end the daemon
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs unmount --role QA && git worktree remove .worktrees/QA")]
pub struct UnmountArgs {
    /// Unmount only this role's worktree, and leave the daemon running
    #[arg(long = "role", value_name = "ROLE")]
    roles: Vec<RoleName>,
}

pub fn run(globals: &Globals, args: UnmountArgs) -> Result<()> {
    super::mount::unmount(&globals.checkout()?, args.roles)
}
