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
use crate::handoff::RoleName;
use crate::project::Checkout;
use crate::queue::Unsent;
use crate::sys::socket::{self, Listener};

/// What a `mount` command asks for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MountSelection {
    /// Roles that are added later too.
    All,
    /// As `All`, but a refusal is only a warning.
    AllIfPossible,
    Roles(Vec<RoleName>),
    Nothing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DaemonCall {
    Mount(MountSelection),
    Unmount(Vec<RoleName>),
    Repair,
    Status,
}

/// The daemon's state after a request.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DaemonStatus {
    /// By worktree, the daemon's descriptor for the directory beneath each mount.
    pub mounts: BTreeMap<PathBuf, i32>,
    /// What is wrong, though the daemon carries on.
    pub warnings: Vec<String>,
    pub wake_errors: BTreeMap<RoleName, String>,
    /// By worktree, the failed sends that the disk has had no room to record.
    pub unsent: BTreeMap<PathBuf, Vec<Unsent>>,
    /// Delivery is left to SwarmForge's daemon, whatever the settings have come to say since.
    pub leaves_delivery: bool,
    /// The daemon's `BUILD_ID`.
    pub build_id: String,
}

/// A hash of this program's source and features, from `build.rs`.
pub const BUILD_ID: &str = env!("BUILD_ID");

/// Whether the answer to `DaemonCall::Status` came from another build, which `mount` then replaces.
pub fn is_other_build(answer: &Result<DaemonStatus, DaemonError>) -> bool {
    match answer {
        Ok(status) => status.build_id != BUILD_ID,
        Err(error) => matches!(error, DaemonError::OtherBuild),
    }
}

pub type Response = Result<DaemonStatus, String>;

pub fn listen(checkout: &Checkout) -> io::Result<Listener> {
    Listener::new(&socket_name(checkout, getpid())?)
}

/// Answers one caller, who must be the daemon's own user or root.
pub fn answer((stream, is_trusted): &(UnixStream, bool), act: impl FnOnce(DaemonCall) -> Response) -> io::Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(1);
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    if !is_trusted {
        return send(stream, &Response::Err("the daemon belongs to another user".to_owned()));
    }
    send(stream, &act(receive(stream)?))
}

#[derive(Debug, thiserror::Error)]
pub enum DaemonError {
    #[error("the daemon does not answer; end it with `handoff-fs unmount`")]
    TimedOut,
    #[error("the daemon does not answer ({0}); end it with `handoff-fs unmount`")]
    Unreachable(#[from] io::Error),
    #[error("the running daemon is another build than this command; run `handoff-fs mount`, which replaces it")]
    OtherBuild,
    /// The daemon has tried, and this is its error.
    #[error("{0}")]
    Failed(String),
}

/// `daemon` is its pid, which is unknown if it runs in another pid namespace.
pub fn ask(
    checkout: &Checkout,
    daemon: Option<Pid>,
    call: DaemonCall,
    timeout: Duration,
) -> Result<DaemonStatus, DaemonError> {
    let exchange = || -> io::Result<Response> {
        let daemon = daemon.ok_or_else(|| io::Error::other("it runs outside this container or sandbox"))?;
        let stream = socket::connect(&socket_name(checkout, daemon)?, daemon)?;
        stream.set_read_timeout(Some(timeout))?;
        send(&stream, &call)?;
        receive(&stream)
    };
    match exchange() {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(DaemonError::TimedOut),
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(DaemonError::OtherBuild),
        response => response?.map_err(DaemonError::Failed),
    }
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
