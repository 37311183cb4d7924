//! The real disk: a store's directory, reached by a descriptor so that it still works under a mount.
//!
//! Paths are walked one name at a time and never through `..` or a link. Either could lead out of
//! the store, or back into the mount, whose only thread would then wait for itself.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::{Mutex, RwLock};
use rustix::fs::{self as posix, AtFlags, FileType, FlockOperation, Mode, OFlags};

use super::kept_open::KeptOpen;
use super::vacated::Vacated;
use super::{Attach, Attachment, DirEntry, Disk, FileKind, Overwrite, Stat, if_present, layout};
use crate::sys::files::{self, FinishSync, Identity, Writers};
use crate::sys::mounts;
use crate::sys::watch::{Interest, WatchId, Watches};

const NO_LINKS: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);
const STEP_INTO: OFlags = NO_LINKS.union(files::POINT_AT).union(OFlags::DIRECTORY);
const DIR_MODE: Mode = Mode::from_raw_mode(0o777);
const FILE_MODE: Mode = Mode::from_raw_mode(0o666);

#[derive(Debug, thiserror::Error)]
#[error("another handoff-fs is mounted over it; run `handoff-fs doctor`")]
struct Covered;

/// Whether a store could not be attached because a handoff-fs mount, live or dead, hides it.
pub fn is_covered(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<Covered>())
}

/// One `Directory` for each worktree, shared by the queue and the mount.
#[derive(Default)]
pub struct Directories(Mutex<HashMap<PathBuf, Arc<Directory>>>);

impl Directories {
    pub fn of(&self, worktree: &Path) -> Arc<Directory> {
        let new = || {
            let (root, vacated, kept_open) = Default::default();
            Arc::new(Directory { worktree: worktree.to_owned(), root, vacated, kept_open })
        };
        self.0.lock().entry(worktree.to_owned()).or_insert_with(new).clone()
    }

    pub fn retain(&self, keep: impl Fn(&Path) -> bool) {
        self.0.lock().retain(|worktree, _| keep(worktree));
    }
}

pub struct Directory {
    worktree: PathBuf,
    root: RwLock<Option<Root>>,
    vacated: Vacated,
    kept_open: KeptOpen,
}

struct Root {
    fd: Arc<File>,
    identity: Identity,
    /// Where the kernel said that it was when it was opened.
    location: Option<PathBuf>,
    /// The device of the handoff-fs mount that was last seen over it.
    cover: Option<u64>,
    is_on_btrfs: bool,
}

impl Directory {
    /// Takes `path` for the store: a way beneath a mount, or the mount itself.
    pub fn attach_at(&self, path: &Path) -> io::Result<()> {
        self.set_root(posix::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
    }

    fn set_root(&self, fd: OwnedFd) -> io::Result<()> {
        let (identity, location) = (Identity::of(&fd)?, files::location_of(&fd)?);
        let is_on_btrfs = files::is_on_btrfs(&fd)?;
        self.kept_open.end();
        *self.root.write() = Some(Root { fd: Arc::new(fd.into()), identity, location, cover: None, is_on_btrfs });
        Ok(())
    }

    /// Whether those who go by the store's path still come to our directory, or to a handoff-fs mount over it.
    fn is_in_place(&self) -> io::Result<bool> {
        let Some(seen) = if_present(Identity::at(&self.worktree.join(layout::STORE_DIR)))? else { return Ok(false) };
        let mut root = self.root.write();
        let Some(root) = root.as_mut() else { return Ok(false) };
        if seen == root.identity || Some(seen.device) == root.cover {
            return Ok(true);
        }
        let has_moved = files::location_of(&root.fd)? != root.location;
        if has_moved || !is_our_mount(seen.device)? {
            return Ok(false);
        }
        root.cover = Some(seen.device);
        Ok(true)
    }

    /// The number of the descriptor that reaches beneath the mount.
    pub fn descriptor(&self) -> Option<RawFd> {
        self.root().ok().map(|fd| fd.as_raw_fd())
    }

    fn root(&self) -> io::Result<Arc<File>> {
        Ok(self.root.read().as_ref().ok_or(io::ErrorKind::NotFound)?.fd.clone())
    }

    fn find_root(&self, how: Attach) -> io::Result<OwnedFd> {
        let mut dir = posix::open(&self.worktree, STEP_INTO.difference(OFlags::NOFOLLOW), Mode::empty())?;
        let worktree_device = Identity::of(&dir)?.device;
        for name in Path::new(layout::STORE_DIR) {
            let step = || Ok(posix::openat(&dir, name, STEP_INTO, Mode::empty())?);
            if how == Attach::Create && if_present(step())?.is_none() {
                match posix::mkdirat(&dir, name, DIR_MODE) {
                    Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                    made => made?,
                }
                File::from(reopen(&dir)?).sync_all()?;
            }
            dir = step()?;
        }
        let device = Identity::of(&dir)?.device;
        if device != worktree_device && is_our_mount(device)? {
            return Err(io::Error::other(Covered));
        }
        reopen(&dir)
    }

    /// The directory that `path` is in, and the last name of `path`.
    fn walk_to<'a>(&self, path: &'a Path) -> io::Result<(Arc<File>, &'a OsStr)> {
        let mut components = path.components();
        match components.next_back() {
            None => Ok((self.root()?, OsStr::new("."))),
            Some(Component::Normal(name)) => Ok((self.open_dir(components.as_path())?, name)),
            Some(_) => Err(not_allowed("the path leads out of the mailbox")),
        }
    }

