//! Locking the several mailboxes of one send.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::local_roles::LocalRoles;
use super::sequence::Sequence;
use super::{Error, Index, Mailbox, Memory, ProcessKind, Result, accept};
use crate::store::{Attach, Store};

/// A command that is suspended while it holds a lock must not hang agents for good.
pub const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// How long to wait for a mailbox that another process has locked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockWait {
    /// For an instant. The caller gets `Error::Locked` with nothing done, and tries again later.
    Brief,
    /// For a moment, after `LOCK_TIMEOUT` of brief tries. A send then goes on without those still locked.
    LastTry,
}

impl LockWait {
    /// For a caller that has been making brief tries for so long.
    pub fn after(waited: Duration) -> Self {
        if waited < LOCK_TIMEOUT { Self::Brief } else { Self::LastTry }
    }

    pub(in crate::queue) fn limit(self) -> Duration {
        match self {
            Self::Brief => Duration::from_millis(5),
            Self::LastTry => Duration::from_millis(250),
        }
    }
}

impl Mailbox {
    /// Locks the mailbox for a change, first making its directories and clearing up after any failure.
    pub fn lock(&self, lock_wait: LockWait) -> Result<Locked<'_>> {
        let start = self.clock().instant();
        loop {
            match self.try_lock() {
                Err(Error::Locked(_)) if self.clock().since(start) < lock_wait.limit() => self.pause(start),
                locked => return locked,
            }
        }
    }

    /// Pauses between tries for a lock that has been wanted since `start`.
    pub(in crate::queue) fn pause(&self, start: Instant) {
        self.clock().back_off(start, Duration::from_millis(2));
    }

    pub(in crate::queue) fn try_lock(&self) -> Result<Locked<'_>> {
        /// Another thread has the mutex only while it works on the disk. That takes longer if the disk is stuck.
        const MAX_WORK: Duration = Duration::from_secs(1);
        let memory = self.memory.try_lock_for(MAX_WORK).ok_or_else(|| Error::Locked(self.path()))?;
        self.attach(Attach::Create)?;
        if !self.store.disk().try_lock()? {
            return Err(Error::Locked(self.path()));
        }
        let (memory, changes_before) = (self.trusted(memory), self.store.changes());
        let mut locked = Locked { mailbox: self, store: &self.store, roles: self.roles(), memory, changes_before };
        // A directory that is not mounted can lose parts at any time.
        if !(locked.memory.is_prepared && (self.is_mounted() || self.store.is_whole()?)) {
            self.store.prepare()?;
            // Whoever looks for an earlier send, or issues an id, must find the interrupted ones.
            accept::redeem_pledges(&mut locked)?;
            locked.memory.is_prepared = true;
        }
        Ok(locked)
    }
}

/// Sole use of a mailbox, among all threads and handoff-fs processes.
pub struct Locked<'a> {
    pub(in crate::queue) mailbox: &'a Mailbox,
    pub(in crate::queue) store: &'a Store,
    pub(in crate::queue) roles: Arc<LocalRoles>,
    pub(in crate::queue) memory: MutexGuard<'a, Memory>,
    changes_before: u64,
}

impl Locked<'_> {
    pub(in crate::queue) fn index(&mut self) -> &mut Index {
        &mut self.memory.index
    }

    pub(in crate::queue) fn sequence(&mut self) -> Sequence<'_> {
        Sequence {
            store: self.store,
            roles: &self.roles,
            clock: self.mailbox.clock(),
            highest: &mut self.memory.highest_ticket,
            saves_highest: self.mailbox.runner() == ProcessKind::Command,
            is_mounted: self.mailbox.is_mounted(),
        }
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.memory.forget();
        }
        self.store.disk().unlock();
        if self.store.changes() != self.changes_before {
            self.mailbox.announce_change();
        }
    }
}

/// The sender's mailbox and the recipients', locked.
pub(in crate::queue) struct Locks<'a> {
    pub home: Locked<'a>,
    /// By worktree. A recipient's mailbox may be out of reach.
    others: BTreeMap<&'a Path, Result<Locked<'a>>>,
}

impl<'a> Locks<'a> {
    /// While one mailbox is awaited, none of the others is held.
    pub fn take(home: &'a Mailbox, others: impl IntoIterator<Item = &'a Mailbox>, lock_wait: LockWait) -> Result<Self> {
        // Threads wait for each other's mutexes, so all take them in the order of their paths.
        let in_order: BTreeMap<&Path, &Mailbox> =
            others.into_iter().chain([home]).map(|mailbox| (mailbox.worktree.as_path(), mailbox)).collect();
        let (clock, start) = (home.clock(), home.clock().instant());
        let has_time = || clock.since(start) < lock_wait.limit();
        loop {
            let mut locks: BTreeMap<&Path, Result<Locked>> =
                in_order.iter().map(|(&worktree, mailbox)| (worktree, mailbox.try_lock())).collect();
            let busy = in_order.values().zip(locks.values()).find(|(_, lock)| matches!(lock, Err(Error::Locked(_))));
            match busy.map(|(&mailbox, _)| mailbox) {
                Some(busy) if has_time() => {
                    drop(locks);
                    while has_time() && matches!(busy.try_lock(), Err(Error::Locked(_))) {
                        busy.pause(start);
                    }
                }
                Some(busy) if lock_wait == LockWait::Brief => return Err(Error::Locked(busy.path())),
                _ => {
                    let home = locks.remove(home.worktree.as_path()).ok_or_else(|| Error::Vanished(home.path()))??;
                    return Ok(Self { home, others: locks });
                }
            }
        }
    }

    /// The lock on `mailbox`, or why there is none.
    pub fn of(&mut self, mailbox: &Mailbox) -> std::result::Result<&mut Locked<'a>, &Error> {
        match self.others.get_mut(mailbox.worktree.as_path()) {
            None => Ok(&mut self.home),
            Some(lock) => lock.as_mut().map_err(|error| &*error),
        }
    }

    pub fn release_others(&mut self) {
        self.others.clear();
    }
}
