//! Repairing an inbox after a crash in mid-move, which could hide mail from its reader. Cheap enough for every command.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use super::transition::{quarantine, quarantine_if_damaged, rename_durably, unpack_batch};
use super::{InProcess, Locked, Reader, Result};
use crate::store::{Entry, Folder, Overwrite, layout};
use crate::sys::files::Writers;

impl Locked<'_> {
    /// Finishes interrupted put-backs of batches, and restores tasks whose header edit by a script was interrupted.
    pub(in crate::queue) fn repair_inbox(&mut self) -> Result<()> {
        if self.cache.is_repaired {
            return Ok(());
        }
        for entry in self.store.list(Folder::New.path())?.into_iter().filter(|entry| entry.is_batch()) {
            unpack_batch(self, &Folder::New.join(entry.name))?;
        }
        let mut restamps = Vec::new();
        self.store.walk(Folder::InProcess, |dir, entry| {
            restamps.extend(Some(dir.join(&entry.name)).filter(|path| Entry::of(path) == Entry::Restamp));
            Ok(())
        })?;
        for restamp in restamps {
            self.restore_from_temp_file(&restamp)?;
        }
        self.cache.is_repaired = true;
        Ok(())
    }

    /// Restores a missing task from the temporary `.headers.*` file at `restamp`. Returns whether it did.
    /// SwarmForge's scripts unlink a task before renaming its new text in, so a kill in between leaves only that file.
    pub(in crate::queue) fn restore_from_temp_file(&mut self, restamp: &Path) -> Result<bool> {
        let Some(Ok(handoff)) = self.store.load(restamp)? else { return Ok(false) };
        let Some(role) = self.roles.owner(&handoff).cloned() else { return Ok(false) };
        let name = self.roles.standard_name(&handoff, &role);
        let task_exists = match handoff.id() {
            "" => self.has_mail_without_id(layout::parent(restamp))?,
            id => self.index().load_copy(id, &role, OsStr::new(&name), None)?.is_some(),
        };
        if task_exists {
            return Ok(false);
        }
        let path = layout::parent(restamp).join(name);
        quarantine_if_damaged(self, &path)?;
        rename_durably(self, restamp, &path, Overwrite::No)?;
        Ok(true)
    }

    fn has_mail_without_id(&self, dir: &Path) -> Result<bool> {
        let headers = self.store.files_in(dir)?.into_iter().map(|file| self.store.read_headers(&file));
        Ok(headers.collect::<io::Result<Vec<_>>>()?.iter().flatten().any(|headers| headers.id().is_empty()))
    }

    /// Repairs the inbox, moves damaged files from `in_process/` to `failed/`, and returns the work of `reader`.
    pub fn repair_in_process(&mut self, reader: Option<&Reader>) -> Result<InProcess> {
        self.repair_inbox()?;
        let in_process = self.index().in_process(reader)?;
        for damaged in &in_process.damaged {
            let may_be_written = !self.roles.policy.we_deliver();
            if !(may_be_written && self.store.disk().writers(&damaged.path) == Writers::Present) {
                quarantine(self, damaged)?;
            }
        }
        Ok(in_process)
    }
}
