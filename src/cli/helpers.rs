//! Where a command has to do as SwarmForge's helpers do, or has to leave the work to them.

use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus, Stdio};
use std::{fs, io};

use anyhow::{Context, Result};

use super::{NEEDS_ATTENTION, screen};
use crate::handoff::name::{self, StandardName};
use crate::project::{Checkout, Project, ReceiveMode};
use crate::service::print::{Exit, Reply};
use crate::service::{Agent, Error};
use crate::store::{if_present, layout};
use crate::swarmforge::helpers;

/// The `_task` and `_batch` helpers refuse the other kind of work, and complain of a lack in their own words.
pub fn refusal_of_kind(agent: &Agent, only: Option<ReceiveMode>, is_finishing: bool) -> Result<Option<Reply>, Error> {
    let Some(only) = only else { return Ok(None) };
    let reader_status = agent.reader_status()?;
    let is_batch = reader_status.work.map(|work| work.batch.is_some());
    let (exit, token) = match (only, is_batch, is_finishing) {
        (ReceiveMode::Task, Some(true), false) => (Exit::Invalid, "TASK_IN_PROCESS_IS_BATCH"),
        (ReceiveMode::Batch, Some(false), false) => (Exit::Invalid, "TASK_IN_PROCESS_IS_SINGLE"),
        (ReceiveMode::Task, Some(true), true) => (Exit::Invalid, "CURRENT_WORK_IS_BATCH"),
        (ReceiveMode::Batch, Some(false), true) => (Exit::Invalid, "CURRENT_WORK_IS_SINGLE_TASK"),
        (ReceiveMode::Task, None, true) if reader_status.pending.work.is_empty() => (Exit::Failure, "NO_CURRENT_TASK"),
        (ReceiveMode::Batch, None, true) if reader_status.pending.work.is_empty() => {
            (Exit::Failure, "NO_CURRENT_BATCH")
        }
        _ => return Ok(None),
    };
    Ok(Some(Reply { exit, stdout: String::new(), stderr: format!("{token}\n") }))
}

fn command(agent: &Agent, name: &str) -> Result<Command> {
    let project = Project::without_settings(Checkout::find(agent.worktree())?)?;
    let mut local = project.roles_in(agent.worktree());
    let role = local.find(|role| agent.role().is_none_or(|named| *named == role.name)).context("no role works here")?;
    let missing =
        || format!("this needs SwarmForge's {name}, which is not in swarmforge/scripts; start the swarm again");
    helpers::command(&project.checkout, role, name).with_context(missing)
}

fn exit_code(status: ExitStatus) -> ExitCode {
    status.code().and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}

/// Its output and its exit code are the command's.
pub fn run(agent: &Agent, name: &str) -> Result<ExitCode> {
    Ok(exit_code(command(agent, name)?.status().with_context(|| format!("cannot run {name}"))?))
}

pub enum Audited {
    /// With the handoff's id, if the helper has printed its name.
    Queued(Option<String>),
    NotQueued(ExitCode),
}

/// Sends a `git_handoff` through their audit. The helper takes only a file in the worktree's `tmp/`.
pub fn send(agent: &Agent, text: &[u8]) -> Result<Audited> {
    let mut helper = command(agent, helpers::SEND)?;
    // The second try has to be the same as the first, so the name is too.
    let draft = agent.worktree().join(format!("tmp/handoff-fs-{:016x}", name::fingerprint(text)));
    fs::create_dir_all(layout::parent(&draft))
        .and_then(|()| fs::write(&draft, text))
        .with_context(|| format!("cannot write {}", draft.display()))?;
    let ran = helper.arg(&draft).stdin(Stdio::null()).stderr(io::stderr()).output();
    let _it_only_litters = if_present(fs::remove_file(&draft));
    let ran = ran.with_context(|| format!("cannot run {}", helpers::SEND))?;
    let _output_is_broken = screen::print_raw(&ran.stdout);
    let printed = String::from_utf8_lossy(&ran.stdout);
    let id = |path: &str| Some(StandardName::parse(Path::new(path.trim()).file_name()?)?.id.to_owned());
    Ok(match printed.lines().find_map(|line| line.strip_prefix("HANDOFF QUEUED:")) {
        Some(path) => Audited::Queued(id(path)),
        // It exits with 0 when it asks for an audit, but here that would mean that the mail was sent.
        None if ran.status.success() => Audited::NotQueued(NEEDS_ATTENTION.into()),
        None => Audited::NotQueued(exit_code(ran.status)),
    })
}
