//! SwarmForge's scripts edit a header by writing `.headers.*`, unlinking the handoff, and then renaming.
//! A kill between the last two would lose the task, so that unlink only hides it.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Instant;

use crate::queue::ABANDONED_AFTER;
use crate::store::{Disk, Folder, layout};

#[derive(Default)]
pub(super) struct Restamps {
    /// The `.headers.*` files made through this mount. Some may have gone since.
    temporaries: HashSet<PathBuf>,
    hidden: HashMap<PathBuf, Instant>,
}

impl Restamps {
    /// Takes in that a file has been made at `path`, or renamed to it.
    pub fn note_arrival(&mut self, path: &Path, disk: &dyn Disk) {
        self.hidden.remove(path);
        if layout::is_restamp(layout::file_name(path)) {
            self.temporaries.retain(|temporary| disk.stat(temporary).is_ok());
            self.temporaries.insert(path.to_owned());
        }
    }

    /// Hides the mail at `path` if it is being restamped, and says whether it did.
    pub fn hide(&mut self, path: &Path, disk: &dyn Disk) -> io::Result<bool> {
        let dir = layout::parent(path);
        // A script may have begun before the mount. Only this folder is short enough to list for each `rm`.
        let is_under_way = match dir.starts_with(Folder::InProcess.path()) {
            true => disk.list(dir)?.iter().any(|entry| layout::is_restamp(&entry.name)),
            false => self.temporaries.iter().any(|file| layout::parent(file) == dir && disk.stat(file).is_ok()),
        };
        let hides = is_under_way && layout::is_mail(path);
        if hides {
            self.hidden.retain(|_, since| since.elapsed() < ABANDONED_AFTER);
            self.hidden.insert(path.to_owned(), Instant::now());
        }
        Ok(hides)
    }

    pub fn is_hidden(&self, path: &Path) -> bool {
        self.hidden.get(path).is_some_and(|since| since.elapsed() < ABANDONED_AFTER)
    }
}
