//! What `mv`, `rm`, `mkdir` and `rmdir` may do to mail, and doing it durably.
//!
//! The directory is the state. A file is stamped by replacing it where it is, and then moved, so a
//! crash leaves it whole in one place. A stamp left behind that way is overwritten later.

use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rustix::io::Errno;

use super::Item;
use super::failed::Evidence;
use super::mailbox::Locked;
use crate::handoff::text::printable_path;
use crate::handoff::{Failure, Handoff, Report, is_finished, name};
use crate::store::layout::{self, Slot};
use crate::store::{FileKind, Folder, Overwrite, sync_together};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Move {
    Claim,
    Complete,
    PutBack,
    GiveUp,
    TakeBack,
}

impl Move {
    fn between(from: Slot, to: Slot, is_batch: bool) -> Option<Self> {
        use Folder::{Completed, Failed, InProcess, New};
        let kind = match (from.folder, to.folder) {
            (New, InProcess) if !is_batch => Self::Claim,
            (InProcess, Completed) => Self::Complete,
            (InProcess, New) => Self::PutBack,
            (New | InProcess, Failed) => Self::GiveUp,
            (Failed, New) => Self::TakeBack,
            _ => return None,
        };
        let may_enter_batch = matches!(kind, Self::Claim | Self::Complete) && !is_batch;
        (from.name == to.name && (may_enter_batch || !to.in_batch)).then_some(kind)
    }
}

/// Whether `path` names a batch, if it is a directory.
fn is_batch_path(path: &Path) -> bool {
    Slot::of(path).is_some_and(|slot| {
        !slot.in_batch && !matches!(slot.folder, Folder::Outbox | Folder::Sent) && name::is_batch(slot.name)
    })
}

