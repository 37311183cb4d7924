//! What the commands for agents share: finding the caller's role, and printing a reply.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};

use super::screen;
use crate::handoff::{RoleName, WorkerName};
use crate::project;
use crate::service::{Agent, Error, ROLE_VARIABLE, Reply};
use crate::sys::text::printable;

/// Opens the caller's role: the one in `--as`, or else in `SWARMFORGE_ROLE`, or else that of the worktree around `dir`.
pub fn open(dir: &Path, mut role: Option<RoleName>, worker: Option<WorkerName>) -> Result<Agent> {
    let source = if role.is_some() { "--as" } else { ROLE_VARIABLE };
    if role.is_none()
        && let Some(name) = std::env::var(ROLE_VARIABLE).ok().filter(|name| !name.is_empty())
    {
        role = Some(name.parse().map_err(anyhow::Error::msg).context(source)?);
    }
    Agent::at(dir, role, worker).map_err(|error| match &error {
        Error::Project(cause) if matches!(cause.downcast_ref(), Some(project::Error::UnknownRole { .. })) => {
            anyhow!(error).context(source)
        }
        _ => error.into(),
    })
}

/// Prints the reply of a command that changes mail. A printing error is ignored, so the exit code reflects the change.
pub fn print_change_reply(agent: &Agent, reply: &Reply) -> ExitCode {
    show(agent, reply).unwrap_or(ExitCode::from(reply.exit as u8))
}

/// Prints a reply, and returns its exit code. Control characters are escaped if stdout is a terminal.
pub fn show(agent: &Agent, reply: &Reply) -> Result<ExitCode> {
    agent.take_warnings().iter().try_for_each(|warning| screen::warn(warning))?;
    screen::print_error(&reply.stderr)?;
    if io::stdout().is_terminal() {
        let escaped = |line: &str| line.split('\t').map(printable).collect::<Vec<_>>().join("\t") + "\n";
        screen::print_raw(reply.stdout.lines().map(escaped).collect::<String>().as_bytes())?;
    } else {
        screen::print_raw(reply.stdout.as_bytes())?;
    }
    Ok(ExitCode::from(reply.exit as u8))
}
