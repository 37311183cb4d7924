//! Reads and writes the plain files in one worktree's `.swarmforge/handoffs`, with helpers for crash-safe changes.

mod directory;
mod disk;
mod entry;
pub mod layout;
#[cfg(test)]
pub mod memory;
mod root;

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

pub use self::directory::{Directories, Directory};
pub use self::disk::{Attach, Attachment, DirEntry, Disk, FileKind, Overwrite, Stat};
pub use self::entry::{Entry, is_temporary};
pub use self::layout::Folder;
pub use self::root::is_covered_by_mount;

use crate::handoff::{Handoff, MAX_STORED_BYTES, Report, StandardName, header, name};
use crate::sys::text::bytes_without_bom;

/// A parsed handoff, or the reason that the file is not a handoff.
pub type ParsedHandoff = Result<Handoff, String>;

pub struct Store {
    disk: Arc<dyn Disk>,
    next_staged: AtomicU64,
    changes: AtomicU64,
    is_stale: AtomicBool,
    on_change: Box<dyn Fn(&Path) + Send + Sync>,
}

impl Store {
    /// `on_change` is called with each path, just after it has been written, renamed or removed.
    pub fn new(disk: Arc<dyn Disk>, on_change: impl Fn(&Path) + Send + Sync + 'static) -> Self {
        let (next_staged, changes, is_stale) = Default::default();
        Self { disk, next_staged, changes, is_stale, on_change: Box::new(on_change) }
    }

    /// Calls `on_change` for a path that another process has changed.
    pub fn report_external_change(&self, path: &Path) {
        (self.on_change)(path);
    }

    pub fn disk(&self) -> &dyn Disk {
        &*self.disk
    }

    /// Returns how many writes, renames, removals and syncs have been attempted through this `Store`.
    pub fn changes(&self) -> u64 {
        self.changes.load(Relaxed)
    }

    pub fn attach(&self, how: Attach) -> io::Result<Attachment> {
        let attachment = self.disk.attach(how)?;
        if attachment == Attachment::New {
            self.mark_stale();
        }
        Ok(attachment)
    }

    pub fn mark_stale(&self) {
        self.is_stale.store(true, Relaxed);
    }

    /// Returns and clears the flag that says that a write has failed or the store's directory has been replaced.
    /// If the flag was set, the caller must drop every cache of the store's files.
    pub fn take_stale_flag(&self) -> bool {
        self.is_stale.swap(false, Relaxed)
    }

    /// `paths` are those at which a reader may now find something else.
    fn record_change(&self, paths: &[&Path], result: io::Result<()>) -> io::Result<()> {
        use io::ErrorKind::{AlreadyExists, DirectoryNotEmpty, NotFound};
        paths.iter().for_each(|path| (self.on_change)(path));
        self.changes.fetch_add(1, Relaxed);
        if result.as_ref().is_err_and(|error| !matches!(error.kind(), AlreadyExists | DirectoryNotEmpty | NotFound)) {
            self.mark_stale();
        }
        result
    }

    pub fn stat(&self, path: &Path) -> io::Result<Option<Stat>> {
        if_present(self.disk.stat(path))
    }

    pub fn exists(&self, path: &Path) -> io::Result<bool> {
        Ok(self.stat(path)?.is_some())
    }

    /// Lists a directory, unsorted. A missing directory is empty.
    pub fn list(&self, dir: &Path) -> io::Result<Vec<DirEntry>> {
        Ok(if_present(self.disk.list(dir))?.unwrap_or_default())
    }

    /// Calls `visit` with the parent directory and the entry of everything in `folder`, and in the batches inside it.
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

    /// Returns the sorted paths of the handoffs in a batch directory, or in one day's archive directory.
    pub fn files_in(&self, batch: &Path) -> io::Result<Vec<PathBuf>> {
        let names: BTreeSet<_> = self.list(batch)?.into_iter().map(|entry| entry.name).collect();
        Ok(names.iter().filter(|name| name::is_handoff(name)).map(|name| batch.join(name)).collect())
    }

    /// Returns the paths of the per-day directories in `archive/`.
    pub fn archived_days(&self) -> io::Result<BTreeSet<PathBuf>> {
        let days = self.list(Folder::Archive.path())?.into_iter().filter(|entry| entry.kind == FileKind::Directory);
        Ok(days.map(|entry| Folder::Archive.join(entry.name)).collect())
    }

    /// The id of the handoff `name` in `dir`. The file is opened only if its name does not contain the id.
    pub fn id_at(&self, dir: &Path, name: &OsStr) -> io::Result<Option<String>> {
        if let Some(standard) = StandardName::parse(name) {
            return Ok(Some(standard.id.to_owned()));
        }
        if !name::is_handoff(name) {
            return Ok(None);
        }
        Ok(self.read_headers(&dir.join(name))?.map(|headers| headers.id().to_owned()).filter(|id| !id.is_empty()))
    }

    /// Reads the headers of the handoff at `path`. Returns `None` if the file is missing or damaged.
    pub fn read_headers(&self, path: &Path) -> io::Result<Option<Handoff>> {
        Ok(self.load_headers(path)?.and_then(Result::ok))
    }

    /// Returns the path of the `.error` file beside `path`. SwarmForge's daemon may have left it behind in the outbox.
    pub fn report_path(&self, path: &Path) -> io::Result<PathBuf> {
        let beside = layout::error_path(path);
        let left_behind = Folder::Outbox.join(layout::file_name(&beside));
        let is_left_behind =
            layout::parent(path) == Folder::Failed.path() && !self.exists(&beside)? && self.exists(&left_behind)?;
        Ok(if is_left_behind { left_behind } else { beside })
    }

