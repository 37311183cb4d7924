//! `send`, `next`, `done` and `fail`: ask the service, and print what it says.

use std::fs;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};

use super::commands::send::SendArgs;
use super::commands::sent;
use super::helpers::{self, Audited};
use super::{compose, screen};
use crate::handoff::{GIT_HANDOFF, RoleName, WorkerName, names_type};
use crate::project::{self, ReceiveMode};
use crate::service::print::{self, Exit, Reply};
use crate::service::request::Call;
use crate::service::{Agent, Barrier, DraftFile, Error, Next};
use crate::store::if_present;
use crate::swarmforge::{self, Policy};
use crate::sys::text::{printable, printable_path};

pub use crate::service::ROLE_VARIABLE;

/// Who runs the command, and where.
pub struct Caller {
    pub dir: PathBuf,
    /// From `--as`.
    pub role: Option<RoleName>,
    pub worker: Option<WorkerName>,
}

impl Caller {
    pub fn open(&self) -> Result<Agent> {
        let named = std::env::var(ROLE_VARIABLE).ok().filter(|name| !name.is_empty() && self.role.is_none());
        let source = if self.role.is_some() { "--as" } else { ROLE_VARIABLE };
        let parse = |name: String| name.parse::<RoleName>().map_err(|problem| anyhow!(problem));
        let role = named.map(parse).transpose().context(source)?.or(self.role.clone());
        Agent::at(&self.dir, role, self.worker.clone()).map_err(|error| match &error {
            Error::Project(cause) if matches!(cause.downcast_ref(), Some(project::Error::UnknownRole { .. })) => {
                anyhow!(error).context(source)
            }
            _ => error.into(),
        })
    }
}

pub fn send(caller: &Caller, options: &SendArgs) -> Result<ExitCode> {
    let file = options.file.as_deref().filter(|&file| file != Path::new("-"));
    let agent = caller.open().map_err(|error| match file.filter(|file| DraftFile::is_in_an_outbox(file)) {
        Some(file) => anyhow!("{error:#}; {} is in an outbox, so the daemon sends it anyway", file.display()),
        None => error,
    })?;
    let DraftFile { call, to_remove } = match file {
        Some(file) => DraftFile::at(file, agent.worktree())?,
        None if compose::is_described(options) => DraftFile::from_stream(compose::draft(options, &agent)?.as_slice())?,
        None => DraftFile::from_stream(io::stdin()).context("cannot read standard input")?,
    };
    let is_audited = agent.settings().is_some_and(|settings| Policy::of(&settings).has_board);
    if let Call::Send { text, .. } = &call
        && is_audited
        && names_type(text, GIT_HANDOFF)
    {
        return send_through_audit(&agent, text, to_remove.as_deref(), options.wait);
    }
    let result = agent.send_by(call);
    let mut reply = print::reply_to_send(&result);
    if let Some(file) = to_remove.filter(|_| reply.exit == Exit::Success)
        && let Err(error) = if_present(fs::remove_file(&file))
    {
        reply.stderr += &format!("handoff-fs: it was sent, but {} cannot be removed: {error}\n", printable_path(file));
    }
    let sent = result.ok();
    if let Some(left_out) = sent.as_ref().and_then(|sent| project::left_out_of(agent.worktree(), sent.commit.as_ref()?))
    {
        reply.stderr += &format!("handoff-fs: warning: it was sent, but {left_out}\n");
    }
    let code = report_change(&agent, &reply);
    Ok(if options.wait && reply.exit == Exit::Success {
        sent::await_send(&agent, sent.and_then(|sent| sent.id))
    } else {
        code
    })
}

fn send_through_audit(agent: &Agent, text: &[u8], file: Option<&Path>, wait: bool) -> Result<ExitCode> {
    match helpers::send(agent, text)? {
        Audited::NotQueued(code) => Ok(code),
        Audited::Queued(id) => {
            let _it_was_sent_all_the_same = file.map(fs::remove_file);
            Ok(if wait { sent::await_send(agent, id) } else { ExitCode::SUCCESS })
        }
    }
}

pub fn urgent(caller: &Caller, json: bool) -> Result<ExitCode> {
    let (agent, render) = (caller.open()?, if json { print::urgent_as_json } else { print::urgent });
    let reply = agent.urgent().map_or_else(|error| print::failure(&error), |urgent| print::success(render(&urgent)));
    show(&agent, &reply).map(|()| exit_code(reply.exit))
}

pub fn next(caller: &Caller, wait: bool, json: bool, only: Option<ReceiveMode>) -> Result<ExitCode> {
    let agent = caller.open()?;
    if let Some(reply) = helpers::refusal_of_kind(&agent, only, false)? {
        return Ok(report_change(&agent, &reply));
    }
    let result = if wait { agent.wait_for(true) } else { agent.next() };
    // The helper prints no JSON, and knows of no workers.
    if matches!(&result, Ok(Next::Idle(idle)) if idle.barrier == Some(Barrier::Helper))
        && !json
        && caller.worker.is_none()
    {
        return helpers::run(&agent, swarmforge::helpers::NEXT);
    }
    let reply = print::reply_to_next(&result, json);
    show(&agent, &reply).map(|()| exit_code(reply.exit))
}

/// `call` is one of those that end the current work.
pub fn finish(caller: &Caller, call: Call, then_next: bool, only: Option<ReceiveMode>) -> Result<ExitCode> {
    let (agent, end) =
        (caller.open()?, if matches!(call, Call::Fail { .. }) { print::End::Failed } else { print::End::Done });
    if let Some(reply) = helpers::refusal_of_kind(&agent, only, true)? {
        return Ok(report_change(&agent, &reply));
    }
    let reply = match (agent.finish_by(call.clone()), call) {
        (Err(Error::NeedsHelper { script }), call) => {
            if matches!(call, Call::Done { result: Some(_), .. }) {
                screen::warn("SwarmForge's helper completes this, and keeps no result")?;
            }
            let code = helpers::run(&agent, &script)?;
            if then_next && code == ExitCode::SUCCESS {
                next(caller, false, false, None)?;
            }
            return Ok(code);
        }

        (result, _) => {
            print::reply_to_finish(end, &result, (then_next && result.is_ok()).then(|| agent.next()).as_ref())
        }
    };
    Ok(report_change(&agent, &reply))
}

/// The exit code says whether the change was made, even if that cannot be printed.
fn report_change(agent: &Agent, reply: &Reply) -> ExitCode {
    let _output_is_broken = show(agent, reply);
    exit_code(reply.exit)
}

pub fn show(agent: &Agent, reply: &Reply) -> Result<()> {
    agent.take_warnings().iter().try_for_each(|warning| screen::warn(warning))?;
    screen::print_error(&reply.stderr)?;
    if !io::stdout().is_terminal() {
        return screen::print_raw(reply.stdout.as_bytes());
    }
    let harmless = |line: &str| line.split('\t').map(printable).collect::<Vec<_>>().join("\t") + "\n";
    screen::print_raw(reply.stdout.lines().map(harmless).collect::<String>().as_bytes())
}

pub fn exit_code(exit: Exit) -> ExitCode {
    ExitCode::from(match exit {
        Exit::Success => 0,
        Exit::Failure => 1,
        Exit::Invalid => 2,
    })
}
