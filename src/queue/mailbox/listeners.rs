//! Waking threads when mail changes, without polling.
//!
//! Readers who are blocked on a pool form a queue, and a change to the pool wakes only the first. That reader takes
//! its task, or finds none that it may take, and wakes the next. So a task costs the same however many members wait.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::{Mailbox, Swarm};
use crate::handoff::RoleName;

#[derive(Default)]
pub struct ChangeSignal {
    count: Mutex<u64>,
    raised: Condvar,
    /// Other signals to raise along with this one.
    followers: Mutex<Vec<Arc<ChangeSignal>>>,
}

impl ChangeSignal {
    pub fn raise(&self) {
        *self.count.lock() += 1;
        self.raised.notify_all();
        self.followers.lock().iter().for_each(|follower| follower.raise());
    }

    pub fn add_follower(&self, follower: &Arc<Self>) {
        let mut followers = self.followers.lock();
        if !followers.iter().any(|known| Arc::ptr_eq(known, follower)) {
            followers.push(follower.clone());
            // Wake the new follower once, since it may have missed a change just before it was added.
            follower.raise();
        }
    }

    pub fn remove_follower(&self, follower: &Arc<Self>) {
        self.followers.lock().retain(|known| !Arc::ptr_eq(known, follower));
    }

    /// Returns the number of changes signalled. To miss none, read it before checking the queue and pass it to `wait`.
    pub fn count(&self) -> u64 {
        *self.count.lock()
    }

    /// Blocks until the change count differs from `seen`, or until `timeout` has passed.
    pub fn wait(&self, seen: u64, timeout: Option<Duration>) {
        self.raised.wait_while_for(&mut self.count.lock(), |count| *count == seen, timeout.unwrap_or(Duration::MAX));
    }
}

/// An entry in a mailbox's list of the readers that are blocked waiting for mail.
#[derive(Clone)]
pub(super) struct ListenerEntry {
    id: u64,
    role: RoleName,
    home: Weak<Mailbox>,
    /// The pool's change counter at the time when this reader last found nothing in it to claim.
    checked_version: Option<u64>,
}

impl Mailbox {
    pub fn has_listener(&self, role: &RoleName) -> bool {
        self.listeners.lock().iter().any(|listener| listener.role == *role)
    }

    pub fn listener_count(&self) -> usize {
        self.listeners.lock().len()
    }

    /// Wakes the first blocked reader that has not checked this pool since the pool last changed.
    pub(super) fn wake_next_listener(&self) {
        let version = Some(self.version());
        let next = self.listeners.lock().iter().find(|it| it.checked_version != version).map(|it| it.home.clone());
        if let Some(home) = next.and_then(|home| home.upgrade()) {
            home.announce_change();
        }
    }
}

/// A guard that registers a role as waiting for mail in its mailbox and its pools, until the guard is dropped.
pub struct BlockedReader {
    id: u64,
    role: RoleName,
    home: Arc<Mailbox>,
    pools: Vec<Arc<Mailbox>>,
}

impl BlockedReader {
    pub fn new(swarm: &Swarm, home: &Arc<Mailbox>, role: &RoleName) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let listener = ListenerEntry { id, role: role.clone(), home: Arc::downgrade(home), checked_version: None };
        let pools: Vec<Arc<Mailbox>> = swarm.pools_of(role).map(|(_, pool)| pool.clone()).collect();
        pools.iter().chain([home]).for_each(|mailbox| mailbox.listeners.lock().push(listener.clone()));
        Self { id, role: listener.role, home: home.clone(), pools }
    }

    /// Whether this reader is registered for `role` and its current pools. Settings can change during a wait.
    pub fn is_registered_for(&self, swarm: &Swarm, role: &RoleName) -> bool {
        let pools = swarm.pools_of(role).map(|(_, pool)| Arc::as_ptr(pool));
        self.role == *role && pools.eq(self.pools.iter().map(Arc::as_ptr))
    }

    /// Returns each pool's change counter. Read these before looking for work, for `pass_to_next_reader`.
    pub fn pool_versions(&self) -> Vec<u64> {
        self.pools.iter().map(|pool| pool.version()).collect()
    }

    /// Records that this reader found nothing to claim in its pools, and wakes the next blocked reader of each pool.
    pub fn pass_to_next_reader(&self, versions: &[u64]) {
        for (pool, &version) in self.pools.iter().zip(versions) {
            for listener in pool.listeners.lock().iter_mut().filter(|listener| listener.id == self.id) {
                listener.checked_version = Some(version);
            }
            pool.wake_next_listener();
        }
    }
}

impl Drop for BlockedReader {
    fn drop(&mut self) {
        for mailbox in self.pools.iter().chain([&self.home]) {
            mailbox.listeners.lock().retain(|listener| listener.id != self.id);
        }
        self.pools.iter().for_each(|pool| pool.wake_next_listener());
        self.home.announce_change();
    }
}