    pub fn read_report(&self, path: &Path) -> io::Result<Option<Report>> {
        let Some(bytes) = self.read(&self.report_path(path)?)? else { return Ok(None) };
        let text = String::from_utf8_lossy(bytes_without_bom(&bytes));
        if let Some(report) = Report::parse(&text) {
            return Ok(Some(report));
        }
        let was_received = matches!(Entry::of(path), Entry::Batch(_))
            || self.read_headers(path)?.is_some_and(|headers| headers.get(header::RECIPIENT).is_some());
        Ok(Some(if was_received { Report::from_reader_text(&text) } else { Report::from_foreign_text(&text) }))
    }

    /// Reads a file, or returns `None` if it is missing. Stops one byte past the size limit, so oversized files show.
    pub fn read(&self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        if_present(self.disk.read(path, MAX_STORED_BYTES + 1))
    }

    pub fn load(&self, path: &Path) -> io::Result<Option<ParsedHandoff>> {
        self.parse(path, self.read(path))
    }

    /// Reads and parses the handoff at `path`, but may skip the body of a large one, since only headers are needed.
    pub fn load_headers(&self, path: &Path) -> io::Result<Option<ParsedHandoff>> {
        const FIRST_READ_BYTES: usize = 4096;
        let mut start = if_present(self.disk.read(path, FIRST_READ_BYTES));
        if let Ok(Some(bytes)) = &mut start
            && bytes.len() == FIRST_READ_BYTES
        {
            let Some(len) = Handoff::head_len(bytes) else { return self.load(path) };
            bytes.truncate(len);
        }
        self.parse(path, start)
    }

    fn parse(&self, path: &Path, read: io::Result<Option<Vec<u8>>>) -> io::Result<Option<ParsedHandoff>> {
        match read {
            Ok(bytes) => Ok(bytes.map(|bytes| Handoff::parse(&bytes))),
            Err(error) => match self.stat(path)? {
                Some(stat) if stat.kind != FileKind::File => Ok(Some(Err("it is not a plain file".to_owned()))),
                _ => Err(error),
            },
        }
    }

    /// Writes `bytes` to a new hidden file in `outbox/tmp/`, to be renamed into place later. Does not sync it.
    pub fn stage(&self, bytes: &[u8]) -> io::Result<Staged<'_>> {
        loop {
            let path = layout::staging_path(self.next_staged.fetch_add(1, Relaxed));
            let staged = Staged { store: self, path, is_placed: false };
            match self.record_change(&[], self.disk.create(&staged.path, bytes)) {
                // Try the next name. A killed process left this file, which may be a hard link to real mail.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                created => return created.map(|()| staged),
            }
        }
    }

    /// Writes `bytes` to a hidden temporary file and syncs it, so that a crash after its rename leaves it complete.
    pub fn stage_durably(&self, bytes: &[u8]) -> io::Result<Staged<'_>> {
        let staged = self.stage(bytes)?;
        self.sync(&staged.path)?;
        Ok(staged)
    }

    pub fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        self.record_change(&[path], self.disk.write(path, bytes))
    }

    pub fn rename(&self, from: &Path, to: &Path, overwrite: Overwrite) -> io::Result<()> {
        self.record_change(&[from, to], self.disk.rename(from, to, overwrite))
    }

    /// Removes a file. Succeeds if the file is already gone.
    pub fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.record_change(&[path], if_present(self.disk.remove_file(path)).map(drop))
    }

    pub fn make_dir(&self, path: &Path) -> io::Result<()> {
        self.record_change(&[], self.disk.make_dir(path))
    }

    /// Makes a directory and syncs its parent. Mail moved into an unsynced directory could be lost with it in a crash.
    pub fn make_dir_durably(&self, path: &Path) -> io::Result<()> {
        self.make_dir(path)?;
        self.sync(layout::parent(path))
    }

    pub fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.record_change(&[path], self.disk.remove_dir(path))
    }

    pub fn sync(&self, path: &Path) -> io::Result<()> {
        self.record_change(&[], self.disk.sync(path))
    }

    /// Whether every standard directory exists.
    pub fn has_standard_dirs(&self) -> io::Result<bool> {
        layout::STANDARD_DIRS.iter().try_fold(true, |whole, dir| Ok(whole && self.exists(Path::new(dir))?))
    }

    /// Creates any missing standard directories, and removes the temporary files that a crash left in `outbox/tmp/`.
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

/// Syncs independent paths in parallel. The results are in the order given.
pub fn sync_together(targets: &[(&Store, &Path)]) -> Vec<io::Result<()>> {
    let Some(((first_store, first_path), rest)) = targets.split_first() else { return Vec::new() };
    let started: Vec<_> = rest.iter().map(|(store, path)| (store, store.disk.start_sync(path))).collect();
    let first = first_store.sync(first_path);
    std::iter::once(first)
        .chain(started.into_iter().map(|(store, finish)| store.record_change(&[], finish())))
        .collect()
}

/// A temporary file that is written but not yet renamed into place. Dropping this value removes the file.
pub struct Staged<'a> {
    store: &'a Store,
    path: PathBuf,
    is_placed: bool,
}

impl Staged<'_> {
    pub fn sync_target(&self) -> (&Store, &Path) {
        (self.store, &self.path)
    }

    /// Makes a hard link to the staged file.
    pub fn link(&self, path: &Path) -> io::Result<()> {
        self.store.disk.link(&self.path, path)
    }

    pub fn place(mut self, path: &Path, overwrite: Overwrite) -> io::Result<()> {
        self.store.rename(&self.path, path, overwrite)?;
        self.is_placed = true;
        Ok(())
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        if !self.is_placed {
            // When `remove_file` fails, it marks the store as stale, so `prepare` removes the file later.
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
