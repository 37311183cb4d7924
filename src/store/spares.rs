//! Empty, unnamed files that a background thread makes in advance, so that a send need not wait for an inode.
//!
//! Each stamp frees an inode, and ext4 without a journal skips over every recently freed one when it makes a file.

use std::fs::File;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, OnceLock};
use std::thread;

use parking_lot::Mutex;

use crate::sys::files;

/// A role that sends to itself stages two files at once.
const SPARES_PER_STORE: usize = 2;

/// The spare files of one store. The kernel frees them when they are closed.
#[derive(Clone, Default)]
pub(super) struct Spares(Arc<Mutex<Vec<File>>>);

impl Spares {
    /// Takes a spare file if one is ready, and orders a replacement on the filesystem of `dir`.
    pub fn take(&self, dir: &Arc<File>) -> Option<File> {
        static REFILL_ORDERS: OnceLock<Sender<(Spares, Arc<File>)>> = OnceLock::new();
        let spare = self.0.lock().pop();
        // If the thread cannot be reached, there are no spares, and the caller makes its file in the usual way.
        let _ = REFILL_ORDERS.get_or_init(start_refill_thread).send((self.clone(), dir.clone()));
        spare
    }
}

fn start_refill_thread() -> Sender<(Spares, Arc<File>)> {
    let (sender, orders) = channel::<(Spares, Arc<File>)>();
    let _ = thread::Builder::new().name("spares".to_owned()).spawn(move || {
        for (Spares(ready), dir) in orders {
            while ready.lock().len() < SPARES_PER_STORE {
                let Ok(file) = files::create_unnamed(&dir) else { break };
                ready.lock().push(file);
            }
        }
    });
    sender
}
