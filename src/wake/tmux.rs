//! Typing into an agent's tmux pane.

use std::path::PathBuf;
use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use super::schedule::Outcome;
use crate::handoff::text::{BYTE_ORDER_MARK, printable_path, quoted};
use crate::project::Checkout;
use crate::sys::child::{self, output_within};

const TIME_LIMIT: Duration = Duration::from_secs(3);
/// Agents take text that comes together with Enter for a paste, and do not submit it.
const PAUSE_AFTER_TEXT: Duration = Duration::from_millis(150);
const PAUSE_AFTER_KEY: Duration = Duration::from_millis(50);
/// Comes before each directory in a listing of panes. No path that the kernel gives has two slashes in a row.
const BEFORE_DIR: &str = " //:";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Run(#[from] child::Error),
    #[error("tmux has no session {}", quoted(.0))]
    NoSession(String),
    #[error("the program in tmux session {} has ended", quoted(.0))]
    Ended(String),
    #[error(
        "tmux session {} works in another project, {}; give this role its own session in column 4 of \
         .swarmforge/roles.tsv",
        quoted(session),
        printable_path(project)
    )]
    OtherProject { session: String, project: PathBuf },
}

#[derive(Clone)]
pub struct Tmux {
    socket: PathBuf,
    checkout: Checkout,
}

/// The pane that has the keyboard in a session.
pub struct Pane {
    session: String,
    id: String,
    is_in_mode: bool,
    is_dead: bool,
    /// Where its session was started, and where its program is now.
    dirs: Vec<PathBuf>,
}

impl Tmux {
    /// The server that `.swarmforge/tmux-socket` names.
    pub fn of(checkout: &Checkout) -> Option<Self> {
        let text = checkout.tmux_socket()?;
        let socket = text.trim_start_matches(BYTE_ORDER_MARK).trim();
        (!socket.is_empty()).then(|| Self { socket: checkout.root.join(socket), checkout: checkout.clone() })
    }

    fn run(&self, arguments: &[&str]) -> Result<String, child::Error> {
        output_within(Command::new("tmux").arg("-u").arg("-S").arg(&self.socket).args(arguments), TIME_LIMIT)
    }

    pub fn panes(&self) -> Result<Vec<Pane>, Error> {
        let format = "#{window_active}#{pane_active} #{pane_id} #{pane_in_mode} #{pane_dead} #{session_name}";
        let format = [format, "#{session_path}", "#{pane_current_path}"].join(BEFORE_DIR);
        let listing = self.run(&["list-panes", "-a", "-F", &format])?;
        let pane = |line: &str| {
            let mut parts = line.split(BEFORE_DIR);
            match parts.next()?.splitn(5, ' ').collect::<Vec<_>>().as_slice() {
                &["11", id, in_mode, dead, session] => Some(Pane {
                    session: session.to_owned(),
                    id: id.to_owned(),
                    is_in_mode: in_mode != "0",
                    is_dead: dead == "1",
                    dirs: parts.map(PathBuf::from).filter(|dir| dir.is_absolute()).collect(),
                }),
                _ => None,
            }
        };
        Ok(listing.lines().filter_map(pane).collect())
    }

    /// Sessions are matched here, since tmux would match a prefix or read the name as a pattern.
    pub fn find<'a>(&self, panes: &'a [Pane], session: &str) -> Result<&'a Pane, Error> {
        let named = |name: &str| panes.iter().find(|pane| pane.session == name);
        // tmux itself replaces these two when it makes a session.
        match named(session).or_else(|| named(&session.replace(['.', ':'], "_"))) {
            Some(pane) if pane.is_dead => Err(Error::Ended(session.to_owned())),
            // Projects that share a server have the same session names, so only the directory tells them apart.
            Some(pane) => match pane.dirs.iter().find_map(|dir| self.checkout.other_project_at(dir)) {
                Some(project) => Err(Error::OtherProject { session: session.to_owned(), project }),
                None => Ok(pane),
            },
            None => Err(Error::NoSession(session.to_owned())),
        }
    }

    pub(super) fn type_into(&self, session: &str, text: &str, keys: &[String]) -> Result<Outcome, Error> {
        let steps = keys.iter().map(|key| (key.as_str(), None, PAUSE_AFTER_KEY));
        for (input, flag, pause) in [(text, Some("-l"), PAUSE_AFTER_TEXT)].into_iter().chain(steps) {
            // Before each step: in copy mode, keys are commands, and some of them block.
            let panes = self.panes()?;
            let pane = self.find(&panes, session)?;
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
