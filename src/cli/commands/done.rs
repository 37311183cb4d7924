use std::process::ExitCode;

use anyhow::Result;

use crate::cli::{Globals, agent};
use crate::handoff::{Remark, WorkerName};
use crate::project::ReceiveMode;
use crate::service::request::Call;

/// Complete the current task or batch
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs done 20260615T140531Z_000042_from_coder --next")]
pub struct DoneArgs {
    /// Complete it only if it has this id, or this file name
    id: Option<String>,
    /// One line for its sender
    #[arg(short, long, value_name = "RESULT", allow_hyphen_values = true)]
    message: Option<Remark>,
    /// For SwarmForge's helpers: refuse work in process that is not a `task`, or not a `batch`
    #[arg(long, value_name = "KIND", hide = true)]
    only: Option<ReceiveMode>,
    /// Complete this worker's task
    #[arg(long, value_name = "NAME")]
    worker: Option<WorkerName>,
    /// Then claim and print the next task
    #[arg(long)]
    next: bool,
}

pub fn run(globals: &Globals, args: DoneArgs) -> Result<ExitCode> {
    let call = Call::Done { only: args.id, result: args.message };
    agent::finish(&globals.caller(args.worker)?, call, args.next, args.only)
}
