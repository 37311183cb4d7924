//! Finishing interrupted moves that would hide mail from its reader. These repairs are cheap enough for every command.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use super::transition::{quarantine, quarantine_if_damaged, rename_durably, unpack_batch};
use super::{InProcess, Locked, Reader, Result};
use crate::store::{Entry, Folder, Overwrite, layout};
use crate::sys::files::Writers;

pub fn repair_inbox(locked: &mut Locked) -> Result<()> {
    if locked.cache.is_repaired {
        return Ok(());
    }
    for entry in locked.store.list(Folder::New.path())?.into_iter().filter(|entry| entry.is_batch()) {
        unpack_batch(locked, &Folder::New.join(entry.name))?;
    }
    let mut restamps = Vec::new();
    locked.store.walk(Folder::InProcess, |dir, entry| {
        restamps.extend(Some(dir.join(&entry.name)).filter(|path| Entry::of(path) == Entry::Restamp));
        Ok(())
    })?;
    for restamp in restamps {
        restore_restamp(locked, &restamp)?;
    }
    locked.cache.is_repaired = true;
    Ok(())
}

/// Gives a leftover `.headers.*` file its task's name, if the task is missing. Returns whether it did.
/// SwarmForge's scripts unlink a task before renaming its new text in, so a kill between the two leaves only that file.
pub fn restore_restamp(locked: &mut Locked, restamp: &Path) -> Result<bool> {
    let Some(Ok(handoff)) = locked.store.load(restamp)? else { return Ok(false) };
    let Some(role) = locked.roles.owner(&handoff).cloned() else { return Ok(false) };
    let name = locked.roles.standard_name(&handoff, &role);
    let task_exists = match handoff.id() {
        "" => has_mail_without_id(locked, layout::parent(restamp))?,
        id => locked.index().load_copy(id, &role, OsStr::new(&name), None)?.is_some(),
    };
    if task_exists {
        return Ok(false);
    }
    let path = layout::parent(restamp).join(name);
    quarantine_if_damaged(locked, &path)?;
    rename_durably(locked, restamp, &path, Overwrite::No)?;
    Ok(true)
}

fn has_mail_without_id(locked: &Locked, dir: &Path) -> Result<bool> {
    let headers = locked.store.files_in(dir)?.into_iter().map(|file| locked.store.read_headers(&file));
    Ok(headers.collect::<io::Result<Vec<_>>>()?.iter().flatten().any(|headers| headers.id().is_empty()))
}

/// Repairs the inbox, quarantines damaged files in `in_process/`, and returns the work of `reader`.
pub fn repair_in_process(locked: &mut Locked, reader: Option<&Reader>) -> Result<InProcess> {
    repair_inbox(locked)?;
    let in_process = locked.index().in_process(reader)?;
    for damaged in &in_process.damaged {
        let may_be_written = !locked.roles.policy.we_deliver();
        if !(may_be_written && locked.store.disk().writers(&damaged.path) == Writers::Present) {
            quarantine(locked, damaged)?;
        }
    }
    Ok(in_process)
}
