//! Calling the daemon over its socket, and stopping it.
//!
//! The daemon sends a greeting before it reads a request, so a timeout before the greeting means nothing was done.

use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use rustix::process::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::instance::{self, Instance, socket_name};
use crate::project::Checkout;
use crate::service::error::Error;
use crate::service::request::{Call, Caller, Request, Response, join};
pub use crate::service::request::{DaemonCall, DaemonStatus, MountSelection};
use crate::swarmforge::handoffd;
use crate::sys::process::Process;
use crate::sys::{Clock, socket};

/// A hash of this program's source and features, from `build.rs`.
pub const BUILD_ID: &str = env!("BUILD_ID");
/// How long to wait for the daemon. No call keeps it busy this long, even one that waits for git or a lock.
pub const DAEMON_TIMEOUT: Duration = Duration::from_secs(15);

/// The first line that the daemon sends on a connection: `Ok`, or the reason why it refuses the caller.
pub type Greeting = Result<(), String>;

#[derive(Debug, thiserror::Error)]
pub enum DaemonError {
    #[error("the daemon does not answer; end it with `handoff-fs unmount`")]
    TimedOut,
    #[error("the daemon does not answer ({0}); end it with `handoff-fs unmount`")]
    Unreachable(io::Error),
    #[error("{}", Error::OlderDaemon)]
    OtherBuild,
    /// The daemon has refused the call or failed at it, with this message.
    #[error("{0}")]
    Failed(String),
}

impl From<io::Error> for DaemonError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::WouldBlock => Self::TimedOut,

            _ => Self::Unreachable(error),
        }
    }
}

/// Connects to the daemon and reads its greeting. `pid` is `None` if the daemon runs in another pid namespace.
pub(super) fn connect(checkout: &Checkout, pid: Option<Pid>, timeout: Duration) -> Result<UnixStream, DaemonError> {
    let pid = pid.ok_or_else(|| io::Error::other("it runs outside this container or sandbox"))?;
    // Try twice: a daemon that was just killed hangs up once, but one with another protocol hangs up every time.
    for _ in 0..2 {
        let stream = socket::connect(&socket_name(checkout, pid)?, pid)?;
        stream.set_read_timeout(Some(timeout))?;
        match read_json::<Greeting>(&stream) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
            greeting => return greeting?.map(|()| stream).map_err(DaemonError::Failed),
        }
    }
    Err(DaemonError::OtherBuild)
}

/// Sends `request` and reads the response. Each connection carries only one request.
pub(super) fn exchange(mut stream: UnixStream, request: &Request) -> io::Result<Result<Response, Error>> {
    stream.write_all(&request.encode()?)?;
    stream.shutdown(Shutdown::Write)?;
    read_json(stream)
}

pub fn ask(
    checkout: &Checkout,
    pid: Option<Pid>,
    call: DaemonCall,
    timeout: Duration,
) -> Result<DaemonStatus, DaemonError> {
    let request = Request::new(Caller::default(), Call::Daemon(call), Timestamp::now());
    match exchange(connect(checkout, pid, timeout)?, &request)? {
        Ok(Response::Daemon(status)) => Ok(status),
        Ok(_) | Err(Error::OlderDaemon) => Err(DaemonError::OtherBuild),
        Err(error) => Err(DaemonError::Failed(error.to_string())),
    }
}

/// Whether the reply to `ask` shows that the daemon is a different build of handoff-fs, which `mount` replaces.
pub fn is_other_build(result: &Result<DaemonStatus, DaemonError>) -> bool {
    match result {
        Ok(status) => status.build_id != BUILD_ID,
        Err(error) => matches!(error, DaemonError::OtherBuild),
    }
}

pub fn write_json(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&join(message, &[])?)?;
    stream.flush()
}

pub fn read_json<T: DeserializeOwned>(stream: impl io::Read) -> io::Result<T> {
    let mut line = Vec::new();
    BufReader::with_capacity(128 << 10, stream).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}

/// Ends the daemon, if one is running, and cleans up. This needs no `roles.tsv`, which `git clean` may have removed.
pub fn stop(checkout: &Checkout) -> anyhow::Result<()> {
    if let Some(daemon) = instance::running(checkout)? {
        let pid = daemon.pid.context("the daemon runs outside this container or sandbox; unmount from there")?;
        if let Some(process) = Process::open(pid)? {
            process.stop(DAEMON_TIMEOUT).with_context(|| format!("cannot stop the daemon, pid {pid}"))?;
        }
    }
    clean_up(checkout)
}

/// Removes the mounts and the pid file that a killed daemon has left.
pub fn clean_up(checkout: &Checkout) -> anyhow::Result<()> {
    let Some(_instance) = Instance::acquire(checkout, &Clock::system())? else {
        anyhow::bail!("another daemon has just started; if a service restarts it, stop that service");
    };
    instance::clear_mounts(checkout)?;
    Ok(handoffd::remove_pid(checkout)?)
}
