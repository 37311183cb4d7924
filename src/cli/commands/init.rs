use anyhow::Result;

use crate::agents::Program;
use crate::cli::Globals;
use crate::project::Checkout;
use crate::setup::init::{self, NewRole};

/// Set up roles and worktrees, where there is no SwarmForge
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  handoff-fs init --agent claude lead coder QA\n  handoff-fs init lead worker:3 reviewer:batch"
)]
pub struct InitArgs {
    /// The first gets the main checkout, and each other .worktrees/ROLE; with a count, it is a pool of so many
    #[arg(required = true, value_name = "ROLE[:COUNT][:batch]")]
    roles: Vec<NewRole>,
    /// Also connect this program, and write settings for `run`: claude, codex, gemini or copilot
    #[arg(long, value_name = "NAME", value_parser = Program::named)]
    agent: Option<&'static Program>,
}

pub fn run(globals: &Globals, args: InitArgs) -> Result<()> {
    init::run(&Checkout::nearest(&globals.dir()?)?, &args.roles, args.agent)
}
