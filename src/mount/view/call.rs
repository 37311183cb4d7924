//! Types that many filesystem calls on a mount share: ids, the calling thread, and file attributes.

use std::ffi::OsString;
use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, CWD, FileType, Timespec, Timestamps, UTIME_OMIT, utimensat};
use rustix::process::{getgid, getuid};
use serde::{Deserialize, Serialize};

use super::{Error, Result};
use crate::queue::{self, LockWait};
use crate::store::FileKind;
use crate::sys::{Thread, files};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

impl NodeId {
    pub const ROOT: Self = Self(1);
}

/// A file name with its parent directory, which is how FUSE identifies a file to create, remove or rename.
pub struct ChildName {
    pub parent: NodeId,
    pub name: OsString,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HandleId(pub u64);

/// The kernel's id for a FUSE request. Later requests have higher ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64);

/// The kernel's id for a file that a process is polling.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PollId(pub u64);

/// The context of one filesystem call: the calling thread, and how long the call may wait for a mailbox's lock.
#[derive(Clone, Copy, Debug)]
pub struct CallContext {
    pub request: RequestId,
    pub thread: Thread,
    pub lock_wait: LockWait,
    /// Whether a signal has interrupted the calling process since it made this call.
    pub is_interrupted: bool,
    /// Whether a daemon that has died was given this call before, so that it may have taken effect.
    pub is_repeat: bool,
}

impl CallContext {
    /// Counts an error of the kind `if_done` as success if the call is a repeat, since its first try explains that.
    /// The kernel keeps a directory locked throughout a call that changes it, so no other caller has come between.
    pub(super) fn allow_repeat(self, result: queue::Result<()>, if_done: io::ErrorKind) -> Result<()> {
        match result {
            Err(queue::Error::Disk(error)) if self.is_repeat && error.kind() == if_done => Ok(()),
            result => Ok(result?),
        }
    }

    /// Fails if nobody can read the calling process's stdout, so that it does not claim mail that nobody would see.
    pub(super) fn check_output_is_read(self) -> Result<()> {
        if self.thread.has_no_stdout_reader() { Err(Error::OutputClosed) } else { Ok(()) }
    }
}

/// The part of a file that a read asks for.
#[derive(Clone, Copy, Debug)]
pub struct ReadRange {
    pub offset: u64,
    pub len: usize,
    /// Whether the read fills the kernel's page cache, rather than the caller's buffer.
    pub is_cached: bool,
}

impl ReadRange {
    pub(super) fn slice(self, bytes: &[u8]) -> &[u8] {
        let rest = usize::try_from(self.offset).ok().and_then(|offset| bytes.get(offset..)).unwrap_or_default();
        rest.get(..self.len).unwrap_or(rest)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    pub inode: u64,
    pub kind: FileKind,
    pub permissions: u32,
    pub links: u64,
    pub owner: (u32, u32),
    pub len: u64,
    pub blocks: u64,
    pub accessed: SystemTime,
    pub modified: SystemTime,
    pub changed: SystemTime,
}

impl Attributes {
    pub(super) fn from_stored_file(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let kind = FileType::from_raw_mode(metadata.mode()).into();
        let ctime = Duration::new(metadata.ctime().unsigned_abs(), metadata.ctime_nsec().try_into().unwrap_or(0));
        Ok(Self {
            inode: metadata.ino(),
            kind,
            permissions: if kind == FileKind::Other { 0 } else { metadata.mode() & 0o7777 },
            links: metadata.nlink(),
            owner: (metadata.uid(), metadata.gid()),
            len: metadata.len(),
            blocks: metadata.blocks(),
            accessed: metadata.accessed()?,
            modified: metadata.modified()?,
            changed: SystemTime::UNIX_EPOCH + ctime,
        })
    }

    pub(super) fn in_memory(inode: u64, permissions: u32, len: u64, time: SystemTime) -> Self {
        Self {
            inode,
            kind: FileKind::File,
            permissions,
            links: 1,
            owner: (getuid().as_raw(), getgid().as_raw()),
            len,
            blocks: len.div_ceil(512),
            accessed: time,
            modified: time,
            changed: time,
        }
    }
}

/// The attributes that `chmod`, `chown`, `truncate` or `touch` asks to set.
#[derive(Clone, Copy, Debug, Default)]
pub struct SetAttr {
    /// The open file that the call was made on, if any.
    pub handle: Option<HandleId>,
    pub permissions: Option<u32>,
    pub user: Option<u32>,
    pub group: Option<u32>,
    pub len: Option<u64>,
    pub accessed: Option<SystemTime>,
    pub modified: Option<SystemTime>,
}

impl SetAttr {
    /// Applies every change except the new length to a stored file.
    pub(super) fn apply_to(self, file: &File) -> Result<()> {
        let path = files::path_to(file);
        if self.user.or(self.group).is_some() {
            chown(&path, self.user, self.group)?;
        }
        if let Some(mode) = self.permissions {
            std::fs::set_permissions(&path, Permissions::from_mode(mode))?;
        }
        if self.accessed.or(self.modified).is_some() {
            let times =
                Timestamps { last_access: timespec(self.accessed)?, last_modification: timespec(self.modified)? };
            utimensat(CWD, &path, &times, AtFlags::empty()).map_err(io::Error::from)?;
        }
        Ok(())
    }
}

/// Converts a time for `utimensat`. `None` leaves the file's time unchanged.
fn timespec(time: Option<SystemTime>) -> Result<Timespec> {
    let Some(time) = time else { return Ok(Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT }) };
    let nanos = jiff::Timestamp::try_from(time).map_err(|_| Error::BadTime)?.as_nanosecond();
    // The casts cannot overflow: the seconds and nanoseconds of any `jiff::Timestamp` fit in a `Timespec`.
    Ok(Timespec { tv_sec: nanos.div_euclid(1_000_000_000) as _, tv_nsec: nanos.rem_euclid(1_000_000_000) as _ })
}
