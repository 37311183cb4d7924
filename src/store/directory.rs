//! The real disk: a store's directory, reached by a descriptor so that it still works under a mount.
//!
//! Paths are walked one name at a time and never through `..` or a link. Either could lead out of
//! the store, or back into the mount, whose only thread would then wait for itself.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Mutex, RwLock};
use rustix::fs::{self as sys, AtFlags, FileType, FlockOperation, Mode, OFlags, RenameFlags, StatxFlags};
use rustix::io::Errno;

use super::disk::{Attachment, Disk, Entry, FileKind, FinishSync, IfMissing, Overwrite, Stat};
use super::{layout, mounts, syncers};

const NO_LINKS: OFlags = OFlags::NOFOLLOW.union(OFlags::CLOEXEC);
const STEP_INTO: OFlags = NO_LINKS.union(OFlags::PATH).union(OFlags::DIRECTORY);
const DIR_MODE: Mode = Mode::from_raw_mode(0o777);
const FILE_MODE: Mode = Mode::from_raw_mode(0o666);
/// A command that is suspended while it holds the lock must not hang agents for good.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);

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
        let new = || Arc::new(Directory { worktree: worktree.to_owned(), root: RwLock::default() });
        self.0.lock().entry(worktree.to_owned()).or_insert_with(new).clone()
    }

    pub fn retain(&self, keep: impl Fn(&Path) -> bool) {
        self.0.lock().retain(|worktree, _| keep(worktree));
    }
}

pub struct Directory {
    worktree: PathBuf,
    root: RwLock<Option<Root>>,
}

struct Root {
    fd: Arc<OwnedFd>,
    /// Where the kernel said that it was when it was opened.
    location: PathBuf,
}

impl Directory {
    /// Takes `path` for the store: a way beneath a mount, or the mount itself.
    pub fn attach_at(&self, path: &Path) -> io::Result<()> {
        self.set_root(sys::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
    }

    fn set_root(&self, fd: OwnedFd) -> io::Result<()> {
        *self.root.write() = Some(Root { location: fs::read_link(proc_path(&fd))?, fd: Arc::new(fd) });
        Ok(())
    }

    /// The number of the descriptor that reaches beneath the mount.
    pub fn descriptor(&self) -> Option<RawFd> {
        self.root().ok().map(|fd| fd.as_raw_fd())
    }

    fn root(&self) -> io::Result<Arc<OwnedFd>> {
        Ok(self.root.read().as_ref().ok_or(Errno::NOENT)?.fd.clone())
    }

    fn find_root(&self, if_missing: IfMissing) -> io::Result<OwnedFd> {
        let mut dir = sys::open(&self.worktree, STEP_INTO.difference(OFlags::NOFOLLOW), Mode::empty())?;
        let worktree_device = device_of(&dir)?;
        for name in Path::new(layout::STORE_DIR) {
            let mut inner = sys::openat(&dir, name, STEP_INTO, Mode::empty());
            if matches!(inner, Err(Errno::NOENT)) && if_missing == IfMissing::Create {
                sys::mkdirat(&dir, name, DIR_MODE)
                    .or_else(|error| if error == Errno::EXIST { Ok(()) } else { Err(error) })?;
                sys::fsync(reopen(&dir)?)?;
                inner = sys::openat(&dir, name, STEP_INTO, Mode::empty());
            }
            dir = inner?;
        }
        let device = device_of(&dir)?;
        if device != worktree_device && mounts::list()?.iter().any(|mounted| mounted.device == device) {
            return Err(io::Error::other(Covered));
        }
        reopen(&dir)
    }

    /// The directory that `path` is in, and the last name of `path`.
    fn walk_to<'a>(&self, path: &'a Path) -> io::Result<(Arc<OwnedFd>, &'a OsStr)> {
        let mut dir = self.root()?;
        let mut last = None;
        for component in path.components() {
            let Component::Normal(name) = component else { return Err(Errno::PERM.into()) };
            if let Some(step) = last.replace(name) {
                dir = Arc::new(sys::openat(&dir, step, STEP_INTO, Mode::empty())?);
            }
        }
        Ok((dir, last.unwrap_or(OsStr::new("."))))
    }

    fn open_any(&self, path: &Path, flags: OFlags, mode: Mode) -> io::Result<File> {
        let (dir, name) = self.walk_to(path)?;
        // Without NONBLOCK, a pipe in the store would block the open.
        Ok(sys::openat(dir, name, flags | NO_LINKS | OFlags::NONBLOCK | OFlags::NOCTTY, mode)?.into())
    }

    pub fn open_file(&self, path: &Path, flags: OFlags, mode: Mode) -> io::Result<File> {
        let file = self.open_any(path, flags, mode)?;
        if file.metadata()?.is_file() { Ok(file) } else { Err(Errno::PERM.into()) }
    }

    /// A handle on whatever is at `path`, good for its attributes and for `proc_path`.
    pub fn pin(&self, path: &Path) -> io::Result<File> {
        self.open_any(path, OFlags::PATH, Mode::empty())
    }

    pub fn make_dir_with_mode(&self, path: &Path, mode: Mode) -> io::Result<()> {
        let (dir, name) = self.walk_to(path)?;
        Ok(sys::mkdirat(dir, name, mode)?)
    }

    /// Watches a directory beneath the mount. Returns inotify's number for the watch.
    pub fn watch(&self, inotify: impl AsFd, dir: &Path, events: sys::inotify::WatchFlags) -> io::Result<i32> {
        let dir = self.open_any(dir, STEP_INTO, Mode::empty())?;
        Ok(sys::inotify::add_watch(inotify, proc_path(&dir), events)?)
    }

