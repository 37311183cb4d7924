//! Lists the panes of a tmux server, reads their screens, and sends text to them.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rustix::process::Pid;

use super::screen::Screen;
use crate::agents::presence::ReportedPane;
use crate::project::Checkout;
use crate::sys::child::{self, run_with_timeout};
use crate::sys::text::{printable_path, quoted, without_bom};

const TMUX_TIMEOUT: Duration = Duration::from_secs(3);
/// Separates fields in `tmux list-panes` output. No path from the kernel contains its two slashes.
const SEPARATOR: &str = " //:";
const PANE_FIELDS: &str = "pane_id pane_in_mode pane_dead pane_pid start_time window_index pane_current_command \
                           window_name session_name session_path pane_current_path";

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
    /// The tmux pane id, such as `%3`. Newer panes have higher numbers.
    pub id: String,
    pub is_in_copy_mode: bool,
    is_dead: bool,
    /// The id of the pane's first process, usually a shell.
    pub pid: Option<Pid>,
    /// The name of the foreground process.
    pub command: String,
    /// When the tmux server started, in seconds since 1970.
    server_start: i64,
    session: String,
    /// The number and the name of the pane's window.
    window: [String; 2],
    /// The directory in which the session started, and the current directory of the pane's program.
    dirs: Vec<PathBuf>,
}

impl Pane {
    fn parse(line: &str) -> Option<Self> {
        let fields: [&str; 11] = line.split(SEPARATOR).collect::<Vec<_>>().try_into().ok()?;
        let [id, in_mode, dead, pid, start, window_index, command, window_name, session, dirs @ ..] = fields;
        Some(Self {
            id: id.to_owned(),
            is_in_copy_mode: in_mode != "0",
            is_dead: dead == "1",
            pid: pid.parse().ok().and_then(|pid: i32| Pid::from_raw(pid.max(0))),
            command: command.to_owned(),
            server_start: start.parse().unwrap_or(0),
            session: session.to_owned(),
            window: [window_index, window_name].map(str::to_owned),
            dirs: dirs.into_iter().map(PathBuf::from).filter(|dir| dir.is_absolute()).collect(),
        })
    }
}

impl Tmux {
    /// Returns the tmux server whose socket path is in `.swarmforge/tmux-socket`, if any.
    pub fn of(checkout: &Checkout) -> Option<Self> {
        let text = checkout.tmux_socket()?;
        let socket = without_bom(&text).trim();
        (!socket.is_empty()).then(|| Self { socket: checkout.root.join(socket), checkout: checkout.clone() })
    }

    fn run(&self, arguments: &[&str]) -> Result<String, child::Error> {
        run_with_timeout(Command::new("tmux").arg("-u").arg("-S").arg(&self.socket).args(arguments), TMUX_TIMEOUT)
    }

    pub fn panes(&self) -> Result<Vec<Pane>, Error> {
        let format = Vec::from_iter(PANE_FIELDS.split(' ').map(|field| format!("#{{{field}}}"))).join(SEPARATOR);
        Ok(self.run(&["list-panes", "-a", "-F", &format])?.lines().filter_map(Pane::parse).collect())
    }

    pub fn pane(&self, id: &str) -> Result<Pane, Error> {
        self.panes()?.into_iter().find(|pane| pane.id == id && !pane.is_dead).ok_or_else(|| Error::Ended(id.to_owned()))
    }

    /// Returns the server and the id of the pane that a hook reported, if the pane still exists.
    pub fn reported(checkout: &Checkout, reported: &ReportedPane) -> Option<(Self, String)> {
        let own_server = reported.socket.clone().map(|socket| Self { socket, checkout: checkout.clone() });
        let tmux = own_server.or_else(|| Self::of(checkout))?;
        let pane = tmux.pane(&reported.id).ok().filter(|pane| pane.server_start <= reported.at.as_second())?;
        Some((tmux, pane.id))
    }

