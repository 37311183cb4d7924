use std::process::ExitCode;

use anyhow::Result;

use crate::agents::hooks::connect::{self, Connected};
use crate::agents::hooks::settings_file::Hooks;
use crate::cli::{Globals, screen};
use crate::handoff::RoleName;
use crate::programs::Program;
use crate::project::{Project, Role};
use crate::sys::text::printable_path;

const STILL_TO_DO: &str = "Still to do: ";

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
    /// Use the program's settings in your home directory, for a project that tracks its own
    #[arg(long, conflicts_with = "roles")]
    user: bool,
    /// Take the hooks away instead
    #[arg(long)]
    remove: bool,
}

pub fn run(globals: &Globals, ConnectArgs { program, roles, user, remove }: ConnectArgs) -> Result<ExitCode> {
    let project = globals.project()?;
    if user {
        let file =
            printable_path(connect::edit_user_settings(program, if remove { Hooks::Removed } else { Hooks::Added })?);
        let rest = if remove { String::new() } else { screen::paragraph(STILL_TO_DO, program.approval_steps) };
        screen::print(&format!(
            "{} {program}, in {file}\n{rest}",
            if remove { "Disconnected from" } else { "Connected to" }
        ))?;
    } else if remove {
        let roles = connect::disconnect(&project, program, &roles)?;
        screen::print(&format!("Disconnected from {program}: {}\n", names_of(&roles)))?;
    } else if !connect_and_print(&project, program, &roles, STILL_TO_DO)? {
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns whether every role has been connected. `lead` introduces the steps that are left to the person.
pub(super) fn connect_and_print(project: &Project, program: &Program, roles: &[RoleName], lead: &str) -> Result<bool> {
    let Connected { roles, left_out } = connect::connect(project, program, roles)?;
    if !roles.is_empty() {
        let rest = screen::paragraph(lead, program.approval_steps);
        screen::print(&format!("Connected to {program}: {}\n{rest}", names_of(&roles)))?;
    }
    if !left_out.is_empty() {
        let (file, names, name) = (program.settings_file, names_of(&left_out), program.name);
        screen::warn(&format!(
            "git tracks {file}, so it is left alone, and there are no hooks for {names}; \
             `handoff-fs connect {name} --user` puts them in your home directory instead"
        ))?;
    }
    Ok(left_out.is_empty())
}

fn names_of(roles: &[&Role]) -> String {
    RoleName::join(roles.iter().map(|role| &role.name), ", ")
}
