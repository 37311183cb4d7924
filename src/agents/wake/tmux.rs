//! Asking a tmux server about its panes, and sending text to one.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rustix::process::Pid;

use super::screen::Screen;
use crate::agents::presence::ReportedPane;
use crate::project::Checkout;
use crate::sys::child::{self, run_with_timeout};
use crate::sys::text::{BYTE_ORDER_MARK, printable_path, quoted};

const TIME_LIMIT: Duration = Duration::from_secs(3);
/// Comes between the fields of a listing. No path that the kernel gives has two slashes in a row.
const BETWEEN: &str = " //:";
const PANE_FIELDS: [&str; 11] = [
    "pane_id",
    "pane_in_mode",
    "pane_dead",
    "pane_pid",
    "start_time",
    "window_index",
    "pane_current_command",
    "window_name",
    "session_name",
    "session_path",
    "pane_current_path",
];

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

pub struct Pane {
    /// A `%` and a number, which is higher for a younger pane.
    pub id: String,
    pub is_in_mode: bool,
    is_dead: bool,
    /// The process that it was started with.
    pub pid: Option<Pid>,
    /// The name of the process in front.
    pub command: String,
    /// In seconds since 1970.
    server_start: i64,
    session: String,
    /// Its window's number and name.
    window: [String; 2],
    /// Where its session was started, and where its program is now.
    dirs: Vec<PathBuf>,
}

impl Pane {
    fn parse(line: &str) -> Option<Self> {
        let fields: [&str; PANE_FIELDS.len()] = line.split(BETWEEN).collect::<Vec<_>>().try_into().ok()?;
        let [id, in_mode, dead, pid, start, window_index, command, window_name, session, dirs @ ..] = fields;
        Some(Self {
            id: id.to_owned(),
            is_in_mode: in_mode != "0",
            is_dead: dead == "1",
            pid: pid.parse().ok().and_then(|pid: i32| Pid::from_raw(pid.max(0))),
            command: command.to_owned(),
            server_start: start.parse().unwrap_or(0),
            session: session.to_owned(),
            window: [window_index, window_name].map(str::to_owned),
            dirs: dirs.into_iter().map(PathBuf::from).filter(|dir| dir.is_absolute()).collect(),
        })
    }

    fn number(&self) -> Option<u64> {
        self.id.strip_prefix('%')?.parse().ok()
    }
}

impl Tmux {
    /// The server that `.swarmforge/tmux-socket` names.
    pub fn of(checkout: &Checkout) -> Option<Self> {
        let text = checkout.tmux_socket()?;
        let socket = text.trim_start_matches(BYTE_ORDER_MARK).trim();
        (!socket.is_empty()).then(|| Self { socket: checkout.root.join(socket), checkout: checkout.clone() })
    }

    fn run(&self, arguments: &[&str]) -> Result<String, child::Error> {
        run_with_timeout(Command::new("tmux").arg("-u").arg("-S").arg(&self.socket).args(arguments), TIME_LIMIT)
    }

    pub fn panes(&self) -> Result<Vec<Pane>, Error> {
        let format = PANE_FIELDS.map(|field| format!("#{{{field}}}")).join(BETWEEN);
        Ok(self.run(&["list-panes", "-a", "-F", &format])?.lines().filter_map(Pane::parse).collect())
    }

    pub fn pane(&self, id: &str) -> Result<Pane, Error> {
        self.panes()?.into_iter().find(|pane| pane.id == id && !pane.is_dead).ok_or_else(|| Error::Ended(id.to_owned()))
    }

    /// The server and the id of the pane that a hook has reported, if that is still there.
    pub fn reported(checkout: &Checkout, reported: &ReportedPane) -> Option<(Self, String)> {
        let own_server = reported.socket.clone().map(|socket| Self { socket, checkout: checkout.clone() });
        let tmux = own_server.or_else(|| Self::of(checkout))?;
        let pane = tmux.pane(&reported.id).ok().filter(|pane| pane.server_start <= reported.at.as_second())?;
        Some((tmux, pane.id))
    }

    /// The oldest pane of `target`, which is a session, `session:window` or a pane's id.
    ///
    /// Names are matched here, since tmux would match a prefix or read the name as a pattern.
    pub fn find<'a>(&self, panes: &'a [Pane], target: &str) -> Result<&'a Pane, Error> {
        let oldest = |is_meant: &dyn Fn(&Pane) -> bool| {
            panes.iter().filter(|pane| is_meant(pane)).min_by_key(|pane| pane.number())
        };
        // tmux itself replaces these two when it makes a session.
        let is_in =
            |pane: &Pane, session: &str| pane.session == session || pane.session == session.replace(['.', ':'], "_");
        let in_window = |(session, window): (&str, &str)| {
            oldest(&|pane| is_in(pane, session) && pane.window.iter().any(|it| it == window))
        };
        let found = oldest(&|pane| pane.session == target || pane.id == target)
            .or_else(|| oldest(&|pane| is_in(pane, target)))
            .or_else(|| target.split_once(':').and_then(in_window));
        match found {
            Some(pane) if pane.is_dead => Err(Error::Ended(target.to_owned())),
            // Projects that share a server have the same session names, so only the directory tells them apart.
            Some(pane) => match pane.dirs.iter().find_map(|dir| self.checkout.other_project_at(dir)) {
                Some(project) => Err(Error::OtherProject { session: target.to_owned(), project }),
                None => Ok(pane),
            },
            None => Err(Error::NoSession(target.to_owned())),
        }
    }

    /// The cursor and the text come from one command, so they are of one moment.
    pub(super) fn screen(&self, pane: &str) -> Result<Screen, Error> {
        let format = "#{cursor_x} #{cursor_y} #{alternate_on} #{pane_title}";
        let printed =
            self.run(&["display-message", "-p", "-t", pane, format, ";", "capture-pane", "-p", "-e", "-t", pane])?;
        let parse = || {
            let (head, text) = printed.split_once('\n')?;
            let [column, row, alternate, title] = head.splitn(4, ' ').collect::<Vec<_>>().try_into().ok()?;
            Some(Screen::new(text, (column.parse().ok()?, row.parse().ok()?), alternate == "1", title))
        };
        parse().ok_or_else(|| Error::Ended(pane.to_owned()))
    }

    /// It is a bracketed paste if the program has asked for those.
    pub(super) fn paste(&self, pane: &str, text: &str) -> Result<(), Error> {
        self.through_buffer(pane, text, "-dp")
    }

    /// tmux pastes a line break as a carriage return. A key would be encoded otherwise under extended keys, be refused
    /// while a read-only client is attached, and go to every synchronized pane.
    pub(super) fn press_enter(&self, pane: &str) -> Result<(), Error> {
        self.through_buffer(pane, "\n", "-d")
    }

    pub(super) fn press(&self, pane: &str, key: &str) -> Result<(), Error> {
        Ok(self.run(&["send-keys", "-t", pane, "--", &as_argument(key)]).map(drop)?)
    }

    fn through_buffer(&self, pane: &str, text: &str, flags: &str) -> Result<(), Error> {
        let buffer = format!("handoff-fs-{}-{pane}", std::process::id());
        let text = as_argument(text);
        let (set, paste) =
            (["set-buffer", "-b", &buffer, "--", &text], ["paste-buffer", flags, "-b", &buffer, "-t", pane]);
        Ok(self.run(&[&set[..], &[";"], &paste].concat()).map(drop)?)
    }
}

/// tmux takes a final `;` for the end of a command.
fn as_argument(text: &str) -> String {
    text.strip_suffix(';').map_or(text.to_owned(), |start| format!("{start}\\;"))
}
