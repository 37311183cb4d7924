//! One worktree's `.swarmforge/handoffs` as plain files, and the durable steps that change it.

mod directory;
mod disk;
mod entry;
mod kept_open;
pub mod layout;
#[cfg(test)]
pub mod memory;
mod vacated;

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

pub use self::directory::{Directories, Directory, is_covered};
pub use self::disk::{Attach, Attachment, DirEntry, Disk, FileKind, Overwrite, Stat};
pub use self::entry::{Entry, is_temporary};
pub use self::layout::Folder;

use crate::handoff::name::{self, StandardName};
use crate::handoff::{Handoff, MAX_STORED_BYTES, Report, header};

/// A stored file as a handoff, or the reason that it is none.
pub type Parsed = Result<Handoff, String>;

pub struct Store {
    disk: Arc<dyn Disk>,
    staged: AtomicU64,
    changes: AtomicU64,
    troubled: AtomicBool,
}

impl Store {
    pub fn new(disk: Arc<dyn Disk>) -> Self {
        Self { disk, staged: AtomicU64::new(0), changes: AtomicU64::new(0), troubled: AtomicBool::new(false) }
    }

    pub fn disk(&self) -> &dyn Disk {
        &*self.disk
    }

    /// How many changes have been tried through this store.
    pub fn changes(&self) -> u64 {
        self.changes.load(Relaxed)
    }

    pub fn attach(&self, how: Attach) -> io::Result<Attachment> {
        let attachment = self.disk.attach(how)?;
        if attachment == Attachment::New {
            self.troubled.store(true, Relaxed);
        }
        Ok(attachment)
    }

    /// Whether, since the last call, a change has failed or the directory has become another.
    /// Nothing that is remembered of the files can be trusted then.
    pub fn take_trouble(&self) -> bool {
        self.troubled.swap(false, Relaxed)
    }

    fn changed(&self, result: io::Result<()>) -> io::Result<()> {
        use io::ErrorKind::{AlreadyExists, DirectoryNotEmpty, NotFound};
        self.changes.fetch_add(1, Relaxed);
        if result.as_ref().is_err_and(|error| !matches!(error.kind(), AlreadyExists | DirectoryNotEmpty | NotFound)) {
            self.troubled.store(true, Relaxed);
        }
        result
    }

    pub fn stat(&self, path: &Path) -> io::Result<Option<Stat>> {
        if_present(self.disk.stat(path))
    }

    pub fn exists(&self, path: &Path) -> io::Result<bool> {
        Ok(self.stat(path)?.is_some())
    }

    /// In no order. A directory that is not there is empty.
    pub fn list(&self, dir: &Path) -> io::Result<Vec<DirEntry>> {
        Ok(if_present(self.disk.list(dir))?.unwrap_or_default())
    }

    /// The names of the handoffs directly in `dir`, sorted.
    fn handoff_names(&self, dir: &Path) -> io::Result<Vec<OsString>> {
        let mut names: Vec<_> =
            self.list(dir)?.into_iter().map(|entry| entry.name).filter(|name| name::is_handoff(name)).collect();
        names.sort_unstable();
        Ok(names)
    }

    /// Visits every entry of `folder`, and of the batches in it, with the directory that it is in.
    pub fn walk(&self, folder: Folder, mut visit: impl FnMut(&Path, &DirEntry) -> io::Result<()>) -> io::Result<()> {
        for entry in self.list(folder.path())? {
            visit(folder.path(), &entry)?;
            if entry.is_batch() {
                let batch = folder.path().join(&entry.name);
                self.list(&batch)?.iter().try_for_each(|entry| visit(&batch, entry))?;
            }
        }
        Ok(())
    }

    /// The paths of the handoffs in a batch, or in a day of the archive, sorted.
    pub fn files_in(&self, batch: &Path) -> io::Result<Vec<PathBuf>> {
        Ok(self.handoff_names(batch)?.into_iter().map(|name| batch.join(name)).collect())
    }

    /// The directories in `archive/`.
    pub fn archived_days(&self) -> io::Result<BTreeSet<PathBuf>> {
        let days = self.list(Folder::Archive.path())?.into_iter().filter(|entry| entry.kind == FileKind::Directory);
        Ok(days.map(|entry| Folder::Archive.join(entry.name)).collect())
    }

    /// The id of the handoff `name` in `dir`. The file is opened only if its name does not tell.
    pub fn id_at(&self, dir: &Path, name: &OsStr) -> io::Result<Option<String>> {
        if let Some(standard) = StandardName::parse(name) {
            return Ok(Some(standard.id.to_owned()));
        }
        if !name::is_handoff(name) {
            return Ok(None);
        }
        Ok(self.read_headers(&dir.join(name))?.map(|headers| headers.id().to_owned()).filter(|id| !id.is_empty()))
    }

    /// The handoff at `path`, perhaps without its body, if it is one.
    pub fn read_headers(&self, path: &Path) -> io::Result<Option<Handoff>> {
        Ok(self.load_headers(path)?.and_then(Result::ok))
    }

    /// The `.error` beside `path`.
    pub fn report_on(&self, path: &Path) -> io::Result<Option<Report>> {
        let Some(bytes) = self.read(&layout::error_path(path))? else { return Ok(None) };
        let text = String::from_utf8_lossy(&bytes);
        if let Some(report) = Report::parse(&text) {
            return Ok(Some(report));
        }
        let was_received = matches!(Entry::of(path), Entry::Batch(_))
            || self.read_headers(path)?.is_some_and(|headers| headers.get(header::RECIPIENT).is_some());
        Ok(Some(if was_received { Report::of_given_up(&text) } else { Report::of_unsent(&text) }))
    }

