//! The readers who are blocked until there is work, and which of them may go on.
//!
//! An open of `inbox/wait` claims nothing, since its process may be killed before it reads. A released reader
//! has a turn instead, which holds one task back from the other waiters until it reads or closes.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::error::Later;
use super::{CallContext, Error, HandleId, Limit, ReadRange, RequestId, Result};
use crate::queue::mailbox::heartbeat;
use crate::queue::work::{claim, pools};
use crate::queue::{BlockedReader, Mailbox, Queue, Reader, Swarm, WaitGuard};
use crate::service::Inquiry;

const MAX_WAITERS: usize = 1024;
/// A turn ends after this time, so that a reader that opens and never reads cannot starve the others.
const TURN: Duration = Duration::from_secs(1);

struct Turn {
    reader: Reader,
    ends: Instant,
    /// Dropping this makes the other waiters check again.
    _listener: BlockedReader,
}

pub(super) struct Waiters {
    queue: Arc<Queue>,
    mailbox: Arc<Mailbox>,
    /// While a role has a blocked reader, no wake-up is typed to it.
    blocked: HashMap<RequestId, BlockedReader>,
    turns: HashMap<HandleId, Turn>,
    /// The senders who are blocked until their mail ends.
    senders: HashMap<RequestId, Option<WaitGuard>>,
    /// The senders whose `open` has returned but who have not read yet. No other reader may claim their answers.
    released_senders: HashMap<HandleId, WaitGuard>,
}

impl Waiters {
    pub fn new(queue: Arc<Queue>, mailbox: Arc<Mailbox>) -> Self {
        Self {
            queue,
            mailbox,
            blocked: HashMap::new(),
            turns: HashMap::new(),
            senders: HashMap::new(),
            released_senders: HashMap::new(),
        }
    }

    /// Succeeds if there is work for `reader`. Otherwise the call has to wait, or has been interrupted.
    pub fn await_work(&mut self, reader: &Reader, context: CallContext) -> Result<()> {
        let swarm = self.queue.swarm();
        let listener =
            self.blocked.get(&context.request).filter(|listener| listener.is_still_for(&swarm, &reader.role));
        let versions = listener.map(BlockedReader::pool_versions);
        let in_pools = pools::count_for_role(&swarm, &reader.role)?;
        if self.has_work_for(&swarm, reader, in_pools)? {
            return Ok(());
        }
        if context.is_interrupted {
            return Err(Error::Interrupted);
        }
        match listener.zip(versions) {
            Some((listener, versions)) if in_pools > 0 => listener.yield_turn(&versions),
            Some(_) => {}
            None if self.blocked.len() >= MAX_WAITERS => return Err(Limit::Waiters.into()),
            None => {
                self.blocked.insert(context.request, BlockedReader::new(&swarm, &self.mailbox, &reader.role));
                // Check again: mail that reached a pool before the reader joined its line has woken nobody.
                if swarm.pools_of(&reader.role).next().is_some() {
                    return self.await_work(reader, context);
                }
            }
        }
        Err(Error::Later(Later::Mail(None)))
    }

    /// Like `await_work`, for the read that is about to claim.
    pub fn await_claim(
        &mut self,
        handle: HandleId,
        reader: &Reader,
        span: ReadRange,
        context: CallContext,
    ) -> Result<()> {
        // `sendfile` keeps its output locked during a read, so for it the check at `open` has to be enough.
        let check_heard = || if span.is_cached { Ok(()) } else { context.check_output_is_read() };
        let result = self.await_work(reader, context).and_then(|()| check_heard());
        result.inspect_err(|_| self.end_turn(handle))
    }

    fn has_work_for(&self, swarm: &Swarm, reader: &Reader, in_pools: usize) -> Result<bool> {
        let mut index = self.mailbox.index()?;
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
        Ok(waiting > with_turns.len()
            && claim::claims_available(swarm, &self.mailbox, &reader.role)? > with_turns.len())
    }

    /// Registers a sender whose mail is still open. Returns the error that parks its call.
    pub fn block_sender(&mut self, inquiry: &Inquiry, context: CallContext) -> Error {
        if context.is_interrupted {
            return Error::Interrupted;
        }
        if !self.senders.contains_key(&context.request) && self.senders.len() >= MAX_WAITERS {
            return Limit::Waiters.into();
        }
        self.senders.entry(context.request).or_insert_with(|| inquiry.begin_wait());
        Error::Later(Later::Swarm(heartbeat::interval(inquiry.service.mailbox)))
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
    pub fn give_turn(&mut self, request: RequestId, handle: HandleId, reader: Reader) {
        let new = || BlockedReader::new(&self.queue.swarm(), &self.mailbox, &reader.role);
        let ends = self.mailbox.clock().instant() + TURN;
        let listener = self.blocked.remove(&request).unwrap_or_else(new);
        self.turns.insert(handle, Turn { reader, ends, _listener: listener });
    }

    pub fn end_turn(&mut self, handle: HandleId) {
        self.turns.remove(&handle);
        self.released_senders.remove(&handle);
    }

    /// Ends the turns whose time is up. Returns when the next one ends.
    pub fn expire_turns(&mut self) -> Option<Instant> {
        let now = self.mailbox.clock().instant();
        self.turns.retain(|_, turn| turn.ends > now);
        self.turns.values().map(|turn| turn.ends).min()
    }
}
