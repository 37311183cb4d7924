//! How threads learn of changes without polling.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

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
