//! Empty files without a name, made ahead of time on another thread, so that staging need not wait for an inode.
//!
//! Making a file can be slow: each stamp frees an inode, and ext4 without a journal steps past every lately freed one.

use std::fs::File;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, OnceLock};
use std::thread;

use parking_lot::Mutex;

use crate::sys::files;

/// The spares of one store. They vanish with this, or with the process.
#[derive(Clone, Default)]
pub(super) struct Spares(Arc<Mutex<Vec<File>>>);

type Order = (Spares, Arc<File>);

impl Spares {
    /// Takes one if it is ready, and has the next made for `dir`.
    pub fn take(&self, dir: &Arc<File>) -> Option<File> {
        static MAKER: OnceLock<Sender<Order>> = OnceLock::new();
        let spare = self.0.lock().pop();
        let _staging_works_without = MAKER.get_or_init(start_maker).send((self.clone(), dir.clone()));
        spare
    }
}

fn start_maker() -> Sender<Order> {
    /// A role that sends to itself stages two files at once.
    const MOST: usize = 2;
    let (sender, orders) = channel::<Order>();
    let _staging_works_without = thread::Builder::new().name("spares".to_owned()).spawn(move || {
        for (Spares(ready), dir) in orders {
            while ready.lock().len() < MOST {
                let Ok(file) = files::make_nameless(&dir) else { break };
                ready.lock().push(file);
            }
        }
    });
    sender
}
