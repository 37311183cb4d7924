//! Updates a role's `Presence` from a hook's event: what its agent is doing, and how to reach it.

use std::ffi::OsString;
use std::path::PathBuf;

use jiff::Timestamp;

use crate::agents::presence::{Activity, Presence, ReportedPane};
use crate::agents::programs::{EventKind, Program};

/// Returns the value of a variable in the hook's environment.
pub type EnvLookup = fn(&str) -> Option<OsString>;

#[derive(serde::Deserialize)]
pub(super) struct HookInput {
    pub cwd: PathBuf,
    #[serde(alias = "sessionId")]
    session_id: Option<String>,
    #[serde(alias = "notificationType")]
    notification_type: Option<String>,
    /// Why a session has ended.
    reason: Option<serde_json::Value>,
}

pub(super) struct HookCall {
    pub program: &'static Program,
    pub kind: EventKind,
    pub input: HookInput,
    pub env: EnvLookup,
}

impl HookCall {
    /// `has_replied` says whether the hook gives the agent text, which at a stop keeps the agent working.
    pub fn record_activity(&self, presence: &mut Presence, has_replied: bool) {
        let is_dialog = |kind: &String| ["permission", "elicitation"].iter().any(|it| kind.to_lowercase().contains(it));
        let activity = match self.kind {
            // `/clear` ends one session and starts the next.
            EventKind::SessionEnd if self.input.reason.as_ref().is_some_and(|reason| reason == "clear") => return,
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
    pub fn record_session(&self, presence: &mut Presence, is_under_run: bool) {
        // The id becomes an argument of a command.
        let is_plain = |id: &String| {
            id.starts_with(char::is_alphanumeric) && id.chars().all(|c| c.is_alphanumeric() || "-_".contains(c))
        };
        let session = self.input.session_id.clone().filter(is_plain);
        let is_start = self.kind == EventKind::SessionStart;
        if is_start || presence.session != session {
            presence.given.clear();
            presence.stops = None;
        }
        presence.program = self.program.name.to_owned();
        presence.session = session;
        presence.is_under_run = is_under_run;
        let pane = if self.program.hooks_know_their_pane { self.tmux_pane() } else { None };
        let address = |pane: &Option<ReportedPane>| pane.clone().map(|pane| (pane.id, pane.socket));
        if is_start || address(&pane) != address(&presence.pane) {
            presence.pane = pane;
        }
    }

    fn tmux_pane(&self) -> Option<ReportedPane> {
        let variable = |name| (self.env)(name)?.into_string().ok();
        // `TMUX` holds the socket's path and two numbers, separated by commas.
        let socket = variable("TMUX").and_then(|tmux| tmux.rsplitn(3, ',').nth(2).map(PathBuf::from));
        Some(ReportedPane { id: variable("TMUX_PANE")?, socket, at: Timestamp::now() })
    }
}

/// Returns whether a change affects the problems that the daemon reports, or how it wakes the agent.
pub(super) fn concerns_daemon(before: &Presence, after: &Presence) -> bool {
    let stuck_since = |it: &Presence| matches!(it.activity, Activity::Asking | Activity::Gone).then_some(it.since);
    stuck_since(before) != stuck_since(after)
        || before.ignored_work() != after.ignored_work()
        || before.session != after.session
        || before.program != after.program
}
