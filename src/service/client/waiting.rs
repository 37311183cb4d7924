//! The calls that block until mail arrives or changes. If the daemon cannot do the waiting, the caller uses inotify.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use super::Agent;
use super::link::Link;
use crate::handoff::Outcome;
use crate::queue::mailbox::heartbeat;
use crate::queue::{LockWait, Mailbox, WaitGuard};
use crate::service::{Call, Error, MailFilter, Next, Outcomes, Request, Response, Service, Watch};
use crate::store::{Folder, if_present, is_covered_by_mount, layout};
use crate::sys::wait::{has_no_reader, is_readable_within};
use crate::sys::watch::{Interest, WATCH_CURE, Watches};

/// The longest single wait on inotify. Changes to the roles or the mounts raise no event, so they must be polled.
const MAX_WAIT: Duration = Duration::from_secs(2);
/// The longest single wait for outcomes. They must be polled, since a recipient's mailbox may not be watchable.
const MAX_WAIT_FOR_OUTCOMES: Duration = Duration::from_secs(1);

/// The inotify watches and other state that a blocking call keeps from one check to the next.
#[derive(Default)]
struct WaitState {
    watches: Option<Watches>,
    /// Registers the wait until dropped, so that `status` can see that the caller is blocked on its sent mail.
    registration: Option<WaitGuard>,
    woke_at: Option<Instant>,
}

impl WaitState {
    /// Serves a `Watch` request in this process. If its condition is not met, waits for an inotify event or a timeout.
    fn watch_locally(&mut self, link: &Link, request: &Request, watch: &Watch) -> Result<Response, Error> {
        let cannot_watch =
            |error| Error::disk(&link.mailbox, format_args!("cannot watch the inbox ({error}); {WATCH_CURE}"));
        let clock = &link.swarm.clock;
        let beat = heartbeat::interval(&link.mailbox).unwrap_or(MAX_WAIT);
        let (mailboxes, timeout) = match watch {
            Watch::Work => {
                let role = Service::new(&link.swarm, &link.mailbox).reader(&request.caller)?.role;
                let pools: Vec<_> =
                    link.swarm.pools_of(&role).filter_map(|(pool, _)| link.swarm.mailbox_of(pool)).collect();
                // Briefly lock each pool to create its directories, so that they can be watched.
                pools.iter().for_each(|pool| drop(pool.lock(LockWait::Brief)));
                ([pools, vec![&link.mailbox]].concat(), MAX_WAIT)
            }
            Watch::Outcomes(_) => {
                // Sleep as long as the last check took, so that checks use at most half the time in a busy swarm.
                clock.sleep(self.woke_at.map_or(Duration::ZERO, |at| clock.since(at).min(MAX_WAIT_FOR_OUTCOMES)));
                (link.swarm.mailboxes().collect(), beat.min(MAX_WAIT_FOR_OUTCOMES))
            }
        };
        // Add the inotify watches before checking the mailbox, so that no change is missed in between.
        let watches = self.watches.take().map_or_else(Watches::new, Ok).map_err(cannot_watch)?;
        let watches = &*self.watches.insert(watches);
        let watched = mailboxes.iter().try_for_each(|mailbox| add_watches(link, mailbox, watches));
        watched.and_then(|()| watches.read(|_| {})).map_err(cannot_watch)?;
        let response = link.serve_locally(request)?;
        if matches!(response, Response::Pending) {
            is_readable_within(watches, Some(timeout)).map_err(cannot_watch)?;
        }
        self.woke_at = Some(clock.instant());
        Ok(response)
    }
}

/// Adds inotify watches for a mailbox's mail folders and pause files. A missing or mounted mailbox is skipped.
fn add_watches(link: &Link, mailbox: &Mailbox, watches: &Watches) -> io::Result<()> {
    let directory = link.directories.of(&mailbox.worktree);
    let folders = [Folder::Blocked, Folder::New, Folder::InProcess, Folder::Failed, Folder::Outbox].map(Folder::path);
    let mut dirs = folders.into_iter().chain([Path::new(layout::INBOX)]);
    match mailbox
        .locate()
        .and_then(|()| dirs.try_for_each(|dir| directory.watch(watches, dir, Interest::Finished).map(drop)))
    {
        Err(error) if is_covered_by_mount(&error) => Ok(()),
        watched => if_present(watched).map(drop),
    }
}