    fn open_dir(&self, path: &Path) -> io::Result<Arc<File>> {
        if path.as_os_str().is_empty() {
            return self.root();
        }
        if let Some(dir) = self.kept_open.get(path) {
            return Ok(dir);
        }
        if !layout::STANDARD_DIRS.iter().any(|&standard| path.as_os_str() == standard) {
            return Ok(Arc::new(self.open_any(path, STEP_INTO, Mode::empty())?));
        }
        let dir = Arc::new(self.open_any(path, OFlags::DIRECTORY, Mode::empty())?);
        self.kept_open.keep(path, &dir);
        Ok(dir)
    }

    fn open_any(&self, path: &Path, flags: OFlags, mode: Mode) -> io::Result<File> {
        let (dir, name) = self.walk_to(path)?;
        // Without NONBLOCK, a pipe in the store would block the open.
        Ok(posix::openat(dir, name, flags | NO_LINKS | OFlags::NONBLOCK | OFlags::NOCTTY, mode)?.into())
    }

    /// The vacated directories go first, so that no crash finds a file under both of its names.
    fn open_to_sync(&self, path: &Path) -> io::Result<Arc<File>> {
        let open = |path: &Path| self.open_any(path, OFlags::RDONLY, Mode::empty());
        self.vacated.sync_each(|dir| open(dir)?.sync_all())?;
        self.kept_open.get(path).map_or_else(|| open(path).map(Arc::new), Ok)
    }

    pub fn open_file(&self, path: &Path, flags: OFlags, mode: Mode) -> io::Result<File> {
        self.open_with_len(path, flags, mode).map(|(file, _)| file)
    }

    fn open_with_len(&self, path: &Path, flags: OFlags, mode: Mode) -> io::Result<(File, u64)> {
        let file = self.open_any(path, flags, mode)?;
        let metadata = file.metadata()?;
        if metadata.is_file() { Ok((file, metadata.len())) } else { Err(not_allowed("it is not a plain file")) }
    }

    /// A handle on whatever is at `path`, good for its attributes and for `files::path_to`.
    #[cfg(feature = "fuse")]
    pub fn pin(&self, path: &Path) -> io::Result<File> {
        self.open_any(path, files::POINT_AT, Mode::empty())
    }

    pub fn make_dir_with_mode(&self, path: &Path, mode: Mode) -> io::Result<()> {
        let (dir, name) = self.walk_to(path)?;
        Ok(posix::mkdirat(dir, name, mode)?)
    }

    fn usual_path(&self, path: &Path) -> PathBuf {
        self.worktree.join(layout::STORE_DIR).join(path)
    }

    /// Watches a directory beneath the mount.
    pub fn watch(&self, watches: &Watches, dir: &Path, interest: Interest) -> io::Result<WatchId> {
        let opened = self.open_any(dir, STEP_INTO, Mode::empty())?;
        watches.add(&files::path_to_watch(&opened, self.usual_path(dir)), interest)
    }

