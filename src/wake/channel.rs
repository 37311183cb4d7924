//! How a role is woken: by tmux, or by the project's own command. No text of a handoff is ever used.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use super::schedule::{Outcome, Reason};
use super::tmux::Tmux;
use crate::project::{Role, WakeSettings};
use crate::queue::Swarm;
use crate::sys::child::output_within;

pub const COMMAND_TIME_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone)]
enum Means {
    Tmux(Tmux),
    Command { program: String, arguments: Vec<String>, dir: PathBuf },
}

#[derive(Clone)]
pub(super) struct Channel {
    means: Means,
    settings: WakeSettings,
}

impl Channel {
    /// `None` if nobody is to be woken, or not by us.
    pub fn of(swarm: &Swarm) -> Option<Self> {
        let project = &swarm.project;
        let settings = swarm.policy.wakes.then(|| project.settings.wake.clone())?;
        let means = match settings.command.as_deref().and_then(<[String]>::split_first) {
            Some((program, arguments)) => Means::Command {
                program: program.clone(),
                arguments: arguments.to_vec(),
                dir: project.checkout.root.clone(),
            },
            None => Means::Tmux(Tmux::of(&project.checkout)?),
        };
        Some(Self { means, settings })
    }

    pub fn wake(&self, role: &Role, reason: Reason, is_mounted: bool) -> Outcome {
        let message = self.message(role, reason, is_mounted);
        let woken = match &self.means {
            Means::Tmux(tmux) => {
                tmux.type_into(&role.tmux_session, message, &self.settings.keys).map_err(|error| error.to_string())
            }
            Means::Command { program, arguments, dir } => {
                let mut command = Command::new(program);
                command
                    .args(arguments)
                    .current_dir(dir)
                    .env("HANDOFF_ROLE", role.name.as_str())
                    .env("HANDOFF_MESSAGE", message);
                output_within(&mut command, COMMAND_TIME_LIMIT)
                    .map(|_| Outcome::Done)
                    .map_err(|error| error.to_string())
            }
        };
        woken.unwrap_or_else(Outcome::Failed)
    }

    /// Without a mount there is no `inbox/next` or `status` file to point to.
    fn message(&self, role: &Role, reason: Reason, is_mounted: bool) -> &str {
        let has_script = || role.worktree.join("swarmforge/scripts/ready_for_next.sh").exists();
        match (reason, &self.settings.message) {
            (Reason::Unsent, _) if is_mounted => {
                "You have an UNSENT handoff. To see why, run: cat .swarmforge/handoffs/status"
            }
            (Reason::Unsent, _) => "You have an UNSENT handoff. To see why, run: handoff-fs status",
            (Reason::Urgent, _) if is_mounted => {
                "You have urgent handoff mail. Run: cat .swarmforge/handoffs/inbox/urgent"
            }
            (Reason::Urgent, _) => "You have urgent handoff mail. Run: handoff-fs next --urgent",
            (Reason::Mail, Some(message)) => message,
            (Reason::Mail, None) if has_script() => "You have new handoff mail. If idle, run ready_for_next.sh.",
            (Reason::Mail, None) if !is_mounted => "You have new handoff mail. If idle, run: handoff-fs next",
            (Reason::Mail, None) => "You have new handoff mail. If idle, run: cat .swarmforge/handoffs/inbox/next",
        }
    }
}
