//! How one try of a request reaches the mail: through the mount if there is one, and directly otherwise.
//!
//! With a daemon running, nothing is written outside the caller's worktree, which may be all that its sandbox allows.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use serde::de::DeserializeOwned;

use super::instance::{self, Instance};
use crate::project::Project;
use crate::queue::send::outbox::Sweep;
use crate::queue::send::{notices, receipts};
use crate::queue::{self, LOCK_TIMEOUT, Mailbox, Swarm, recovery};
use crate::service::error::Error;
use crate::service::handler::Service;
use crate::service::request::{CONTROL_FILE, Call, Request, Response};
use crate::service::values::Sent;
use crate::store::{Directories, Folder, if_present, is_covered, layout};
use crate::swarmforge::handoffd;
use crate::sys::mounts;
use crate::sys::wait::with_timeout;
use crate::sys::watch::{Interest, Watches};

/// Longer than a mount's thread is ever busy with one call, even one that waits for git or for a lock.
pub const DAEMON_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Mount,
    /// A daemon, ours or SwarmForge's, delivers what is left in the outbox.
    BesideDaemon,
    Alone,
}

/// Why a try has no answer.
pub enum Trouble {
    /// The mount has ended. If the request had been made by then, it may have taken effect.
    Disconnected {
        was_asked: bool,
    },
    Failed(Error),
}

impl From<Error> for Trouble {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

pub struct Link {
    pub swarm: Arc<Swarm>,
    pub mailbox: Arc<Mailbox>,
    pub route: Route,
    directories: Arc<Directories>,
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
        // All are reached before we ask for a daemon, so that one which starts now cannot hide a recipient from us.
        if link.swarm.mailboxes().filter(|mailbox| is_mounted(mailbox)).count() > 0 {
            link.clear_dead_mounts()?;
        }
        let has_daemon = link.has_daemon()? || handoffd::running(&link.swarm.project.checkout).is_some();
        link.route = match has_daemon {
            true if is_mounted(&link.mailbox) => Route::Mount,
            true => Route::BesideDaemon,
            false => Route::Alone,
        };
        Ok(link)
    }

    fn has_daemon(&self) -> Result<bool, Error> {
        Ok(instance::running(&self.swarm.project.checkout).map_err(Error::project)?.is_some())
    }

    pub fn clear_dead_mounts(&self) -> Result<(), Error> {
        let checkout = &self.swarm.project.checkout;
        if !self.has_daemon()?
            && let Some(_instance) = Instance::acquire(checkout, &self.swarm.clock).map_err(Error::project)?
        {
            let in_the_way =
                |error| format!("a dead daemon's mounts are in the way; run `handoff-fs unmount`: {error}");
            instance::clear_mounts(checkout).map_err(|error| Error::project(in_the_way(error)))?;
        }
        Ok(())
    }

    pub fn ask(&self, request: &Request) -> Result<Response, Trouble> {
        if let Some(other) = self.mount_to_ask(&request.call) {
            let request = Request { worktree: Some(self.mailbox.worktree.clone().into()), ..request.clone() };
            return Ok(self.ask_mount::<Result<Response, Error>>(other, request.encode())??);
        }
        let service =
            Service { leave_to_daemon: self.route == Route::BesideDaemon, ..Service::new(&self.swarm, &self.mailbox) };
        let answer = match self.route {
            Route::Mount => return Ok(self.ask_mount::<Result<Response, Error>>(&self.mailbox, request.encode())??),
            Route::BesideDaemon | Route::Alone => service.answer(request)?,
        };
        Ok(match answer {
            Response::Sent(committed) if service.leave_to_daemon => {
                Response::Sent(self.await_delivery(service, committed)?)
            }
            other => other,
        })
    }

    /// Only the daemon reaches beneath a mount. So a caller that has none of its own may have to use another's.
    fn mount_to_ask(&self, call: &Call) -> Option<&Mailbox> {
        let is_needed = self.route == Route::BesideDaemon && call.needs_other_mailboxes(&self.swarm.project.settings);
        is_needed.then(|| self.swarm.mailboxes().find(|mailbox| is_mounted(mailbox)))?.map(Arc::as_ref)
    }

