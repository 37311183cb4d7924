//! The hook that an agent program runs at each of its events. It records what the agent does, and tells it of mail.

mod reminders;
mod session;
pub mod settings_file;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use self::session::{EnvLookup, HookCall};
use super::presence::{self, Presence, is_served_by_run};
use super::programs::{EventKind, HookFormat, NativeWake, Program};
use super::prompt::{self, Audience};
use crate::project::{Checkout, Project, Role};
use crate::service::client::instance;
use crate::service::{Agent, ROLE_VARIABLE, ReaderStatus};
use crate::sys::text::without_bom;

pub enum HookReply {
    Json(Value),
    /// The text with which to wake an idle agent.
    Wake(String),
}

/// Handles one event. `input` is the JSON that the program gave the hook.
pub fn handle(program: &str, event: &str, input: &str, env: EnvLookup) -> Result<Option<HookReply>> {
    let input = serde_json::from_str(without_bom(input))?;
    let program = Program::named(program).map_err(anyhow::Error::msg)?;
    let kind = program.event_kind(event).context("the program has no such event")?;
    if program.skip_hooks_if_set.and_then(env).is_some() {
        return Ok(None);
    }
    let call = HookCall { program, kind, input, env };
    let dir = call.input.cwd.canonicalize()?;
    let project = Project::load_despite_bad_settings(Checkout::find(&dir)?)?.0;
    let worktree = project.worktree_containing(&dir).context("no role works here")?;
    // The variable may be inherited from another session, so it counts only in a shared worktree.
    let named = env(ROLE_VARIABLE).and_then(|name| name.into_string().ok());
    let role = prompt::role_in(&project, worktree, named.as_deref()).context("several roles work here")?;
    let is_under_run = is_served_by_run(&project.checkout, &role.name);
    // The agent's activity is recorded even if its mailbox cannot be read.
    let status = Agent::of_role(&project, role).reader_status().ok();
    let (reply, needs_rescan) = Presence::update(&project.checkout, &role.name, |presence| {
        let before = presence.clone();
        call.record_session(presence, is_under_run);
        let reply = reply(&call, event, &project, role, presence, status.as_ref());
        call.record_activity(presence, matches!(reply, Ok(Some(HookReply::Json(_)))));
        (reply, session::concerns_daemon(&before, presence))
    })?;
    if needs_rescan && !is_under_run {
        instance::request_rescan(&project.checkout);
    }
    reply
}

/// Returns what to tell the agent at this event, if anything.
fn reply(
    call: &HookCall,
    event: &str,
    project: &Project,
    role: &Role,
    presence: &mut Presence,
    status: Option<&ReaderStatus>,
) -> Result<Option<HookReply>> {
    let as_context = |text: String| match call.program.hook_format {
        HookFormat::Flat => json!({"additionalContext": text}),
        _ => json!({"hookSpecificOutput": {"hookEventName": event, "additionalContext": text}}),
    };
    Ok(match (call.kind, status) {
        // `run` gives the instructions itself, and starts another process for the next task.
        (EventKind::SessionStart | EventKind::WakeFileChanged, _) if presence.is_under_run => None,
        (EventKind::SessionStart, _) => {
            let instructions = prompt::instructions(project, role, Audience::Session);
            let text = instructions.unwrap_or_else(|error| format!("{error:#}\n"));
            let mut reply = as_context(text + &status.and_then(reminders::at_start).unwrap_or_default());
            if call.program.native_wake == Some(NativeWake::WatchedFile) {
                let file = presence::wake_file(&project.checkout, &role.name);
                std::fs::File::options().append(true).create(true).open(&file)?;
                reply["hookSpecificOutput"]["watchPaths"] = json!([file]);
            }
            Some(HookReply::Json(reply))
        }
        (EventKind::AfterTool, Some(status)) => {
            reminders::new_urgent_mail(presence, &status.urgent).map(as_context).map(HookReply::Json)
        }
        (EventKind::Stop, Some(status)) => reminders::at_stop(&project.settings, role, presence, status)
            .map(|reason| HookReply::Json(json!({"decision": "block", "reason": reason}))),
        (EventKind::WakeFileChanged, Some(status)) => {
            reminders::at_wake_up(&project.settings, role, presence, status).map(HookReply::Wake)
        }
        _ => None,
    })
}
