use anyhow::Result;

use crate::agents::Program;
use crate::cli::{Globals, screen};
use crate::handoff::RoleName;
use crate::project::{Checkout, Role};
use crate::setup::init::{self, Initialized, NewRole};
use crate::sys::text::printable_path;

/// Set up roles and worktrees, where there is no SwarmForge
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  handoff-fs init --agent claude lead coder QA\n  handoff-fs init lead worker:3 reviewer:batch"
)]
pub struct InitArgs {
    /// Each gets .worktrees/ROLE, but without --agent the first gets the main checkout; a count makes a pool
    #[arg(required = true, value_name = "ROLE[:COUNT][:batch]")]
    roles: Vec<NewRole>,
    /// Also connect this program, and write settings for `run`: claude, codex, gemini or copilot
    #[arg(long, value_name = "NAME", value_parser = Program::named)]
    agent: Option<&'static Program>,
}

pub fn run(globals: &Globals, args: InitArgs) -> Result<()> {
    let checkout = Checkout::nearest(&globals.dir()?)?;
    let Initialized { project, roles, had_settings } = init::run(&checkout, &args.roles, args.agent.map(settings_for))?;
    let width = roles.iter().map(|role| role.name.as_str().len()).max().unwrap_or(0);
    let line = |role: &Role| format!("{:width$}  {}\n", role.name, printable_path(&role.worktree));
    let mut text: String = roles.iter().map(line).collect();
    for (pool, members) in &project.settings.pools {
        text += &screen::paragraph("", &format!("Mail to {pool} goes to one of: {}", RoleName::join(members, ", ")));
    }
    let Some((program, first)) = args.agent.zip(args.roles.first()) else {
        return screen::print(&format!("{text}Next: handoff-fs mount\n"));
    };
    let file = printable_path(checkout.settings_file());
    let about_settings = if had_settings {
        format!("{file} is there already, and is left as it is; `run` needs a command in it.")
    } else {
        format!("`handoff-fs run` will let the agents {}. The command is in {file}.", program.headless_permissions)
    };
    screen::print(&(text + &screen::paragraph("", &about_settings)))?;
    super::connect::connect_and_print(&project, program, &[])?;
    let send = format!("handoff-fs send --to {} -m 'what is wanted'", first.name);
    screen::print(&format!("Next:\n  handoff-fs mount\n  {send}\n  handoff-fs run\n"))
}

/// Fills in the settings template for `program`.
fn settings_for(program: &Program) -> String {
    let command = toml::Value::from(program.headless_command.to_vec()).to_string();
    let allows = screen::wrapped("# ", &format!("This lets the agents {}.", program.headless_permissions), 100);
    init::SETTINGS_TEMPLATE.replace("@COMMAND@", &command).replace("# @ALLOWS@\n", &allows.replace("\n  ", "\n# "))
}
