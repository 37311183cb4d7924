use anyhow::Result;

use crate::agents::hooks::connect;
use crate::cli::{Globals, screen};
use crate::handoff::RoleName;
use crate::programs::Program;
use crate::project::Project;
use crate::sys::text::printable_path;

/// Add hooks to an agent program, so that it gets its mail
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs connect claude coder QA")]
pub struct ConnectArgs {
    /// claude, codex, gemini or copilot
    #[arg(value_parser = Program::named)]
    program: &'static Program,
    /// All of them if absent
    #[arg(value_name = "ROLE")]
    roles: Vec<RoleName>,
    /// Take the hooks away instead
    #[arg(long)]
    remove: bool,
}

pub fn run(globals: &Globals, args: ConnectArgs) -> Result<()> {
    let project = globals.project()?;
    if !args.remove {
        return connect_and_print(&project, args.program, &args.roles);
    }
    let roles = connect::disconnect(&project, args.program, &args.roles)?;
    let names = RoleName::join(roles.iter().map(|role| &role.name), ", ");
    screen::print(&format!("Disconnected from {}: {names}\n", args.program))
}

pub(super) fn connect_and_print(project: &Project, program: &Program, roles: &[RoleName]) -> Result<()> {
    let connected = connect::connect(project, program, roles)?;
    let names = RoleName::join(connected.roles.iter().map(|role| &role.name), ", ");
    let mut text = format!("Connected to {program}: {names}\n");
    for file in connected.tracked_files.iter().map(printable_path) {
        let warning = format!(
            "git tracks {file}, and shows it as changed. It has a path of this machine, so do not commit that."
        );
        text += &screen::paragraph("", &warning);
    }
    screen::print(&(text + &screen::paragraph("Still to do: ", program.approval_steps)))
}
