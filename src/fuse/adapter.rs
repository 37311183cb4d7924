//! Translates the kernel's calls for the view, and its errors into errnos.

use std::ffi::OsStr;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo, InitFlags,
    KernelConfig, LockOwner, Notifier, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyStatfs, ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, OFlags};

use crate::store::{FileKind, Overwrite};
use crate::view::{Attributes, Change, Found, HandleId, NodeId, Opened, RequestId, Span, Thread, View};

/// Mail moves beneath the mount, so the kernel may remember nothing but the standard directories' names.
const UNCACHED: Duration = Duration::ZERO;
const FIXED: Duration = Duration::from_secs(24 * 60 * 60);

pub(super) struct Adapter {
    view: Arc<Mutex<View>>,
    notifier: Arc<OnceLock<Notifier>>,
}

impl Adapter {
    pub fn new(view: Arc<Mutex<View>>) -> Self {
        Self { view, notifier: Arc::default() }
    }

    /// To be filled once there is a session.
    pub fn notifier_slot(&self) -> Arc<OnceLock<Notifier>> {
        self.notifier.clone()
    }

    /// Makes one call on the view. A panic fails that call alone.
    fn call<T>(&self, name: &str, call: impl FnOnce(&mut View) -> io::Result<T>) -> Result<T, Errno> {
        let mut view = self.view.lock();
        if view.is_closed() {
            return Err(Errno::from_i32(libc::ENOTCONN));
        }
        catch_unwind(AssertUnwindSafe(|| call(&mut view)))
            .map_err(|_logged| Errno::EIO)?
            .map_err(|error| errno(name, &error))
    }

    fn entry(&self, name: &str, reply: ReplyEntry, call: impl FnOnce(&mut View) -> io::Result<Found>) {
        match self.call(name, call) {
            Ok(found) => reply.entry_with_ttls(
                &UNCACHED,
                if found.is_fixed { &FIXED } else { &UNCACHED },
                &entry_attr(&found),
                Generation(0),
            ),
            Err(errno) => reply.error(errno),
        }
    }

    fn attr(&self, name: &str, reply: ReplyAttr, call: impl FnOnce(&mut View) -> io::Result<Attributes>) {
        match self.call(name, call) {
            Ok(attributes) => reply.attr(&UNCACHED, &file_attr(&attributes)),
            Err(errno) => reply.error(errno),
        }
    }

