//! SwarmForge's scripts edit a header by writing `.headers.*`, unlinking the handoff, and then renaming.
//! A kill between the last two would lose the task, so in a mount that unlink only hides it.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use super::leftovers::ABANDONED_AFTER;
use crate::store::{Disk, Entry, Folder, layout};
use crate::sys::Clock;

pub struct Restamps {
    disk: Arc<dyn Disk>,
    clock: Clock,
    /// The `.headers.*` files made through this mount. Some may have gone since.
    temporaries: HashSet<PathBuf>,
    hidden: HashMap<PathBuf, Instant>,
}

impl Restamps {
    pub fn new(disk: Arc<dyn Disk>, clock: Clock) -> Self {
        Self { disk, clock, temporaries: HashSet::new(), hidden: HashMap::new() }
    }

    /// Takes in that a file has been made at `path`, or renamed to it.
    pub fn note_arrival(&mut self, path: &Path) {
        self.hidden.remove(path);
        if Entry::of(path) == Entry::Restamp {
            self.temporaries.retain(|temporary| self.disk.stat(temporary).is_ok());
            self.temporaries.insert(path.to_owned());
        }
    }

    /// Hides the mail at `path` if it is being restamped, and says whether it did.
    pub fn hide(&mut self, path: &Path) -> io::Result<bool> {
        if !(Entry::of(path).is_protected() && self.is_under_way_in(layout::parent(path))?) {
            return Ok(false);
        }
        self.hidden.retain(|_, since| self.clock.since(*since) < ABANDONED_AFTER);
        self.hidden.insert(path.to_owned(), self.clock.instant());
        Ok(true)
    }

    fn is_under_way_in(&self, dir: &Path) -> io::Result<bool> {
        // A script may have begun before the mount. Only this folder is short enough to list for each `rm`.
        if dir.starts_with(Folder::InProcess.path()) {
            return Ok(self.disk.list(dir)?.iter().any(|entry| Entry::of(&dir.join(&entry.name)) == Entry::Restamp));
        }
        Ok(self.temporaries.iter().any(|file| layout::parent(file) == dir && self.disk.stat(file).is_ok()))
    }

    pub fn is_hidden(&self, path: &Path) -> bool {
        self.hidden.get(path).is_some_and(|&since| self.clock.since(since) < ABANDONED_AFTER)
    }
}
