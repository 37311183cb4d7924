use anyhow::Result;

use crate::cli::{Globals, controls, screen};
use crate::handoff::RoleName;
use crate::project::Project;
use crate::service::Control;

/// Have roles claim nothing more; their mail still arrives
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs pause coder QA")]
pub struct PauseArgs {
    /// All of them if absent
    #[arg(value_name = "ROLE")]
    roles: Vec<RoleName>,
}

pub fn run(globals: &Globals, args: PauseArgs) -> Result<()> {
    apply_to_roles(&globals.project()?, &args.roles, &Control::Pause { reason: None }, "PAUSED")
}

/// Sends `control` to each of `roles`, or to every role that has a worktree if none is named.
pub(super) fn apply_to_roles(project: &Project, roles: &[RoleName], control: &Control, label: &str) -> Result<()> {
    let named = project.servable_named(roles)?.into_iter().filter(|role| !roles.is_empty() || role.worktree.exists());
    let apply = |role: &RoleName| {
        controls::agent(project, role.as_str())?.control(control.clone())?;
        screen::print(&format!("{label}: {role}\n"))
    };
    // Try every role before reporting an error, so that one stuck mailbox does not stop the rest.
    let results: Vec<Result<()>> = named.map(|role| apply(&role.name)).collect();
    results.into_iter().collect()
}
