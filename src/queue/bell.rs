//! How threads learn of changes without polling.

use std::time::Instant;

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
pub struct Bell {
    rings: Mutex<u64>,
    rung: Condvar,
}

impl Bell {
    pub fn ring(&self) {
        *self.rings.lock() += 1;
        self.rung.notify_all();
    }

    /// Take this before looking at the queue, and pass it to `wait` after, to miss nothing.
    pub fn rings(&self) -> u64 {
        *self.rings.lock()
    }

    pub fn wait(&self, heard: u64, deadline: Option<Instant>) {
        let mut rings = self.rings.lock();
        let is_silent = |rings: &mut u64| *rings == heard;
        match deadline {
            Some(deadline) => _ = self.rung.wait_while_until(&mut rings, is_silent, deadline),
            None => self.rung.wait_while(&mut rings, is_silent),
        }
    }
}
