//! File helpers: atomic replacement, durable moves, parallel fsync, and detecting whether a file is being written.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rustix::fs::{AtFlags, RenameFlags, renameat, renameat_with, statat};
use rustix::io::Errno;
use rustix::process::geteuid;

use super::HAS_MOUNTS;
use super::child::run_with_timeout;
pub use super::platform::files::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

/// Whether any process has a file open for writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writers {
    Present,
    Absent,
    /// Writers cannot be detected: the file is another user's, or the system does not support file leases for it.
    Unknown,
}

/// A path through `/proc` to exactly this open file, wherever it is now and whatever is mounted over it.
pub fn path_to(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Returns the `/proc` path of another process's open descriptor, which bypasses mounts. `None` except on Linux.
pub fn proc_fd_path_of(pid: i32, fd: RawFd) -> Option<PathBuf> {
    if HAS_MOUNTS { Some(format!("/proc/{pid}/fd/{fd}").into()) } else { None }
}

/// Returns the path for watching an open directory: its `/proc` path on Linux, to bypass mounts, and otherwise `usual`.
pub fn path_to_watch(dir: &File, usual: PathBuf) -> PathBuf {
    if HAS_MOUNTS { path_to(dir) } else { usual }
}

/// The current path of an open file, if the system can tell.
pub fn location_of(fd: impl AsFd) -> io::Result<Option<PathBuf>> {
    if HAS_MOUNTS { fs::read_link(path_to(fd)).map(Some) } else { Ok(None) }
}

/// Renames a file, unless its new name is taken.
pub fn rename_no_replace(from_dir: impl AsFd, from: &OsStr, to_dir: impl AsFd, to: &OsStr) -> io::Result<()> {
    match renameat_with(&from_dir, from, &to_dir, to, RenameFlags::NOREPLACE) {
        // Without NOREPLACE (common in container shares), check and then rename. The caller's lock makes that safe.
        Err(Errno::INVAL | Errno::NOTSUP) if statat(&to_dir, to, AtFlags::SYMLINK_NOFOLLOW).is_ok() => {
            Err(Errno::EXIST.into())
        }
        Err(Errno::INVAL | Errno::NOTSUP) => Ok(renameat(from_dir, from, to_dir, to)?),
        renamed => Ok(renamed?),
    }
}

/// Opens a file that anyone may have replaced. A named pipe is refused, since opening or reading it would block.
pub fn open(path: impl AsRef<Path>) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let found = file.metadata()?;
    // Sandboxes hide a file by mounting /dev/null over it.
    let is_null = || Path::new("/dev/null").metadata().is_ok_and(|null| null.rdev() == found.rdev());
    if found.is_file() || found.is_dir() || is_null() {
        Ok(file)
    } else {
        Err(io::Error::other("it is not a plain file"))
    }
}

