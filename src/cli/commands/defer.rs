use std::process::ExitCode;

use anyhow::Result;

use super::done::{EndArgs, print_done};
use crate::cli::Globals;
use crate::handoff::Remark;
use crate::service::{Call, End};

/// Set the current task aside until all that it sent has ended
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs defer -m 'then check that the parts fit'")]
pub struct DeferArgs {
    /// What to remember when it comes back
    #[arg(short, long, value_name = "NOTES", allow_hyphen_values = true)]
    message: Option<Remark>,
    #[command(flatten)]
    end: EndArgs,
}

pub fn run(globals: &Globals, args: DeferArgs) -> Result<ExitCode> {
    let agent = globals.agent(args.end.worker)?;
    let result = agent.finish_by(Call::Defer { only: args.end.id, notes: args.message });
    Ok(print_done(&agent, End::Deferred, &result, args.end.next))
}
