//! What SwarmForge's tools leave behind in a store.

use std::io;
use std::path::Path;
use std::time::Duration;

use crate::handoff::name;
use crate::store::{FileKind, Folder, Overwrite, Store, layout};
use crate::sys::Clock;

/// A script holds `sequence.lock`, or has a `.headers.*` file, for milliseconds. After this long it has died.
pub const ABANDONED_AFTER: Duration = Duration::from_secs(5);

pub fn is_abandoned(store: &Store, clock: &Clock, path: &Path) -> io::Result<bool> {
    let stat = store.stat(path)?;
    Ok(stat.is_some_and(|stat| stat.kind != FileKind::Other && clock.age_of(stat.modified) >= ABANDONED_AFTER))
}

/// As `is_abandoned`, for a daemon that is starting and cannot wait so long. A fresh file gets a moment to go.
pub fn stays_for_a_moment(store: &Store, clock: &Clock, path: &Path) -> io::Result<bool> {
    const MOMENT: Duration = Duration::from_millis(200);
    let Some(before) = store.stat(path)? else { return Ok(false) };
    clock.sleep(MOMENT.saturating_sub(clock.age_of(before.modified)));
    Ok(store.stat(path)?.is_some_and(|now| now.modified == before.modified))
}

/// SwarmForge's daemon moves a handoff to `failed/` but leaves its `.error` in the outbox.
pub fn move_stray_errors(store: &Store) -> io::Result<()> {
    for entry in store.list(Folder::Outbox.path())? {
        if let Some(subject) = layout::subject_of_error(&entry.name).filter(|subject| name::is_handoff(subject))
            && store.exists(&Folder::Failed.join(subject))?
        {
            store.rename(&Folder::Outbox.join(&entry.name), &Folder::Failed.join(&entry.name), Overwrite::Yes)?;
        }
    }
    Ok(())
}
