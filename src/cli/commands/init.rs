use anyhow::Result;

use crate::cli::{Globals, screen};
use crate::handoff::RoleName;
use crate::programs::Program;
use crate::project::{Checkout, Role};
use crate::setup::init::{self, Initialized, NewRole};
use crate::sys::confine;
use crate::sys::text::printable_path;

/// Set up roles and worktrees, where there is no SwarmForge
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  handoff-fs init --agent claude --check 'cargo test' lead coder:2 QA\n  handoff-fs init lead worker:3 reviewer:batch"
)]
pub struct InitArgs {
    /// Each gets .worktrees/ROLE, but without --agent the first gets the main checkout; a count makes a pool
    #[arg(required = true, value_name = "ROLE[:COUNT][:batch]")]
    roles: Vec<NewRole>,
    /// Also connect this program, and write settings for `run`: claude, codex, gemini or copilot
    #[arg(long, value_name = "NAME", value_parser = Program::named)]
    agent: Option<&'static Program>,
    /// The shell command that has to pass before a commit lands on the branch `swarm`
    #[arg(long, value_name = "COMMAND")]
    check: Option<String>,
}

pub fn run(globals: &Globals, args: InitArgs) -> Result<()> {
    let checkout = Checkout::nearest(&globals.dir()?)?;
    let Initialized { project, roles, had_settings } =
        init::run(&checkout, &args.roles, args.agent, args.check.as_deref())?;
    let width = roles.iter().map(|role| role.name.as_str().len()).max().unwrap_or(0);
    let line = |role: &Role| format!("{:width$}  {}\n", role.name, printable_path(&role.worktree));
    let mut text: String = roles.iter().map(line).collect();
    for (pool, members) in &project.settings.pools {
        text += &screen::paragraph("", &format!("Mail to {pool} goes to one of: {}", RoleName::join(members, ", ")));
    }
    if let Some(land) = &project.settings.land {
        let check =
            if land.check.is_some() { "once it passes the check" } else { "unchecked, until you set land.check" };
        text += &screen::paragraph("", &format!("What is sent to land goes on the branch {}, {check}.", land.branch));
    }
    let Some((program, first)) = args.agent.zip(args.roles.first()) else {
        return screen::print(&format!("{text}Next: handoff-fs mount\n"));
    };
    let file = printable_path(checkout.settings_file());
    let about_settings = if had_settings {
        format!(
            "{file} is there already, and is left as it is; `run` needs `agent = \"{}\"` under [run].",
            program.name
        )
    } else if confine::check_support().is_ok() {
        format!("`handoff-fs up` will start {program}, confined to each role's worktree. The settings are in {file}.")
    } else {
        format!("This system cannot confine {program}, so `handoff-fs run` needs `confine = false` in {file}.")
    };
    screen::print(&(text + &screen::paragraph("", &about_settings)))?;
    super::connect::connect_and_print(&project, program, &[])?;
    let send = format!("handoff-fs send --to {} -m 'what is wanted'", first.name);
    screen::print(&format!("Next:\n  handoff-fs up\n  {send}\n"))
}
