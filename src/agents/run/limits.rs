//! Limits on what the threads of `run` do at the same time.

use std::collections::HashSet;

use parking_lot::{Condvar, Mutex};

pub(super) struct Semaphore {
    free: Mutex<usize>,
    freed: Condvar,
}

struct Permit<'a>(&'a Semaphore);

impl Semaphore {
    pub fn new(permits: usize) -> Self {
        Self { free: Mutex::new(permits.max(1)), freed: Condvar::new() }
    }

    /// Runs `work` once a permit is free.
    pub fn with_permit<T>(&self, work: impl FnOnce() -> T) -> T {
        let mut free = self.free.lock();
        self.freed.wait_while(&mut free, |free| *free == 0);
        *free -= 1;
        drop(free);
        let _permit = Permit(self);
        work()
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        *self.0.free.lock() += 1;
        self.0.freed.notify_one();
    }
}

/// A set of names, each of which one thread at a time may hold.
#[derive(Default)]
pub(super) struct Reservations {
    held: Mutex<HashSet<String>>,
    freed: Condvar,
}

pub(super) struct Reservation<'a>(&'a Reservations, Vec<String>);

impl Reservations {
    /// Waits until all of `names` are free, and holds them until the result is dropped.
    pub fn reserve(&self, names: Vec<String>) -> Reservation<'_> {
        let mut held = self.held.lock();
        self.freed.wait_while(&mut held, |held| names.iter().any(|name| held.contains(name)));
        held.extend(names.iter().cloned());
        Reservation(self, names)
    }

    /// Holds `names` without waiting for them.
    pub fn reserve_at_once(&self, names: Vec<String>) -> Reservation<'_> {
        self.held.lock().extend(names.iter().cloned());
        Reservation(self, names)
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let Self(all, names) = self;
        all.held.lock().retain(|name| !names.contains(name));
        all.freed.notify_all();
    }
}
