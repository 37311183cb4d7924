use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use crate::agents::run::AttemptOutcome::{Done, GivenUp, OutOfAttempts, PutBack};
use crate::agents::run::{self, RunEvent, RunOptions};
use crate::cli::screen::{self, DIM, GOOD, WARNING};
use crate::cli::{Globals, NEEDS_ATTENTION};
use crate::handoff::RoleName;
use crate::sys::text::{format_duration, parse_duration, printable, truncated};

/// Start a command for each task, until Ctrl-C
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  handoff-fs run\n  handoff-fs run QA --until-idle -- ./check.sh")]
pub struct RunArgs {
    /// All of them if absent
    #[arg(value_name = "ROLE")]
    roles: Vec<RoleName>,
    /// Exit when none of the roles has work; with 3 if any failed
    #[arg(long)]
    until_idle: bool,
    /// End an attempt that takes longer, such as 30m
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// It gets the instructions and the task on standard input; the setting run.command if absent
    #[arg(last = true)]
    command: Vec<String>,
}

pub fn run(globals: &Globals, args: RunArgs) -> Result<ExitCode> {
    let project = globals.project()?;
    let defaults = &project.settings.run;
    let command = if args.command.is_empty() { defaults.command.clone().unwrap_or_default() } else { args.command };
    let timeout = args.timeout.or(defaults.timeout);
    let options = RunOptions { roles: args.roles, until_idle: args.until_idle, timeout, command };
    let has_failure = run::run(&project, &options, &print_event)?;
    Ok(if options.until_idle && has_failure { NEEDS_ATTENTION.into() } else { ExitCode::SUCCESS })
}

fn print_event(role: &RoleName, event: RunEvent) -> Result<()> {
    let (work, style, progress) = match event {
        RunEvent::Started { work, attempt: None } => (work, DIM, "started".to_owned()),
        RunEvent::Started { work, attempt: Some(number) } => (work, DIM, format!("started, attempt {number}")),
        RunEvent::Ended { work, took, outcome } => {
            let took = format_duration(took);
            match outcome {
                Done => (work, GOOD, format!("done in {took}")),
                PutBack(reason) => (work, WARNING, format!("put back after {took}: {reason}")),
                GivenUp(reason) | OutOfAttempts(reason) => (work, WARNING, format!("failed in {took}: {reason}")),
            }
        }
        RunEvent::Paused { reason } => {
            return screen::warn(&format!("{role} is paused, since {reason}; then `handoff-fs resume {role}`"));
        }
        RunEvent::RoleRemoved => return screen::print(&format!("{role} has been removed.\n")),
        RunEvent::Retrying(error) => return screen::warn(&format!("{role}: {error}; trying again")),
        RunEvent::Warning(error) => return screen::warn(&format!("{error:#}")),
    };
    let Some((first, rest)) = work.messages().split_first() else { return Ok(()) };
    let more = if rest.is_empty() { String::new() } else { format!(" (+{})", rest.len()) };
    let line = printable(&format!("{role}: {}{more}: {progress}", truncated(first.handoff.subject(), 40)));
    let time = jiff::Timestamp::now().strftime("%TZ");
    screen::print(&format!("{DIM}{time}{DIM:#} {style}{line}{style:#}\n"))
}
