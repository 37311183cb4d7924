//! Wakes a role's agent with the configured wake command, its program's built-in method, or by typing in tmux.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use super::WakeReason;
use super::schedule::WakeReason::{Mail, Unsent, Urgent};
use super::schedule::WakeResult::{self, Done, Failed, Postponed};
use super::schedule::WakeUp;
use super::screen::PaneState;
use super::tmux::{self, Tmux};
use crate::agents::presence::{self, Activity, Presence};
use crate::programs::NativeWake;
use crate::project::run_record::is_served_by_run;
use crate::project::{Checkout, Role, WakeSettings};
use crate::queue::Swarm;
use crate::sys::child::run_with_timeout;
use crate::sys::terminal::{self, Foreground};

pub const COMMAND_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a prompt has to stay. Gemini CLI starts with one, and covers it with a dialog after about 0.25 s.
const PAUSE_BEFORE_TEXT: Duration = Duration::from_secs(1);
/// The pause between pasting text and pressing Enter. Without it, agents treat Enter as part of the paste.
const PAUSE_AFTER_TEXT: Duration = Duration::from_millis(150);
/// How many times to pause for pasted text to appear on screen, which is slow on a busy machine.
const MAX_PASTE_CHECKS: usize = 12;
const PAUSE_AFTER_KEY: Duration = Duration::from_millis(50);

pub struct WakeChannel {
    checkout: Checkout,
    role: Role,
    settings: WakeSettings,
    presence: Option<Presence>,
    tmux: Option<Tmux>,
}

impl WakeChannel {
    /// Returns the means to wake `role`, or `None` if there is none or `handoff-fs run` serves the role.
    pub fn of(swarm: &Swarm, role: &Role) -> Option<Self> {
        let checkout = &swarm.project.checkout;
        let settings = &swarm.project.settings.wake;
        let presence = Presence::of(checkout, &role.name);
        let tmux = Tmux::of(checkout);
        let can_wake =
            settings.command.is_some() || tmux.is_some() || presence.as_ref().is_some_and(Presence::is_reachable);
        if !can_wake || is_served_by_run(checkout, &role.name) {
            return None;
        }
        Some(Self { checkout: checkout.clone(), role: role.clone(), settings: settings.clone(), presence, tmux })
    }

    pub(super) fn wake(&self, wake_up: WakeUp, is_mounted: bool) -> WakeResult {
        let message = self::message(&self.settings, &self.role, wake_up.reason, is_mounted);
        if let Some((program, arguments)) = self.settings.command.as_deref().and_then(<[String]>::split_first) {
            let mut command = Command::new(program);
            command.args(arguments).env("HANDOFF_ROLE", self.role.name.as_str()).env("HANDOFF_MESSAGE", message);
            return self.run(&mut command);
        }
        let activity = self.presence.as_ref().map(|presence| presence.activity);
        // Skip the wake-up: a working agent's hook shows it urgent mail after its next tool call.
        if wake_up.reason == Urgent && activity == Some(Activity::Working) {
            return Done;
        }
        // Try the program's built-in wake-up first, unless this is a repeat, which means it already had no effect.
        let native = if wake_up.is_repeat { None } else { self.wake_natively(message) };
        let typed = match activity {
            _ if native == Some(Done) => return Done,
            Some(Activity::Asking) => return Postponed("its agent has a dialog open".to_owned()),
            Some(Activity::Gone) => return Postponed("its agent has exited".to_owned()),
            _ => self.find_pane().map(|found| found.and_then(|(tmux, pane)| self.type_into(&tmux, &pane, message))),
        };
        // Fall back to the program's built-in wake-up if the tmux pane is missing or unusable.
        let fallback = || native.clone().or_else(|| self.wake_natively(message));
        match typed {
            Some(Ok(result)) => result,
            Some(Err(_)) if fallback() == Some(Done) => Done,
            Some(Err(error)) => Failed(error.to_string()),
            None => fallback().unwrap_or_else(|| Failed("its tmux pane is gone".to_owned())),
        }
    }

    /// Wakes the agent with its program's built-in method. Returns `None` if the program has none.
    fn wake_natively(&self, message: &str) -> Option<WakeResult> {
        let presence = self.presence.as_ref()?;
        Some(match presence.native_wake()? {
            NativeWake::WatchedFile => match fs::write(presence::wake_file(&self.checkout, &self.role.name), message) {
                Ok(()) => Done,
                Err(error) => Failed(format!("the file that its agent watches cannot be written: {error}")),
            },
            NativeWake::CodexQueue => {
                let session = presence.session.as_deref()?;
                // Prefix a space to a message that starts with `-`, so that `codex` does not parse it as a flag.
                let message = if message.starts_with('-') { &format!(" {message}") } else { message };
                self.run(Command::new("codex").args(["queue", "--thread", session, "--message", message]))
            }
        })
    }

    /// Finds the role's tmux server and pane id, preferring the pane that a hook reported over `roles.tsv`.
    fn find_pane(&self) -> Option<Result<(Tmux, String), tmux::Error>> {
        let reported = self.presence.as_ref().and_then(|presence| presence.pane.as_ref());
        let by_name = |tmux: &Tmux| Ok((tmux.clone(), tmux.find(&tmux.panes()?, &self.role.tmux_session)?.id.clone()));
        let reported = reported.and_then(|pane| Tmux::reported(&self.checkout, pane));
        reported.map(Ok).or_else(|| self.tmux.as_ref().map(by_name))
    }