/// As `fs::read`, through `open`.
pub fn read(path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(path)?.read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn read_to_string(path: impl AsRef<Path>) -> io::Result<String> {
    io::read_to_string(open(path)?)
}

/// How `replace_with` writes a file.
#[derive(Clone, Copy, Default)]
pub struct ReplaceOptions {
    /// The new file's permission bits. `None` keeps those of the file that is replaced.
    pub mode: Option<u32>,
    /// Skips the fsync, for a file that is useless after a power cut and whose writer must not wait for the disk.
    pub skip_sync: bool,
}

/// Replaces `file` atomically: readers and crashes see the old contents or the new, and a full disk leaves the old.
///
/// A link at `file` is replaced, not followed. A missing directory is made, as by `make_dir`.
pub fn replace(file: &Path, contents: &[u8]) -> io::Result<()> {
    replace_with(file, contents, ReplaceOptions::default())
}

pub fn replace_with(file: &Path, contents: &[u8], options: ReplaceOptions) -> io::Result<()> {
    let dir = file.parent().ok_or(io::ErrorKind::InvalidInput)?;
    make_dir(dir)?;
    let mut new = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(dir)?;
    if let Some(mode) = options.mode.or_else(|| Some(file.metadata().ok()?.mode())) {
        new.as_file().set_permissions(Permissions::from_mode(mode))?;
    }
    new.write_all(contents)?;
    if !options.skip_sync {
        new.as_file().sync_data()?;
    }
    give_to_owner_of(dir, new.path());
    new.persist(file).map(drop).map_err(|failure| failure.error)
}

/// Makes `dir` if it is missing. Its parent must exist, so that a removed project does not come back.
pub fn make_dir(dir: &Path) -> io::Result<()> {
    match fs::create_dir(dir) {
        Err(_) if dir.is_dir() => Ok(()),
        made => made.map(|()| give_to_owner_of(dir.parent().unwrap_or(dir), dir)),
    }
}

/// Gives `made` the owner of `dir`, so that files created under `sudo` stay writable for the project's owner.
fn give_to_owner_of(dir: &Path, made: &Path) {
    if geteuid().is_root()
        && let Ok(dir) = dir.metadata()
    {
        // Ignore a failed `chown`: root can still use the file.
        let _ = chown(made, Some(dir.uid()), Some(dir.gid()));
    }
}

/// Durably renames a file or a directory, copying it if `target` is on another filesystem. Makes missing parents.
pub fn move_durably(source: &Path, target: &Path) -> io::Result<()> {
    const COPY_TIMEOUT: Duration = Duration::from_secs(60 * 60);
    let parent = target.parent().ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(parent)?;
    match fs::rename(source, target) {
        Err(error) if error.kind() == io::ErrorKind::CrossesDevices => {
            // Copy under another name, so that `target` is whole if it is there at all.
            let partial = &target.with_extension("partial");
            remove_any(partial)?;
            let mut copy = Command::new("cp");
            run_with_timeout(copy.args(["-RPp", "--"]).args([source, partial]), COPY_TIMEOUT)
                .map_err(io::Error::other)?;
            rustix::fs::sync();
            fs::rename(partial, target)?;
            // Fsync after `sync`, because on macOS only an fsync makes the drive flush its cache.
            File::open(parent)?.sync_all()?;
            remove_any(source)?;
        }
        renamed => renamed?,
    }
    parent.ancestors().take(2).try_for_each(|dir| File::open(dir)?.sync_all())
}

/// Removes a file, a link or a whole directory, if there is one at `path`.
pub fn remove_any(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Removes a whole directory, even if some of it is read-only, as Go makes its caches.
pub fn remove_tree(dir: &Path) -> io::Result<()> {
    remove_any(dir).or_else(|_| {
        let mut dirs = vec![dir.to_owned()];
        while let Some(dir) = dirs.pop() {
            fs::set_permissions(&dir, Permissions::from_mode(0o700))?;
            let entries = fs::read_dir(dir)?.flatten();
            dirs.extend(entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir())).map(|it| it.path()));
        }
        remove_any(dir)
    })
}

/// Whether the disk of `dir` has less than 256 KiB left for this user. Only a write takes quotas into account.
pub fn is_disk_full(dir: &Path) -> bool {
    let written =
        tempfile::tempfile_in(dir).and_then(|mut file| io::copy(&mut io::repeat(0).take(256 << 10), &mut file));
    written.is_err_and(|error| matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
}

const SYNC_THREADS: usize = 5;

type SyncJob = (Arc<File>, SyncSender<io::Result<()>>);

static SYNC_JOBS: Mutex<VecDeque<SyncJob>> = Mutex::new(VecDeque::new());
static JOB_ADDED: Condvar = Condvar::new();

pub type FinishSync = Box<dyn FnOnce() -> io::Result<()>>;

/// Starts an fsync on a background thread, so that the filesystem can commit several files in one journal transaction.
pub fn start_sync(file: Arc<File>) -> FinishSync {
    static STARTED_THREADS: OnceLock<usize> = OnceLock::new();
    let spawn = |_| thread::Builder::new().name("fsync".to_owned()).spawn(run_sync_jobs).ok();
    if *STARTED_THREADS.get_or_init(|| (0..SYNC_THREADS).filter_map(spawn).count()) == 0 {
        return Box::new(move || file.sync_all());
    }
    let (done, result) = sync_channel(1);
    SYNC_JOBS.lock().push_back((file, done));
    JOB_ADDED.notify_one();
    Box::new(move || result.recv().map_err(io::Error::other)?)
}

fn run_sync_jobs() {
    loop {
        let mut jobs = SYNC_JOBS.lock();
        JOB_ADDED.wait_while(&mut jobs, |jobs| jobs.is_empty());
        let Some((file, done)) = jobs.pop_front() else { continue };
        drop(jobs);
        let result = file.sync_all();
        // Close the file before reporting the result, or a reader could take the mail for a file still being written.
        drop(file);
        let _ = done.send(result);
    }
}