    /// A file's bytes, cut just past the size of the largest handoff.
    pub fn read(&self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        if_present(self.disk.read(path, MAX_STORED_BYTES + 1))
    }

    pub fn load(&self, path: &Path) -> io::Result<Option<Parsed>> {
        self.parse(path, self.read(path))
    }

    /// As `load`, but the body may be left out.
    pub fn load_headers(&self, path: &Path) -> io::Result<Option<Parsed>> {
        const LIKELY_ENOUGH: usize = 4096;
        let mut start = if_present(self.disk.read(path, LIKELY_ENOUGH));
        if let Ok(Some(bytes)) = &mut start
            && bytes.len() == LIKELY_ENOUGH
        {
            let Some(len) = Handoff::head_len(bytes) else { return self.load(path) };
            bytes.truncate(len);
        }
        self.parse(path, start)
    }

    fn parse(&self, path: &Path, read: io::Result<Option<Vec<u8>>>) -> io::Result<Option<Parsed>> {
        match read {
            Ok(bytes) => Ok(bytes.map(|bytes| Handoff::parse(&bytes))),
            Err(error) => match self.stat(path)? {
                Some(stat) if stat.kind != FileKind::File => Ok(Some(Err("it is not a plain file".to_owned()))),
                _ => Err(error),
            },
        }
    }

    /// Writes `bytes` under a private name, unsynced.
    pub fn stage(&self, bytes: &[u8]) -> io::Result<Staged<'_>> {
        loop {
            let staged =
                Staged { store: self, path: layout::staging_path(self.staged.fetch_add(1, Relaxed)), placed: false };
            match self.changed(self.disk.create(&staged.path, bytes)) {
                // A process that was killed has left it. It may be a second name of mail, so it is never written to.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                created => return created.map(|()| staged),
            }
        }
    }

    /// Stages `bytes` and syncs them, so that the file is whole under any name that it gets.
    pub fn stage_durably(&self, bytes: &[u8]) -> io::Result<Staged<'_>> {
        let staged = self.stage(bytes)?;
        self.sync(&staged.path)?;
        Ok(staged)
    }

    pub fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        self.changed(self.disk.write(path, bytes))
    }

    pub fn rename(&self, from: &Path, to: &Path, overwrite: Overwrite) -> io::Result<()> {
        self.changed(self.disk.rename(from, to, overwrite))
    }

    /// Succeeds if the file is already gone.
    pub fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.changed(if_present(self.disk.remove_file(path)).map(drop))
    }

    pub fn make_dir(&self, path: &Path) -> io::Result<()> {
        self.changed(self.disk.make_dir(path))
    }

    /// Makes a directory that is safe to move mail into: were it lost in a crash, so would the mail be.
    pub fn make_dir_durably(&self, path: &Path) -> io::Result<()> {
        self.make_dir(path)?;
        self.sync(layout::parent(path))
    }

    pub fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.changed(self.disk.remove_dir(path))
    }

    pub fn sync(&self, path: &Path) -> io::Result<()> {
        self.changed(self.disk.sync(path))
    }

    /// Whether every standard directory is there.
    pub fn is_whole(&self) -> io::Result<bool> {
        layout::STANDARD_DIRS.iter().try_fold(true, |whole, dir| Ok(whole && self.exists(Path::new(dir))?))
    }

    /// Makes the standard directories that are missing, and removes what a crash left staged.
    pub fn prepare(&self) -> io::Result<()> {
        for dir in layout::STANDARD_DIRS.map(Path::new) {
            if !self.exists(dir)? {
                self.make_dir_durably(dir)?;
            }
        }
        let staging = Path::new(layout::OUTBOX_TMP);
        let paths = self.list(staging)?.into_iter().map(|entry| staging.join(entry.name));
        paths.filter(|path| Entry::of(path) == Entry::Private).try_for_each(|path| self.remove_file(&path))
    }
}

/// Syncs paths that need no order among them, all at once. The results are in the order given.
pub fn sync_together(targets: &[(&Store, &Path)]) -> Vec<io::Result<()>> {
    let Some(((first_store, first_path), rest)) = targets.split_first() else { return Vec::new() };
    let started: Vec<_> = rest.iter().map(|(store, path)| (store, store.disk.start_sync(path))).collect();
    let first = first_store.sync(first_path);
    std::iter::once(first).chain(started.into_iter().map(|(store, finish)| store.changed(finish()))).collect()
}

/// A written file that has no public name yet. Dropping it removes it.
pub struct Staged<'a> {
    store: &'a Store,
    path: PathBuf,
    placed: bool,
}

impl Staged<'_> {
    pub fn sync_target(&self) -> (&Store, &Path) {
        (self.store, &self.path)
    }

    /// Gives it a second name.
    pub fn link(&self, path: &Path) -> io::Result<()> {
        self.store.disk.link(&self.path, path)
    }

    pub fn place(mut self, path: &Path, overwrite: Overwrite) -> io::Result<()> {
        self.store.rename(&self.path, path, overwrite)?;
        self.placed = true;
        Ok(())
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        if !self.placed {
            // A failure marks the store as troubled, and `prepare` then tries again.
            let _ = self.store.remove_file(&self.path);
        }
    }
}

/// Turns "no such file" into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