    /// The daemon acts only when the answer is read. Until then, we can give up on it and know that nothing was done.
    pub fn ask_mount<T: DeserializeOwned>(
        &self,
        mount: &Mailbox,
        request: serde_json::Result<Vec<u8>>,
    ) -> Result<T, Trouble> {
        let file = mount.path().join(CONTROL_FILE);
        let written = with_timeout(DAEMON_TIMEOUT, move || {
            let mut control = File::options().read(true).write(true).open(file)?;
            control.write_all(&request?)?;
            control.rewind().map(|()| control)
        });
        let control = written.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Trouble::Disconnected { was_asked: false },
            _ => self.trouble(&error, false),
        })?;
        let mut line = Vec::new();
        let read = BufReader::with_capacity(128 << 10, control).read_until(b'\n', &mut line);
        read.map_err(|error| self.trouble(&error, true))?;
        serde_json::from_slice(&line).map_err(|_| Error::AnswerLost { mailbox: self.mailbox.path() }.into())
    }

    fn trouble(&self, error: &io::Error, was_asked: bool) -> Trouble {
        match Errno::from_io_error(error) {
            _ if mounts::is_disconnected(error) => Trouble::Disconnected { was_asked },
            Some(Errno::PROTO) => Error::OlderDaemon.into(),
            Some(Errno::PIPE) => Error::Unheard.into(),
            None => Error::NoAnswer { mailbox: self.mailbox.path(), cause: error.to_string() }.into(),
            Some(_) => Error::disk(&self.mailbox, error).into(),
        }
    }

    /// With no daemon, whoever comes next finishes what a command that was killed has left. Returns what went wrong.
    pub fn finish_interrupted_sends(&self) -> Vec<Error> {
        let finish = |mailbox: &Arc<Mailbox>| {
            let send_notices = |_| Ok(if_present(notices::catch_up(&self.swarm, mailbox))?);
            let error = recovery::sweep(&self.swarm, mailbox, Sweep::Finished).and_then(send_notices).err()?;
            Some(Error::disk(mailbox, format_args!("cannot send from its outbox: {error}")))
        };
        self.swarm.mailboxes().filter_map(finish).collect()
    }

    /// Learns what the daemon makes of a committed send, which takes it about a millisecond.
    fn await_delivery(&self, service: Service, committed: Sent) -> Result<Sent, Error> {
        const NUDGE_AFTER: Duration = Duration::from_millis(200);
        /// The daemon itself waits for a recipient that is locked.
        const TIMEOUT: Duration = LOCK_TIMEOUT.saturating_add(Duration::from_secs(7));
        let (checkout, clock) = (&self.swarm.project.checkout, &self.swarm.clock);
        let (start, mut has_nudged) = (clock.instant(), false);
        // inotify would cost more than the wait: closing a watch takes the kernel 10 ms.
        while self.swarm.policy.we_deliver() && handoffd::running(checkout).is_none() && clock.since(start) < TIMEOUT {
            match receipts::result_of(&self.mailbox, layout::file_name(&committed.path)) {
                Ok(Some(receipt)) if receipt.is_in_outbox() => {}
                Ok(Some(receipt)) => return Ok(service.sent(receipt)),
                Err(refusal @ queue::Error::Refused(_)) => return Err(Error::of_queue(&self.mailbox, refusal)),
                Ok(None) | Err(_) => break,
            }
            if matches!(self.has_daemon(), Ok(false)) && !self.swarm.mailboxes().any(|mailbox| is_mounted(mailbox)) {
                let _stays_committed = recovery::sweep(&self.swarm, &self.mailbox, Sweep::Finished);
            } else if !has_nudged && clock.since(start) > NUDGE_AFTER {
                // The daemon may be watching a directory that another filesystem has covered.
                instance::request_rescan(checkout);
                has_nudged = true;
            }
            clock.back_off(start, Duration::from_millis(20));
        }
        Ok(committed)
    }

    /// Has `watches` tell of any change to the mail that `mailbox` has received, and of a pause.
    pub fn watch(&self, mailbox: &Mailbox, watches: &Watches) -> io::Result<()> {
        let directory = self.directories.of(&mailbox.worktree);
        let folders = [Folder::New, Folder::InProcess, Folder::Failed, Folder::Outbox].map(Folder::path);
        let mut dirs = folders.into_iter().chain([Path::new(layout::INBOX)]);
        dirs.try_for_each(|dir| directory.watch(watches, dir, Interest::Finished).map(drop))
    }
}

fn is_mounted(mailbox: &Mailbox) -> bool {
    mailbox.locate().is_err_and(|error| is_covered(&error))
}
