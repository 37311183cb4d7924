//! The readers who are blocked until mail comes.
//!
//! Those who wait on a pool stand in a line, and a change to the pool calls only the first. When it has taken its
//! task, or finds none that it may take, it calls the next. So a task costs the same however many members wait.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::{Mailbox, Swarm};
use crate::handoff::RoleName;

#[derive(Default)]
pub struct ChangeSignal {
    count: Mutex<u64>,
    raised: Condvar,
    /// These are raised whenever this is.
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
            // It may have missed a change just now.
            follower.raise();
        }
    }

    pub fn remove_follower(&self, follower: &Arc<Self>) {
        self.followers.lock().retain(|known| !Arc::ptr_eq(known, follower));
    }

    /// Take this before looking at the queue, and pass it to `wait` afterwards, so that no change is missed.
    pub fn count(&self) -> u64 {
        *self.count.lock()
    }

    /// Returns when the count is no longer `seen`, or after `limit`.
    pub fn wait(&self, seen: u64, limit: Option<Duration>) {
        let mut count = self.count.lock();
        let is_unchanged = |count: &mut u64| *count == seen;
        match limit {
            Some(limit) => _ = self.raised.wait_while_for(&mut count, is_unchanged, limit),
            None => self.raised.wait_while(&mut count, is_unchanged),
        }
    }
}

/// Who is blocked for a mailbox's mail, the longest waiting first.
#[derive(Default)]
pub(in crate::queue) struct Line(Mutex<Vec<Place>>);

struct Place {
    number: u64,
    role: RoleName,
    home: Weak<Mailbox>,
    /// The version of the pool in which it last found nothing to take.
    passed_at: Option<u64>,
}

impl Mailbox {
    pub fn has_listener(&self, role: &RoleName) -> bool {
        self.line.0.lock().iter().any(|place| place.role == *role)
    }

    pub fn listener_count(&self) -> usize {
        self.line.0.lock().len()
    }

    /// Has the first in a pool's line look, unless it has looked since the last change.
    pub(in crate::queue) fn call_next_in_line(&self) {
        let version = Some(self.version());
        let next = self.line.0.lock().iter().find(|place| place.passed_at != version).map(|place| place.home.clone());
        if let Some(home) = next.and_then(|home| home.upgrade()) {
            home.announce_change();
        }
    }
}

/// A role is blocked until mail comes, for as long as this lives.
pub struct BlockedReader {
    number: u64,
    role: RoleName,
    home: Arc<Mailbox>,
    pools: Vec<Arc<Mailbox>>,
}

impl BlockedReader {
    pub fn new(swarm: &Swarm, home: &Arc<Mailbox>, role: &RoleName) -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let number = COUNT.fetch_add(1, Relaxed);
        let pools: Vec<Arc<Mailbox>> = swarm.pools_of(role).map(|(_, pool)| pool.clone()).collect();
        for mailbox in pools.iter().chain([home]) {
            mailbox.line.0.lock().push(Place {
                number,
                role: role.clone(),
                home: Arc::downgrade(home),
                passed_at: None,
            });
        }
        Self { number, role: role.clone(), home: home.clone(), pools }
    }

    /// The roles and the pools may change during a wait.
    pub fn is_still_for(&self, swarm: &Swarm, role: &RoleName) -> bool {
        self.role == *role
            && swarm.pools_of(role).map(|(_, pool)| Arc::as_ptr(pool)).eq(self.pools.iter().map(Arc::as_ptr))
    }

    /// Take this before a look for work, and give it to `pass` if the look finds none.
    pub fn pool_versions(&self) -> Vec<u64> {
        self.pools.iter().map(|pool| pool.version()).collect()
    }

    /// Leaves the mail that waits in its pools to those behind it.
    pub fn pass(&self, versions: &[u64]) {
        for (pool, &version) in self.pools.iter().zip(versions) {
            let mut line = pool.line.0.lock();
            line.iter_mut()
                .filter(|place| place.number == self.number)
                .for_each(|place| place.passed_at = Some(version));
            drop(line);
            pool.call_next_in_line();
        }
    }
}

impl Drop for BlockedReader {
    fn drop(&mut self) {
        for mailbox in self.pools.iter().chain([&self.home]) {
            mailbox.line.0.lock().retain(|place| place.number != self.number);
        }
        self.pools.iter().for_each(|pool| pool.call_next_in_line());
        self.home.announce_change();
    }
}
