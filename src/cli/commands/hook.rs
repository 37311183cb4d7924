use std::process::ExitCode;

use anyhow::Result;

use crate::agents::hooks;

/// Answer an agent program's event; `connect` has it run this
#[derive(clap::Args)]
#[command(after_help = "Example:\n  echo \"{\\\"cwd\\\": \\\"$PWD\\\"}\" | handoff-fs hook claude Stop")]
pub struct HookArgs {
    /// claude, codex, gemini or copilot
    program: String,
    /// The program's own name for the event
    event: String,
}

pub fn run(args: HookArgs) -> Result<ExitCode> {
    Ok(hooks::run(args.program, args.event))
}
