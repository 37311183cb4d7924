//! Handles hook calls from agent programs such as Claude Code: records the agent's activity, and tells it of mail.

pub mod connect;
mod reminders;
mod session;
pub mod settings_file;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use jiff::Timestamp;
use rustix::process::Pid;
use serde_json::{Value, json};

use super::presence::{self, Activity, Presence, ReportedPane};
use super::prompt::{self, Audience};
use crate::programs::{EventKind, HookFormat, NativeWake, Program};
use crate::project::run_record::running_attempt;
use crate::project::{Checkout, Project, Role};
use crate::service::client::instance;
use crate::service::{Agent, ReaderStatus};
use crate::sys::text::without_bom;

/// A function that returns the value of a variable in the hook's environment.
pub type EnvLookup = fn(&str) -> Option<OsString>;

#[derive(serde::Deserialize)]
struct HookInput {
    cwd: PathBuf,
    #[serde(alias = "sessionId")]
    session_id: Option<String>,
    #[serde(alias = "notificationType")]
    notification_type: Option<String>,
    /// The agent program's reason for ending the session, such as "clear".
    reason: Option<serde_json::Value>,
    /// Why a session starts, such as "resume".
    source: Option<String>,
    /// Set only in a subagent, which shares its parent's `session_id`.
    #[serde(alias = "agentId")]
    agent_id: Option<String>,
}

struct HookCall<'a> {
    program: &'static Program,
    /// The event's name as the agent program spells it, such as "PostToolUse".
    event: &'a str,
    kind: EventKind,
    input: HookInput,
    env: EnvLookup,
}

pub enum HookReply {
    Json(Value),
    /// The text with which to wake an idle agent.
    Wake(String),
}

/// Handles one hook event, and returns the reply if any. `input` is the JSON that the agent program sent.
pub fn handle(program: &str, event: &str, input: &str, env: EnvLookup) -> Result<Option<HookReply>> {
    let input = serde_json::from_str(without_bom(input))?;
    let program = Program::named(program).map_err(anyhow::Error::msg)?;
    let &(_, kind) = program.events.iter().find(|(name, _)| *name == event).context("the program has no such event")?;
    if program.skip_hooks_if_set.and_then(env).is_some() {
        return Ok(None);
    }
    let call = HookCall { program, event, kind, input, env };
    let dir = call.fixed_dir().as_ref().unwrap_or(&call.input.cwd).canonicalize()?;
    let project = Project::load_despite_bad_settings(Checkout::find(&dir)?)?.0;
    let (role, is_under_run) = call.role(&project, &dir)?;
    // Ignore a failure to read the mailbox, so that the agent's activity is still recorded.
    let status = Agent::of_role(&project, role).reader_status_with_urgent().ok();
    // A confined agent cannot write among the other roles' records, and only its own attempt reads this one.
    let attempt = if is_under_run { running_attempt(&project.checkout, &role.name) } else { None };
    let own_dir = attempt.and_then(|attempt| attempt.temp_dir);
    let records = own_dir.map_or_else(|| project.checkout.make_agents_dir(), Ok)?;
    let (reply, needs_rescan) = Presence::update(&records, &role.name, |presence| {
        let before = presence.clone();
        call.record_session(presence, is_under_run);
        let reply = call.reply(&project, role, presence, status.as_ref());
        call.record_activity(presence, matches!(reply, Ok(Some(HookReply::Json(_)))));
        presence.return_to_open_session();
        (reply, needs_daemon_rescan(&before, presence))
    })?;
    if needs_rescan && !is_under_run {
        instance::request_rescan(&project.checkout);
    }
    reply
}

