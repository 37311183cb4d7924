//! Stamping: changing the headers of stored mail. Each file is replaced atomically, so a crash leaves it whole.

use std::io;
use std::path::{Path, PathBuf};

use super::{Error, Item, Locked, Result};
use crate::handoff::Handoff;
use crate::store::{Overwrite, sync_together};

/// Stamps one file in place, and refreshes the index.
pub fn restamp(locked: &mut Locked, file: &Path, mark: impl Fn(&mut Handoff)) -> Result<()> {
    stamp(locked, &[file.to_owned()], mark)?;
    Ok(locked.index().refresh(file)?)
}

/// Replaces each file with its stamped text. The renames are durable once their directory is synced.
pub fn stamp(locked: &Locked, files: &[PathBuf], mark: impl Fn(&mut Handoff)) -> Result<()> {
    /// Each sync in flight holds a file descriptor, so their number is limited.
    const SYNCS_AT_ONCE: usize = 64;
    let items = stamped(locked, files, mark)?;
    let staged = items.iter().map(|item| locked.store.stage(&item.handoff.render())).collect::<io::Result<Vec<_>>>()?;
    for group in staged.chunks(SYNCS_AT_ONCE) {
        let targets: Vec<_> = group.iter().map(|file| file.sync_target()).collect();
        sync_together(&targets).into_iter().collect::<io::Result<()>>()?;
    }
    for (file, item) in staged.into_iter().zip(items) {
        // Without a mount, `mv` may have moved the file during the sync, and the rename must not bring it back.
        if !locked.store.exists(&item.path)? {
            return Err(Error::Vanished(item.path));
        }
        file.place(&item.path, Overwrite::Yes)?;
    }
    Ok(())
}

/// Returns the stamped form of each file that `mark` changes. Damaged files are skipped.
pub(super) fn stamped(locked: &Locked, files: &[PathBuf], mark: impl Fn(&mut Handoff)) -> Result<Vec<Item>> {
    let mut items = Vec::new();
    for path in files {
        if let Ok(before) = locked.store.load(path)?.ok_or_else(|| Error::Vanished(path.clone()))? {
            let mut handoff = before.clone();
            mark(&mut handoff);
            if handoff != before {
                items.push(Item { path: path.clone(), handoff });
            }
        }
    }
    Ok(items)
}
