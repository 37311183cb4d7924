//! Locking one mailbox, or the several mailboxes of a send.
//!
//! A mutex guards this process's cache, and an `flock` keeps other processes out. Neither is held while waiting for
//! an `flock`, so a stuck process delays only the callers who need its mailbox.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::MutexGuard;

use super::{Error, Index, LocalRoles, Mailbox, MailboxCache, ProcessKind, Result, accept};
use crate::store::{Attach, Store};

/// The longest wait for a lock, so that a suspended command that holds one cannot hang agents for ever.
pub const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// How long to wait for a mailbox that another process has locked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockWait {
    /// Wait a few milliseconds, then fail with `Error::Locked` and nothing changed, so that the caller can retry.
    Brief,
    /// Wait longer, as a last try once `LOCK_TIMEOUT` has passed. A send then skips recipients that are still locked.
    LastTry,
}

impl LockWait {
    /// Chooses how long to wait for a lock next, given that the caller has already been retrying for `waited`.
    pub fn after(waited: Duration) -> Self {
        if waited < LOCK_TIMEOUT { Self::Brief } else { Self::LastTry }
    }
}

impl Mailbox {
    /// Locks the mailbox for a change. Also creates its missing directories and requeues interrupted sends.
    pub fn lock(&self, lock_wait: LockWait) -> Result<Locked<'_>> {
        Ok(Locks::take(self, [], lock_wait)?.home)
    }

    fn try_lock(&self) -> Result<Locked<'_>> {
        /// The longest wait for the cache's mutex. It is held only during disk work, so a timeout means a stuck disk.
        const MUTEX_TIMEOUT: Duration = Duration::from_secs(1);
        let cache = self.cache.try_lock_for(MUTEX_TIMEOUT).ok_or_else(|| Error::Locked(self.path()))?;
        self.attach(Attach::Create)?;
        if !self.store.disk().try_lock()? {
            return Err(Error::Locked(self.path()));
        }
        // A command that was routed to the plain directory must not change it behind a new mount. It will try again.
        if self.context.process == ProcessKind::Command && self.store.disk().is_newly_covered() {
            self.store.disk().unlock();
            return Err(Error::Locked(self.path()));
        }
        // A command that had the lock as the mount appeared may have changed the directory, and is done now.
        if self.is_newly_mounted.swap(false, Relaxed) {
            self.store.mark_stale();
        }
        let cache = self.invalidate_if_stale(cache);
        let changes_before = self.store.changes();
        let mut locked = Locked { mailbox: self, store: &self.store, roles: self.roles(), cache, changes_before };
        // Prepare the store on first use, or if a standard directory is gone: without a mount, anyone can remove one.
        if !(locked.cache.is_prepared && (self.is_mounted() || self.store.has_standard_dirs()?)) {
            self.store.prepare()?;
            // Put interrupted sends back in the outbox, where duplicate checks and id numbering will see them.
            accept::requeue_pledges(&mut locked)?;
            locked.cache.is_prepared = true;
        }
        Ok(locked)
    }
}

/// A guard that gives exclusive use of a mailbox, among all threads and handoff-fs processes.
pub struct Locked<'a> {
    pub(in crate::queue) mailbox: &'a Mailbox,
    pub(in crate::queue) store: &'a Store,
    pub(in crate::queue) roles: Arc<LocalRoles>,
    pub(in crate::queue) cache: MutexGuard<'a, MailboxCache>,
    changes_before: u64,
}

impl Locked<'_> {
    pub(in crate::queue) fn index(&mut self) -> &mut Index {
        &mut self.cache.index
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.cache.invalidate();
        }
        self.store.disk().unlock();
        if self.store.changes() != self.changes_before {
            self.mailbox.announce_change();
        }
    }
}

/// The locks on a sender's mailbox and on its recipients'.
pub struct Locks<'a> {
    pub home: Locked<'a>,
    /// Each recipient's lock, or the error that prevented it, by worktree.
    others: BTreeMap<&'a Path, Result<Locked<'a>>>,
}

impl<'a> Locks<'a> {
    /// Locks `home` and `others` together. While waiting for a busy mailbox, it releases the locks on the rest.
    pub fn take(home: &'a Mailbox, others: impl IntoIterator<Item = &'a Mailbox>, lock_wait: LockWait) -> Result<Self> {
        // Threads wait for each other's mutexes, so locking in path order prevents a deadlock.
        let in_order: BTreeMap<_, _> = others.into_iter().chain([home]).map(|it| (it.worktree.as_path(), it)).collect();
        let start = home.clock().instant();
        let timeout = Duration::from_millis(if lock_wait == LockWait::Brief { 5 } else { 250 });
        let has_time = || home.clock().since(start) < timeout;
        loop {
            let mut locks: BTreeMap<_, _> = in_order.iter().map(|(&path, it)| (path, it.try_lock())).collect();
            let busy = in_order.values().zip(locks.values()).find(|(_, lock)| matches!(lock, Err(Error::Locked(_))));
            match busy.map(|(&mailbox, _)| mailbox) {
                Some(busy) if has_time() => {
                    drop(locks);
                    while has_time() && matches!(busy.try_lock(), Err(Error::Locked(_))) {
                        busy.clock().back_off(start, Duration::from_millis(2));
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

    /// Returns the held lock on `mailbox`, or the error that prevented locking it.
    pub fn of(&mut self, mailbox: &Mailbox) -> Result<&mut Locked<'a>, &Error> {
        let other = self.others.get_mut(mailbox.worktree.as_path());
        other.map_or(Ok(&mut self.home), |lock| lock.as_mut().map_err(|error| &*error))
    }

    pub fn release_others(&mut self) {
        self.others.clear();
    }
}
