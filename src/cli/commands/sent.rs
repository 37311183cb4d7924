use std::process::ExitCode;

use anyhow::Result;

use crate::cli::agent::show;
use crate::cli::{Globals, NEEDS_ATTENTION};
use crate::handoff::WorkerName;
use crate::service::{Call, MailFilter, print};

/// Show what has become of the mail that you sent
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs sent cave-setup --wait")]
pub struct SentArgs {
    /// Only this mail, with its answers
    #[arg(value_name = "ID|TASK|last")]
    subject: Option<String>,
    /// Block until none of it is open; exit with 3 if any failed
    #[arg(long)]
    wait: bool,
    /// Ask as this worker
    #[arg(long, value_name = "NAME")]
    worker: Option<WorkerName>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(globals: &Globals, args: SentArgs) -> Result<ExitCode> {
    let agent = globals.agent(args.worker)?;
    let filter = MailFilter::of(args.subject.as_deref());
    let result = if args.wait {
        agent.await_sent(filter)
    } else {
        agent.outcomes_by(Call::Outcomes(filter)).map(|outcomes| (outcomes, false))
    };
    let render = if args.json { print::outcomes_as_json } else { print::outcomes };
    let code = show(&agent, &print::reply(result.as_ref().map(|(outcomes, _)| outcomes), render))?;
    Ok(if matches!(result, Ok((_, true))) { NEEDS_ATTENTION.into() } else { code })
}