impl HookCall<'_> {
    fn subagent(&self) -> Option<&String> {
        self.input.agent_id.as_ref().filter(|id| !id.is_empty())
    }

    /// Returns what to tell the agent at this event, if anything.
    fn reply(
        &self,
        project: &Project,
        role: &Role,
        presence: &mut Presence,
        status: Option<&ReaderStatus>,
    ) -> Result<Option<HookReply>> {
        let as_context = |text: String| match self.program.hook_format {
            HookFormat::Flat => json!({"additionalContext": text}),
            _ => json!({"hookSpecificOutput": {"hookEventName": self.event, "additionalContext": text}}),
        };
        Ok(match (self.kind, status) {
            // What a subagent is told never reaches the agent that has the task.
            _ if self.subagent().is_some() => None,
            // Send no reply under `handoff-fs run`, which supplies the instructions and starts a process per task.
            (EventKind::SessionStart | EventKind::WakeFileChanged, _) if presence.is_under_run => None,
            (EventKind::SessionStart, _) => {
                let instructions = prompt::instructions(project, role, Audience::Session);
                let instructions = instructions.unwrap_or_else(|error| format!("{error:#}\n"));
                let mut reply = as_context(reminders::on_session_start(&instructions, &role.name, status));
                // Greet the agent even if this fails. Its instructions tell it to pass `--as` anyway.
                let _ = self.export_role(role);
                if self.program.native_wake == Some(NativeWake::WatchedFile) {
                    let file = presence::wake_file(&project.checkout, &role.name);
                    std::fs::File::options().append(true).create(true).open(&file)?;
                    reply["hookSpecificOutput"]["watchPaths"] = json!([file]);
                }
                Some(HookReply::Json(reply))
            }
            (EventKind::AfterTool, Some(status)) => {
                reminders::new_urgent_mail(presence, &status.urgent).map(as_context).map(HookReply::Json)
            }
            (EventKind::Stop, Some(status)) => reminders::on_stop(&project.settings, role, presence, status)
                .map(|reason| HookReply::Json(json!({"decision": "block", "reason": reason}))),
            (EventKind::WakeFileChanged, Some(status)) => {
                reminders::on_wake_up(&project.settings, role, presence, status).map(HookReply::Wake)
            }
            _ => None,
        })
    }

    /// Updates the agent's recorded activity. If the hook `has_replied` to a stop event, the agent keeps working.
    fn record_activity(&self, presence: &mut Presence, has_replied: bool) {
        let is_dialog = |kind: &String| ["permission", "elicitation"].iter().any(|it| kind.to_lowercase().contains(it));
        // A subagent may go on while its agent is idle or asks, so only its own dialogs count.
        if self.kind == EventKind::Dialog {
            presence.asking_subagent = self.subagent().cloned();
        } else if let Some(id) = self.subagent()
            && presence.asking_subagent.take_if(|asking| asking == id).is_none()
        {
            return;
        }
        let activity = match self.kind {
            // Ignore the session end that `/clear` causes, since a new session starts right away.
            EventKind::SessionEnd if self.input.reason.as_ref().is_some_and(|reason| reason == "clear") => {
                presence.pid = None;
                return;
            }
            EventKind::SessionEnd => Activity::Gone,
            EventKind::Dialog if self.input.notification_type.as_ref().is_none_or(is_dialog) => Activity::Asking,
            EventKind::Dialog | EventKind::WakeFileChanged => presence.activity,
            EventKind::Stop if has_replied => Activity::Working,
            EventKind::SessionStart | EventKind::Stop | EventKind::Interrupted => Activity::Idle,
            EventKind::Prompt | EventKind::AfterTool => Activity::Working,
        };
        if activity != presence.activity || self.kind == EventKind::Dialog && activity == Activity::Asking {
            presence.activity = activity;
            presence.since = Timestamp::now();
        }
    }

    /// Records the agent's program, session id and tmux pane.
    fn record_session(&self, presence: &mut Presence, is_under_run: bool) {
        // Accept only a plain session id, because it is later passed as an argument to `codex queue`.
        let is_plain = |id: &String| {
            id.starts_with(char::is_alphanumeric) && id.chars().all(|c| c.is_alphanumeric() || "-_".contains(c))
        };
        let session = self.input.session_id.clone().filter(is_plain);
        let is_start = self.kind == EventKind::SessionStart;
        presence.switch_to_session(session);
        if is_start {
            presence.given.clear();
            presence.stops = None;
        }
        if is_start || presence.pid.is_none() {
            presence.pid = session::calling_process().map(Pid::as_raw_pid);
        }
        presence.program = self.program.name.to_owned();
        presence.is_under_run = is_under_run;
        let pane = if self.program.hooks_know_their_pane { self.tmux_pane() } else { None };
        let address = |pane: &Option<ReportedPane>| pane.clone().map(|pane| (pane.id, pane.socket));
        if is_start || address(&pane) != address(&presence.pane) {
            presence.pane = pane;
        }
    }

    fn tmux_pane(&self) -> Option<ReportedPane> {
        // `TMUX` holds the socket's path and two numbers, separated by commas.
        let socket = self.variable("TMUX").and_then(|tmux| tmux.rsplitn(3, ',').nth(2).map(PathBuf::from));
        Some(ReportedPane { id: self.variable("TMUX_PANE")?, socket, at: Timestamp::now() })
    }
}

/// Returns whether the daemon must rescan: the change affects its problem reports or how it wakes the agent.
fn needs_daemon_rescan(before: &Presence, after: &Presence) -> bool {
    let stuck_since = |it: &Presence| matches!(it.activity, Activity::Asking | Activity::Gone).then_some(it.since);
    stuck_since(before) != stuck_since(after)
        || before.ignored_work_hash() != after.ignored_work_hash()
        || before.session != after.session
        || before.program != after.program
}
