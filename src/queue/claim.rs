//! `next`, `peek` and `done`.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use jiff::Timestamp;

use super::mailbox::Locked;
use super::work::InProcess;
use super::{Assignment, Item, Reader, Work};
use crate::handoff::text::printable_path;
use crate::handoff::{RoleName, name};
use crate::project::ReceiveMode;
use crate::store::{Folder, Overwrite, layout};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Intent {
    Claim,
    /// Change nothing.
    Peek,
}

pub enum Completion {
    Done(Finished),
    /// The current work is not the one that was named.
    Other(Assignment),
    Ambiguous(Vec<PathBuf>),
    NothingInProcess,
}

/// Paths in `completed/`.
pub struct Finished {
    pub files: Vec<PathBuf>,
    pub batch: Option<PathBuf>,
}

impl Locked<'_> {
    /// The reader's current work, or else the next, which is durably theirs when this returns.
    pub fn claim(&mut self, reader: &Reader) -> io::Result<Work> {
        let in_process = self.tidy_in_process()?;
        match self.with_bodies(in_process.work_of(reader), Intent::Claim)? {
            Work::None => {}
            current => {
                // An earlier claim may have been cut short just before its sync.
                if !self.state.claims_synced {
                    self.sync_claims(&in_process)?;
                }
                return Ok(current);
            }
        }
        let Some(mut next) = self.select(reader, Intent::Claim)? else { return Ok(Work::None) };
        self.remove_empty_batches(&in_process)?;
        let now = Timestamp::now();
        let mut stamped = Vec::new();
        for item in &mut next.items {
            item.handoff.mark_claimed(reader.worker.as_ref(), now);
            stamped.push(Item { path: Folder::New.join(layout::file_name(&item.path)), handoff: item.handoff.clone() });
        }
        self.rewrite(&stamped)?;
        if next.is_batch() {
            self.store.make_dir_durably(&next.path)?;
        }
        for (from, to) in stamped.iter().zip(&next.items) {
            self.store.rename(&from.path, &to.path, Overwrite::No)?;
            self.forget_waiting(layout::file_name(&from.path));
        }
        self.store.sync(if next.is_batch() { &next.path } else { Folder::InProcess.path() })?;
        Ok(Work::Assigned(next))
    }

    /// What `claim` would return.
    pub fn peek(&mut self, reader: &Reader) -> io::Result<Work> {
        let current = InProcess::read(self.store, &self.residents)?.work_of(reader);
        Ok(match self.with_bodies(current, Intent::Peek)? {
            Work::None => self.select(reader, Intent::Peek)?.map_or(Work::None, Work::Assigned),
            current => current,
        })
    }

    /// Every task and batch in process, perhaps without bodies.
    pub fn assignments(&self) -> io::Result<Vec<Assignment>> {
        Ok(InProcess::read(self.store, &self.residents)?.assignments)
    }

    /// Whether a claim by a free reader of `role` would get something.
    pub fn has_claimable(&mut self, role: &RoleName) -> io::Result<bool> {
        Ok(self.next_sound(role, None, Intent::Peek)?.is_some())
    }

    /// Completes the reader's current work, if `only` names it by an id or a file name, or is absent.
    pub fn complete(&mut self, reader: &Reader, only: Option<&str>) -> io::Result<Completion> {
        let current = match self.tidy_in_process()?.work_of(reader) {
            Work::Assigned(current) => current,
            Work::Ambiguous(paths) => return Ok(Completion::Ambiguous(paths)),
            Work::None => return Ok(Completion::NothingInProcess),
        };
        let names = |wanted: &str| {
            let is_file = |path: &PathBuf| std::path::Path::new(wanted).file_name() == path.file_name();
            is_file(&current.path)
                || current.items.iter().any(|item| item.handoff.id() == wanted || is_file(&item.path))
        };
        if only.is_some_and(|wanted| !names(wanted)) {
            return Ok(Completion::Other(current));
        }
        let target = Folder::Completed.join(layout::file_name(&current.path));
        if !current.is_batch() {
            self.complete_file(&current.path, &target)?;
            return Ok(Completion::Done(Finished { files: vec![target], batch: None }));
        }
        if self.store.exists(&target)? {
            self.merge_batch(&current.path, &target)?;
        } else {
            self.complete_batch(&current.path, &target)?;
        }
        let files = current.items.iter().map(|item| target.join(layout::file_name(&item.path))).collect();
        Ok(Completion::Done(Finished { files, batch: Some(target) }))
    }

    /// Reads `in_process/`, having finished interrupted moves and taken out what is no handoff.
    pub(super) fn tidy_in_process(&mut self) -> io::Result<InProcess> {
        self.mend_inbox()?;
        let in_process = InProcess::read(self.store, &self.residents)?;
        for (path, reason) in &in_process.damaged {
            self.quarantine(path, reason)?;
        }
        Ok(in_process)
    }

    pub(super) fn remove_empty_batches(&self, in_process: &InProcess) -> io::Result<()> {
        for batch in &in_process.empty_batches {
            match self.store.remove_dir(batch) {
                Err(error) if matches!(error.kind(), io::ErrorKind::DirectoryNotEmpty | io::ErrorKind::NotFound) => {}
                removed => removed?,
            }
        }
        Ok(())
    }

    fn sync_claims(&mut self, in_process: &InProcess) -> io::Result<()> {
        let mut dirs: Vec<_> = in_process
            .assignments
            .iter()
            .flat_map(|work| work.items.first())
            .map(|item| layout::parent(&item.path))
            .collect();
        dirs.sort_unstable();
        dirs.dedup();
        dirs.into_iter().try_for_each(|dir| self.store.sync(dir))?;
        self.state.claims_synced = true;
        Ok(())
    }

    fn with_bodies(&mut self, work: Work, intent: Intent) -> io::Result<Work> {
        let Work::Assigned(mut assignment) = work else { return Ok(work) };
        for Item { path, .. } in std::mem::take(&mut assignment.items) {
            match self.store.load(&path)? {
                Some(Ok(handoff)) => assignment.items.push(Item { path, handoff }),
                Some(Err(reason)) if intent == Intent::Claim => self.quarantine(&path, &reason)?,
                _ => {}
            }
        }
        Ok(if assignment.items.is_empty() { Work::None } else { Work::Assigned(assignment) })
    }

    /// The work that `reader` gets next, under the paths that it will have.
    fn select(&mut self, reader: &Reader, intent: Intent) -> io::Result<Option<Assignment>> {
        let Some(first) = self.next_sound(&reader.role, None, intent)? else { return Ok(None) };
        let mode = self.residents.role(reader.role.as_str()).map(|role| role.mode).unwrap_or_default();
        let (priority, mut items) = (first.handoff.priority(), vec![first]);
        while mode == ReceiveMode::Batch && items.len() < self.residents.settings.batch_limit {
            let last = items.last().map(|item| layout::file_name(&item.path).to_owned());
            match self.next_sound(&reader.role, last, intent)? {
                Some(item) if item.handoff.priority() == priority => items.push(item),
                _ => break,
            }
        }
        let batch = (mode == ReceiveMode::Batch).then(|| self.free_batch_path()).transpose()?;
        for item in &mut items {
            item.path = batch.as_deref().unwrap_or(Folder::InProcess.path()).join(layout::file_name(&item.path));
        }
        let path = batch.or_else(|| items.first().map(|item| item.path.clone()));
        Ok(path.map(|path| Assignment { reader: reader.clone(), path, items }))
    }

    /// The first real handoff that waits for `role`, past `after`.
    fn next_sound(&mut self, role: &RoleName, mut after: Option<OsString>, intent: Intent) -> io::Result<Option<Item>> {
        while let Some(name) = self.next_waiting(role, after.as_deref())? {
            let path = Folder::New.join(&name);
            // SwarmForge's daemon writes in place. In a mount, a file has no name until it is closed.
            if self.mailbox.is_mounted() || !self.store.disk().has_writer(&path) {
                let mut loaded = self.store.load(&path)?;
                for twin in [Folder::InProcess, Folder::Completed].map(|folder| folder.join(&name)) {
                    if loaded.is_some() && self.store.exists(&twin)? {
                        loaded = Some(Err(format!("it repeats {}", printable_path(twin))));
                    }
                }
                match loaded {
                    Some(Ok(handoff)) => return Ok(Some(Item { path, handoff })),
                    Some(Err(reason)) if intent == Intent::Claim => self.quarantine(&path, &reason)?,
                    Some(Err(_)) => {}
                    None => self.forget_waiting(&name),
                }
            }
            after = Some(name);
        }
        Ok(None)
    }

    fn free_batch_path(&self) -> io::Result<PathBuf> {
        let now = Timestamp::now();
        let is_taken = |number: u32| -> io::Result<bool> {
            let folders = [Folder::InProcess, Folder::Completed, Folder::Failed, Folder::New];
            folders.iter().try_fold(false, |taken, folder| {
                Ok(taken || self.store.exists(&folder.join(name::batch(now, number)))?)
            })
        };
        // Doubling, then halving: a busy second has hundreds of batches.
        let (mut taken, mut free) = (0, 1);
        while is_taken(free)? {
            (taken, free) = (free, free * 2);
        }
        while free - taken > 1 {
            let middle = taken.midpoint(free);
            *if is_taken(middle)? { &mut taken } else { &mut free } = middle;
        }
        Ok(Folder::InProcess.join(name::batch(now, free)))
    }
}
