//! The temporary files of SwarmForge's tools, and what a killed tool leaves behind in a store.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::handoff::name;
use crate::store::{Disk, Entry, FileKind, Folder, Overwrite, Store, layout};
use crate::sys::Clock;

/// The age at which a `sequence.lock` or `.headers.*` file is a dead script's: a live one keeps it for milliseconds.
pub const ABANDONED_AFTER: Duration = Duration::from_secs(5);

pub fn is_abandoned(store: &Store, clock: &Clock, path: &Path) -> io::Result<bool> {
    let stat = store.stat(path)?;
    Ok(stat.is_some_and(|stat| stat.kind != FileKind::Other && clock.age_of(stat.modified) >= ABANDONED_AFTER))
}

/// Whether a dead script left the file at `path`. Waits at most 200 ms for it to change, so as not to delay startup.
pub fn is_abandoned_at_start(store: &Store, clock: &Clock, path: &Path) -> io::Result<bool> {
    const GRACE_PERIOD: Duration = Duration::from_millis(200);
    let Some(before) = store.stat(path)? else { return Ok(false) };
    clock.sleep(GRACE_PERIOD.saturating_sub(clock.age_of(before.modified)));
    Ok(store.stat(path)?.is_some_and(|now| now.modified == before.modified))
}

/// Moves `.error` reports from the outbox, where SwarmForge's daemon leaves them, to their handoffs in `failed/`.
pub fn move_stray_errors(store: &Store) -> io::Result<()> {
    for entry in store.list(Folder::Outbox.path())? {
        if let Some(subject) = layout::strip_error_suffix(&entry.name).filter(|subject| name::is_handoff(subject))
            && store.exists(&Folder::Failed.join(subject))?
        {
            store.rename(&Folder::Outbox.join(&entry.name), &Folder::Failed.join(&entry.name), Overwrite::Yes)?;
        }
    }
    Ok(())
}

/// The path of `sequence.lock`, the directory that `swarm_handoff.sh` makes while it takes a number.
pub fn sequence_lock() -> &'static Path {
    Path::new(layout::SEQUENCE_LOCK)
}

/// Tries to take `sequence.lock`, retrying for about 30 ms in case a script holds it. Returns whether it succeeded.
pub fn take_sequence_lock(store: &Store, clock: &Clock) -> io::Result<bool> {
    for millis in [0, 1, 2, 4, 8, 16] {
        clock.sleep(Duration::from_millis(millis));
        match store.make_dir(sequence_lock()) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            made => return made.map(|()| true),
        }
    }
    Ok(false)
}

/// Protects mail while one of SwarmForge's scripts edits a header.
///
/// The script writes `.headers.*`, unlinks the handoff, and then renames. A kill between the last two steps would lose
/// the task, so in a mount that unlink only hides the handoff.
pub struct HeaderEditGuard {
    disk: Arc<dyn Disk>,
    clock: Clock,
    /// The temporary `.headers.*` files that were created through this mount. Some may no longer exist.
    temporaries: HashSet<PathBuf>,
    hidden: HashMap<PathBuf, Instant>,
}

impl HeaderEditGuard {
    pub fn new(disk: Arc<dyn Disk>, clock: Clock) -> Self {
        Self { disk, clock, temporaries: HashSet::new(), hidden: HashMap::new() }
    }

    /// Records that a file has been made at `path`, or renamed to it.
    pub fn record_new_file(&mut self, path: &Path) {
        self.hidden.remove(path);
        if Entry::of(path) == Entry::Restamp {
            self.temporaries.retain(|temporary| self.disk.stat(temporary).is_ok());
            self.temporaries.insert(path.to_owned());
        }
    }

    /// Hides the mail at `path` instead of deleting it, if a script is rewriting its headers. Returns whether it did.
    pub fn hide(&mut self, path: &Path) -> io::Result<bool> {
        if !(Entry::of(path).is_protected() && self.has_header_edit_in(layout::parent(path))?) {
            return Ok(false);
        }
        self.hidden.retain(|_, since| self.clock.since(*since) < ABANDONED_AFTER);
        self.hidden.insert(path.to_owned(), self.clock.instant());
        Ok(true)
    }

    fn has_header_edit_in(&self, dir: &Path) -> io::Result<bool> {
        // List `in_process/`, as a script may predate the mount. Other folders are too large to list for each `rm`.
        if dir.starts_with(Folder::InProcess.path()) {
            return Ok(self.disk.list(dir)?.iter().any(|entry| Entry::of(&dir.join(&entry.name)) == Entry::Restamp));
        }
        Ok(self.temporaries.iter().any(|file| layout::parent(file) == dir && self.disk.stat(file).is_ok()))
    }

    pub fn is_hidden(&self, path: &Path) -> bool {
        self.hidden.get(path).is_some_and(|&since| self.clock.since(since) < ABANDONED_AFTER)
    }
}
