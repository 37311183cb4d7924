//! Calling the daemon over its socket, and stopping it.
//!
//! The daemon sends a greeting before it reads a request, so a timeout before the greeting means nothing was done.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Context;
use jiff::Timestamp;
use rustix::process::{Pid, getpid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::instance::{self, Instance, Part, socket_name};
use crate::project::Checkout;
use crate::service::request::{Caller, join};
use crate::service::{Call, DaemonCall, DaemonStatus, Error, Request, Response};
use crate::swarmforge::handoffd;
use crate::sys::process::Process;
use crate::sys::{Clock, LockOwner, ProcessLock, socket};

/// A hash of this program's source and features, from `build.rs`.
pub const BUILD_ID: &str = env!("BUILD_ID");
/// How long to wait for the daemon. No call keeps it busy this long, even one that waits for git or a lock.
pub const DAEMON_TIMEOUT: Duration = Duration::from_secs(15);
/// How long to wait for a daemon that is starting or mounting. It may have to recover a very large store.
pub const START_TIMEOUT: Duration = Duration::from_secs(60);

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
pub(super) fn exchange(mut stream: UnixStream, request: &[u8]) -> io::Result<Result<Response, Error>> {
    stream.write_all(request)?;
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
    let request = request.encode().map_err(io::Error::from)?;
    let ask = |pid| match exchange(connect(checkout, pid, timeout)?, &request)? {
        Ok(Response::Daemon(status)) => Ok(status),
        Ok(_) | Err(Error::OlderDaemon) => Err(DaemonError::OtherBuild),
        Err(error) => Err(DaemonError::Failed(error.to_string())),
    };
    let mut pid = pid;
    // Each of these calls can be repeated, so ask the next daemon if this one has died.
    loop {
        match ask(pid) {
            Err(error @ (DaemonError::Unreachable(_) | DaemonError::OtherBuild)) => {
                pid = instance::running(checkout)?.filter(|daemon| daemon.pid != pid).ok_or(error)?.pid;
            }
            result => return result,
        }
    }
}

/// Asks the daemon to give way to one that runs `program`, with the mounts left in place.
///
/// Builds that differ in every other call must agree on this one, so it is not a `Request`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Replacement {
    pub replace_with: OsString,
}

/// Has a daemon of this build take the place of the one with `pid`. Returns false if that did not work.
pub fn replace(checkout: &Checkout, pid: Option<Pid>) -> bool {
    let ask_to_give_way = || -> Result<bool, DaemonError> {
        let request = Replacement { replace_with: std::env::current_exe()?.into() };
        let request = join(&request, &[]).map_err(io::Error::from)?;
        // A daemon that gives way exits without a response.
        Ok(exchange(connect(checkout, pid, DAEMON_TIMEOUT)?, &request).is_err())
    };
    ask_to_give_way().unwrap_or(false)
        && ask(checkout, pid, DaemonCall::Status, START_TIMEOUT).is_ok_and(|status| status.build_id == BUILD_ID)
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

/// Ends `up` and the daemon, if they run, and cleans up. This needs no `roles.tsv`, which `git clean` may have removed.
pub fn stop(checkout: &Checkout) -> anyhow::Result<()> {
    stop_up(checkout)?;
    // The holder goes first, or it would replace a daemon that has to be killed.
    let find = |part| instance::find(checkout, part);
    stop_each("the daemon", || Ok(find(Part::Holder)?.or(find(Part::Daemon)?)))?;
    clean_up(checkout)
}

/// Ends the supervisor of `up`, which first ends all that it keeps running.
pub fn stop_up(checkout: &Checkout) -> anyhow::Result<()> {
    stop_each("`handoff-fs up`", || Ok(ProcessLock::owner(&checkout.up_lock())))
}

/// Ends the process that `find` returns, and any that then takes its place. This process itself is left alone.
pub fn stop_each(name: &str, find: impl Fn() -> io::Result<Option<LockOwner>>) -> anyhow::Result<()> {
    const MAX_SUCCESSORS: usize = 4;
    /// This leaves a process the time to kill one of its own that does not stop.
    const GRACE: Duration = DAEMON_TIMEOUT.saturating_mul(2);
    for _ in 0..=MAX_SUCCESSORS {
        let Some(owner) = find()?.filter(|owner| owner.pid != Some(getpid())) else { break };
        let pid =
            owner.pid.with_context(|| format!("{name} runs outside this container or sandbox; end it from there"))?;
        if let Some(process) = Process::open(pid) {
            process.stop(GRACE).with_context(|| format!("cannot stop {name}, pid {pid}"))?;
        }
    }
    Ok(())
}

/// Removes the mounts and the pid file that a killed daemon has left.
pub fn clean_up(checkout: &Checkout) -> anyhow::Result<()> {
    let Some(_instance) = Instance::acquire(checkout, &Clock::system())? else {
        anyhow::bail!("another daemon has just started; if a service restarts it, stop that service");
    };
    instance::clear_mounts(checkout)?;
    Ok(handoffd::remove_pid(checkout)?)
}
