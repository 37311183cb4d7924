//! Implements `Disk` on a real directory, through an open descriptor that still works once a mount covers the path.
//!
//! Paths are walked one name at a time and never through `..` or a link. Either could lead out of
//! the store, or back into the mount, whose only thread would then wait for itself.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::{Mutex, RwLock};
use rustix::fs::{self as posix, AtFlags, FileType, FlockOperation, Mode, OFlags};

use super::root::{DIR_MODE, DIR_OPEN_FLAGS, NO_LINKS, Root};
use super::{Attach, Attachment, DirEntry, Disk, FileKind, Overwrite, Stat, if_present, layout};
use crate::sys::files::{self, FileId, FinishSync, Writers};
use crate::sys::watch::{Interest, WatchId, Watches};

const FILE_MODE: Mode = Mode::from_raw_mode(0o666);
/// The most descriptors to cache while a store is locked: enough for the standard directories and one send's files.
const MAX_CACHED_FILES: usize = 16;

/// One `Directory` for each worktree, shared by the queue and the mount.
#[derive(Default)]
pub struct Directories(Mutex<HashMap<PathBuf, Arc<Directory>>>);

impl Directories {
    pub fn of(&self, worktree: &Path) -> Arc<Directory> {
        let new = || Arc::new(Directory { worktree: worktree.to_owned(), ..Directory::default() });
        self.0.lock().entry(worktree.to_owned()).or_insert_with(new).clone()
    }

    pub fn retain(&self, keep: impl Fn(&Path) -> bool) {
        self.0.lock().retain(|worktree, _| keep(worktree));
    }
}

#[derive(Default)]
pub struct Directory {
    worktree: PathBuf,
    root: RwLock<Option<Root>>,
    /// On btrfs, the source directories of renames since the last sync. They need a sync too, or btrfs may keep the
    /// old name after a power cut, and a cancelled task would be waiting again.
    vacated: Mutex<BTreeSet<PathBuf>>,
    /// A cache of descriptors by path. It is `None` while the store is unlocked, when a directory may be replaced.
    open_files: Mutex<Option<BTreeMap<OsString, Arc<File>>>>,
}

impl Directory {
    /// Uses `path` as the store's directory. The path may lead beneath a mount, or be the mount itself.
    pub fn attach_at(&self, path: &Path) -> io::Result<()> {
        self.set_root(Root::open(path)?);
        Ok(())
    }

    fn set_root(&self, root: Root) {
        *self.open_files.lock() = None;
        *self.root.write() = Some(root);
    }

    /// Whether the store's path still leads to the open directory, or to a handoff-fs mount over it.
    fn is_in_place(&self) -> io::Result<bool> {
        let seen = FileId::at(&self.worktree.join(layout::STORE_DIR))?;
        self.root.write().as_mut().map_or(Ok(false), |root| root.is_at_or_beneath(seen))
    }

    /// Returns the raw descriptor of the store's real directory, which gives access to it even under a mount.
    pub fn descriptor(&self) -> Option<RawFd> {
        self.root().ok().map(|fd| fd.as_raw_fd())
    }

    fn root(&self) -> io::Result<Arc<File>> {
        Ok(self.root.read().as_ref().ok_or(io::ErrorKind::NotFound)?.fd.clone())
    }

