//! Bounds what the threads of `run` do at the same time.

use std::collections::HashSet;

use parking_lot::{Condvar, Mutex};

pub(super) struct Semaphore {
    total: usize,
    free: Mutex<usize>,
    freed: Condvar,
}

struct Permits<'a>(&'a Semaphore, usize);

impl Semaphore {
    pub fn new(total: usize) -> Self {
        Self { total, free: Mutex::new(total), freed: Condvar::new() }
    }

    /// Runs `work` once `count` permits are free, or all of them if there are not so many.
    pub fn with_permits<T>(&self, count: usize, work: impl FnOnce() -> T) -> T {
        let count = count.min(self.total);
        let mut free = self.free.lock();
        self.freed.wait_while(&mut free, |free| *free < count);
        *free -= count;
        drop(free);
        let _permits = Permits(self, count);
        work()
    }
}

impl Drop for Permits<'_> {
    fn drop(&mut self) {
        let Self(semaphore, count) = *self;
        *semaphore.free.lock() += count;
        semaphore.freed.notify_all();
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
