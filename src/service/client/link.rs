//! Routes a request to the code that serves it: the caller's mount, the daemon's socket, or this process.
//!
//! While a daemon runs, nothing is written outside the caller's worktree, which may be all that its sandbox allows.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;

use super::daemon::{self, DAEMON_TIMEOUT, DaemonError};
use super::instance::{self, Instance};
use crate::handoff::name::is_notice_id;
use crate::handoff::{StandardName, header, unchecked_header};
use crate::project::Project;
use crate::project::run_record::AttemptId;
use crate::queue::send::{hops, notices, receipts};
use crate::queue::work::advance;
use crate::queue::{self, LOCK_TIMEOUT, Mailbox, Swarm, Sweep, kept_refs, recovery};
use crate::service::request::CONTROL_FILE;
use crate::service::{Call, Control, Error, Request, Response, Sent, Service, Watch};
use crate::store::{DirEntry, Directories, Entry, Folder, Stat, if_present, is_covered_by_mount, layout};
use crate::swarmforge::handoffd;
use crate::sys::mounts;
use crate::sys::wait::{is_readable_within, with_timeout};

/// How long a command waits for the daemon to send the drafts and notices in a plain outbox.
const OUTBOX_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Route {
    /// The caller's mailbox is mounted.
    Mount,
    /// The mailbox is a plain directory. A daemon, ours or SwarmForge's, delivers what is left in its outbox.
    UnmountedWithDaemon,
    /// The mailbox is a plain directory, and this process is confined, so only the daemon can reach the others.
    Confined,
    NoDaemon,
}

/// Why one attempt to send a request got no response.
pub(super) enum RequestError {
    /// The daemon or its mount has ended. If the request was sent by then, it may have taken effect.
    Disconnected {
        was_sent: bool,
    },
    Failed(Error),
}

impl From<Error> for RequestError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub(super) struct Link {
    pub swarm: Arc<Swarm>,
    pub mailbox: Arc<Mailbox>,
    pub route: Route,
    pub directories: Arc<Directories>,
}

impl Link {
    pub fn new(project: Project, worktree: &Path) -> Result<Self, Error> {
        let directories = Arc::new(Directories::default());
        let swarm = Swarm::for_command(project, directories.clone());
        let mailbox = swarm.mailbox(worktree).ok_or_else(|| Error::NoRole { dir: worktree.to_owned() })?.clone();
        let mut link = Self { swarm, mailbox, route: Route::Mount, directories };
        if is_mounted(&link.mailbox) {
            return Ok(link);
        }
        if AttemptId::confining_this_process(&link.swarm.project.checkout).is_some() {
            return Ok(Self { route: Route::Confined, ..link });
        }
        // `mounted` opens every mailbox. Do that before the daemon check, so that a new mount cannot hide a recipient.
        if !link.mounted().is_empty() {
            link.clear_dead_mounts()?;
        }
        if !link.has_daemon()? && handoffd::running(&link.swarm.project.checkout).is_none() {
            link.route = Route::NoDaemon;
        } else if !is_mounted(&link.mailbox) {
            link.route = Route::UnmountedWithDaemon;
        }
        Ok(link)
    }

    /// Whether a mailbox has been mounted since the route was chosen, so that it has to be chosen again.
    pub fn is_behind_new_mount(&self) -> bool {
        self.swarm.mailboxes().any(|mailbox| mailbox.store.disk().is_newly_covered())
    }

    fn has_daemon(&self) -> Result<bool, Error> {
        Ok(instance::running(&self.swarm.project.checkout).map_err(Error::project)?.is_some())
    }

    fn mounted(&self) -> Vec<&Arc<Mailbox>> {
        self.swarm.mailboxes().filter(|mailbox| is_mounted(mailbox)).collect()
    }