    pub fn space(&self) -> io::Result<sys::StatVfs> {
        Ok(sys::fstatvfs(self.root()?)?)
    }
}

/// A path that leads to exactly this open file, wherever it is now and whatever is mounted over it.
pub fn proc_path(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

fn reopen(dir: &OwnedFd) -> io::Result<OwnedFd> {
    Ok(sys::openat(dir, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

/// Asks only the kernel, since the daemon behind a mount may be dead or hung.
fn device_of(fd: &OwnedFd) -> io::Result<u64> {
    let stat = sys::statx(fd, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
    Ok(sys::makedev(stat.stx_dev_major, stat.stx_dev_minor))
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
    fn attach(&self, if_missing: IfMissing) -> io::Result<Attachment> {
        let is_in_place =
            |root: &Root| fs::read_link(proc_path(&root.fd)).is_ok_and(|location| location == root.location);
        if self.root.read().as_ref().is_some_and(is_in_place) {
            return Ok(Attachment::Same);
        }
        self.set_root(self.find_root(if_missing)?)?;
        Ok(Attachment::New)
    }

    fn lock(&self) -> io::Result<()> {
        let (root, start) = (self.root()?, Instant::now());
        loop {
            match sys::flock(&root, FlockOperation::NonBlockingLockExclusive) {
                Err(Errno::WOULDBLOCK) if start.elapsed() > LOCK_PATIENCE => return Err(Errno::BUSY.into()),
                Err(Errno::WOULDBLOCK) => {
                    sleep((start.elapsed() / 4).clamp(Duration::from_micros(100), Duration::from_millis(2)))
                }
                locked => return Ok(locked?),
            }
        }
    }

    fn unlock(&self) {
        if let Err(error) = self.root().and_then(|root| Ok(sys::flock(root, FlockOperation::Unlock)?)) {
            log::error!("cannot unlock the mailbox of {}: {error}", self.worktree.display());
        }
    }

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        let metadata = self.pin(path)?.metadata()?;
        let kind = FileType::from_raw_mode(metadata.mode()).into();
        Ok(Stat { kind, len: metadata.len(), modified: metadata.modified()?, device: metadata.dev() })
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for entry in sys::Dir::new(self.open_any(dir, OFlags::DIRECTORY, Mode::empty())?)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            if name != "." && name != ".." {
                let kind = match entry.file_type() {
                    FileType::Unknown => self.stat(&dir.join(name))?.kind,
                    known => known.into(),
                };
                entries.push(Entry { name: name.to_owned(), kind, inode: entry.ino() });
            }
        }
        Ok(entries)
    }

    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(1024);
        self.open_file(path, OFlags::RDONLY, Mode::empty())?.take(limit as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    fn has_writer(&self, path: &Path) -> bool {
        /// Not in the libc crate. The same on every Linux architecture but PA-RISC.
        const F_SETSIG: libc::c_int = 10;
        let Ok(file) = self.open_file(path, OFlags::RDONLY, Mode::empty()) else { return false };
        // The kernel refuses a read lease on a file that is open for writing. Closing ends the lease.
        let is_refused = || {
            // SAFETY: both calls take an open descriptor and integers. The first makes the signal
            // for a broken lease SIGURG, which is ignored, instead of SIGIO, which would kill us.
            let result = unsafe {
                libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG);
                libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK)
            };
            result == -1 && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock
        };
        // inotify tells of a close a moment before the writer's access ends.
        [0, 1, 3, 10].into_iter().all(|millis| {
            sleep(Duration::from_millis(millis));
            is_refused()
        })
    }

    fn write(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        // No O_TRUNC: ext4 answers it by flushing the file on close.
        let mut file = self.open_file(path, OFlags::WRONLY | OFlags::CREATE, FILE_MODE)?;
        file.write_all(bytes)?;
        if file.metadata()?.len() > bytes.len() as u64 {
            file.set_len(bytes.len() as u64)?;
        }
        Ok(())
    }

    fn set_modified(&self, path: &Path, time: SystemTime) -> io::Result<()> {
        self.open_any(path, OFlags::RDONLY, Mode::empty())?.set_modified(time)
    }

    fn rename(&self, from: &Path, to: &Path, overwrite: Overwrite) -> io::Result<()> {
        let ((from_dir, from_name), (to_dir, to_name)) = (self.walk_to(from)?, self.walk_to(to)?);
        if overwrite == Overwrite::No {
            match sys::renameat_with(&from_dir, from_name, &to_dir, to_name, RenameFlags::NOREPLACE) {
                // Folders shared into a container often lack the flag. The lock makes up for it.
                Err(Errno::INVAL) if self.stat(to).is_ok() => return Err(Errno::EXIST.into()),
                Err(Errno::INVAL) => {}
                renamed => return Ok(renamed?),
            }
        }
        Ok(sys::renameat(from_dir, from_name, to_dir, to_name)?)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        let (dir, name) = self.walk_to(path)?;
        Ok(sys::unlinkat(dir, name, AtFlags::empty())?)
    }

    fn make_dir(&self, path: &Path) -> io::Result<()> {
        self.make_dir_with_mode(path, DIR_MODE)
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        let (dir, name) = self.walk_to(path)?;
        Ok(sys::unlinkat(dir, name, AtFlags::REMOVEDIR)?)
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        self.open_any(path, OFlags::RDONLY, Mode::empty())?.sync_all()
    }

    fn start_sync(&self, path: &Path) -> FinishSync {
        match self.open_any(path, OFlags::RDONLY, Mode::empty()) {
            Ok(file) => syncers::start(file),
            Err(error) => Box::new(|| Err(error)),
        }
    }
}
