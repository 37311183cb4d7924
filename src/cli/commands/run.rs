use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use crate::cli::Globals;
use crate::handoff::RoleName;
use crate::sys::text::parse_duration;

/// Start a command for each task, until Ctrl-C
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  handoff-fs run\n  handoff-fs run QA --until-idle -- ./check.sh")]
pub struct RunArgs {
    /// All of them if absent
    #[arg(value_name = "ROLE")]
    pub roles: Vec<RoleName>,
    /// Exit when none of the roles has work; with 3 if any failed
    #[arg(long)]
    pub until_idle: bool,
    /// End an attempt that takes longer, such as 30m
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub timeout: Option<Duration>,
    /// It gets the instructions and the task on standard input; the setting run.command if absent
    #[arg(last = true)]
    pub command: Vec<String>,
}

pub fn run(globals: &Globals, args: RunArgs) -> Result<ExitCode> {
    crate::agents::run::run(globals.project()?, args)
}
