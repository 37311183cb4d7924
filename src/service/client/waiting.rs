//! Blocking in the caller's own process, where there is no mount to do it.

use std::io;
use std::time::{Duration, Instant};

use super::link::{Link, Route};
use crate::queue::follow::waits::Waiting;
use crate::queue::mailbox::heartbeat;
use crate::queue::{LockWait, Mailbox};
use crate::service::error::Error;
use crate::service::handler::Service;
use crate::service::request::{Caller, MailFilter};
use crate::service::values::Next;
use crate::store::{if_present, is_covered};
use crate::sys::wait::is_readable_within;
use crate::sys::watch::{WATCH_CURE, Watches};

/// No event in a mailbox tells that its role has joined a pool, or has been removed.
const UNTIL_ROLES_ARE_READ: Duration = Duration::from_secs(2);

/// What one wait keeps from each look to the next.
#[derive(Default)]
pub struct WaitState {
    watches: Option<Watches>,
    known_to_status: Option<Waiting>,
    woke_at: Option<Instant>,
}

impl WaitState {
    /// Blocks until a plain inbox may have work.
    pub fn await_work(&mut self, link: &Link, caller: &Caller) -> Result<(), Error> {
        if link.route == Route::Mount {
            return Ok(());
        }
        let service = Service::new(&link.swarm, &link.mailbox);
        let reader = service.reader(caller)?;
        let mut wait = || -> io::Result<()> {
            // Watch first, then look, so that nothing comes in between.
            let watches = self.watches()?;
            link.watch(&link.mailbox, watches)?;
            for (_, pool) in link.swarm.pools_of(&reader.role) {
                // Locking a store makes its directories. One that is locked already has them.
                drop(pool.lock(LockWait::Brief));
                link.watch(pool, watches)?;
            }
            watches.read(|_| {})?;
            if matches!(service.peek(&reader)?, Next::Idle(_)) {
                is_readable_within(watches, Some(UNTIL_ROLES_ARE_READ))?;
            }
            Ok(())
        };
        if_present(wait()).map(drop).map_err(cannot_watch(&link.mailbox))
    }

    /// Blocks until any mail may have moved. The first call only begins to watch, so the caller looks again at once.
    pub fn await_outcome(&mut self, link: &Link, caller: &Caller, filter: &MailFilter) -> Result<(), Error> {
        /// No event tells of a new mount, nor of a new mailbox.
        const LONGEST: Duration = Duration::from_secs(1);
        let (clock, woke_at) = (&link.swarm.clock, self.woke_at);
        if self.known_to_status.is_none() && link.route != Route::Mount {
            let inquiry = Service::new(&link.swarm, &link.mailbox).inquire(caller, filter, true);
            self.known_to_status = inquiry.ok().and_then(|inquiry| inquiry.begin_wait());
        }
        let mut wait = || -> io::Result<()> {
            let watches = self.watches()?;
            for mailbox in link.swarm.mailboxes() {
                match mailbox.locate().and_then(|()| link.watch(mailbox, watches)) {
                    Err(error) if is_covered(&error) => {}
                    watched => drop(if_present(watched)?),
                }
            }
            let Some(woke_at) = woke_at else { return Ok(()) };
            // However busy the swarm is, looking takes at most half of the time.
            clock.sleep(clock.since(woke_at).min(LONGEST));
            is_readable_within(watches, Some(heartbeat::interval(&link.mailbox).unwrap_or(LONGEST).min(LONGEST)))?;
            watches.read(|_| {})
        };
        wait().map_err(cannot_watch(&link.mailbox))?;
        self.woke_at = Some(clock.instant());
        Ok(())
    }

    fn watches(&mut self) -> io::Result<&Watches> {
        let watches = self.watches.take().map_or_else(Watches::new, Ok)?;
        Ok(self.watches.insert(watches))
    }
}

fn cannot_watch(mailbox: &Mailbox) -> impl Fn(io::Error) -> Error {
    |error| Error::disk(mailbox, format_args!("cannot watch the inbox ({error}); {WATCH_CURE}"))
}
