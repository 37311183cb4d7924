use std::process::ExitCode;

use anyhow::Result;

use super::next::{self, NextArgs};
use crate::cli::{Globals, agent, helpers, screen};
use crate::handoff::{Remark, WorkerName};
use crate::project::ReceiveMode;
use crate::service::{Agent, Completed, End, Error, print};

/// Complete the current task or batch
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs done 20260615T140531Z_000042_from_coder --next")]
pub struct DoneArgs {
    /// One line for its sender
    #[arg(short, long, value_name = "RESULT", allow_hyphen_values = true)]
    message: Option<Remark>,
    /// For SwarmForge's helpers: refuse work in process that is not a `task`, or not a `batch`
    #[arg(long, value_name = "KIND", hide = true)]
    only: Option<ReceiveMode>,
    #[command(flatten)]
    end: EndArgs,
}

// The flags that `done`, `fail` and `defer` share.
#[derive(clap::Args)]
pub(super) struct EndArgs {
    /// End it only if it has this id, or this file name
    pub id: Option<String>,
    /// End this worker's task
    #[arg(long, value_name = "NAME")]
    pub worker: Option<WorkerName>,
    /// Then claim and print the next task
    #[arg(long)]
    pub next: bool,
}

pub fn run(globals: &Globals, args: DoneArgs) -> Result<ExitCode> {
    let agent = globals.agent(args.end.worker.clone())?;
    if let Some(reply) = helpers::check_mode(&agent, args.only, true)? {
        return Ok(agent::print_change_reply(&agent, &reply));
    }
    let has_result = args.message.is_some();
    let result = agent.complete(args.end.id, args.message);
    let Err(Error::NeedsHelper { script }) = &result else {
        return Ok(print_done(&agent, End::Done, &result, args.end.next));
    };
    if has_result {
        screen::warn("SwarmForge's helper completes this, and keeps no result")?;
    }
    let code = helpers::run(&agent, script)?;
    if args.end.next && code == ExitCode::SUCCESS {
        next::run(globals, NextArgs { worker: args.end.worker, ..NextArgs::default() })?;
    }
    Ok(code)
}

/// Prints the result of `done`, `fail` or `defer`. With `claims_next`, the next task is claimed and printed too.
pub(super) fn print_done(agent: &Agent, end: End, result: &Result<Completed, Error>, claims_next: bool) -> ExitCode {
    let next = (claims_next && result.is_ok()).then(|| agent.next());
    agent::print_change_reply(agent, &print::reply_to_finish(end, result, next.as_ref()))
}