    /// Returns the oldest pane of `target`, which is a session, `session:window` or a pane's id.
    ///
    /// Names are matched here, since tmux would match a prefix or read the name as a pattern.
    pub fn find<'a>(&self, panes: &'a [Pane], target: &str) -> Result<&'a Pane, Error> {
        let number = |pane: &&Pane| pane.id.strip_prefix('%')?.parse::<u64>().ok();
        let oldest = |is_meant: &dyn Fn(&Pane) -> bool| panes.iter().filter(|pane| is_meant(pane)).min_by_key(number);
        // Also match the session name with `.` and `:` replaced by `_`, as tmux does when it creates a session.
        let is_in =
            |pane: &Pane, session: &str| pane.session == session || pane.session == session.replace(['.', ':'], "_");
        let found = oldest(&|pane| pane.session == target || pane.id == target);
        let found = found.or_else(|| oldest(&|pane| is_in(pane, target))).or_else(|| {
            let (session, window) = target.split_once(':')?;
            oldest(&|pane| is_in(pane, session) && pane.window.iter().any(|name| name == window))
        });
        let pane = found.ok_or_else(|| Error::NoSession(target.to_owned()))?;
        if pane.is_dead {
            return Err(Error::Ended(target.to_owned()));
        }
        // Reject a pane whose directory is in another project: projects on one server may share session names.
        match pane.dirs.iter().find_map(|dir| self.checkout.other_project_at(dir)) {
            Some(project) => Err(Error::OtherProject { session: target.to_owned(), project }),
            None => Ok(pane),
        }
    }

    /// Captures a pane's text and cursor position in one tmux call, so that the two are consistent.
    pub(super) fn screen(&self, pane: &str) -> Result<Screen, Error> {
        let format = "#{cursor_x} #{cursor_y} #{alternate_on} #{pane_title}";
        let printed =
            self.run(&["display-message", "-p", "-t", pane, format, ";", "capture-pane", "-p", "-e", "-t", pane])?;
        let parse = || {
            let (head, text) = printed.split_once('\n')?;
            let [column, row, alternate, title] = head.splitn(4, ' ').collect::<Vec<_>>().try_into().ok()?;
            Some(Screen::new(text, column.parse().ok()?, row.parse().ok()?, alternate == "1", title))
        };
        parse().ok_or_else(|| Error::Ended(pane.to_owned()))
    }

    /// Pastes `text`, as a bracketed paste if the program has enabled those.
    pub(super) fn paste(&self, pane: &str, text: &str) -> Result<(), Error> {
        self.paste_via_buffer(pane, text, "-dp")
    }

    /// Presses Enter by pasting a newline. `tmux send-keys` is avoided: its encoding changes with extended keys,
    /// it is refused while a read-only client is attached, and it goes to every synchronized pane.
    pub(super) fn press_enter(&self, pane: &str) -> Result<(), Error> {
        self.paste_via_buffer(pane, "\n", "-d")
    }

    pub(super) fn press(&self, pane: &str, key: &str) -> Result<(), Error> {
        Ok(self.run(&["send-keys", "-t", pane, "--", &escape_argument(key)]).map(drop)?)
    }

    fn paste_via_buffer(&self, pane: &str, text: &str, flags: &str) -> Result<(), Error> {
        let buffer = format!("handoff-fs-{}-{pane}", std::process::id());
        let text = escape_argument(text);
        let set = ["set-buffer", "-b", &buffer, "--", &text];
        let paste = ["paste-buffer", flags, "-b", &buffer, "-t", pane];
        Ok(self.run(&[&set[..], &[";"], &paste].concat()).map(drop)?)
    }
}

/// Escapes a final `;`, which tmux would read as the end of the command.
fn escape_argument(text: &str) -> String {
    text.strip_suffix(';').map_or(text.to_owned(), |start| format!("{start}\\;"))
}
