//! The daemon's socket. Each caller gets a thread, since its call may wait for git, a lock or mail.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::channel;
use std::thread;
use std::time::Duration;

use rustix::process::Pid;

use super::shared::{MainThreadTask, Shared};
use crate::queue::mailbox::heartbeat;
use crate::service::client::daemon::{Greeting, Replacement, write_json};
use crate::service::request::Caller;
use crate::service::{
    Call, DaemonCall, Error, MAX_REQUEST_BYTES, MountSelection, Request, Response, Service, confined,
};
use crate::sys::socket::{client_pid, is_trusted};

/// How long a caller may take to write its request, or to read the response.
const CALLER_TIMEOUT: Duration = Duration::from_secs(15);
/// The longest that a `Watch` call blocks, so that the thread of a disconnected caller ends eventually.
const MAX_WATCH: Duration = Duration::from_secs(30);

pub(super) fn run(shared: &Arc<Shared>, listener: &UnixListener) {
    for caller in listener.incoming() {
        let started = caller.and_then(|stream| {
            let shared = shared.clone();
            thread::Builder::new().name("caller".to_owned()).spawn(move || serve(&shared, stream))
        });
        if let Err(error) = started {
            log::debug!("cannot serve a caller: {error}");
            // Pause, or a lasting error such as a lack of file descriptors would make the accept loop spin.
            thread::sleep(Duration::from_millis(10));
        }
    }
}

fn serve(shared: &Shared, stream: UnixStream) -> io::Result<()> {
    if !is_trusted(&stream)? {
        return write_json(&stream, &Greeting::Err("the daemon belongs to another user".to_owned()));
    }
    let mut bytes = Vec::new();
    let received = stream
        .set_read_timeout(Some(CALLER_TIMEOUT))
        .and_then(|()| stream.set_write_timeout(Some(CALLER_TIMEOUT)))
        .and_then(|()| write_json(&stream, &Greeting::Ok(())))
        .and_then(|()| (&stream).take(MAX_REQUEST_BYTES as u64).read_to_end(&mut bytes));
    // A caller that hangs up without a request is asking for a rescan.
    if bytes.is_empty() {
        shared.alarm.raise();
    }
    received?;
    let response = match Request::decode(&bytes) {
        Ok(request) => match (check_caller(shared, client_pid(&stream)?, &request), &request.call) {
            (Err(refusal), _) => Some(Err(refusal)),
            (Ok(()), Call::Daemon(call)) => ask_main_thread(shared, MainThreadTask::Call(call.clone())),
            (Ok(()), _) => serve_mail_call(shared, &request),
        },
        // A truncated request means that the caller was killed while writing it, so send no response.
        Err(error) if error.is_eof() => None,
        Err(_) => match serde_json::from_slice(&bytes) {
            Ok(Replacement { replace_with }) => give_way(shared, client_pid(&stream)?, replace_with),
            Err(_) => Some(Err(Error::OlderDaemon)),
        },
    };
    response.map_or(Ok(()), |response| write_json(&stream, &response))
}

fn check_caller(shared: &Shared, caller: Option<Pid>, request: &Request) -> Result<(), Error> {
    let worktree = Path::new(request.worktree.as_deref().unwrap_or_default());
    match caller {
        Some(pid) if !matches!(request.call, Call::Daemon(DaemonCall::Status)) => {
            confined::check_process(&shared.queue.swarm().project, pid, worktree, &request.call)
        }
        _ => Ok(()),
    }
}

fn give_way(shared: &Shared, caller: Option<Pid>, program: OsString) -> Option<Result<Response, Error>> {
    // Whoever may mount may also choose the build.
    let mount = Call::Daemon(DaemonCall::Mount(MountSelection::Nothing));
    match check_caller(shared, caller, &Request::new(Caller::default(), mount, shared.queue.clock().now())) {
        Ok(()) => ask_main_thread(shared, MainThreadTask::GiveWayTo(program)),
        Err(refusal) => Some(Err(refusal)),
    }
}

/// Passes `task` to the main thread and waits for the result. Returns `None` if the daemon is stopping.
fn ask_main_thread(shared: &Shared, task: MainThreadTask) -> Option<Result<Response, Error>> {
    let (sender, result) = channel();
    shared.to_main_thread.send((task, sender)).ok()?;
    shared.alarm.raise();
    let result = result.recv().ok()?;
    Some(result.map(Response::Daemon).map_err(|error| Error::NotAllowed { reason: format!("{error:#}") }))
}

/// Serves a call on a mailbox. Returns `None` if the daemon is stopping; the caller then retries by another route.
fn serve_mail_call(shared: &Shared, request: &Request) -> Option<Result<Response, Error>> {
    let worktree = Path::new(request.worktree.as_deref().unwrap_or_default());
    let start = shared.queue.clock().instant();
    loop {
        let seen = shared.queue.changes().count();
        let swarm = shared.queue.swarm();
        let Some(mailbox) = swarm.mailbox(worktree) else {
            return Some(Err(Error::NoRole { dir: worktree.into() }));
        };
        let response = match shared.is_stopping.read() {
            is_stopping if *is_stopping => return None,
            _serving => Service::new(&swarm, mailbox).answer(request),
        };
        let time_left = heartbeat::interval(mailbox).unwrap_or(MAX_WATCH).saturating_sub(swarm.clock.since(start));
        if time_left.is_zero() || !matches!((&request.call, &response), (Call::Watch(_), Ok(Response::Pending))) {
            return Some(response);
        }
        shared.queue.changes().wait(seen, Some(time_left));
    }
}
