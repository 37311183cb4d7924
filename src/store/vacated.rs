//! The directories that files have left since the last sync. Only btrfs needs them.
//!
//! The queue syncs only the target of a rename. On btrfs that saves the new name and keeps the old one too, so after
//! a power cut a cancelled task would be waiting again. A sync of the old directory saves the whole rename.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::{if_present, layout};

#[derive(Default)]
pub(super) struct Vacated(Mutex<BTreeSet<PathBuf>>);

impl Vacated {
    pub fn note_rename(&self, from: &Path, to: &Path) {
        if layout::parent(from) != layout::parent(to) {
            self.0.lock().insert(layout::parent(from).to_owned());
        }
    }

    /// Syncs and forgets each directory. One that has been removed is passed over.
    pub fn sync_each(&self, sync: impl Fn(&Path) -> io::Result<()>) -> io::Result<()> {
        // The lock is held throughout, so that no other thread goes on before these syncs have ended.
        let mut dirs = self.0.lock();
        while let Some(dir) = dirs.pop_first() {
            if_present(sync(&dir))?;
        }
        Ok(())
    }
}
