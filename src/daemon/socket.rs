//! The daemon's socket. Each caller gets a thread, since its call may wait for git, a lock or mail.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread;
use std::time::Duration;

use parking_lot::RwLock;

use super::alarm::Alarm;
use crate::queue::Queue;
use crate::queue::mailbox::heartbeat;
use crate::service::client::daemon::{Greeting, write_json};
use crate::service::{Call, DaemonCall, DaemonStatus, Error, MAX_REQUEST_BYTES, Request, Response, Service};
use crate::sys::socket::Listener;
use crate::sys::wait::is_readable_within;

/// How long a caller may take to write its request, or to read the response.
const CALLER_TIMEOUT: Duration = Duration::from_secs(15);
/// A `Watch` returns after this time, so that the thread of a caller that has gone ends too.
const MAX_WATCH: Duration = Duration::from_secs(30);

/// A call that only the main thread can carry out, and where to send its result.
pub(super) type MainThreadCall = (DaemonCall, Sender<anyhow::Result<DaemonStatus>>);

pub(super) struct SocketServer {
    pub queue: Arc<Queue>,
    pub to_main_thread: Sender<MainThreadCall>,
    /// Makes the main thread take its calls, and rescan the project.
    pub alarm: Alarm,
    /// A call on mail holds the read lock, so a daemon that is stopping waits for it.
    pub is_stopping: RwLock<bool>,
}

impl SocketServer {
    pub fn run(self: &Arc<Self>, listener: &Listener) {
        while is_readable_within(listener, None).is_ok() {
            let started = listener.accept().and_then(|(stream, is_trusted)| {
                let server = self.clone();
                thread::Builder::new().name("caller".to_owned()).spawn(move || server.serve(stream, is_trusted))
            });
            if let Err(error) = started {
                log::debug!("cannot serve a caller: {error}");
                // The cause, such as a lack of descriptors, would otherwise make this loop spin.
                thread::sleep(Duration::from_millis(10));
            }
        }
    }

    /// Only the daemon's own user and root are trusted.
    fn serve(&self, stream: UnixStream, is_trusted: bool) -> io::Result<()> {
        if !is_trusted {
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
            self.alarm.raise();
        }
        received?;
        let response = match Request::decode(&bytes) {
            Ok(Request { call: Call::Daemon(call), .. }) => self.ask_main_thread(call),
            Ok(request) => self.answer_mail_call(&request),
            // The caller was killed while it wrote the request.
            Err(error) if error.is_eof() => None,
            Err(_) => Some(Err(Error::OlderDaemon)),
        };
        response.map_or(Ok(()), |response| write_json(&stream, &response))
    }

    /// Returns `None` if the daemon is stopping.
    fn ask_main_thread(&self, call: DaemonCall) -> Option<Result<Response, Error>> {
        let (sender, result) = channel();
        self.to_main_thread.send((call, sender)).ok()?;
        self.alarm.raise();
        Some(
            result
                .recv()
                .ok()?
                .map(Response::Daemon)
                .map_err(|error| Error::NotAllowed { reason: format!("{error:#}") }),
        )
    }

    /// Returns `None` if the daemon is stopping. The caller then repeats its request by another route.
    fn answer_mail_call(&self, request: &Request) -> Option<Result<Response, Error>> {
        let worktree = Path::new(request.worktree.as_deref().unwrap_or_default());
        let start = self.queue.clock().instant();
        loop {
            let seen = self.queue.changes().count();
            let swarm = self.queue.swarm();
            let Some(mailbox) = swarm.mailbox(worktree) else {
                return Some(Err(Error::NoRole { dir: worktree.into() }));
            };
            let response = match self.is_stopping.read() {
                is_stopping if *is_stopping => return None,
                _serving => Service::new(&swarm, mailbox).answer(request),
            };
            let time_left = heartbeat::interval(mailbox).unwrap_or(MAX_WATCH).saturating_sub(swarm.clock.since(start));
            if time_left.is_zero() || !matches!((&request.call, &response), (Call::Watch(_), Ok(Response::Pending))) {
                return Some(response);
            }
            self.queue.changes().wait(seen, Some(time_left));
        }
    }
}
