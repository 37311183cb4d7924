//! Typing into an agent's tmux pane.

use std::path::PathBuf;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use super::schedule::Outcome;
use crate::handoff::text::{BYTE_ORDER_MARK, quoted};
use crate::project::Checkout;
use crate::project::child::output_within;

const TIME_LIMIT: Duration = Duration::from_secs(3);
/// Agents take text that comes together with Enter for a paste, and do not submit it.
const PAUSE_AFTER_TEXT: Duration = Duration::from_millis(150);
const PAUSE_AFTER_KEY: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Tmux {
    socket: PathBuf,
}

/// The pane that has the keyboard in a session.
pub struct Pane {
    session: String,
    id: String,
    is_in_mode: bool,
    is_dead: bool,
}

impl Tmux {
    /// The server that `.swarmforge/tmux-socket` names.
    pub fn of(checkout: &Checkout) -> Option<Self> {
        let text = std::fs::read_to_string(checkout.tmux_socket_file()).ok()?;
        let socket = text.trim_start_matches(BYTE_ORDER_MARK).trim();
        (!socket.is_empty()).then(|| Self { socket: checkout.root.join(socket) })
    }

    fn run(&self, arguments: &[&str]) -> Result<String, String> {
        output_within(Command::new("tmux").arg("-u").arg("-S").arg(&self.socket).args(arguments), TIME_LIMIT)
    }

    pub fn panes(&self) -> Result<Vec<Pane>, String> {
        let format = "#{window_active}#{pane_active} #{pane_id} #{pane_in_mode} #{pane_dead} #{session_name}";
        let listing = self.run(&["list-panes", "-a", "-F", format])?;
        let pane = |line: &str| match line.splitn(5, ' ').collect::<Vec<_>>().as_slice() {
            &["11", id, in_mode, dead, session] => Some(Pane {
                session: session.to_owned(),
                id: id.to_owned(),
                is_in_mode: in_mode != "0",
                is_dead: dead == "1",
            }),
            _ => None,
        };
        Ok(listing.lines().filter_map(pane).collect())
    }

    /// Sessions are matched here, since tmux would match a prefix or read the name as a pattern.
    pub fn find<'a>(panes: &'a [Pane], session: &str) -> Result<&'a Pane, String> {
        let named = |name: &str| panes.iter().find(|pane| pane.session == name);
        // tmux itself replaces these two when it makes a session.
        match named(session).or_else(|| named(&session.replace(['.', ':'], "_"))) {
            Some(pane) if pane.is_dead => Err(format!("the program in tmux session {} has ended", quoted(session))),
            Some(pane) => Ok(pane),
            None => Err(format!("tmux has no session {}", quoted(session))),
        }
    }

    pub(super) fn type_into(&self, session: &str, text: &str, keys: &[String]) -> Result<Outcome, String> {
        let steps = keys.iter().map(|key| (key.as_str(), None, PAUSE_AFTER_KEY));
        for (input, flag, pause) in [(text, Some("-l"), PAUSE_AFTER_TEXT)].into_iter().chain(steps) {
            // Before each step: in copy mode, keys are commands, and some of them block.
            let panes = self.panes()?;
            let pane = Self::find(&panes, session)?;
            if pane.is_in_mode {
                return Ok(Outcome::PaneInUse);
            }
            // tmux takes a final `;` for the end of a command.
            let input = input.strip_suffix(';').map_or(input.to_owned(), |start| format!("{start}\\;"));
            let arguments: Vec<&str> =
                ["send-keys", "-t", &pane.id].into_iter().chain(flag).chain(["--", &input]).collect();
            self.run(&arguments)?;
            sleep(pause);
        }
        Ok(Outcome::Done)
    }
}
