//! How `mount`, `unmount --role`, `status` and `doctor` talk to the daemon: one line of JSON each way.
//!
//! Each side checks who the other is.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use rustix::process::{Pid, getpid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::instance::socket_name;
use crate::daemon::Selection;
use crate::handoff::RoleName;
use crate::project::Checkout;
use crate::queue::Unsent;
use crate::sys::socket::{self, Listener};

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Mount(Selection),
    Unmount(Vec<RoleName>),
    Repair,
    Report,
}

/// The daemon's state after a request.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// By worktree, the daemon's descriptor for the directory beneath each mount.
    pub mounts: BTreeMap<PathBuf, i32>,
    /// What is wrong, though the daemon carries on.
    pub warnings: Vec<String>,
    pub wake_troubles: BTreeMap<RoleName, String>,
    /// By worktree, the failed sends that the disk has had no room to record.
    pub unsent: BTreeMap<PathBuf, Vec<Unsent>>,
    /// Delivery is left to SwarmForge's daemon, whatever the settings have come to say since.
    pub leaves_delivery: bool,
    /// The first release gives none.
    pub version: Option<String>,
}

impl Report {
    pub fn is_from_an_older_daemon(&self) -> bool {
        let numbers =
            |version: &str| version.split(['.', '-', '+']).map_while(|part| part.parse().ok()).collect::<Vec<u64>>();
        self.version.as_deref().map(numbers) < Some(numbers(env!("CARGO_PKG_VERSION")))
    }
}

pub type Response = Result<Report, String>;

pub fn listen(checkout: &Checkout) -> io::Result<Listener> {
    Listener::new(&socket_name(checkout, getpid())?)
}

/// Answers one caller, who must be the daemon's own user or root.
pub fn answer((stream, is_trusted): &(UnixStream, bool), act: impl FnOnce(Request) -> Response) -> io::Result<()> {
    const PATIENCE: Duration = Duration::from_secs(1);
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    if !is_trusted {
        return send(stream, &Response::Err("the daemon belongs to another user".to_owned()));
    }
    send(stream, &act(receive(stream)?))
}

pub fn ask(checkout: &Checkout, daemon: Option<Pid>, request: &Request, patience: Duration) -> io::Result<Response> {
    let daemon = daemon.ok_or_else(|| io::Error::other("it runs outside this container or sandbox"))?;
    let stream = socket::connect(&socket_name(checkout, daemon)?, daemon)?;
    stream.set_read_timeout(Some(patience))?;
    send(&stream, request)?;
    receive(&stream)
}

pub fn send(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)?;
    stream.flush()
}

pub fn receive<T: DeserializeOwned>(stream: impl Read) -> io::Result<T> {
    const MAX_LINE_BYTES: u64 = 1 << 20;
    let mut line = String::new();
    BufReader::new(stream.take(MAX_LINE_BYTES)).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
