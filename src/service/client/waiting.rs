//! Serving a `Watch` in the caller's own process, where no daemon does the blocking.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use super::link::Link;
use crate::queue::follow::waits::Waiting;
use crate::queue::mailbox::heartbeat;
use crate::queue::{LockWait, Mailbox};
use crate::service::error::Error;
use crate::service::handler::Service;
use crate::service::request::{Call, Request, Response, Watch};
use crate::store::{Folder, if_present, is_covered, layout};
use crate::sys::wait::is_readable_within;
use crate::sys::watch::{Interest, WATCH_CURE, Watches};

/// No event in a mailbox tells that the roles or the mounts have changed, so a wait ends after this time.
const MAX_WAIT: Duration = Duration::from_secs(2);
/// The same limit for outcomes, which a mailbox that cannot be watched may hold.
const MAX_WAIT_FOR_OUTCOMES: Duration = Duration::from_secs(1);

/// What a wait keeps between its checks.
#[derive(Default)]
pub struct WaitState {
    watches: Option<Watches>,
    /// While this lives, `status` knows that the caller waits for its mail.
    pub(super) registration: Option<Waiting>,
    woke_at: Option<Instant>,
}

impl WaitState {
    /// Checks the watch in `request`. If it is pending, blocks until that may have changed.
    pub(super) fn watch_here(&mut self, link: &Link, request: &Request) -> Result<Response, Error> {
        let cannot_watch =
            |error| Error::disk(&link.mailbox, format_args!("cannot watch the inbox ({error}); {WATCH_CURE}"));
        let clock = &link.swarm.clock;
        let beat = heartbeat::interval(&link.mailbox).unwrap_or(MAX_WAIT);
        let (mailboxes, timeout) = match request.call {
            Call::Watch(Watch::Work) => {
                let role = Service::new(&link.swarm, &link.mailbox).reader(&request.caller)?.role;
                let pools: Vec<_> =
                    link.swarm.pools_of(&role).filter_map(|(pool, _)| link.swarm.mailbox_of(pool)).collect();
                // Locking a store makes its directories. A store that is locked already has them.
                pools.iter().for_each(|pool| drop(pool.lock(LockWait::Brief)));
                ([pools, vec![&link.mailbox]].concat(), MAX_WAIT)
            }
            Call::Watch(Watch::Outcomes(_)) => {
                // However busy the swarm is, checking takes at most half of the time.
                clock.sleep(self.woke_at.map_or(Duration::ZERO, |at| clock.since(at).min(MAX_WAIT_FOR_OUTCOMES)));
                (link.swarm.mailboxes().collect(), beat.min(MAX_WAIT_FOR_OUTCOMES))
            }
            _ => (vec![&link.mailbox], beat.min(MAX_WAIT)),
        };
        // Watch first and check second, so that no change falls between the two.
        let watches = self.watches.take().map_or_else(Watches::new, Ok).map_err(cannot_watch)?;
        let watches = &*self.watches.insert(watches);
        let watched = mailboxes.iter().try_for_each(|mailbox| add_watches(link, mailbox, watches));
        watched.and_then(|()| watches.read(|_| {})).map_err(cannot_watch)?;
        let response = link.serve_here(request)?;
        if matches!(response, Response::Pending) {
            is_readable_within(watches, Some(timeout)).map_err(cannot_watch)?;
        }
        self.woke_at = Some(clock.instant());
        Ok(response)
    }
}

/// Watches the mail that `mailbox` has received, and its pauses. A mailbox that is missing or mounted is skipped.
fn add_watches(link: &Link, mailbox: &Mailbox, watches: &Watches) -> io::Result<()> {
    let directory = link.directories.of(&mailbox.worktree);
    let folders = [Folder::New, Folder::InProcess, Folder::Failed, Folder::Outbox].map(Folder::path);
    let mut dirs = folders.into_iter().chain([Path::new(layout::INBOX)]);
    match mailbox
        .locate()
        .and_then(|()| dirs.try_for_each(|dir| directory.watch(watches, dir, Interest::Finished).map(drop)))
    {
        Err(error) if is_covered(&error) => Ok(()),
        watched => if_present(watched).map(drop),
    }
}
