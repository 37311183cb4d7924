//! Compatibility with SwarmForge's helper scripts: imitates their errors, and runs them when its task board needs them.

use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::{fs, io};

use anyhow::{Context, Result};

use super::{NEEDS_ATTENTION, screen};
use crate::handoff::{StandardName, name};
use crate::project::{Checkout, Project, ReceiveMode};
use crate::service::{Agent, Barrier, Error, Exit, Next, Reply};
use crate::store::layout;
use crate::swarmforge::helpers;

/// Returns the error that SwarmForge's `_task` or `_batch` script gives if the current work is not of the kind `only`.
pub fn check_mode(agent: &Agent, only: Option<ReceiveMode>, is_finishing: bool) -> Result<Option<Reply>, Error> {
    let Some(only) = only else { return Ok(None) };
    let status = agent.reader_status()?;
    let is_batch = status.work.map(|work| work.batch.is_some());
    let (exit, token) = match (only, is_batch, is_finishing) {
        (ReceiveMode::Task, Some(true), false) => (Exit::Invalid, "TASK_IN_PROCESS_IS_BATCH"),
        (ReceiveMode::Batch, Some(false), false) => (Exit::Invalid, "TASK_IN_PROCESS_IS_SINGLE"),
        (ReceiveMode::Task, Some(true), true) => (Exit::Invalid, "CURRENT_WORK_IS_BATCH"),
        (ReceiveMode::Batch, Some(false), true) => (Exit::Invalid, "CURRENT_WORK_IS_SINGLE_TASK"),
        (ReceiveMode::Task, None, true) if status.pending.work.is_empty() => (Exit::Failure, "NO_CURRENT_TASK"),
        (ReceiveMode::Batch, None, true) if status.pending.work.is_empty() => (Exit::Failure, "NO_CURRENT_BATCH"),
        _ => return Ok(None),
    };
    Ok(Some(Reply { exit, stdout: String::new(), stderr: format!("{token}\n") }))
}

fn command(agent: &Agent, name: &str) -> Result<Command> {
    let project = Project::load_ignoring_settings(Checkout::find(agent.worktree())?)?;
    let mut local = project.roles_in(agent.worktree());
    let role = local.find(|role| agent.role().is_none_or(|named| *named == role.name)).context("no role works here")?;
    let missing =
        || format!("this needs SwarmForge's {name}, which is not in swarmforge/scripts; start the swarm again");
    helpers::command(&project.checkout, role, name).with_context(missing)
}

fn exit_code(status: ExitStatus) -> ExitCode {
    status.code().and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}

/// Runs the SwarmForge helper script `name` with this command's stdout and stderr, and returns its exit code.
pub fn run(agent: &Agent, name: &str) -> Result<ExitCode> {
    Ok(exit_code(command(agent, name)?.status().with_context(|| format!("cannot run {name}"))?))
}

pub fn needs_helper_script(next: &Result<Next, Error>) -> bool {
    matches!(next, Ok(Next::Idle(idle)) if idle.barrier == Some(Barrier::Helper))
}

/// Sends a `git_handoff` through SwarmForge's script, which audits it. Returns the exit code, and any id it printed.
pub fn send(agent: &Agent, text: &[u8], to_remove: Option<&Path>) -> Result<(ExitCode, Option<String>)> {
    let mut helper = command(agent, helpers::SEND)?;
    // The script needs a file in `tmp/`. Name it by its hash: the audit passes only a resend of the same name and text.
    let draft = agent.worktree().join(format!("tmp/handoff-fs-{:016x}", name::fingerprint(text)));
    fs::create_dir_all(layout::parent(&draft))
        .and_then(|()| fs::write(&draft, text))
        .with_context(|| format!("cannot write {}", draft.display()))?;
    let ran = helper.arg(&draft).stdin(Stdio::null()).stderr(io::stderr()).output();
    let _ = fs::remove_file(&draft);
    let ran = ran.with_context(|| format!("cannot run {}", helpers::SEND))?;
    let _ = screen::print_raw(&ran.stdout);
    let printed = String::from_utf8_lossy(&ran.stdout);
    let id = |path: &str| Some(StandardName::parse(Path::new(path.trim()).file_name()?)?.id.to_owned());
    Ok(match printed.lines().find_map(|line| line.strip_prefix("HANDOFF QUEUED:")) {
        Some(path) => {
            let _ = to_remove.map(fs::remove_file);
            (ExitCode::SUCCESS, id(path))
        }
        // The helper exits with 0 when it asks for an audit, but our 0 would mean that the mail was sent.
        None if ran.status.success() => (NEEDS_ATTENTION.into(), None),
        None => (exit_code(ran.status), None),
    })
}
