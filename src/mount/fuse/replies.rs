//! Turns the result of each filesystem call into a FUSE reply. Every errno that a mount returns is chosen here.

use std::io;
use std::time::Duration;

use fuser::{
    Errno, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo, ReplyAttr, ReplyCreate, ReplyEmpty,
    ReplyEntry, ReplyOpen, ReplyStatfs,
};
use rustix::fs::StatVfs;

use crate::mount::view::{Attributes, Error, Limit, LookupResult, NewFile, NodeId, OpenResult, Result};
use crate::queue::{self, Forbidden, RefusalCause};
use crate::store::FileKind;

/// A cache lifetime of zero. Mail moves without the kernel seeing it, so only the standard directories may be cached.
const NO_TTL: Duration = Duration::ZERO;
const LONG_TTL: Duration = Duration::from_secs(24 * 60 * 60);

/// Returns the errno for `error`, and logs errors that are the fault of the disk or the daemon.
pub(super) fn errno(error: &Error) -> Errno {
    use libc::{EBUSY, EDQUOT, EIO, EMFILE, ENFILE, ENOMEM, ENOSPC, EROFS};
    let code = errno_for(error);
    if [EIO, ENOSPC, EDQUOT, EROFS, EMFILE, ENFILE, ENOMEM, EBUSY].contains(&code) {
        log::warn!("a call on a mount failed: {error}");
    }
    Errno::from_i32(code)
}

fn errno_for(error: &Error) -> i32 {
    match error {
        Error::Queue(queue::Error::Disk(error)) => error.raw_os_error().unwrap_or(match error.kind() {
            io::ErrorKind::PermissionDenied => libc::EPERM,
            io::ErrorKind::NotFound => libc::ENOENT,
            io::ErrorKind::AlreadyExists => libc::EEXIST,
            _ => libc::EIO,
        }),
        Error::Queue(queue::Error::Refused(refusal)) => match refusal.cause {
            // Report an invalid draft as EBADMSG, because `mv` prints a misleading message for EINVAL.
            RefusalCause::Invalid => libc::EBADMSG,
            RefusalCause::TooLarge => libc::EFBIG,
            RefusalCause::Unreachable => libc::EHOSTUNREACH,
        },
        Error::DraftRefused(cause) => errno_for(cause),
        Error::Unfinished | Error::WriterKilled => libc::EBADMSG,
        Error::WouldBlock => libc::EAGAIN,
        Error::Queue(queue::Error::Forbidden(Forbidden::NameTaken(_))) => libc::EEXIST,
        Error::Queue(queue::Error::Forbidden(Forbidden::TooLarge(_))) | Error::Limit(Limit::Size) => libc::EFBIG,
        Error::Queue(queue::Error::Forbidden(_)) | Error::NotAllowed(_) => libc::EPERM,
        Error::Queue(queue::Error::Locked(_)) | Error::MustWait(_) | Error::BeingWritten(_) => libc::EBUSY,
        Error::Queue(queue::Error::Vanished(_) | queue::Error::NoMatch(_)) | Error::NotFound => libc::ENOENT,
        Error::Limit(Limit::Depth) => libc::ENAMETOOLONG,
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
        Error::OutputClosed => libc::EPIPE,
        Error::Closed => libc::ENOTCONN,
        Error::Queue(queue::Error::InDoubt(_)) | Error::Panicked => libc::EIO,
    }
}

/// Returns a callback that passes a call's value to `succeed`, or its errno to `fail`.
pub(super) fn callback<R, T>(reply: R, fail: fn(R, Errno), succeed: impl FnOnce(R, T)) -> impl FnOnce(Result<T>) {
    move |result| match result {
        Ok(value) => succeed(reply, value),
        Err(error) => fail(reply, errno(&error)),
    }
}

pub(super) fn empty(reply: ReplyEmpty) -> impl FnOnce(Result<()>) {
    callback(reply, ReplyEmpty::error, |reply, ()| reply.ok())
}

pub(super) fn entry(reply: ReplyEntry) -> impl FnOnce(Result<LookupResult>) {
    callback(reply, ReplyEntry::error, |reply, found: LookupResult| {
        let name_ttl = if found.is_cacheable { LONG_TTL } else { NO_TTL };
        reply.entry_with_ttls(&NO_TTL, &name_ttl, &entry_attr(&found), Generation(0));
    })
}

/// Returns a callback that replies with a file's attributes. Only the root's are cached: bash stats its directory
/// before running any program, so a shell in a mailbox would otherwise hang while the daemon is suspended.
pub(super) fn attributes(node: NodeId, reply: ReplyAttr) -> impl FnOnce(Result<Attributes>) {
    let ttl = if node == NodeId::ROOT { LONG_TTL } else { NO_TTL };
    callback(reply, ReplyAttr::error, move |reply, attributes| reply.attr(&ttl, &file_attr(&attributes)))
}

pub(super) fn opened(reply: ReplyOpen) -> impl FnOnce(Result<OpenResult>) {
    callback(reply, ReplyOpen::error, |reply, file: OpenResult| {
        reply.opened(FileHandle(file.handle.0), open_flags(file))
    })
}

pub(super) fn created(reply: ReplyCreate) -> impl FnOnce(Result<NewFile>) {
    callback(reply, ReplyCreate::error, |reply, (found, file): NewFile| {
        reply.created(&NO_TTL, &entry_attr(&found), Generation(0), FileHandle(file.handle.0), open_flags(file));
    })
}

pub(super) fn space(reply: ReplyStatfs) -> impl FnOnce(Result<StatVfs>) {
    callback(reply, ReplyStatfs::error, |reply, space: StatVfs| {
        let StatVfs { f_blocks, f_bfree, f_bavail, f_files, f_ffree, .. } = space;
        let [bsize, namemax, frsize] = [space.f_bsize, space.f_namemax, space.f_frsize].map(|size| size as u32);
        reply.statfs(f_blocks, f_bfree, f_bavail, f_files, f_ffree, bsize, namemax, frsize);
    })
}

pub(super) fn file_type(kind: FileKind) -> FileType {
    // Show symlinks and pipes as regular files, or the kernel would follow or open them without asking the daemon.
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

/// Builds the attributes for a lookup reply, where `ino` must be the node id. `getattr` reports the real inode number.
fn entry_attr(found: &LookupResult) -> FileAttr {
    FileAttr { ino: INodeNo(found.node.0), ..file_attr(&found.attributes) }
}

fn open_flags(opened: OpenResult) -> FopenFlags {
    let mut flags = FopenFlags::empty();
    flags.set(FopenFlags::FOPEN_DIRECT_IO, opened.is_direct);
    flags.set(FopenFlags::FOPEN_NOFLUSH, !opened.wants_flush);
    flags
}
