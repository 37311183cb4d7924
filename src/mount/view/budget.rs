//! A bound on the memory that a mount's open pages, listings and requests hold together.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{Limit, Result};

const MAX_BYTES: usize = 64 << 20;

#[derive(Clone, Default)]
pub(super) struct Budget(Arc<AtomicUsize>);

impl Budget {
    /// Ask before making a text, since making it may claim mail. So the last one may go past the bound.
    pub fn check(&self) -> Result<()> {
        if self.0.load(Relaxed) < MAX_BYTES { Ok(()) } else { Err(Limit::Memory.into()) }
    }

    /// Counts `bytes` for as long as the result lives.
    pub fn hold<T>(&self, value: T, bytes: usize) -> Held<T> {
        self.0.fetch_add(bytes, Relaxed);
        Held { value, bytes, budget: self.clone() }
    }

    pub fn hold_text(&self, text: Vec<u8>) -> Held<Vec<u8>> {
        let bytes = text.capacity();
        self.hold(text, bytes)
    }
}

pub(super) struct Held<T> {
    value: T,
    bytes: usize,
    budget: Budget,
}

impl<T> Deref for Held<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for Held<T> {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.bytes, Relaxed);
    }
}
