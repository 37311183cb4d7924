use std::process::ExitCode;

use anyhow::Result;

use crate::cli::{Globals, agent, helpers};
use crate::handoff::WorkerName;
use crate::project::ReceiveMode;
use crate::service::print;
use crate::swarmforge::helpers::NEXT;

/// Claim the next task, or print the current one again
#[derive(clap::Args, Default)]
#[command(after_help = "Example:\n  handoff-fs next --wait --worker w1")]
pub struct NextArgs {
    /// Block until there is work
    #[arg(long)]
    pub wait: bool,
    /// Print waiting answers and urgent mail instead, and claim nothing
    #[arg(long, conflicts_with = "wait")]
    pub urgent: bool,
    /// For SwarmForge's helpers: refuse work in process that is not a `task`, or not a `batch`
    #[arg(long, value_name = "KIND", hide = true)]
    pub only: Option<ReceiveMode>,
    /// Read as this worker, which has a current task of its own
    #[arg(long, value_name = "NAME")]
    pub worker: Option<WorkerName>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

pub fn run(globals: &Globals, args: NextArgs) -> Result<ExitCode> {
    let agent = globals.agent(args.worker.clone())?;
    if args.urgent {
        let render = if args.json { print::urgent_mail_as_json } else { print::urgent };
        return agent::show(&agent, &print::reply(agent.urgent().as_ref(), render));
    }
    if let Some(reply) = helpers::check_mode(&agent, args.only, false)? {
        return Ok(agent::print_change_reply(&agent, &reply));
    }
    let result = if args.wait { agent.wait_for(true) } else { agent.next() };
    // Run SwarmForge's helper script if the mail needs it, except with --json or --worker, which the script lacks.
    if helpers::needs_helper_script(&result) && !args.json && args.worker.is_none() {
        return helpers::run(&agent, NEXT);
    }
    agent::show(&agent, &print::reply_to_next(&result, args.json))
}