    /// Opens the parent directory of `path`, and returns it with the last name of `path`.
    fn open_parent<'a>(&self, path: &'a Path) -> io::Result<(Arc<File>, &'a OsStr)> {
        let mut components = path.components();
        match components.next_back() {
            None => Ok((self.root()?, OsStr::new("."))),
            Some(Component::Normal(name)) => Ok((self.open_dir(components.as_path())?, name)),
            Some(_) => Err(permission_denied("the path leads out of the mailbox")),
        }
    }

    fn cache(&self, path: &Path, file: &Arc<File>) {
        if let Some(files) = self.open_files.lock().as_mut().filter(|files| files.len() < MAX_CACHED_FILES) {
            files.insert(path.into(), file.clone());
        }
    }

    fn cached(&self, path: &Path) -> Option<Arc<File>> {
        self.open_files.lock().as_ref()?.get(path.as_os_str()).cloned()
    }

    fn evict(&self, path: &Path) {
        if let Some(files) = self.open_files.lock().as_mut() {
            files.remove(path.as_os_str());
        }
    }

    fn open_dir(&self, path: &Path) -> io::Result<Arc<File>> {
        if path.as_os_str().is_empty() {
            return self.root();
        }
        if let Some(dir) = self.cached(path) {
            return Ok(dir);
        }
        if !layout::STANDARD_DIRS.iter().any(|&standard| path.as_os_str() == standard) {
            return Ok(Arc::new(self.open_any(path, DIR_OPEN_FLAGS, Mode::empty())?));
        }
        let dir = Arc::new(self.open_any(path, OFlags::DIRECTORY, Mode::empty())?);
        self.cache(path, &dir);
        Ok(dir)
    }

    fn open_any(&self, path: &Path, flags: OFlags, mode: Mode) -> io::Result<File> {
        let (dir, name) = self.open_parent(path)?;
        // Without NONBLOCK, a pipe in the store would block the open.
        Ok(posix::openat(dir, name, flags | NO_LINKS | OFlags::NONBLOCK | OFlags::NOCTTY, mode)?.into())
    }

    /// Opens `path` for an fsync. On btrfs, first syncs the sources of recent renames, so no crash leaves both names.
    fn open_to_sync(&self, path: &Path) -> io::Result<Arc<File>> {
        let open = |path: &Path| self.open_any(path, OFlags::RDONLY, Mode::empty());
        // Hold this lock during the syncs, so that another thread cannot see an empty set and go on before they finish.
        let mut vacated = self.vacated.lock();
        while let Some(dir) = vacated.pop_first() {
            if_present(open(&dir).and_then(|dir| dir.sync_all()))?;
        }
        drop(vacated);
        self.cached(path).map_or_else(|| open(path).map(Arc::new), Ok)
    }

    pub fn open_file(&self, path: &Path, flags: OFlags, mode: Mode) -> io::Result<File> {
        self.open_with_len(path, flags, mode).map(|(file, _)| file)
    }

    fn open_with_len(&self, path: &Path, flags: OFlags, mode: Mode) -> io::Result<(File, u64)> {
        let file = self.open_any(path, flags, mode)?;
        let metadata = file.metadata()?;
        if metadata.is_file() { Ok((file, metadata.len())) } else { Err(permission_denied("it is not a plain file")) }
    }

    /// Opens whatever is at `path`, only for reading its attributes and for `files::path_to`.
    #[cfg(feature = "fuse")]
    pub fn open_path_only(&self, path: &Path) -> io::Result<File> {
        self.open_any(path, files::PATH_ONLY, Mode::empty())
    }

    pub fn make_dir_with_mode(&self, path: &Path, mode: Mode) -> io::Result<()> {
        let (dir, name) = self.open_parent(path)?;
        Ok(posix::mkdirat(dir, name, mode)?)
    }

    fn absolute_path(&self, path: &Path) -> PathBuf {
        self.worktree.join(layout::STORE_DIR).join(path)
    }

    /// Watches the store's real directory `dir` for changes, even if a mount covers it.
    pub fn watch(&self, watches: &Watches, dir: &Path, interest: Interest) -> io::Result<WatchId> {
        let opened = self.open_any(dir, DIR_OPEN_FLAGS, Mode::empty())?;
        watches.add(&files::path_to_watch(&opened, self.absolute_path(dir)), interest)
    }

    #[cfg(feature = "fuse")]
    pub fn space(&self) -> io::Result<posix::StatVfs> {
        Ok(posix::fstatvfs(self.root()?)?)
    }
}

fn permission_denied(reason: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, reason)
}

impl From<FileType> for FileKind {
    fn from(kind: FileType) -> Self {
        match kind {
            FileType::RegularFile => Self::File,
            FileType::Directory => Self::Directory,
            _ => Self::Other,
        }
    }
}

impl Disk for Directory {
    fn attach(&self, how: Attach) -> io::Result<Attachment> {
        if self.is_in_place().unwrap_or(false) {
            return Ok(Attachment::Same);
        }
        if how == Attach::Keep {
            let cause = "its mount has been moved, or covered by another filesystem";
            let cure = "undo that, or unmount and mount again";
            return Err(io::Error::new(io::ErrorKind::NotFound, format!("{cause}; {cure}")));
        }
        self.set_root(Root::find(&self.worktree, how)?);
        Ok(Attachment::New)
    }

