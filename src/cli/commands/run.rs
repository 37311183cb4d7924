use std::process::ExitCode;
use std::time::Duration;

use anstyle::Style;
use anyhow::Result;

use crate::agents::run::AttemptOutcome::{Deferred, Done, GivenUp, OutOfAttempts, PutBack};
use crate::agents::run::{self, RunEvent, RunOptions};
use crate::cli::screen::{self, DIM, GOOD, WARNING};
use crate::cli::{Globals, NEEDS_ATTENTION};
use crate::daemon::{launch, up};
use crate::handoff::RoleName;
use crate::project::Project;
use crate::project::git::leftovers::MAX_SAVED_BYTES;
use crate::service::MountSelection;
use crate::sys::text::{format_duration, parse_duration, printable, truncated};

/// Start a command for each task, until Ctrl-C
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  handoff-fs run\n  handoff-fs run QA --until-idle -- ./check.sh")]
pub struct RunArgs {
    /// All of them if absent
    #[arg(value_name = "ROLE")]
    roles: Vec<RoleName>,
    /// Exit when none of the roles has work; with 3 if any failed for good, or a role cannot be served
    #[arg(long)]
    until_idle: bool,
    /// End an attempt that takes longer, such as 30m
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    #[arg(long = up::RUN_FLAG, hide = true)]
    is_for_up: bool,
    /// It gets the instructions and the task on standard input; the setting run.agent or run.command if absent
    #[arg(last = true)]
    command: Vec<String>,
}

pub fn run(globals: &Globals, args: RunArgs) -> Result<ExitCode> {
    let project = globals.project()?;
    let RunArgs { roles, until_idle, timeout, is_for_up, command } = args;
    let _lock = is_for_up.then(|| up::lock_for_run(&project.checkout)).transpose()?;
    let start_daemon = if is_for_up { up::await_daemon } else { start_daemon };
    let options = RunOptions { roles, until_idle, is_for_up, timeout, command, start_daemon };
    // The work goes on even if nobody reads the output any more.
    let has_failure = run::run(&project, &options, &|role, event| _ = print_event(role, event))?;
    Ok(if options.until_idle && has_failure { NEEDS_ATTENTION.into() } else { ExitCode::SUCCESS })
}

fn start_daemon(project: &Project) -> Result<()> {
    launch::start(project, &MountSelection::best_possible(), false).map(drop)
}

fn print_event(role: &RoleName, event: RunEvent) -> Result<()> {
    let (work, style, progress) = match event {
        RunEvent::Started { work, attempt: None } => (work, DIM, "started".to_owned()),
        RunEvent::Started { work, attempt: Some(number) } => (work, DIM, format!("started, attempt {number}")),
        RunEvent::Ended { work, took, outcome } => {
            let took = format_duration(took);
            match outcome {
                Done => (work, GOOD, format!("done in {took}")),
                Deferred => (work, DIM, format!("deferred after {took}")),
                PutBack(reason) => (work, WARNING, format!("put back after {took}: {reason}")),
                GivenUp(reason) | OutOfAttempts(reason) => (work, WARNING, format!("failed in {took}: {reason}")),
            }
        }
        RunEvent::Paused { reason } => {
            return screen::warn(&format!("{role} is paused, since {reason}; then `handoff-fs resume {role}`"));
        }
        RunEvent::Held(hold) => return print_line(WARNING, &hold.describe(jiff::Timestamp::now())),
        RunEvent::LimitPassed => return print_line(GOOD, &format!("{role}: the limit has passed")),
        RunEvent::Refused(what) => return print_line(WARNING, &format!("{role}: {what}")),
        RunEvent::RoleRemoved => return screen::print(&format!("{role} has been removed.\n")),
        RunEvent::Found(saved) => {
            let names = saved.refs.join(" and ");
            print_line(WARNING, &format!("{role}: what was left in its worktree is kept in {names}"))?;
            return print_event(role, RunEvent::SetAside(saved));
        }
        RunEvent::SetAside(saved) => {
            let Some((first, rest)) = saved.set_aside.split_first() else { return Ok(()) };
            let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            let why = format!("over {} MiB, unreadable or a repository", MAX_SAVED_BYTES >> 20);
            return print_line(
                WARNING,
                &format!("{role}: what git cannot hold ({why}) is moved to {}{more}", first.display()),
            );
        }
        RunEvent::WorktreeMade => return print_line(DIM, &format!("{role}: its worktree has been made again")),
        RunEvent::Trouble(error) => return screen::warn(&format!("{role}: {error}; trying again")),
        RunEvent::Cured => return print_line(GOOD, &format!("{role}: it is served again")),
        RunEvent::Warning(error) => return screen::warn(&format!("{error:#}")),
    };
    let Some((first, rest)) = work.messages().split_first() else { return Ok(()) };
    let more = if rest.is_empty() { String::new() } else { format!(" (+{})", rest.len()) };
    print_line(style, &format!("{role}: {}{more}: {progress}", truncated(first.handoff.subject(), 40)))
}

fn print_line(style: Style, line: &str) -> Result<()> {
    let line = printable(line);
    let time = jiff::Timestamp::now().strftime("%TZ");
    screen::print(&format!("{DIM}{time}{DIM:#} {style}{line}{style:#}\n"))
}
