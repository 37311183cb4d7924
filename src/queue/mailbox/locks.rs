//! Locking the several mailboxes of one send.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Error, LockWait, Locked, Mailbox, Result};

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