    fn try_lock(&self) -> io::Result<bool> {
        match posix::flock(self.root()?, FlockOperation::NonBlockingLockExclusive) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            locked => locked?,
        }
        *self.open_files.lock() = Some(BTreeMap::new());
        Ok(true)
    }

    fn is_newly_covered(&self) -> bool {
        let device = self.root.read().as_ref().and_then(Root::uncovered_device);
        let seen = || FileId::at(&self.worktree.join(layout::STORE_DIR));
        device.is_some_and(|device| seen().is_ok_and(|seen| seen.device != device))
    }

    fn boot_id(&self) -> io::Result<String> {
        files::boot_id()
    }

    fn unlock(&self) {
        *self.open_files.lock() = None;
        if let Err(error) = self.root().and_then(|root| Ok(posix::flock(root, FlockOperation::Unlock)?)) {
            log::error!("cannot unlock the mailbox of {}: {error}", self.worktree.display());
        }
    }

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        let (dir, name) = self.open_parent(path)?;
        let stat = posix::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?;
        // Cast with `as _`, because the integer types of `stat`'s fields differ between platforms.
        let since_epoch = Duration::new(stat.st_mtime.max(0) as _, stat.st_mtime_nsec as _);
        let kind = FileType::from_raw_mode(stat.st_mode).into();
        Ok(Stat { kind, len: stat.st_size as _, modified: UNIX_EPOCH + since_epoch, device: stat.st_dev as _ })
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<DirEntry>> {
        let mut entries = Vec::new();
        for entry in posix::Dir::new(self.open_any(dir, OFlags::DIRECTORY, Mode::empty())?)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                let kind = match entry.file_type() {
                    FileType::Unknown => self.stat(&dir.join(name))?.kind,
                    known => known.into(),
                };
                entries.push(DirEntry { name: name.to_owned(), kind, inode: entry.ino() });
            }
        }
        Ok(entries)
    }

    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        let (file, len) = self.open_with_len(path, OFlags::RDONLY, Mode::empty())?;
        let mut bytes = Vec::with_capacity(len.min(limit as u64) as usize);
        file.take(len.min(limit as u64)).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn writers(&self, path: &Path) -> Writers {
        self.open_file(path, OFlags::RDONLY, Mode::empty()).map_or(Writers::Absent, files::writers_of)
    }

    fn search_for_writers(&self, path: &Path) -> Writers {
        match self.writers(path) {
            Writers::Unknown => files::search_for_writers(&self.absolute_path(path)),
            known => known,
        }
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        // Avoid O_TRUNC, which makes ext4 flush the file on close.
        let (mut file, len_before) = self.open_with_len(path, OFlags::WRONLY | OFlags::CREATE, FILE_MODE)?;
        file.write_all(bytes)?;
        if len_before > bytes.len() as u64 {
            file.set_len(bytes.len() as u64)?;
        }
        Ok(())
    }

    fn create(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let mut file = self.open_any(path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, FILE_MODE)?;
        file.write_all(bytes)?;
        files::start_writeback(&file);
        self.cache(path, &Arc::new(file));
        Ok(())
    }

    fn rename(&self, from: &Path, to: &Path, overwrite: Overwrite) -> io::Result<()> {
        // Close our cached descriptors first, or a reader could take the renamed mail for a file still being written.
        self.evict(from);
        self.evict(to);
        let (from_dir, from_name) = self.open_parent(from)?;
        let (to_dir, to_name) = self.open_parent(to)?;
        match overwrite {
            Overwrite::Yes => posix::renameat(from_dir, from_name, to_dir, to_name)?,
            Overwrite::No => files::rename_no_replace(from_dir, from_name, to_dir, to_name)?,
        }
        let source = layout::parent(from);
        if self.root.read().as_ref().is_some_and(|root| root.is_on_btrfs) && source != layout::parent(to) {
            self.vacated.lock().insert(source.to_owned());
        }
        Ok(())
    }

    fn link(&self, file: &Path, second_name: &Path) -> io::Result<()> {
        let (from_dir, from_name) = self.open_parent(file)?;
        let (to_dir, to_name) = self.open_parent(second_name)?;
        Ok(posix::linkat(from_dir, from_name, to_dir, to_name, AtFlags::empty())?)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.evict(path);
        let (dir, name) = self.open_parent(path)?;
        Ok(posix::unlinkat(dir, name, AtFlags::empty())?)
    }

    fn make_dir(&self, path: &Path) -> io::Result<()> {
        self.make_dir_with_mode(path, DIR_MODE)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.evict(path);
        let (dir, name) = self.open_parent(path)?;
        Ok(posix::unlinkat(dir, name, AtFlags::REMOVEDIR)?)
    }

    fn touch(&self, path: &Path) -> io::Result<()> {
        self.open_any(path, OFlags::RDONLY, Mode::empty())?.set_modified(SystemTime::now())
    }

    fn hold_open(&self, path: &Path) -> io::Result<Box<dyn Send>> {
        let file = self.open_file(path, OFlags::WRONLY, Mode::empty())?;
        files::mark_as_being_written(&file)?;
        Ok(Box::new(file))
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        self.open_to_sync(path)?.sync_all()
    }

    fn start_sync(&self, path: &Path) -> FinishSync {
        match self.open_to_sync(path) {
            Ok(file) => files::start_sync(file),
            Err(error) => Box::new(|| Err(error)),
        }
    }
}
