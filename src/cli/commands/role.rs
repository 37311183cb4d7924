use anyhow::Result;

use crate::cli::Globals;
use crate::handoff::RoleName;
use crate::setup::init::NewRole;
use crate::setup::roles;

/// Add or remove a role, also while the swarm runs
#[derive(clap::Args)]
#[command(
    arg_required_else_help = true,
    after_help = "Examples:\n  handoff-fs role add worker-4 --pool worker\n  handoff-fs role remove worker-1 --to worker"
)]
pub struct RoleArgs {
    #[command(subcommand)]
    command: RoleCommand,
}

#[derive(clap::Subcommand)]
enum RoleCommand {
    /// Add a role, with a worktree of its own
    Add {
        /// Its name
        #[arg(value_name = "ROLE[:batch]")]
        role: NewRole,
        /// Make it a member of this pool, which may be a new one
        #[arg(long, value_name = "NAME")]
        pool: Option<RoleName>,
    },
    /// Remove a role and its worktree; its history and its branch stay
    Remove {
        /// Its name
        role: RoleName,
        /// The role or pool that gets its open mail
        #[arg(long, value_name = "ROLE")]
        to: Option<RoleName>,
    },
}

pub fn run(globals: &Globals, args: RoleArgs) -> Result<()> {
    let project = globals.project()?;
    match args.command {
        RoleCommand::Add { role, pool } => roles::add(&project, &role, pool.as_ref()),
        RoleCommand::Remove { role, to } => roles::remove(&project, &role, to.as_ref()),
    }
}
