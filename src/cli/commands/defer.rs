use std::process::ExitCode;

use anyhow::Result;

use super::done::print_done;
use crate::cli::Globals;
use crate::handoff::{Remark, WorkerName};
use crate::service::{Call, End};

/// Set the current task aside until all that it sent has ended
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs defer -m 'then check that the parts fit'")]
pub struct DeferArgs {
    /// Defer it only if it has this id, or this file name
    id: Option<String>,
    /// What to remember when it comes back
    #[arg(short, long, value_name = "NOTES", allow_hyphen_values = true)]
    message: Option<Remark>,
    /// Defer this worker's task
    #[arg(long, value_name = "NAME")]
    worker: Option<WorkerName>,
    /// Then claim and print the next task
    #[arg(long)]
    next: bool,
}

pub fn run(globals: &Globals, args: DeferArgs) -> Result<ExitCode> {
    let agent = globals.agent(args.worker)?;
    let result = agent.finish_by(Call::Defer { only: args.id, notes: args.message });
    Ok(print_done(&agent, End::Deferred, &result, args.next))
}
