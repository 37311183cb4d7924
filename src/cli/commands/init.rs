use anyhow::{Result, bail};

use crate::cli::{Globals, screen};
use crate::handoff::RoleName;
use crate::inspect::readiness;
use crate::programs::Program;
use crate::project::{self, Checkout, Role};
use crate::setup::init::{self, Initialized, NewRole};
use crate::sys::confine;
use crate::sys::text::{printable, printable_path};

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
    let checkout = match Checkout::nearest(&globals.dir()?) {
        Err(project::Error::NoCheckout(dir)) => {
            bail!("{} is not in a git checkout; go to one, or run `git init` and commit", printable_path(dir))
        }
        found => found?,
    };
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
    // `run` needs none of the steps by which a program comes to trust the hooks.
    super::connect::connect_and_print(&project, program, &[], "If you open it yourself: ")?;
    for problem in readiness::before_start(&project) {
        screen::print(&screen::attention(&problem.line()))?;
    }
    let mut steps = Vec::new();
    // A check that fails before any agent has started rejects all their work.
    steps.extend(args.check.map(|check| format!("{}    # see that this passes", printable(&check))));
    steps.push("handoff-fs up".to_owned());
    steps.push(format!("handoff-fs send --to {} -m 'what is wanted'", first.name));
    steps.push("handoff-fs report    # in the morning".to_owned());
    screen::print(&format!("Next:\n  {}\n", steps.join("\n  ")))
}