impl Agent {
    /// Blocks until the condition `watch` is met, and returns true. False means an early wake-up: call it again.
    fn watch(&self, state: &mut WaitState, watch: Watch) -> Result<bool, Error> {
        let response =
            self.ask_or_serve(Call::Watch(watch.clone()), |link, request| state.watch_locally(link, request, &watch))?;
        Ok(matches!(response, Response::Ready))
    }

    /// Blocks until there is work, and claims it. With `is_for_stdout`, fails instead once stdout's reader has gone.
    pub(crate) fn wait_for(&self, is_for_stdout: bool) -> Result<Next, Error> {
        let mut state = WaitState::default();
        loop {
            match check_stdout(is_for_stdout).and_then(|()| self.next_by(Call::Wait { is_for_stdout })) {
                Ok(Next::Idle(idle)) if idle.barrier.is_none() => ignore_busy(self.watch(&mut state, Watch::Work))?,
                Ok(next) => return Ok(next),
                failed => ignore_busy(failed)?,
            }
        }
    }

    /// Blocks until none of the sent mail that `filter` selects is waiting or in process, or until urgent mail arrives.
    pub(crate) fn await_outcomes(&self, filter: MailFilter, is_for_stdout: bool) -> Result<Outcomes, Error> {
        let mut state = WaitState::default();
        loop {
            let call = Call::AwaitOutcomes { filter: filter.clone(), is_for_stdout };
            match check_stdout(is_for_stdout).and_then(|()| self.ask(call)) {
                Ok(Response::Outcomes(outcomes)) => return Ok(outcomes),
                Ok(_) => {
                    if state.registration.is_none() {
                        let link = self.link()?;
                        let inquiry = Service::new(&link.swarm, &link.mailbox).inquire(&self.caller, &filter, true);
                        state.registration = inquiry.ok().and_then(|inquiry| inquiry.begin_wait());
                    }
                    ignore_busy(self.watch(&mut state, Watch::Outcomes(filter.clone())))?;
                }
                failed => ignore_busy(failed)?,
            }
        }
    }

    /// Blocks as `sent --wait` does. Also returns whether any of the mail that was waited for has failed.
    pub(crate) fn await_sent(&self, filter: MailFilter) -> Result<(Outcomes, bool), Error> {
        let before = self.outcomes_by(Call::PeekOutcomes(filter.clone()))?;
        if filter != MailFilter::All {
            // Resolve the filter to ids now, so that a later send does not change which mail `last` means.
            let ids: BTreeSet<String> = before.outcomes.into_iter().map(|outcome| outcome.id).collect();
            let after = self.await_outcomes(MailFilter::Ids(ids.into_iter().collect()), true)?;
            let has_failed = after.has_failure();
            return Ok((after, has_failed));
        }
        // Only failures of open mail and of the latest send count, since that send may fail just before the wait.
        let open = before.outcomes.iter().filter(|outcome| outcome.state.is_open());
        let awaited: Vec<_> = open.chain(before.outcomes.last()).collect();
        let since = awaited.iter().filter_map(|outcome| outcome.created_at).min();
        let after = self.await_outcomes(MailFilter::All, true)?;
        let is_recent = |outcome: &&Outcome| outcome.failed_at.max(outcome.created_at) >= since;
        let mut has_failed = after.outcomes.iter().filter(is_recent).any(|outcome| outcome.state.is_failure());
        // The result lists only the latest finished sends, so look up any other awaited mail separately.
        let listed: BTreeSet<&String> = after.outcomes.iter().map(|outcome| &outcome.id).collect();
        let unlisted: BTreeSet<&String> =
            awaited.iter().map(|outcome| &outcome.id).filter(|id| !listed.contains(id)).collect();
        if !has_failed && !unlisted.is_empty() {
            let unlisted = MailFilter::Ids(unlisted.into_iter().cloned().collect());
            has_failed = self.outcomes_by(Call::PeekOutcomes(unlisted))?.has_failure();
        }
        Ok((after, has_failed))
    }
}

/// Ignores the errors for a locked mailbox or a suspended daemon, so that a wait continues through them.
fn ignore_busy<T>(result: Result<T, Error>) -> Result<(), Error> {
    match result {
        Err(Error::Locked { .. } | Error::NoAnswer { .. }) => Ok(()),
        result => result.map(drop),
    }
}

fn check_stdout(is_for_stdout: bool) -> Result<(), Error> {
    if is_for_stdout && has_no_reader(io::stdout()) { Err(Error::Unheard) } else { Ok(()) }
}