    pub fn clear_dead_mounts(&self) -> Result<(), Error> {
        let checkout = &self.swarm.project.checkout;
        if !self.has_daemon()?
            && AttemptId::confining_this_process(checkout).is_none()
            && let Some(_instance) = Instance::acquire(checkout, &self.swarm.clock).map_err(Error::project)?
            && let Err(error) = instance::clear_mounts(checkout)
        {
            return Err(Error::project(format!(
                "a dead daemon's mounts are in the way; run `handoff-fs unmount`: {error}"
            )));
        }
        Ok(())
    }

    /// Sends `request` to the daemon. Returns `None` if this process should serve the request itself.
    pub fn ask_daemon(&self, request: &Request) -> Result<Option<Response>, RequestError> {
        match self.route {
            Route::Mount => self.ask_mount(request).map(Some),
            Route::UnmountedWithDaemon if matches!(request.call, Call::Advance { .. }) && self.has_daemon()? => {
                self.ask_socket(request)
            }
            Route::UnmountedWithDaemon if self.needs_other_mailboxes(&request.call) && !self.mounted().is_empty() => {
                self.ask_socket(request)
            }
            Route::Confined => {
                let response = if self.has_daemon()? { self.ask_socket(request)? } else { None };
                // With no daemon, it can still end its task. For anything else, it waits for one.
                let is_local = matches!(request.call, Call::Done { .. } | Call::Fail { .. });
                if response.is_some() || is_local {
                    Ok(response)
                } else {
                    Err(RequestError::Disconnected { was_sent: false })
                }
            }
            _ => Ok(None),
        }
    }

    pub fn serve_locally(&self, request: &Request) -> Result<Response, Error> {
        let leave_to_daemon = self.leaves_to_daemon();
        let service = Service { leave_to_daemon, ..Service::new(&self.swarm, &self.mailbox) };
        let response = service.answer(request);
        // If git fails, the mail has been sent all the same. The next `mount` or `run` makes the ref.
        let _ = kept_refs::keep_delivered(&self.swarm);
        match response? {
            Response::Sent(accepted) if leave_to_daemon => self.await_delivery(service, accepted).map(Response::Sent),
            ended @ (Response::Completed(_) | Response::Controlled(_) | Response::Cancelled(_)) if leave_to_daemon => {
                // Wait for the notices to be delivered, so that the next command finds them.
                self.await_outbox(is_notice);
                Ok(ended)
            }
            other => Ok(other),
        }
    }

    /// Gives the daemon a second to send the drafts just written to a plain outbox. They are part of the task's line
    /// only if the task is still in process then.
    pub fn await_drafts(&self) {
        let is_new = |stat: Stat| stat.modified + OUTBOX_TIMEOUT > self.swarm.clock.file_time();
        if self.leaves_to_daemon() && self.swarm.policy.we_deliver() {
            self.await_outbox(|path| match Entry::of(path) {
                Entry::Draft => self.mailbox.store.stat(path).ok().flatten().is_some_and(is_new),
                entry => entry == Entry::Taken,
            });
        }
    }

    /// Waits up to `OUTBOX_TIMEOUT` for the daemon to send each file in the outbox that `is_awaited` accepts.
    fn await_outbox(&self, is_awaited: impl Fn(&Path) -> bool) {
        let clock = &self.swarm.clock;
        let start = clock.instant();
        let has_awaited = |files: Vec<DirEntry>| files.iter().any(|file| is_awaited(&Folder::Outbox.join(&file.name)));
        while self.mailbox.store.list(Folder::Outbox.path()).is_ok_and(has_awaited)
            && clock.since(start) < OUTBOX_TIMEOUT
        {
            clock.back_off(start, Duration::from_millis(20));
        }
    }

    fn leaves_to_daemon(&self) -> bool {
        matches!(self.route, Route::UnmountedWithDaemon | Route::Confined)
    }

