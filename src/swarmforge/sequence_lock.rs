//! `sequence.lock`, the directory that `swarm_handoff.sh` makes while it takes a number.

use std::io;
use std::path::Path;
use std::time::Duration;

use crate::store::Store;
use crate::store::layout::SEQUENCE_LOCK;
use crate::sys::Clock;

pub fn path() -> &'static Path {
    Path::new(SEQUENCE_LOCK)
}

/// Tries for the lock for as long as a living script would hold it, and says whether we have it.
pub fn take(store: &Store, clock: &Clock) -> io::Result<bool> {
    for millis in [0, 1, 2, 4, 8, 16] {
        clock.sleep(Duration::from_millis(millis));
        match store.make_dir(path()) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            made => return made.map(|()| true),
        }
    }
    Ok(false)
}
