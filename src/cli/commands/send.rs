use std::fs;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};

use crate::cli::compose::DraftArgs;
use crate::cli::{Globals, NEEDS_ATTENTION, agent, helpers, screen};
use crate::handoff::{GIT_HANDOFF, WorkerName, is_draft_of_type};
use crate::inspect::readiness;
use crate::project::Project;
use crate::service::{Agent, Call, DraftFile, MailFilter, print};
use crate::store::if_present;
use crate::swarmforge::Policy;
use crate::sys::text::printable_path;

/// Send a draft and remove its file, or send what the flags describe
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  handoff-fs send --to QA --task cave-setup --commit HEAD\n  \
    handoff-fs send --to human -m 'may I delete it?' --wait\n  \
    printf 'type: note\\nto: QA\\npriority: 50\\nmessage: hello\\n' | handoff-fs send")]
pub struct SendArgs {
    /// The draft; standard input if absent or `-`, unless flags describe it
    file: Option<PathBuf>,
    #[command(flatten)]
    draft: DraftArgs,

    /// Then block until it is answered or has ended; exit with 3 if it failed
    #[arg(long)]
    wait: bool,
    /// Send as this worker, whose task `--re current` then means
    #[arg(long, value_name = "NAME")]
    worker: Option<WorkerName>,
}

pub fn run(globals: &Globals, args: SendArgs) -> Result<ExitCode> {
    let file = args.file.as_deref().filter(|&file| file != Path::new("-"));
    let agent = globals.agent(args.worker).map_err(|error| match file {
        Some(file) if DraftFile::is_in_an_outbox(file) => {
            anyhow!("{error:#}; {} is in an outbox, so the daemon sends it anyway", file.display())
        }
        _ => error,
    })?;
    let DraftFile { call, to_remove } = match file {
        Some(file) => DraftFile::at(file, agent.worktree())?,
        None if args.draft != DraftArgs::default() => DraftFile::from_stream(args.draft.compose(&agent)?.as_slice())?,
        None => DraftFile::from_stream(io::stdin()).context("cannot read standard input")?,
    };
    let has_board = agent.settings().is_some_and(|settings| Policy::of(&settings).has_board);
    let (code, id) = match &call {
        Call::Send { text, .. } if has_board && is_draft_of_type(text, GIT_HANDOFF) => {
            helpers::send(&agent, text, to_remove.as_deref())?
        }
        _ => send(&agent, call, to_remove.as_deref()),
    };
    if code == ExitCode::SUCCESS && args.draft.starts_from_head() && io::stdout().is_terminal() {
        // The mail has been sent, so the exit code must not say otherwise.
        let _ = advise_person(globals, &agent);
    }
    Ok(if args.wait && code == ExitCode::SUCCESS { await_outcome(&agent, id) } else { code })
}

/// Tells the person, if that is who has sent a request to agents under `run`, what to expect of it.
fn advise_person(globals: &Globals, agent: &Agent) -> Result<()> {
    let project = Project::load(globals.checkout()?)?;
    let is_person = project.human().is_some_and(|human| human.worktree == agent.worktree());
    if !is_person || !readiness::is_set_up_for_run(&project) {
        return Ok(());
    }
    for problem in readiness::for_request(&project) {
        screen::print(&screen::attention(&problem.line()))?;
    }
    screen::print("`handoff-fs report` shows how it stands, and `handoff-fs logs -f` the work.\n")
}

/// Sends the draft and prints the result. Returns the exit code, and the handoff's id if it was sent.
fn send(agent: &Agent, call: Call, to_remove: Option<&Path>) -> (ExitCode, Option<String>) {
    let result = agent.send_by(call);
    let mut reply = print::reply_to_send(&result);
    let Ok(sent) = result else { return (agent::print_change_reply(agent, &reply), None) };
    if let Some(file) = to_remove
        && let Err(error) = if_present(fs::remove_file(file))
    {
        reply.stderr += &format!("handoff-fs: it was sent, but {} cannot be removed: {error}\n", printable_path(file));
    }
    if let Some(left_out) = sent.commit.and_then(|commit| agent.uncommitted_work(&commit)) {
        reply.stderr += &format!("handoff-fs: warning: it was sent, but {left_out}\n");
    }
    (agent::print_change_reply(agent, &reply), sent.id)
}

/// Waits for the sent mail's outcome and prints it. An error exits with 3, not 1, so that the agent does not resend.
fn await_outcome(agent: &Agent, id: Option<String>) -> ExitCode {
    let waited =
        id.context("its id is not known").and_then(|id| Ok(agent.await_outcomes(MailFilter::Ids(vec![id]), true)?));
    match &waited {
        Ok(outcomes) => _ = agent::show(agent, &print::reply(Ok(outcomes), print::outcomes)),
        Err(error) => _ = screen::warn(&format!("it was sent, but cannot be waited for: {error}")),
    }
    if waited.is_ok_and(|outcomes| !outcomes.has_failure()) { ExitCode::SUCCESS } else { NEEDS_ATTENTION.into() }
}
