//! Changing the headers of stored mail. A file is replaced where it is, so a crash leaves it whole.

use std::io;
use std::path::{Path, PathBuf};

use super::{Error, Item, Locked, Result};
use crate::handoff::Handoff;
use crate::store::{Overwrite, sync_together};

/// Stamps one file that stays where it is.
pub(in crate::queue) fn restamp(locked: &mut Locked, file: &Path, mark: impl Fn(&mut Handoff)) -> Result<()> {
    stamp(locked, &[file.to_owned()], mark)?;
    Ok(locked.index().refresh(file)?)
}

/// Replaces each file with its stamped text. The renames are durable once their directory is synced.
pub(in crate::queue) fn stamp(locked: &Locked, files: &[PathBuf], mark: impl Fn(&mut Handoff)) -> Result<()> {
    /// Each sync that is under way holds a descriptor.
    const SYNCS_AT_ONCE: usize = 64;
    let items = stamped(locked, files, mark)?;
    let staged = items.iter().map(|item| locked.store.stage(&item.handoff.render())).collect::<io::Result<Vec<_>>>()?;
    for group in staged.chunks(SYNCS_AT_ONCE) {
        let targets: Vec<_> = group.iter().map(|file| file.sync_target()).collect();
        sync_together(&targets).into_iter().collect::<io::Result<()>>()?;
    }
    for (file, item) in staged.into_iter().zip(items) {
        // In a plain directory, `mv` may have taken the file during the sync. It must not come back.
        if !locked.store.exists(&item.path)? {
            return Err(Error::Vanished(item.path));
        }
        file.place(&item.path, Overwrite::Yes)?;
    }
    Ok(())
}

/// The files that `mark` changes, as they will be. One that is no handoff moves as it is.
pub(in crate::queue) fn stamped(locked: &Locked, files: &[PathBuf], mark: impl Fn(&mut Handoff)) -> Result<Vec<Item>> {
    let mut items = Vec::new();
    for path in files {
        if let Ok(before) = locked.store.load(path)?.ok_or_else(|| Error::Vanished(path.clone()))? {
            let mut handoff = before.clone();
            mark(&mut handoff);
            items.extend((handoff != before).then(|| Item { path: path.clone(), handoff }));
        }
    }
    Ok(items)
}
