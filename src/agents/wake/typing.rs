//! Typing a wake-up, with a look at the pane before each step. Where in doubt, nothing is typed.

use std::thread::sleep;
use std::time::Duration;

use super::schedule::Outcome;
use super::screen::Sight;
use super::tmux::{Error, Pane, Tmux};
use crate::project::WakeSettings;
use crate::sys::terminal::{self, Foreground};

/// Agents take text that comes together with Enter for a paste, and do not submit it.
const PAUSE_AFTER_TEXT: Duration = Duration::from_millis(150);
/// A busy machine may take this many pauses to draw the text.
const MAX_LOOKS: usize = 12;
const PAUSE_AFTER_KEY: Duration = Duration::from_millis(50);

pub(super) struct Typist<'a> {
    pub tmux: &'a Tmux,
    pub pane: &'a str,
    pub settings: &'a WakeSettings,
    /// Every text that an earlier wake-up may have left on the line.
    pub wake_ups: &'a [&'a str],
}

impl Typist<'_> {
    pub fn wake(&self, text: &str) -> Result<Outcome, Error> {
        match self.look()? {
            Ok(Sight::WakeUp) => return self.submit(),
            Ok(_) => self.tmux.paste(self.pane, text)?,
            Err(danger) => return Ok(Outcome::Held(danger.to_owned())),
        }
        let mut outcome = Outcome::Done;
        for _ in 0..MAX_LOOKS {
            sleep(PAUSE_AFTER_TEXT);
            outcome = match self.look()? {
                Ok(Sight::WakeUp) => return self.submit(),
                // Holding this would paste the text again every few seconds.
                Ok(_) => Outcome::Failed("its text did not appear in the pane, so Enter was not sent".to_owned()),
                Err(danger) => Outcome::Held(danger.to_owned()),
            };
        }
        Ok(outcome)
    }

    /// What is on the input line, or why no key may be sent.
    fn look(&self) -> Result<Result<Sight, &'static str>, Error> {
        let pane = self.tmux.pane(self.pane)?;
        if let Some(danger) = danger_in(&pane) {
            return Ok(Err(danger));
        }
        Ok(match self.tmux.screen(self.pane)?.sight(self.wake_ups, &self.settings.hold_if) {
            Sight::Dialog => Err("a dialog is open in its tmux pane"),
            Sight::BegunLine => Err("someone has begun a line in its tmux pane, or it shows no empty prompt"),
            Sight::NoPrompt => Err("the program in its tmux pane shows no prompt"),
            safe @ (Sight::EmptyLine | Sight::WakeUp) => Ok(safe),
        })
    }

    fn submit(&self) -> Result<Outcome, Error> {
        let Some(keys) = &self.settings.keys else { return self.tmux.press_enter(self.pane).map(|()| Outcome::Done) };
        for (key, number) in keys.iter().zip(0..) {
            // An earlier key may have submitted the text, and a dialog may have opened since.
            let is_safe = || {
                Ok::<_, Error>(
                    danger_in(&self.tmux.pane(self.pane)?).is_none()
                        && self.tmux.screen(self.pane)?.sight(self.wake_ups, &self.settings.hold_if) != Sight::Dialog,
                )
            };
            if number > 0 && !is_safe()? {
                break;
            }
            self.tmux.press(self.pane, key)?;
            sleep(PAUSE_AFTER_KEY);
        }
        Ok(Outcome::Done)
    }
}

fn danger_in(pane: &Pane) -> Option<&'static str> {
    // In copy mode keys are commands, and some of them block.
    if pane.is_in_mode {
        return Some("its tmux pane is in copy mode");
    }
    match terminal::foreground(pane.pid?, &pane.command) {
        Foreground::Shell => Some("its tmux pane is at a shell's prompt; start the agent there"),
        Foreground::BusyCommand => Some("a shell in its tmux pane is running a command that reads nothing"),
        Foreground::Program => None,
    }
}
