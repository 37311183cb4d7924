use std::process::ExitCode;

use anyhow::Result;

use super::done::print_done;
use crate::cli::Globals;
use crate::handoff::{Remark, WorkerName};
use crate::service::{Call, End};

/// Give up the current task or batch
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs fail -m 'the tests need a database'")]
pub struct FailArgs {
    /// Give it up only if it has this id, or this file name
    id: Option<String>,
    /// Why, for its sender
    #[arg(short, long, value_name = "REASON", allow_hyphen_values = true)]
    message: Remark,
    /// Give up this worker's task
    #[arg(long, value_name = "NAME")]
    worker: Option<WorkerName>,
    /// Then claim and print the next task
    #[arg(long)]
    next: bool,
}

pub fn run(globals: &Globals, args: FailArgs) -> Result<ExitCode> {
    let agent = globals.agent(args.worker)?;
    let result = agent.finish_by(Call::Fail { only: args.id, reason: args.message });
    Ok(print_done(&agent, End::Failed, &result, args.next))
}
