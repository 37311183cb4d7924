//! Tracks the processes that are blocked on `inbox/wait` or `sent/wait`, and decides which of them to wake.
//!
//! Opening `inbox/wait` claims nothing, since the process may be killed before it reads. A woken reader gets a
//! short reservation instead, which keeps one task from the other waiters until it reads or closes.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use super::{Backing, CallContext, Error, HandleId, Limit, RequestId, Result, RetryWhen};
use crate::queue::mailbox::heartbeat;
use crate::queue::work::{claim, pools};
use crate::queue::{BlockedReader, Mailbox, Reader, Swarm, WaitGuard};
use crate::service::{Inquiry, Outcomes};

const MAX_WAITERS: usize = 1024;
/// How long a task stays reserved for a woken reader, so that one that opens and never reads cannot starve the others.
const RESERVATION_TIMEOUT: Duration = Duration::from_secs(1);

struct TaskReservation {
    reader: Reader,
    ends: Instant,
    /// Keeps the reader registered as blocked. Dropping it wakes the other waiters, which then look for work again.
    _blocked: BlockedReader,
}

#[derive(Default)]
pub(super) struct Waiters {
    /// The readers who are blocked waiting for work. While a role has one, no wake-up is typed into its terminal.
    blocked: HashMap<RequestId, BlockedReader>,
    reservations: HashMap<HandleId, TaskReservation>,
    /// The senders who are blocked waiting for the outcome of mail that they sent.
    senders: HashMap<RequestId, Option<WaitGuard>>,
    /// Senders who have opened `sent/wait` but not read it yet. Each guard keeps others from claiming their answers.
    woken_senders: HashMap<HandleId, WaitGuard>,
}

impl Waiters {
    /// Succeeds if there is work for `reader`. Otherwise returns `MustWait`, or `Interrupted` after a signal.
    pub fn await_work(&mut self, backing: &Backing, reader: &Reader, call: CallContext) -> Result<()> {
        let swarm = backing.queue.swarm();
        let blocked = self.blocked.get(&call.request).filter(|blocked| blocked.is_registered_for(&swarm, &reader.role));
        let versions = blocked.map(BlockedReader::pool_versions);
        let in_pools = pools::count_for_role(&swarm, &reader.role)?;
        if self.has_work_for(&swarm, &backing.mailbox, reader, in_pools)? {
            return Ok(());
        }
        if call.is_interrupted {
            return Err(Error::Interrupted);
        }
        match blocked.zip(versions) {
            Some((blocked, versions)) if in_pools > 0 => blocked.pass_to_next_reader(&versions),
            Some(_) => {}
            None if self.blocked.len() >= MAX_WAITERS => return Err(Limit::Waiters.into()),
            None => {
                self.blocked.insert(call.request, BlockedReader::new(&swarm, &backing.mailbox, &reader.role));
                // Look for work again: mail that reached a pool just before this reader was registered woke nobody.
                if swarm.pools_of(&reader.role).next().is_some() {
                    return self.await_work(backing, reader, call);
                }
            }
        }
        Err(Error::MustWait(RetryWhen::MailboxChanges(None)))
    }

    fn has_work_for(&self, swarm: &Swarm, mailbox: &Mailbox, reader: &Reader, in_pools: usize) -> Result<bool> {
        let mut index = mailbox.index()?;
        if index.has_work(reader)? {
            return Ok(true);
        }
        let waiting = index.waiting_count(&reader.role)? + in_pools;
        if waiting == 0 {
            return Ok(false);
        }
        // Each other reader with a reservation is about to claim one of the waiting tasks.
        let mut rivals: HashSet<&Reader> = HashSet::new();
        for other in self.reservations.values().map(|reserved| &reserved.reader) {
            if other.role == reader.role && other != reader && !index.has_work(other)? {
                rivals.insert(other);
            }
        }
        drop(index);
        // Compare the cheap count of file names first, so that most waiters never open a file in `claims_available`.
        Ok(waiting > rivals.len() && claim::claims_available(swarm, mailbox, &reader.role)? > rivals.len())
    }

    /// Succeeds once the sender need not wait for its mail any longer. Otherwise returns `MustWait` or `Interrupted`.
    pub fn await_outcomes(&mut self, inquiry: &Inquiry, call: CallContext) -> Result<()> {
        if inquiry.can_end_wait()? { Ok(()) } else { Err(self.block_sender(inquiry, call)) }
    }

    /// Ends a sender's wait and returns the outcomes of its mail. Returns `MustWait` if the wait is not over after all.
    pub fn take_outcomes(&mut self, inquiry: &Inquiry, call: CallContext) -> Result<Outcomes> {
        inquiry.end_wait(call.lock_wait)?.ok_or_else(|| self.block_sender(inquiry, call))
    }

    /// Registers a sender as waiting for the outcome of its mail. Returns the error that makes its call retry later.
    fn block_sender(&mut self, inquiry: &Inquiry, call: CallContext) -> Error {
        if call.is_interrupted {
            return Error::Interrupted;
        }
        if !self.senders.contains_key(&call.request) && self.senders.len() >= MAX_WAITERS {
            return Limit::Waiters.into();
        }
        self.senders.entry(call.request).or_insert_with(|| inquiry.begin_wait());
        Error::MustWait(RetryWhen::SwarmChanges(heartbeat::interval(inquiry.service.mailbox)))
    }

    /// Keeps a woken sender's answers from other readers until `handle` is read or closed.
    pub fn reserve_answers(&mut self, request: RequestId, handle: HandleId) {
        self.woken_senders.extend(self.senders.remove(&request).flatten().map(|waiting| (handle, waiting)));
    }

    /// Unregisters a waiting reader or sender, once its filesystem call has been answered.
    pub fn end_wait(&mut self, request: RequestId) {
        self.blocked.remove(&request);
        self.senders.remove(&request);
    }

    /// Briefly reserves a task for a woken reader. It stays in its pool's queue, so no other member wakes for the task.
    pub fn reserve_task(&mut self, backing: &Backing, request: RequestId, handle: HandleId, reader: Reader) {
        let new = || BlockedReader::new(&backing.queue.swarm(), &backing.mailbox, &reader.role);
        let ends = backing.mailbox.clock().instant() + RESERVATION_TIMEOUT;
        let blocked = self.blocked.remove(&request).unwrap_or_else(new);
        self.reservations.insert(handle, TaskReservation { reader, ends, _blocked: blocked });
    }

    pub fn end_reservation(&mut self, handle: HandleId) {
        self.reservations.remove(&handle);
        self.woken_senders.remove(&handle);
    }

    /// Drops the task reservations that have expired by `now`. Returns when the next one expires.
    pub fn expire_reservations(&mut self, now: Instant) -> Option<Instant> {
        self.reservations.retain(|_, reserved| reserved.ends > now);
        self.reservations.values().map(|reserved| reserved.ends).min()
    }
}