    /// Whether `call` needs other roles' mailboxes, whose directories only the daemon can reach while they are mounted.
    fn needs_other_mailboxes(&self, call: &Call) -> bool {
        let has_board = self.swarm.policy.has_board;
        let is_checked_against_others =
            |text: &[u8]| has_board || hops::has_limits(&self.swarm) || unchecked_header(text, header::AFTER).is_some();
        match call {
            Call::Send { text, .. } => is_checked_against_others(text),
            Call::SendFile { path } => {
                is_checked_against_others(&self.mailbox.store.read(path.as_ref()).ok().flatten().unwrap_or_default())
            }
            Call::Defer { .. } | Call::CancelLines { .. } => true,
            Call::Next | Call::Wait { .. } | Call::ReaderStatus { .. } => has_board,
            Call::PeekOutcomes(_)
            | Call::Outcomes(_)
            | Call::AwaitOutcomes { .. }
            | Call::Watch(Watch::Outcomes(_)) => true,
            Call::Control(Control::Redirect { .. } | Control::Reassign { .. }) => true,
            Call::Control(Control::Retry { by_agent, .. }) => *by_agent,
            // Send relay calls to the daemon: its index saves a directory scan.
            Call::Relay(_) => true,
            _ => false,
        }
    }

    /// Sends `request` through the mount's control file. The daemon acts only on the read, so a failed write is safe.
    fn ask_mount(&self, request: &Request) -> Result<Response, RequestError> {
        let file = self.mailbox.path().join(CONTROL_FILE);
        let bytes = request.encode();
        let written = with_timeout(DAEMON_TIMEOUT, move || {
            let mut control = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(file)?;
            control.write_all(&bytes?)?;
            control.rewind().map(|()| control)
        });
        let control = written.map_err(|error| self.mount_error(&error, false))?;
        loop {
            // Wait in `poll`: a thread that waits inside a FUSE call keeps the machine from going to sleep.
            if request.call.may_wait() {
                is_readable_within(&control, None).map_err(|error| self.mount_error(&error, false))?;
            }
            match daemon::read_json::<Result<Response, Error>>(&control) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                // The kernel may give EIO to a call as the daemon is killed. The file is then stale.
                Err(_) if control.metadata().is_err() => return Err(RequestError::Disconnected { was_sent: true }),
                response => return Ok(response.map_err(|error| self.mount_error(&error, true))??),
            }
        }
    }

    fn mount_error(&self, error: &io::Error, was_sent: bool) -> RequestError {
        let mailbox = self.mailbox.path();
        RequestError::Failed(match Errno::from_io_error(error) {
            _ if mounts::is_disconnected(error) => return RequestError::Disconnected { was_sent },
            // Another daemon has taken over the mount, and does not know the file.
            Some(Errno::STALE) => return RequestError::Disconnected { was_sent },
            Some(Errno::NOENT | Errno::IO) if !was_sent => return RequestError::Disconnected { was_sent },
            Some(Errno::PROTO) => Error::OlderDaemon,
            Some(Errno::PIPE) => Error::Unheard,
            Some(_) => Error::disk(&self.mailbox, error),
            None if was_sent => Error::AnswerLost { mailbox },
            None => Error::NoAnswer { mailbox, cause: error.to_string() },
        })
    }

    fn ask_socket(&self, request: &Request) -> Result<Option<Response>, RequestError> {
        let checkout = &self.swarm.project.checkout;
        let running = instance::running(checkout).map_err(Error::project)?;
        let pid = running.ok_or(RequestError::Disconnected { was_sent: false })?.pid;
        let stream = match daemon::connect(checkout, pid, DAEMON_TIMEOUT) {
            Ok(stream) => stream,
            Err(_) if instance::running(checkout).is_ok_and(|now| now != running) => {
                return Err(RequestError::Disconnected { was_sent: false });
            }
            Err(DaemonError::OtherBuild) => return Err(Error::OlderDaemon.into()),
            Err(DaemonError::TimedOut) => {
                let cause = format!("no answer within {} s", DAEMON_TIMEOUT.as_secs());
                return Err(Error::NoAnswer { mailbox: self.mailbox.path(), cause }.into());
            }
            Err(_) => return self.read_through_mounts(&request.call).map(|()| None),
        };
        let request = Request { worktree: Some(self.mailbox.worktree.clone().into()), ..request.clone() };
        let response = stream.set_read_timeout(None).and_then(|()| daemon::exchange(stream, &request.encode()?));
        Ok(Some(response.map_err(|_| RequestError::Disconnected { was_sent: true })??))
    }

    /// Prepares to read other roles' mailboxes through their mounts, for when a sandbox hides the daemon's socket.
    fn read_through_mounts(&self, call: &Call) -> Result<(), RequestError> {
        let writes_to_them =
            call.is_control() || matches!(call, Call::Advance { .. }) || call.is_send() && self.swarm.policy.has_board;
        for mailbox in self.mounted() {
            if mounts::is_dead(&mailbox.path()) {
                return Err(RequestError::Disconnected { was_sent: false });
            }
            if !writes_to_them {
                let directory = self.directories.of(&mailbox.worktree);
                directory.attach_at(&mailbox.path()).map_err(|error| self.mount_error(&error, false))?;
            }
        }
        Ok(())
    }

    /// Finishes the sends that a killed command left in any outbox, and lets mail go on whose wait is over.
    /// This is for when no daemon runs. Returns the errors.
    pub fn finish_interrupted_sends(&self) -> Vec<Error> {
        let finish = |mailbox: &Arc<Mailbox>| {
            let send_notices = |_| Ok(if_present(notices::send_missed_notices(&self.swarm, mailbox))?);
            let error = recovery::sweep(&self.swarm, mailbox, Sweep::Finished).and_then(send_notices).err()?;
            Some(Error::disk(mailbox, format_args!("cannot send from its outbox: {error}")))
        };
        let errors = self.swarm.mailboxes().filter_map(finish).collect();
        advance::try_to_advance(&self.swarm);
        errors
    }

    /// Waits for the daemon to deliver an accepted send, which takes about a millisecond.
    fn await_delivery(&self, service: Service, accepted: Sent) -> Result<Sent, Error> {
        const RESCAN_AFTER: Duration = Duration::from_millis(200);
        /// How long to wait for delivery. This exceeds the lock timeout, since a recipient's mailbox may be locked.
        const TIMEOUT: Duration = LOCK_TIMEOUT.saturating_add(Duration::from_secs(7));
        let checkout = &self.swarm.project.checkout;
        let clock = &self.swarm.clock;
        let start = clock.instant();
        let mut has_asked_for_rescan = false;
        // Poll until the send leaves the outbox. inotify would be slower: closing a watch takes the kernel 10 ms.
        while self.swarm.policy.we_deliver() && handoffd::running(checkout).is_none() && clock.since(start) < TIMEOUT {
            match receipts::result_of(&self.mailbox, layout::file_name(&accepted.path)) {
                Ok(Some(receipt)) if receipt.is_in_outbox() => {}
                Ok(Some(receipt)) => return Ok(service.sent(receipt)),
                Err(refusal @ queue::Error::Refused(_)) => return Err(Error::from_queue(&self.mailbox, refusal)),
                Ok(None) | Err(_) => break,
            }
            if matches!(self.has_daemon(), Ok(false)) && self.mounted().is_empty() {
                let _ = recovery::sweep(&self.swarm, &self.mailbox, Sweep::Finished);
            } else if !has_asked_for_rescan && clock.since(start) > RESCAN_AFTER {
                // Delivery is late, so ask for a rescan: a new mount may hide the directory that the daemon watches.
                instance::request_rescan(checkout);
                has_asked_for_rescan = true;
            }
            clock.back_off(start, Duration::from_millis(20));
        }
        Ok(accepted)
    }
}

fn is_notice(path: &Path) -> bool {
    Entry::of(path) == Entry::Outgoing
        && StandardName::parse(layout::file_name(path)).is_some_and(|name| is_notice_id(name.id))
}

fn is_mounted(mailbox: &Mailbox) -> bool {
    mailbox.locate().is_err_and(|error| is_covered_by_mount(&error))
}
