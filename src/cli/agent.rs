//! `send`, `next` and `done`: ask the service, and print what it says.

use std::fs;
use std::io::{self, IsTerminal};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};

use super::screen;
use crate::handoff::text::{printable, printable_path};
use crate::handoff::{RoleName, WorkerName};
use crate::service::format1::{Action, Outcome, Reply};
use crate::service::{Agent, DraftFile, Error};
use crate::store::if_present;
use crate::{print, project};

const ROLE_VARIABLE: &str = "SWARMFORGE_ROLE";

fn open(dir: &Path, worker: Option<WorkerName>) -> Result<Agent> {
    let named = std::env::var(ROLE_VARIABLE).ok().filter(|name| !name.is_empty());
    let parse = |name: String| name.parse::<RoleName>().map_err(|problem| anyhow!(problem));
    let role = named.map(parse).transpose().context(ROLE_VARIABLE)?;
    Agent::at(dir, role, worker).map_err(|error| match &error {
        Error::Project(cause) if matches!(cause.downcast_ref(), Some(project::Error::UnknownRole { .. })) => {
            anyhow!(error).context(ROLE_VARIABLE)
        }
        _ => error.into(),
    })
}

pub fn send(dir: &Path, file: Option<&Path>) -> Result<ExitCode> {
    let file = file.filter(|&file| file != Path::new("-"));
    let agent = open(dir, None).map_err(|error| match file.filter(|file| DraftFile::is_in_an_outbox(file)) {
        Some(file) => anyhow!("{error:#}; {} is in an outbox, so the daemon sends it anyway", file.display()),
        None => error,
    })?;
    let DraftFile { call, to_remove } = match file {
        Some(file) => DraftFile::at(file, agent.worktree())?,
        None => DraftFile::from_stream(io::stdin()).context("cannot read standard input")?,
    };
    let result = agent.send_by(call.clone());
    let mut reply = match result {
        Err(Error::OlderDaemon) => agent.send_in_format1(call)?,
        _ => print::reply_to_send(&result),
    };
    if let Some(file) = to_remove.filter(|_| reply.outcome == Outcome::Success)
        && let Err(error) = if_present(fs::remove_file(&file))
    {
        reply.stderr += &format!("handoff-fs: it was sent, but {} cannot be removed: {error}\n", printable_path(file));
    }
    if let Some(left_out) = result.ok().and_then(|sent| project::left_out_of(agent.worktree(), &sent.commit?)) {
        reply.stderr += &format!("handoff-fs: warning: it was sent, but {left_out}\n");
    }
    Ok(report_change(&agent, &reply))
}

pub fn next(dir: &Path, worker: Option<WorkerName>, wait: bool, json: bool) -> Result<ExitCode> {
    let agent = open(dir, worker.clone())?;
    let mut _turn = None;
    let reply = loop {
        let result = if wait { agent.wait_for(true) } else { agent.next() };
        let Err(Error::OlderDaemon) = result else { break print::reply_to_next(&result, json) };
        match agent.ask_in_format1(Action::Next { worker: worker.clone(), json })? {
            Reply { outcome: Outcome::NoWork, .. } if wait => {
                _turn = None;
                _turn = agent.open_wait_file()?;
            }
            reply => break reply,
        }
    };
    show(&agent, &reply).map(|()| exit_code(reply.outcome))
}

pub fn done(dir: &Path, worker: Option<WorkerName>, only: Option<String>, then_next: bool) -> Result<ExitCode> {
    let agent = open(dir, worker.clone())?;
    let reply = match agent.done_if(only.clone()) {
        Err(Error::OlderDaemon) => agent.ask_in_format1(Action::Done { worker, only, then_next })?,
        result => print::reply_to_done(&result, (then_next && result.is_ok()).then(|| agent.next()).as_ref()),
    };
    Ok(report_change(&agent, &reply))
}

/// The exit code says whether the change was made, even if that cannot be printed.
fn report_change(agent: &Agent, reply: &Reply) -> ExitCode {
    let _output_is_broken = show(agent, reply);
    exit_code(reply.outcome)
}

fn show(agent: &Agent, reply: &Reply) -> Result<()> {
    agent.take_warnings().iter().try_for_each(|warning| screen::warn(warning))?;
    screen::print_error(&reply.stderr)?;
    if !io::stdout().is_terminal() {
        return screen::print_raw(reply.stdout.as_bytes());
    }
    let harmless = |line: &str| line.split('\t').map(printable).collect::<Vec<_>>().join("\t") + "\n";
    screen::print_raw(reply.stdout.lines().map(harmless).collect::<String>().as_bytes())
}

fn exit_code(outcome: Outcome) -> ExitCode {
    ExitCode::from(match outcome {
        Outcome::Success | Outcome::NoWork => 0,
        Outcome::Failure => 1,
        Outcome::Invalid => 2,
    })
}