    #[cfg(feature = "fuse")]
    pub fn space(&self) -> io::Result<posix::StatVfs> {
        Ok(posix::fstatvfs(self.root()?)?)
    }
}

fn reopen(dir: &OwnedFd) -> io::Result<OwnedFd> {
    Ok(posix::openat(dir, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

fn is_our_mount(device: u64) -> io::Result<bool> {
    Ok(mounts::list()?.iter().any(|mounted| mounted.device == device))
}

fn not_allowed(reason: &'static str) -> io::Error {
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
            return Err(io::Error::new(
                io::ErrorKind::NotFound,
                "its mount has been moved, or covered by another filesystem; undo that, or unmount and mount again",
            ));
        }
        self.set_root(self.find_root(how)?)?;
        Ok(Attachment::New)
    }

    fn try_lock(&self) -> io::Result<bool> {
        match posix::flock(self.root()?, FlockOperation::NonBlockingLockExclusive) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            locked => {
                locked?;
                self.kept_open.begin();
                Ok(true)
            }
        }
    }

    fn boot_id(&self) -> io::Result<String> {
        files::boot_id()
    }

    fn unlock(&self) {
        self.kept_open.end();
        if let Err(error) = self.root().and_then(|root| Ok(posix::flock(root, FlockOperation::Unlock)?)) {
            log::error!("cannot unlock the mailbox of {}: {error}", self.worktree.display());
        }
    }

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        let (dir, name) = self.walk_to(path)?;
        let stat = posix::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?;
        // The types of these fields differ between platforms.
        let since_epoch = Duration::new(stat.st_mtime.max(0) as _, stat.st_mtime_nsec as _);
        let (kind, modified) = (FileType::from_raw_mode(stat.st_mode).into(), SystemTime::UNIX_EPOCH + since_epoch);
        Ok(Stat { kind, len: stat.st_size as _, modified, device: stat.st_dev as _ })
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
        self.open_file(path, OFlags::RDONLY, Mode::empty()).map_or(Writers::None, files::writers_of)
    }

    fn search_for_writers(&self, path: &Path) -> Writers {
        match self.writers(path) {
            Writers::Unknown => files::search_for_writers(&self.usual_path(path)),
            known => known,
        }
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        // No O_TRUNC: ext4 answers it by flushing the file on close.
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
        files::start_writing_out(&file);
        self.kept_open.keep(path, &Arc::new(file));
        Ok(())
    }

    fn rename(&self, from: &Path, to: &Path, overwrite: Overwrite) -> io::Result<()> {
        // No reader may find mail that is still open for writing.
        self.kept_open.forget(from);
        self.kept_open.forget(to);
        let ((from_dir, from_name), (to_dir, to_name)) = (self.walk_to(from)?, self.walk_to(to)?);
        match overwrite {
            Overwrite::Yes => posix::renameat(from_dir, from_name, to_dir, to_name)?,
            Overwrite::No => files::rename_if_free(from_dir, from_name, to_dir, to_name)?,
        }
        if self.root.read().as_ref().is_some_and(|root| root.is_on_btrfs) {
            self.vacated.note_rename(from, to);
        }
        Ok(())
    }

    fn link(&self, file: &Path, second_name: &Path) -> io::Result<()> {
        let ((from_dir, from_name), (to_dir, to_name)) = (self.walk_to(file)?, self.walk_to(second_name)?);
        Ok(posix::linkat(from_dir, from_name, to_dir, to_name, AtFlags::empty())?)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.kept_open.forget(path);
        let (dir, name) = self.walk_to(path)?;
        Ok(posix::unlinkat(dir, name, AtFlags::empty())?)
    }

    fn make_dir(&self, path: &Path) -> io::Result<()> {
        self.make_dir_with_mode(path, DIR_MODE)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.kept_open.forget(path);
        let (dir, name) = self.walk_to(path)?;
        Ok(posix::unlinkat(dir, name, AtFlags::REMOVEDIR)?)
    }

    fn touch(&self, path: &Path) -> io::Result<()> {
        self.open_any(path, OFlags::RDONLY, Mode::empty())?.set_modified(SystemTime::now())
    }

    fn hold_open(&self, path: &Path) -> io::Result<Box<dyn Send>> {
        let file = self.open_file(path, OFlags::WRONLY, Mode::empty())?;
        files::mark_as_held(&file)?;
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