impl Locked<'_> {
    /// Any rename but one that sends.
    pub fn rename(&mut self, from: &Path, to: &Path, overwrite: Overwrite) -> io::Result<()> {
        if layout::is_standard_dir(from) || layout::is_standard_dir(to) {
            return Err(Errno::PERM.into());
        }
        let is_dir = self.store.disk().stat(from)?.kind == FileKind::Directory;
        let is_batch = is_dir && is_batch_path(from);
        let touches_mail = match is_dir {
            // Any directory there may have mail in it.
            true => layout::is_guarded(from) || layout::is_guarded(to),
            false => layout::is_mail(from) || layout::is_mail(to) || self.is_committed_send(from)?,
        };
        if !touches_mail {
            return self.rename_plain(from, to, overwrite);
        }
        self.mend_inbox()?;
        let known = Slot::of(from).zip(Slot::of(to)).and_then(|(from, to)| Move::between(from, to, is_batch));
        match known.filter(|_| is_batch || !is_dir || name::is_handoff(layout::file_name(from))) {
            Some(kind) => self.make_move(kind, from, to, is_batch),
            None if !is_dir && !layout::is_mail(from) && layout::is_mail(to) && self.store.exists(to)? => {
                self.replace(from, to, overwrite)
            }
            // SwarmForge's daemon files a send long after its success, which is what the time of `sent/` stands for.
            None if !self.residents.settings.delivers_itself() => {
                let store = self.store;
                store.keeping_time_of(Folder::Sent.path(), || self.rename_durably(from, to, overwrite))
            }
            None if !is_dir && !layout::is_mail(from) && layout::is_arrival(to) => self.receive_file(from, to),
            None => Err(Errno::PERM.into()),
        }
    }

    fn rename_plain(&mut self, from: &Path, to: &Path, overwrite: Overwrite) -> io::Result<()> {
        let is_queue_file = |path: &Path| Slot::of(path).is_some() && name::is_handoff(layout::file_name(path));
        if is_queue_file(from) || is_queue_file(to) {
            self.rename_durably(from, to, overwrite)
        } else {
            self.store.rename(from, to, overwrite)
        }
    }

    /// SwarmForge's tools never sync, so we do on their behalf.
    pub(super) fn rename_durably(&mut self, from: &Path, to: &Path, overwrite: Overwrite) -> io::Result<()> {
        if self.store.disk().stat(from)?.kind == FileKind::File {
            self.store.sync(from)?;
        }
        self.store.rename(from, to, overwrite)?;
        self.settle(from, to)
    }

    /// Makes a rename durable, and takes it into the index.
    fn settle(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        self.notice(from)?;
        self.notice(to)?;
        self.store.sync(layout::parent(to))
    }

    fn make_move(&mut self, kind: Move, from: &Path, to: &Path, is_batch: bool) -> io::Result<()> {
        if self.store.exists(to)? && !(is_batch && self.store.list(to)?.is_empty()) {
            return Err(Errno::EXIST.into());
        }
        let now = Timestamp::now();
        match (kind, is_batch) {
            (Move::Claim, _) => {
                self.stamp(&[from.to_owned()], |handoff| handoff.mark_claimed(None, now))?;
                self.store.rename(from, to, Overwrite::No)?;
                self.settle(from, to)
            }
            (Move::Complete, false) => self.complete_file(from, to),
            (Move::Complete, true) => self.complete_batch(from, to),
            (Move::PutBack, false) => self.put_back(from, to, Handoff::mark_put_back),
            (Move::PutBack, true) => self.put_back_batch(from, to),
            (Move::GiveUp, _) => {
                let report =
                    Report::new(Failure::GivenUp, vec![format!("{} was given up at {now:.0}", printable_path(from))]);
                self.file_failure(layout::file_name(to), Evidence::File(from), &report).map(drop)
            }
            (Move::TakeBack, _) => self.take_back(from, to, is_batch),
        }
    }

    pub(super) fn complete_file(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let now = Timestamp::now();
        self.stamp(&[from.to_owned()], |handoff| handoff.mark_completed(now))?;
        self.store.rename(from, to, Overwrite::No)?;
        self.store.sync(layout::parent(to))
    }

    /// One rename completes them all.
    pub(super) fn complete_batch(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let now = Timestamp::now();
        self.stamp(&self.files_in(from)?, |handoff| handoff.mark_completed(now))?;
        self.store.sync(from)?;
        self.store.rename(from, to, Overwrite::Yes)?;
        self.store.sync(Folder::Completed.path())
    }

    /// Finishes a completion that SwarmForge's script began file by file.
    pub(super) fn merge_batch(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        for file in self.files_in(from)? {
            let target = to.join(layout::file_name(&file));
            if self.store.exists(&target)? {
                self.quarantine(&file, &format!("it repeats {}", printable_path(target)))?;
            } else {
                self.complete_file(&file, &target)?;
            }
        }
        self.remove_batch(from)
    }

    /// Moved before it is stamped: a task that stays in process must keep its worker.
    fn put_back(&mut self, from: &Path, to: &Path, mark: fn(&mut Handoff)) -> io::Result<()> {
        let stamped = self.stamped(&[from.to_owned()], mark)?;
        let staged = stamped.first().map(|item| self.store.stage_durably(&item.handoff.render())).transpose()?;
        self.store.rename(from, to, Overwrite::No)?;
        staged.map(|staged| staged.place(to, Overwrite::Yes)).transpose()?;
        self.settle(from, to)
    }

    /// The directory's rename is the commit: whoever finds a batch in `new/` dissolves it.
    fn put_back_batch(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        for file in self.files_in(from)? {
            if self.store.exists(&Folder::New.join(layout::file_name(&file)))? {
                return Err(Errno::EXIST.into());
            }
        }
        self.store.rename(from, to, Overwrite::Yes)?;
        self.dissolve(to)
    }

    pub(super) fn dissolve(&mut self, batch: &Path) -> io::Result<()> {
        // The batch must be in `new/` for good before its files lose their claim.
        self.store.sync(Folder::New.path())?;
        let files = self.files_in(batch)?;
        self.stamp(&files, Handoff::mark_put_back_once)?;
        for file in files {
            let target = Folder::New.join(layout::file_name(&file));
            if self.store.exists(&target)? {
                self.quarantine(&file, &format!("it repeats {}", printable_path(target)))?;
            } else {
                self.store.rename(&file, &target, Overwrite::No)?;
                self.notice(&target)?;
            }
        }
        // SwarmForge's scripts would not look for mail in a batch there.
        self.store.sync(Folder::New.path())?;
        self.remove_batch(batch)
    }

    /// Removes a batch whose mail has left. If other files keep it, it is ignored as empty.
    fn remove_batch(&self, batch: &Path) -> io::Result<()> {
        match self.store.remove_dir(batch) {
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
            removed => removed,
        }
    }

    fn take_back(&mut self, from: &Path, to: &Path, is_batch: bool) -> io::Result<()> {
        let files = if is_batch { self.files_in(from)? } else { vec![from.to_owned()] };
        for file in &files {
            let handoff = self.store.load(file)?.ok_or(Errno::NOENT)?.map_err(|_| Errno::PERM)?;
            let role =
                self.residents.addressee(&handoff).filter(|_| layout::is_mail(to) || is_batch).ok_or(Errno::PERM)?;
            if self.held(handoff.id(), role, layout::file_name(file), Some(file))?.is_some() {
                return Err(Errno::EXIST.into());
            }
        }
        // Anyone may have edited it in `failed/`, without a sync.
        files.iter().try_for_each(|file| self.store.sync(file))?;
        if is_batch { self.put_back_batch(from, to) } else { self.put_back(from, to, Handoff::mark_put_back_once) }?;
        self.drop_error_if_orphaned(from)
    }

    /// How other tools edit headers: a new file, with the same id, renamed over the old.
    fn replace(&mut self, from: &Path, to: &Path, overwrite: Overwrite) -> io::Result<()> {
        let id = |path: &Path| {
            Ok::<_, io::Error>(self.store.load(path)?.and_then(Result::ok).map(|handoff| handoff.id().to_owned()))
        };
        let new_id = id(from)?;
        if new_id.is_none() || new_id != id(to)? {
            return Err(if from.file_name() == to.file_name() { Errno::EXIST } else { Errno::PERM }.into());
        }
        self.rename_durably(from, to, overwrite)
    }

    pub fn unlink(&mut self, path: &Path) -> io::Result<()> {
        let settings = &self.residents.settings;
        if settings.protect_mail
            && settings.delivers_itself()
            && (layout::is_mail(path) || self.is_committed_send(path)?)
        {
            return Err(Errno::PERM.into());
        }
        self.store.disk().remove_file(path)?;
        self.notice(path)
    }

    /// Whether `path` is an acknowledged send that trouble with the disk has kept in the outbox.
    fn is_committed_send(&self, path: &Path) -> io::Result<bool> {
        if !(self.residents.settings.delivers_itself()
            && layout::is_send(path)
            && name::is_handoff(layout::file_name(path)))
        {
            return Ok(false);
        }
        Ok(self.store.disk().stat(path)?.kind == FileKind::File
            && self.store.read(path)?.is_some_and(|text| is_finished(&text)))
    }

    /// Lets `make` make a directory at `path`, if one may be there.
    pub fn make_dir(&mut self, path: &Path, make: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        if layout::is_mail(path) || is_batch_path(path) && path.starts_with(Folder::New.path()) {
            return Err(Errno::PERM.into());
        }
        make()?;
        if is_batch_path(path) { self.store.sync(layout::parent(path)) } else { Ok(()) }
    }

    pub fn remove_dir(&mut self, path: &Path) -> io::Result<()> {
        match path {
            _ if layout::is_standard_dir(path) => Err(Errno::PERM.into()),
            _ if path == Path::new(layout::SEQUENCE_LOCK) => self.release_lock(),
            _ => self.store.remove_dir(path),
        }
    }

    fn files_in(&self, batch: &Path) -> io::Result<Vec<PathBuf>> {
        Ok(self.store.handoff_names(batch)?.into_iter().map(|name| batch.join(name)).collect())
    }

    fn stamp(&self, files: &[PathBuf], mark: impl Fn(&mut Handoff)) -> io::Result<()> {
        self.rewrite(&self.stamped(files, mark)?)
    }

    /// The files that `mark` changes. One that is no handoff moves as it is.
    fn stamped(&self, files: &[PathBuf], mark: impl Fn(&mut Handoff)) -> io::Result<Vec<Item>> {
        let mut items = Vec::new();
        for path in files {
            if let Ok(before) = self.store.load(path)?.ok_or(Errno::NOENT)? {
                let mut handoff = before.clone();
                mark(&mut handoff);
                items.extend((handoff != before).then(|| Item { path: path.clone(), handoff }));
            }
        }
        Ok(items)
    }

    /// Replaces each file with its new text. The renames are durable once their directory is synced.
    pub(super) fn rewrite(&self, items: &[Item]) -> io::Result<()> {
        let staged =
            items.iter().map(|item| self.store.stage(&item.handoff.render())).collect::<io::Result<Vec<_>>>()?;
        // In groups, since each sync under way holds a descriptor.
        for group in staged.chunks(64) {
            sync_together(&group.iter().map(|file| file.sync_target()).collect::<Vec<_>>())
                .into_iter()
                .collect::<io::Result<()>>()?;
        }
        for (file, item) in staged.into_iter().zip(items) {
            // In a plain directory, `mv` may have taken it during the sync. It must not come back.
            self.store.disk().stat(&item.path)?;
            file.place(&item.path, Overwrite::Yes)?;
        }
        Ok(())
    }
}
