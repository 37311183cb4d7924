//! The command line: parse, run, exit code.

mod agent;
mod arguments;
mod demo;
mod doctor;
mod hops;
mod init;
mod install;
mod man;
mod mount;
mod observer;
mod orphans;
mod screen;
mod status;
mod trace;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use self::arguments::{Arguments, Command};
use crate::daemon::{guardian, launch};
use crate::handoff::text::printable;
use crate::project::{Checkout, Project};
use crate::sys::wait::within;

pub fn run() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => {
            let _closed_pipe = error.print();
            // Not clap's 2, which here means an invalid draft.
            return if error.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
        }
    };
    dispatch(arguments).unwrap_or_else(|error| {
        let _closed_pipe = writeln!(io::stderr(), "handoff-fs: {}", printable(&format!("{error:#}")));
        ExitCode::FAILURE
    })
}

fn dispatch(Arguments { directory, command }: Arguments) -> Result<ExitCode> {
    let here = || -> Result<PathBuf> {
        match &directory {
            // It may be in a mount whose daemon is suspended.
            Some(dir) => {
                let given = dir.clone();
                within(mount::PATIENCE, move || given.canonicalize())
                    .with_context(|| format!("cannot use -C {}", dir.display()))
            }
            None => std::env::current_dir()
                .context("cannot find the current directory; if it was in a mount that has ended, `cd` into it again"),
        }
    };
    let checkout = || Ok::<_, anyhow::Error>(Checkout::find(&here()?)?);
    let project = || Ok(Project::load(checkout()?)?);
    match command {
        Command::Send { file } => return agent::send(&here()?, file.as_deref()),
        Command::Next { wait, worker, json } => return agent::next(&here()?, worker, wait, json),
        Command::Done { id, worker, next } => return agent::done(&here()?, worker, id, next),
        Command::Doctor { repair } => return doctor::run(&checkout()?, repair),
        Command::Init { roles } => init::run(&Checkout::nearest(&here()?)?, &roles),
        Command::Mount(options) => mount::mount(&project()?, &options),
        Command::Unmount { roles } => mount::unmount(&checkout()?, roles),
        Command::Status { json, watch } => status::run(&checkout()?, json, watch),
        Command::Trace { subject, json } => trace::run(project()?, subject.as_deref(), json),
        Command::Install => install::install(&checkout()?),
        Command::Uninstall => install::uninstall(&checkout()?),
        Command::Demo => demo::run(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut arguments::public_command(), "handoff-fs", &mut script);
            screen::print_raw(&script)
        }
        Command::Man => screen::print_raw(&man::page()?),
        Command::Serve { selection } => launch::serve(project(), &selection),
        Command::Guard { root, git_dir } => guardian::run(&Checkout { root, git_dir }),
    }?;
    Ok(ExitCode::SUCCESS)
}
