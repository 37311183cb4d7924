//! The command line. It parses, calls the rest of the program, prints, and chooses the exit code.

mod agent;
mod commands;
mod compose;
mod controls;
mod help;
mod helpers;
mod report_page;
mod screen;
mod status_table;
mod trace_table;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{FromArgMatches, Parser};

use self::commands::Command;
use crate::handoff::{RoleName, WorkerName};
use crate::project::{Checkout, Project};
use crate::service::{Agent, DAEMON_TIMEOUT};
use crate::sys::text::printable;
use crate::sys::wait::with_timeout;

/// The exit code which says that work has failed, or that something needs attention.
const NEEDS_ATTENTION: u8 = 3;

/// Durable mailboxes for coding agents, in which every task ends and is heard of
#[derive(Parser)]
#[command(name = "handoff-fs", version)]
struct Arguments {
    #[command(flatten)]
    globals: Globals,

    #[command(subcommand)]
    command: Command,
}

// The flags that every command takes.
#[derive(clap::Args)]
pub struct Globals {
    /// Find the project, and the caller's worktree, from DIR
    #[arg(short = 'C', value_name = "DIR", global = true)]
    directory: Option<PathBuf>,

    /// Send, claim and finish as this role, or as `human`
    #[arg(long = "as", id = "as_role", value_name = "ROLE", global = true)]
    role: Option<RoleName>,
}

impl Globals {
    fn dir(&self) -> Result<PathBuf> {
        let Some(dir) = &self.directory else {
            return std::env::current_dir()
                .context("cannot find the current directory; if it was in a mount that has ended, `cd` into it again");
        };
        // Resolve the path with a timeout, since it may lead into a mount whose daemon is suspended.
        let given = dir.clone();
        with_timeout(DAEMON_TIMEOUT, move || given.canonicalize())
            .with_context(|| format!("cannot use -C {}", dir.display()))
    }

    fn checkout(&self) -> Result<Checkout> {
        Ok(Checkout::find(&self.dir()?)?)
    }

    fn project(&self) -> Result<Project> {
        Ok(Project::load_and_prepare(self.checkout()?)?)
    }

    fn agent(&self, worker: Option<WorkerName>) -> Result<Agent> {
        agent::open(&self.dir()?, self.role.clone(), worker)
    }
}

pub fn run() -> ExitCode {
    let arguments = match parse() {
        Ok(arguments) => arguments,
        Err(error) => {
            let _ = error.print();
            // Exit with 1 on a usage error. clap's usual 2 means an invalid draft in this program.
            return if error.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
    };
    commands::run(&arguments.globals, arguments.command).unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "handoff-fs: {}", printable(&format!("{error:#}")));
        ExitCode::FAILURE
    })
}

/// Parses the arguments. For a fast start-up, the grouped help page is built only if a first parse fails.
fn parse() -> Result<Arguments, clap::Error> {
    Arguments::try_parse().or_else(|_| Arguments::from_arg_matches(&help::command_line().try_get_matches()?))
}
