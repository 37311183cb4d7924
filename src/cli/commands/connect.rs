use anyhow::Result;

use crate::agents::Program;
use crate::cli::Globals;
use crate::handoff::RoleName;
use crate::setup::connect;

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
    if args.remove {
        connect::disconnect(&project, args.program, &args.roles)
    } else {
        connect::connect(&project, args.program, &args.roles)
    }
}
