//! The command line: parse, run, exit code.

pub mod agent;
mod arguments;
pub mod commands;
mod compose;
mod controls;
mod help;
mod helpers;
pub mod options;
pub mod screen;
mod status_table;
mod summary;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{FromArgMatches, Parser};

use self::agent::Caller;
use self::arguments::{Arguments, Command};
use self::commands::{archive, demo, doctor, man, mount, relay, sent, status, trace};
use self::options::RoleCommand;
use crate::agents::{hooks as hook, prompt, run};
use crate::daemon::{guardian, launch};
use crate::handoff::WorkerName;
use crate::project::{Checkout, Project};
use crate::service::request::Call;
use crate::setup::{connect, init, install, roles};
use crate::sys::text::printable;
use crate::sys::wait::within;

/// The exit code which says that work has failed, or that something needs attention.
pub const NEEDS_ATTENTION: u8 = 3;

pub fn run() -> ExitCode {
    let arguments = match parse() {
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

/// Hooks and agents run this all day, so the grouped help is made only once it is known to be needed.
fn parse() -> Result<Arguments, clap::Error> {
    Arguments::try_parse().or_else(|_| Arguments::from_arg_matches(&help::command_line().try_get_matches()?))
}

fn dispatch(Arguments { directory, role, command }: Arguments) -> Result<ExitCode> {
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
    let caller =
        |worker: Option<WorkerName>| Ok::<_, anyhow::Error>(Caller { dir: here()?, role: role.clone(), worker });
    match command {
        Command::Send(options) => return agent::send(&caller(options.worker.clone())?, &options),
        Command::Next { urgent: true, worker, json, .. } => return agent::urgent(&caller(worker)?, json),
        Command::Next { wait, worker, json, only, .. } => return agent::next(&caller(worker)?, wait, json, only),
        Command::Done { id, message: None, worker, next, only } => {
            return agent::finish(&caller(worker)?, Call::Done { only: id }, next, only);
        }
        Command::Done { id, message: Some(result), worker, next, only } => {
            return agent::finish(&caller(worker)?, Call::DoneWith { only: id, result }, next, only);
        }
        Command::Fail { id, message, worker, next } => {
            return agent::finish(&caller(worker)?, Call::Fail { only: id, reason: message }, next, None);
        }
        Command::Sent { subject, wait, worker, json } => {
            return sent::run(&caller(worker)?, subject.as_deref(), wait, json);
        }
        Command::Status { json, watch, check } => return status::run(&checkout()?, json, watch, check),
        Command::Pause { roles } => controls::pause(&project()?, &roles, true),
        Command::Resume { roles } => controls::pause(&project()?, &roles, false),
        Command::Cancel { subject, only, message, .. } => {
            controls::cancel(project()?, subject.as_deref(), only, message)
        }
        Command::Retry { subject, only } => controls::retry(project()?, &subject, only),
        Command::Move { id, to, priority, only } => controls::move_mail(project()?, &id, only, to, priority),
        Command::Role(RoleCommand::Add { role, pool }) => roles::add(&project()?, &role, pool.as_ref()),
        Command::Role(RoleCommand::Remove { role, to }) => roles::remove(&project()?, &role, to.as_ref()),
        Command::Archive { older_than } => archive::run(project()?, older_than),
        Command::Doctor { repair } => return doctor::run(&checkout()?, repair),
        Command::Hook { program, event } => return Ok(hook::run(program, event)),
        Command::Run(options) => return run::run(project()?, options),
        Command::Relay { take_over } => relay::run(project()?, take_over),
        Command::Init { roles, agent } => init::run(&Checkout::nearest(&here()?)?, &roles, agent),
        Command::Connect { program, roles, remove: false } => connect::connect(&project()?, program, &roles),
        Command::Connect { program, roles, remove: true } => connect::disconnect(&project()?, program, &roles),
        Command::Prompt { role: named } => {
            prompt::run(&project()?, &Caller { role: named.or(role.clone()), ..caller(None)? })
        }
        Command::Mount(options) => mount::mount(&project()?, &options),
        Command::Unmount { roles } => mount::unmount(&checkout()?, roles),
        Command::Trace(options) => trace::run(project()?, &options),
        Command::Install => install::install(&checkout()?),
        Command::Uninstall => install::uninstall(&checkout()?),
        Command::Demo => demo::run(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut help::for_completions(), "handoff-fs", &mut script);
            screen::print_raw(&script)
        }
        Command::Man => screen::print_raw(&man::page()?),
        Command::Serve { selection } => launch::serve(project(), &selection),
        Command::Guard { root, git_dir } => guardian::run(&Checkout { root, git_dir }),
    }?;
    Ok(ExitCode::SUCCESS)
}