    /// Types `message` into the tmux pane and submits it, checking before each step that typing is safe.
    fn type_into(&self, tmux: &Tmux, pane: &str, message: &str) -> Result<WakeResult, tmux::Error> {
        let mut state = self.pane_state(tmux, pane)?;
        if state == PaneState::EmptyPrompt {
            sleep(PAUSE_BEFORE_TEXT);
            state = self.pane_state(tmux, pane)?;
        }
        if matches!(state, PaneState::EmptyPrompt | PaneState::BlankLine) {
            tmux.paste(pane, message)?;
            for _ in 0..MAX_PASTE_CHECKS {
                sleep(PAUSE_AFTER_TEXT);
                state = self.pane_state(tmux, pane)?;
                if state == PaneState::WakeUpTyped {
                    break;
                }
            }
        }
        let reason = match state {
            PaneState::WakeUpTyped => return self.submit(tmux, pane).map(|()| Done),
            // The pasted text never appeared. Fail, since postponing would paste it again every few seconds.
            PaneState::EmptyPrompt | PaneState::BlankLine => {
                return Ok(Failed("its text did not appear in the pane, so Enter was not sent".to_owned()));
            }
            PaneState::Dialog => "a dialog is open in its tmux pane",
            PaneState::PartialLine => "someone has begun a line in its tmux pane, or it shows no empty prompt",
            PaneState::NoPrompt => "the program in its tmux pane shows no prompt",
            PaneState::AgentNotFocused(reason) => reason,
        };
        Ok(Postponed(reason.to_owned()))
    }

    fn pane_state(&self, tmux: &Tmux, id: &str) -> Result<PaneState, tmux::Error> {
        let pane = tmux.pane(id)?;
        // Never type in tmux's copy mode, where keys are commands and some of them block.
        if pane.is_in_copy_mode {
            return Ok(PaneState::AgentNotFocused("its tmux pane is in copy mode"));
        }
        // List every wake-up text, to recognize one that an earlier wake-up left on the input line.
        let both_wordings = |reason| [true, false].map(|mounted| message(&self.settings, &self.role, reason, mounted));
        let messages = [Mail, Unsent, Urgent].map(both_wordings);
        let foreground = pane.pid.map(|pid| terminal::foreground(pid, &pane.command));
        Ok(match foreground {
            Some(Foreground::Shell) => {
                PaneState::AgentNotFocused("its tmux pane is at a shell's prompt; start the agent there")
            }
            Some(Foreground::BusyCommand) => {
                PaneState::AgentNotFocused("a shell in its tmux pane is running a command that reads nothing")
            }
            _ => match tmux.screen(id)?.state(messages.as_flattened(), &self.settings.hold_if) {
                // Keys that are typed before a program reads stay in the terminal, and would answer its first question.
                PaneState::BlankLine if foreground != Some(Foreground::Reader) => PaneState::NoPrompt,
                state => state,
            },
        })
    }

    fn submit(&self, tmux: &Tmux, pane: &str) -> Result<(), tmux::Error> {
        let Some(keys) = &self.settings.keys else { return tmux.press_enter(pane) };
        for (index, key) in keys.iter().enumerate() {
            // Stop if a dialog or a shell has taken over the pane since the previous key, which may have submitted.
            if index > 0 && matches!(self.pane_state(tmux, pane)?, PaneState::Dialog | PaneState::AgentNotFocused(_)) {
                break;
            }
            tmux.press(pane, key)?;
            sleep(PAUSE_AFTER_KEY);
        }
        Ok(())
    }

    fn run(&self, command: &mut Command) -> WakeResult {
        let ran = run_with_timeout(command.current_dir(&self.checkout.root), COMMAND_TIMEOUT);
        ran.map_or_else(|error| Failed(error.to_string()), |_| Done)
    }
}

/// Returns the wake-up text, which never includes mail content. It names virtual files only if `is_mounted`.
pub fn message<'a>(settings: &'a WakeSettings, role: &Role, reason: WakeReason, is_mounted: bool) -> &'a str {
    let has_script = || role.worktree.join("swarmforge/scripts/ready_for_next.sh").exists();
    match (reason, &settings.message) {
        (Unsent, _) if is_mounted => "You have an UNSENT handoff. To see why, run: cat .swarmforge/handoffs/status",
        (Unsent, _) => "You have an UNSENT handoff. To see why, run: handoff-fs status",
        (Urgent, _) if is_mounted => "You have urgent handoff mail. Run: cat .swarmforge/handoffs/inbox/urgent",
        (Urgent, _) => "You have urgent handoff mail. Run: handoff-fs next --urgent",
        (Mail, Some(message)) => message,
        (Mail, None) if has_script() => "You have new handoff mail. If idle, run ready_for_next.sh.",
        (Mail, None) if !is_mounted => "You have new handoff mail. If idle, run: handoff-fs next",
        (Mail, None) => "You have new handoff mail. If idle, run: cat .swarmforge/handoffs/inbox/next",
    }
}
