use std::process::ExitCode;

use anyhow::Result;

use crate::cli::{Globals, agent};
use crate::handoff::WorkerName;
use crate::project::ReceiveMode;

/// Claim the next task, or print the current one again
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs next --wait --worker w1")]
pub struct NextArgs {
    /// Block until there is work
    #[arg(long)]
    wait: bool,
    /// Print waiting answers and urgent mail instead, and claim nothing
    #[arg(long, conflicts_with = "wait")]
    urgent: bool,
    /// For SwarmForge's helpers: refuse work in process that is not a `task`, or not a `batch`
    #[arg(long, value_name = "KIND", hide = true)]
    only: Option<ReceiveMode>,
    /// Read as this worker, which has a current task of its own
    #[arg(long, value_name = "NAME")]
    worker: Option<WorkerName>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(globals: &Globals, args: NextArgs) -> Result<ExitCode> {
    let caller = globals.caller(args.worker)?;
    if args.urgent { agent::urgent(&caller, args.json) } else { agent::next(&caller, args.wait, args.json, args.only) }
}
