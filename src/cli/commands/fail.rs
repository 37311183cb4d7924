use std::process::ExitCode;

use anyhow::Result;

use super::done::{EndArgs, print_done};
use crate::cli::Globals;
use crate::handoff::Remark;
use crate::service::{Call, End};

/// Give up the current task or batch
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs fail -m 'the tests need a database'")]
pub struct FailArgs {
    /// Why, for its sender
    #[arg(short, long, value_name = "REASON", allow_hyphen_values = true)]
    message: Remark,
    #[command(flatten)]
    end: EndArgs,
}

pub fn run(globals: &Globals, args: FailArgs) -> Result<ExitCode> {
    let agent = globals.agent(args.end.worker)?;
    let result = agent.finish_by(Call::Fail { only: args.end.id, reason: args.message });
    Ok(print_done(&agent, End::Failed, &result, args.end.next))
}
