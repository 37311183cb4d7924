//! The readers who are blocked until there is work, and which of them may go on.
//!
//! An open of `inbox/wait` claims nothing, since its process may be killed before it reads. A released reader
//! has a turn instead, which holds one task back from the other waiters until it reads or closes.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use super::{Backing, CallContext, Error, HandleId, Limit, RequestId, Result, RetryWhen};
use crate::queue::mailbox::heartbeat;
use crate::queue::work::{claim, pools};
use crate::queue::{BlockedReader, Mailbox, Reader, Swarm, WaitGuard};
use crate::service::{Inquiry, Outcomes};

const MAX_WAITERS: usize = 1024;
/// A turn ends after this time, so that a reader that opens and never reads cannot starve the others.
const TURN: Duration = Duration::from_secs(1);

struct Turn {
    reader: Reader,
    ends: Instant,
    /// Dropping this makes the other waiters check again.
    _blocked: BlockedReader,
}

#[derive(Default)]
pub(super) struct Waiters {
    /// While a role has a blocked reader, no wake-up is typed to it.
    blocked: HashMap<RequestId, BlockedReader>,
    turns: HashMap<HandleId, Turn>,
    /// The senders who are blocked until their mail ends.
    senders: HashMap<RequestId, Option<WaitGuard>>,
    /// The senders whose `open` has returned but who have not read yet. No other reader may claim their answers.
    released_senders: HashMap<HandleId, WaitGuard>,
}

impl Waiters {
    /// Succeeds if there is work for `reader`. Otherwise the call has to wait, or has been interrupted.
    pub fn await_work(&mut self, backing: &Backing, reader: &Reader, call: CallContext) -> Result<()> {
        let swarm = backing.queue.swarm();
        let blocked = self.blocked.get(&call.request).filter(|blocked| blocked.is_still_for(&swarm, &reader.role));
        let versions = blocked.map(BlockedReader::pool_versions);
        let in_pools = pools::count_for_role(&swarm, &reader.role)?;
        if self.has_work_for(&swarm, &backing.mailbox, reader, in_pools)? {
            return Ok(());
        }
        if call.is_interrupted {
            return Err(Error::Interrupted);
        }
        match blocked.zip(versions) {
            Some((blocked, versions)) if in_pools > 0 => blocked.yield_turn(&versions),
            Some(_) => {}
            None if self.blocked.len() >= MAX_WAITERS => return Err(Limit::Waiters.into()),
            None => {
                self.blocked.insert(call.request, BlockedReader::new(&swarm, &backing.mailbox, &reader.role));
                // Check again: mail that reached a pool before the reader joined its line has woken nobody.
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
        let mut with_turns: HashSet<&Reader> = HashSet::new();
        for other in self.turns.values().map(|turn| &turn.reader) {
            if other.role == reader.role && other != reader && !index.has_work(other)? {
                with_turns.insert(other);
            }
        }
        drop(index);
        // Count the names first, which saves each of many waiters from opening a file.
        Ok(waiting > with_turns.len() && claim::claims_available(swarm, mailbox, &reader.role)? > with_turns.len())
    }

    /// Succeeds if the wait for the mail of `inquiry` is over. Otherwise the call has to wait, or has been interrupted.
    pub fn await_outcomes(&mut self, inquiry: &Inquiry, call: CallContext) -> Result<()> {
        if inquiry.must_wait()? { Err(self.block_sender(inquiry, call)) } else { Ok(()) }
    }

    /// Ends the wait and returns its outcomes, unless the call has to wait after all.
    pub fn take_outcomes(&mut self, inquiry: &Inquiry, call: CallContext) -> Result<Outcomes> {
        inquiry.end_wait(call.lock_wait)?.ok_or_else(|| self.block_sender(inquiry, call))
    }

    /// Registers a sender whose mail is still open. Returns the error that parks its call.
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

    pub fn release_sender(&mut self, request: RequestId, handle: HandleId) {
        self.released_senders.extend(self.senders.remove(&request).flatten().map(|waiting| (handle, waiting)));
    }

    /// Forgets a call that has got its reply.
    pub fn end_wait(&mut self, request: RequestId) {
        self.blocked.remove(&request);
        self.senders.remove(&request);
    }

    /// The reader keeps its place in the line of a pool, so that no other member is released for the same task.
    pub fn give_turn(&mut self, backing: &Backing, request: RequestId, handle: HandleId, reader: Reader) {
        let new = || BlockedReader::new(&backing.queue.swarm(), &backing.mailbox, &reader.role);
        let ends = backing.mailbox.clock().instant() + TURN;
        let blocked = self.blocked.remove(&request).unwrap_or_else(new);
        self.turns.insert(handle, Turn { reader, ends, _blocked: blocked });
    }

    pub fn end_turn(&mut self, handle: HandleId) {
        self.turns.remove(&handle);
        self.released_senders.remove(&handle);
    }

    /// Ends the turns whose time is up. Returns when the next one ends.
    pub fn expire_turns(&mut self, now: Instant) -> Option<Instant> {
        self.turns.retain(|_, turn| turn.ends > now);
        self.turns.values().map(|turn| turn.ends).min()
    }
}
