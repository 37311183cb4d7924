//! Finishing interrupted moves that would otherwise hide mail from its reader. It is cheap enough for every command.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use super::transition::{clear_way_for, dissolve, quarantine, rename_durably};
use super::{InProcess, Locked, Reader, Result};
use crate::store::{Entry, Folder, Overwrite, layout};
use crate::sys::files::Writers;

pub(in crate::queue) fn repair_inbox(locked: &mut Locked) -> Result<()> {
    if locked.memory.is_repaired {
        return Ok(());
    }
    for entry in locked.store.list(Folder::New.path())?.into_iter().filter(|entry| entry.is_batch()) {
        dissolve(locked, &Folder::New.join(entry.name))?;
    }
    let mut restamps = Vec::new();
    locked.store.walk(Folder::InProcess, |dir, entry| {
        restamps.extend(Some(dir.join(&entry.name)).filter(|path| Entry::of(path) == Entry::Restamp));
        Ok(())
    })?;
    for restamp in restamps {
        restore_restamp(locked, &restamp)?;
    }
    locked.memory.is_repaired = true;
    Ok(())
}

/// SwarmForge's scripts unlink a task before they rename its new text in. If one is killed between the two,
/// that text is the task's only copy, and it gets the task's name. Returns whether that was so.
pub(in crate::queue) fn restore_restamp(locked: &mut Locked, restamp: &Path) -> Result<bool> {
    let Some(Ok(handoff)) = locked.store.load(restamp)? else { return Ok(false) };
    let Some(role) = locked.roles.owner(&handoff).cloned() else { return Ok(false) };
    let name = locked.roles.standard_name(&handoff, &role);
    let is_there = match handoff.id() {
        "" => has_mail_without_id(locked, layout::parent(restamp))?,
        id => locked.index().held(id, &role, OsStr::new(&name), None)?.is_some(),
    };
    if is_there {
        return Ok(false);
    }
    let path = layout::parent(restamp).join(name);
    clear_way_for(locked, &path)?;
    rename_durably(locked, restamp, &path, Overwrite::No)?;
    Ok(true)
}

fn has_mail_without_id(locked: &Locked, dir: &Path) -> Result<bool> {
    let heads = locked.store.files_in(dir)?.into_iter().map(|file| locked.store.read_headers(&file));
    Ok(heads.collect::<io::Result<Vec<_>>>()?.iter().flatten().any(|headers| headers.id().is_empty()))
}

/// Reads the work of `reader`, having mended the inbox and taken out of `in_process/` what is no handoff.
pub(in crate::queue) fn tidy_in_process(locked: &mut Locked, reader: Option<&Reader>) -> Result<InProcess> {
    repair_inbox(locked)?;
    let in_process = locked.index().in_process(reader)?;
    for damaged in &in_process.damaged {
        let is_being_filed =
            !locked.roles.policy.we_deliver() && locked.store.disk().writers(&damaged.path) == Writers::Some;
        if !is_being_filed {
            quarantine(locked, damaged)?;
        }
    }
    Ok(in_process)
}
