//! The view's results in the kernel's terms. Every errno that a mount gives is chosen here.

use std::io;
use std::time::Duration;

use fuser::{
    Errno, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, ReplyAttr, ReplyCreate, ReplyEmpty,
    ReplyEntry, ReplyOpen, ReplyStatfs,
};
use rustix::fs::StatVfs;

use crate::mount::view::{Attributes, Error, Found, Limit, NodeId, Opened, Result};
use crate::queue::{self, Forbidden, RefusalCause};
use crate::store::FileKind;

/// Mail moves beneath the mount, so the kernel may remember nothing but the standard directories.
const UNCACHED: Duration = Duration::ZERO;
const FIXED: Duration = Duration::from_secs(24 * 60 * 60);

/// Also logs what is the disk's fault or ours, rather than the caller's.
pub(super) fn errno(error: &Error) -> Errno {
    use libc::{EBUSY, EDQUOT, EIO, EMFILE, ENFILE, ENOMEM, ENOSPC, EROFS};
    let code = code_of(error);
    if [EIO, ENOSPC, EDQUOT, EROFS, EMFILE, ENFILE, ENOMEM, EBUSY].contains(&code) {
        log::warn!("a call on a mount failed: {error}");
    }
    Errno::from_i32(code)
}

fn code_of(error: &Error) -> i32 {
    match error {
        Error::Queue(queue::Error::Disk(error)) => error.raw_os_error().unwrap_or(match error.kind() {
            io::ErrorKind::PermissionDenied => libc::EPERM,
            io::ErrorKind::NotFound => libc::ENOENT,
            io::ErrorKind::AlreadyExists => libc::EEXIST,
            _ => libc::EIO,
        }),
        Error::Queue(queue::Error::Refused(refusal)) => match refusal.cause {
            // EINVAL would make `mv` print nonsense.
            RefusalCause::Invalid => libc::EBADMSG,
            RefusalCause::TooLarge => libc::EFBIG,
            RefusalCause::Unreachable => libc::EHOSTUNREACH,
        },
        Error::DraftRefused(cause) => code_of(cause),
        Error::Unfinished => libc::EBADMSG,
        Error::Queue(queue::Error::Forbidden(Forbidden::NameTaken(_))) => libc::EEXIST,
        Error::Queue(queue::Error::Forbidden(Forbidden::TooLarge(_))) | Error::Limit(Limit::Size) => libc::EFBIG,
        Error::Queue(queue::Error::Forbidden(_)) | Error::NotAllowed(_) => libc::EPERM,
        Error::Queue(queue::Error::Locked(_)) | Error::Later(_) | Error::BeingWritten(_) => libc::EBUSY,
        Error::Queue(queue::Error::Vanished(_) | queue::Error::NoMatch(_)) | Error::NotFound => libc::ENOENT,
        Error::Limit(Limit::Drafts) => libc::EMFILE,
        Error::Limit(Limit::Files | Limit::Waiters) => libc::ENFILE,
        Error::Limit(Limit::Memory) => libc::ENOMEM,
        Error::ReadOnly => libc::EACCES,
        Error::Stale => libc::ESTALE,
        Error::BadHandle => libc::EBADF,
        Error::BadRequest => libc::EPROTO,
        Error::BadTime => libc::EINVAL,
        Error::Unsupported => libc::EOPNOTSUPP,
        Error::Interrupted => libc::EINTR,
        Error::Unheard => libc::EPIPE,
        Error::Closed => libc::ENOTCONN,
        Error::Queue(queue::Error::InDoubt(_)) | Error::Panicked => libc::EIO,
    }
}

pub(super) fn empty(reply: ReplyEmpty) -> impl FnOnce(Result<()>) {
    move |result| match result {
        Ok(()) => reply.ok(),
        Err(error) => reply.error(errno(&error)),
    }
}

pub(super) fn entry(reply: ReplyEntry) -> impl FnOnce(Result<Found>) {
    move |result| match result {
        Ok(found) => {
            let name_lasts = if found.is_fixed { &FIXED } else { &UNCACHED };
            reply.entry_with_ttls(&UNCACHED, name_lasts, &entry_attr(&found), Generation(0));
        }
        Err(error) => reply.error(errno(&error)),
    }
}

/// The root's attributes may be remembered. bash looks at its directory before it runs any program, so a shell in
/// a mailbox could otherwise not even run `handoff-fs` while the daemon is suspended.
pub(super) fn attributes(node: NodeId, reply: ReplyAttr) -> impl FnOnce(Result<Attributes>) {
    move |result| match result {
        Ok(attributes) => reply.attr(if node == NodeId::ROOT { &FIXED } else { &UNCACHED }, &file_attr(&attributes)),
        Err(error) => reply.error(errno(&error)),
    }
}

pub(super) fn opened(reply: ReplyOpen) -> impl FnOnce(Result<Opened>) {
    move |result| match result {
        Ok(opened) => reply.opened(FileHandle(opened.handle.0), open_flags(opened)),
        Err(error) => reply.error(errno(&error)),
    }
}

pub(super) fn created(reply: ReplyCreate) -> impl FnOnce(Result<(Found, Opened)>) {
    move |result| match result {
        Ok((found, opened)) => {
            reply.created(
                &UNCACHED,
                &entry_attr(&found),
                Generation(0),
                FileHandle(opened.handle.0),
                open_flags(opened),
            );
        }
        Err(error) => reply.error(errno(&error)),
    }
}

pub(super) fn space(reply: ReplyStatfs) -> impl FnOnce(Result<StatVfs>) {
    move |result| match result {
        Ok(StatVfs { f_blocks, f_bfree, f_bavail, f_files, f_ffree, f_bsize, f_namemax, f_frsize, .. }) => {
            reply.statfs(
                f_blocks,
                f_bfree,
                f_bavail,
                f_files,
                f_ffree,
                f_bsize as u32,
                f_namemax as u32,
                f_frsize as u32,
            );
        }
        Err(error) => reply.error(errno(&error)),
    }
}

pub(super) fn file_type(kind: FileKind) -> FileType {
    // Shown as a link or a pipe, the kernel would follow or open it without asking us.
    if kind == FileKind::Directory { FileType::Directory } else { FileType::RegularFile }
}

fn file_attr(attributes: &Attributes) -> FileAttr {
    FileAttr {
        ino: INodeNo(attributes.inode),
        size: attributes.len,
        blocks: attributes.blocks,
        atime: attributes.accessed,
        mtime: attributes.modified,
        ctime: attributes.changed,
        crtime: attributes.changed,
        kind: file_type(attributes.kind),
        perm: (attributes.permissions & 0o7777) as u16,
        nlink: u32::try_from(attributes.links).unwrap_or(u32::MAX),
        uid: attributes.owner.0,
        gid: attributes.owner.1,
        rdev: 0,
        blksize: 4096,
        flags: 0,
    }
}

/// fuser takes an entry's node from `ino`. `stat` still sees the lasting inode number, as it always asks again.
fn entry_attr(found: &Found) -> FileAttr {
    FileAttr { ino: INodeNo(found.node.0), ..file_attr(&found.attributes) }
}

fn open_flags(opened: Opened) -> FopenFlags {
    let mut flags = FopenFlags::empty();
    flags.set(FopenFlags::FOPEN_DIRECT_IO, opened.is_direct);
    flags.set(FopenFlags::FOPEN_NOFLUSH, !opened.wants_flush);
    flags
}
