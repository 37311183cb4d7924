use anyhow::Result;

use crate::cli::Globals;
use crate::handoff::RoleName;
use crate::project::Project;
use crate::service::client::{daemon, instance};
use crate::service::{DAEMON_TIMEOUT, DaemonCall};

/// Unmount, even when busy or stale, and end the daemon
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs unmount --role QA && git worktree remove .worktrees/QA")]
pub struct UnmountArgs {
    /// Unmount only this role's worktree, and leave the daemon running
    #[arg(long = "role", value_name = "ROLE")]
    roles: Vec<RoleName>,
}

pub fn run(globals: &Globals, UnmountArgs { roles }: UnmountArgs) -> Result<()> {
    let checkout = &globals.checkout()?;
    if roles.is_empty() {
        daemon::stop(checkout)?;
        return Ok(checkout.restore_git_files()?);
    }
    let Some(running) = instance::running(checkout)? else {
        Project::load(checkout.clone())?.roles_named(&roles)?;
        return daemon::clean_up(checkout);
    };
    daemon::ask(checkout, running.pid, DaemonCall::Unmount(roles), DAEMON_TIMEOUT)?;
    Ok(())
}
