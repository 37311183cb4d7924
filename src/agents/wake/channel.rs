//! How a role is woken: by the project's own command, in its program's own way, or by typing, in that order.

use std::fs;
use std::process::Command;
use std::time::Duration;

use super::Reason;
use super::schedule::{Call, Outcome};
use super::tmux::{self, Tmux};
use super::typing::Typist;
use crate::agents::presence::is_served;
use crate::agents::presence::{self, Activity, Presence};
use crate::agents::programs::NativeWake;
use crate::project::{Checkout, Role, WakeSettings};
use crate::queue::Swarm;
use crate::sys::child::run_with_timeout;

pub const COMMAND_TIME_LIMIT: Duration = Duration::from_secs(10);

pub struct Channel {
    checkout: Checkout,
    role: Role,
    settings: WakeSettings,
    presence: Option<Presence>,
    tmux: Option<Tmux>,
}

impl Channel {
    /// `None` if the role cannot be woken, or needs no waking.
    pub fn of(swarm: &Swarm, role: &Role) -> Option<Self> {
        let (checkout, settings) = (&swarm.project.checkout, &swarm.project.settings.wake);
        let (presence, tmux) = (Presence::of(checkout, &role.name), Tmux::of(checkout));
        let has_hooks_way = presence.as_ref().is_some_and(Presence::tells_a_way);
        let has_means = settings.command.is_some() || tmux.is_some() || has_hooks_way;
        (has_means && !is_served(checkout, &role.name)).then(|| Self {
            checkout: checkout.clone(),
            role: role.clone(),
            settings: settings.clone(),
            presence,
            tmux,
        })
    }

    pub(super) fn wake(&self, call: Call, is_mounted: bool) -> Outcome {
        let message = message(&self.settings, &self.role, call.reason, is_mounted);
        if let Some((program, arguments)) = self.settings.command.as_deref().and_then(<[String]>::split_first) {
            let mut command = Command::new(program);
            command.args(arguments).env("HANDOFF_ROLE", self.role.name.as_str()).env("HANDOFF_MESSAGE", message);
            return self.run(&mut command);
        }
        let activity = self.presence.as_ref().map(|presence| presence.activity);
        // Its hook gives it urgent mail after its next tool call.
        if call.reason == Reason::Urgent && activity == Some(Activity::Working) {
            return Outcome::Done;
        }
        let by_own_way = || self.presence.as_ref().and_then(|presence| self.wake_in_own_way(presence, message));
        let first_try = (!call.is_repeat).then(by_own_way).flatten();
        if first_try == Some(Outcome::Done) {
            return Outcome::Done;
        }
        let typed = match activity {
            Some(Activity::Asking) => Ok(Some(Outcome::Held("its agent has a dialog open".to_owned()))),
            Some(Activity::Gone) => Ok(Some(Outcome::Held("its agent has exited".to_owned()))),
            _ => self.type_in(message),
        };
        // Where there is no pane, its own way is all that is left.
        let otherwise = || first_try.clone().or_else(by_own_way);
        match typed {
            Ok(Some(outcome)) => outcome,
            Ok(None) => otherwise().unwrap_or_else(|| Outcome::Failed("its tmux pane is gone".to_owned())),
            Err(error) => {
                otherwise().filter(|it| *it == Outcome::Done).unwrap_or_else(|| Outcome::Failed(error.to_string()))
            }
        }
    }

    fn wake_in_own_way(&self, presence: &Presence, message: &str) -> Option<Outcome> {
        Some(match presence.native_wake()? {
            NativeWake::WatchedFile => match fs::write(presence::wake_file(&self.checkout, &self.role.name), message) {
                Ok(()) => Outcome::Done,
                Err(error) => Outcome::Failed(format!("the file that its agent watches cannot be written: {error}")),
            },
            NativeWake::CodexQueue => {
                // A message of the project's own might be taken for a flag.
                let message = if message.starts_with('-') { format!(" {message}") } else { message.to_owned() };
                self.run(Command::new("codex").args([
                    "queue",
                    "--thread",
                    presence.session.as_deref()?,
                    "--message",
                    &message,
                ]))
            }
        })
    }

    /// `None` if there is no pane.
    fn type_in(&self, message: &str) -> Result<Option<Outcome>, tmux::Error> {
        let reported =
            self.presence.as_ref().and_then(|presence| Tmux::reported(&self.checkout, presence.pane.as_ref()?));
        let (tmux, pane) = match (reported, &self.tmux) {
            (Some(reported), _) => reported,
            (None, Some(tmux)) => (tmux.clone(), tmux.find(&tmux.panes()?, &self.role.tmux_session)?.id.clone()),
            (None, None) => return Ok(None),
        };
        let wake_ups = all_messages(&self.settings, &self.role);
        Typist { tmux: &tmux, pane: &pane, settings: &self.settings, wake_ups: &wake_ups }.wake(message).map(Some)
    }

    fn run(&self, command: &mut Command) -> Outcome {
        let ran = run_with_timeout(command.current_dir(&self.checkout.root), COMMAND_TIME_LIMIT);
        ran.map_or_else(|error| Outcome::Failed(error.to_string()), |_| Outcome::Done)
    }
}

/// Without a mount there is no `inbox/next` or `status` file to point to.
pub fn message<'a>(settings: &'a WakeSettings, role: &Role, reason: Reason, is_mounted: bool) -> &'a str {
    let has_script = || role.worktree.join("swarmforge/scripts/ready_for_next.sh").exists();
    match (reason, &settings.message) {
        (Reason::Unsent, _) if is_mounted => {
            "You have an UNSENT handoff. To see why, run: cat .swarmforge/handoffs/status"
        }
        (Reason::Unsent, _) => "You have an UNSENT handoff. To see why, run: handoff-fs status",
        (Reason::Urgent, _) if is_mounted => "You have urgent handoff mail. Run: cat .swarmforge/handoffs/inbox/urgent",
        (Reason::Urgent, _) => "You have urgent handoff mail. Run: handoff-fs next --urgent",
        (Reason::Mail, Some(message)) => message,
        (Reason::Mail, None) if has_script() => "You have new handoff mail. If idle, run ready_for_next.sh.",
        (Reason::Mail, None) if !is_mounted => "You have new handoff mail. If idle, run: handoff-fs next",
        (Reason::Mail, None) => "You have new handoff mail. If idle, run: cat .swarmforge/handoffs/inbox/next",
    }
}

fn all_messages<'a>(settings: &'a WakeSettings, role: &Role) -> Vec<&'a str> {
    let reasons = [Reason::Mail, Reason::Unsent, Reason::Urgent].into_iter();
    reasons.flat_map(|reason| [true, false].map(|is_mounted| message(settings, role, reason, is_mounted))).collect()
}