    fn empty(&self, name: &str, reply: ReplyEmpty, call: impl FnOnce(&mut View) -> io::Result<()>) {
        match self.call(name, call) {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
    }
}

/// Logs what is the disk's fault or ours, rather than the caller's.
fn errno(call: &str, error: &io::Error) -> Errno {
    let code = error.raw_os_error().unwrap_or(libc::EIO);
    if [libc::EIO, libc::ENOSPC, libc::EDQUOT, libc::EROFS, libc::EMFILE, libc::ENFILE, libc::ENOMEM, libc::EBUSY]
        .contains(&code)
    {
        log::warn!("{call}: {error}");
    }
    Errno::from_i32(code)
}

fn file_type(kind: FileKind) -> FileType {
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

fn answer_open(reply: ReplyOpen, opened: Result<Opened, Errno>) {
    match opened {
        Ok(opened) => reply.opened(FileHandle(opened.handle.0), open_flags(opened)),
        Err(errno) => reply.error(errno),
    }
}

fn oflags(flags: i32) -> OFlags {
    OFlags::from_bits_retain(flags.cast_unsigned())
}

fn time(time: TimeOrNow) -> SystemTime {
    match time {
        TimeOrNow::SpecificTime(time) => time,
        TimeOrNow::Now => SystemTime::now(),
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Without this, a truncating open could not be told from an appending one.
        config
            .add_capabilities(InitFlags::FUSE_ATOMIC_O_TRUNC)
            .map_err(|_| io::Error::other("the kernel's FUSE is too old"))?;
        // Keeps small the part of fuser's buffer that is ever touched. The default works too.
        let _ = config.set_max_write(128 << 10);
        Ok(())
    }

    fn interrupt(&self, _: &Request, request: fuser::RequestId) -> Result<(), Errno> {
        self.view.lock().interrupt(RequestId(request.0));
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.entry("lookup", reply, |view| view.lookup(NodeId(parent.0), name));
    }

    fn forget(&self, _: &Request, node: INodeNo, lookups: u64) {
        self.view.lock().forget(NodeId(node.0), lookups);
    }

    fn getattr(&self, _: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.attr("getattr", reply, |view| view.attributes(NodeId(node.0)));
    }

    fn setattr(
        &self,
        _: &Request,
        node: INodeNo,
        permissions: Option<u32>,
        user: Option<u32>,
        group: Option<u32>,
        len: Option<u64>,
        accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _changed: Option<SystemTime>,
        handle: Option<FileHandle>,
        _created: Option<SystemTime>,
        _attributes_changed: Option<SystemTime>,
        _backed_up: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        let change =
            Change { permissions, user, group, len, accessed: accessed.map(time), modified: modified.map(time) };
        self.attr("setattr", reply, |view| {
            view.change(NodeId(node.0), handle.map(|handle| HandleId(handle.0)), change)
        });
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        _: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        if mode & libc::S_IFMT != libc::S_IFREG {
            return reply.error(Errno::EPERM);
        }
        self.entry("mknod", reply, |view| {
            let (found, opened) =
                view.create(NodeId(parent.0), name, OFlags::WRONLY | OFlags::EXCL, mode, Thread(request.pid()))?;
            view.release(opened.handle).map(|()| found)
        });
    }

    fn symlink(&self, _: &Request, _: INodeNo, _: &OsStr, _: &Path, _: Owner, reply: ReplyEntry) {
        reply.error(Errno::EPERM);
    }

    fn link(&self, _: &Request, _: INodeNo, _: INodeNo, _: &OsStr, reply: ReplyEntry) {
        reply.error(Errno::EPERM);
    }

    fn mkdir(&self, _: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, _: Owner, reply: ReplyEntry) {
        self.entry("mkdir", reply, |view| view.make_dir(NodeId(parent.0), name, mode));
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.empty("unlink", reply, |view| view.unlink(NodeId(parent.0), name));
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.empty("rmdir", reply, |view| view.remove_dir(NodeId(parent.0), name));
    }

    fn rename(
        &self,
        _: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        if !RenameFlags::RENAME_NOREPLACE.contains(flags) {
            return reply.error(Errno::EINVAL);
        }
        let overwrite = if flags.is_empty() { Overwrite::Yes } else { Overwrite::No };
        self.empty("rename", reply, |view| {
            view.rename((NodeId(parent.0), name), (NodeId(new_parent.0), new_name), overwrite)
        });
    }

    fn open(&self, request: &Request, node: INodeNo, flags: OpenFlags, _kill_suid_gid: bool, reply: ReplyOpen) {
        let (node, flags) = (NodeId(node.0), oflags(flags.0));
        let mut reply = Some(reply);
        let opened = self.call("open", |view| {
            match view.blocked_reader(node, flags).and_then(|reader| Some((reader, reply.take()?))) {
                Some((reader, reply)) => {
                    let answer =
                        |opened: io::Result<Opened>| answer_open(reply, opened.map_err(|error| errno("open", &error)));
                    view.park(RequestId(request.request_id().0), node, reader, answer);
                    Ok(None)
                }
                None => view.open(node, flags, Thread(request.pid())).map(Some),
            }
        });
        if let Some((reply, opened)) = reply.zip(opened.transpose()) {
            answer_open(reply, opened);
        }
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        match self
            .call("create", |view| view.create(NodeId(parent.0), name, oflags(flags), mode, Thread(request.pid())))
        {
            Ok((found, opened)) => reply.created(
                &UNCACHED,
                &entry_attr(&found),
                Generation(0),
                FileHandle(opened.handle.0),
                open_flags(opened),
            ),
            Err(errno) => reply.error(errno),
        }
    }

    fn read(
        &self,
        _: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        len: u32,
        _: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        // Only a direct read has an owner.
        let span = Span { offset, len: len as usize, is_cached: owner.is_none() };
        match self.call("read", |view| view.read(HandleId(handle.0), span)) {
            Ok(read) => {
                if let Some((notifier, (offset, byte))) = self.notifier.get().zip(read.last_byte)
                    && let Err(error) = notifier.store(node, offset, &[byte])
                {
                    log::warn!("cannot tell the kernel a file's size: {error}");
                }
                reply.data(&read.bytes);
            }
            Err(errno) => reply.error(errno),
        }
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        match self.call("write", |view| view.write(HandleId(handle.0), offset, data)) {
            Ok(()) => reply.written(data.len() as u32),
            Err(errno) => reply.error(errno),
        }
    }

    fn fallocate(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let mode = FallocateFlags::from_bits_retain(mode.cast_unsigned());
        self.empty("fallocate", reply, |view| view.allocate(HandleId(handle.0), mode, offset, len));
    }

    fn flush(&self, request: &Request, _: INodeNo, handle: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        self.empty("close", reply, |view| view.flush(HandleId(handle.0), Thread(request.pid())));
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.empty("release", reply, |view| view.release(HandleId(handle.0)));
    }

    fn fsync(&self, _: &Request, node: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        self.empty("fsync", reply, |view| view.sync(NodeId(node.0), HandleId(handle.0)));
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        match self.call("opendir", View::open_dir) {
            Ok(handle) => reply.opened(FileHandle(handle.0), FopenFlags::empty()),
            Err(errno) => reply.error(errno),
        }
    }

    fn readdir(&self, _: &Request, node: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let listed = self.call("readdir", |view| {
            for (entry, next) in view.read_dir(NodeId(node.0), HandleId(handle.0), offset)?.iter().zip(offset + 1..) {
                if reply.add(INodeNo(entry.inode), next, file_type(entry.kind), &entry.name) {
                    break;
                }
            }
            Ok(())
        });
        match listed {
            Ok(()) => reply.ok(),
            Err(errno) => reply.error(errno),
        }
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.empty("releasedir", reply, |view| view.release(HandleId(handle.0)));
    }

    fn fsyncdir(&self, request: &Request, node: INodeNo, handle: FileHandle, datasync: bool, reply: ReplyEmpty) {
        self.fsync(request, node, handle, datasync, reply);
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        match self.call("statfs", |view| view.space()) {
            Ok(space) => {
                let (block, name_len, fragment) = (space.f_bsize as u32, space.f_namemax as u32, space.f_frsize as u32);
                reply.statfs(
                    space.f_blocks,
                    space.f_bfree,
                    space.f_bavail,
                    space.f_files,
                    space.f_ffree,
                    block,
                    name_len,
                    fragment,
                );
            }
            Err(errno) => reply.error(errno),
        }
    }
}
