//! Passes the kernel's calls on to the view.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use fuser::{
    BsdFileFlags, Errno, FileHandle, Filesystem, FopenFlags, INodeNo, InitFlags, KernelConfig, LockOwner, Notifier,
    OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry,
    ReplyOpen, ReplyStatfs, ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use rustix::fs::OFlags;

use super::replies::{self, errno, file_type};
use crate::mount::view::{self, CallContext, Change, Dispatcher, HandleId, NodeId, NotAllowed, RequestId, Span, View};
use crate::queue::LockWait;
use crate::store::Overwrite;
use crate::sys::Thread;

pub(super) struct Adapter {
    view: Dispatcher,
    notifier: Arc<OnceLock<Notifier>>,
}

impl Adapter {
    pub fn new(view: Dispatcher) -> Self {
        Self { view, notifier: Arc::default() }
    }

    /// To be filled once there is a session.
    pub fn notifier_slot(&self) -> Arc<OnceLock<Notifier>> {
        self.notifier.clone()
    }

    fn time(&self, time: Option<TimeOrNow>) -> Option<SystemTime> {
        time.map(|time| match time {
            TimeOrNow::SpecificTime(time) => time,
            TimeOrNow::Now => self.view.backing().clock().file_time(),
        })
    }

    fn refuse_special_file(&self, reply: ReplyEntry) {
        self.view.at_once(|_| Err(NotAllowed::SpecialFile.into()), replies::entry(reply));
    }
}

fn caller(request: &Request) -> (RequestId, Thread) {
    (RequestId(request.request_id().0), Thread(request.pid()))
}

fn oflags(flags: i32) -> OFlags {
    OFlags::from_bits_retain(flags.cast_unsigned())
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Without this, a truncating open could not be told from an appending one.
        config
            .add_capabilities(InitFlags::FUSE_ATOMIC_O_TRUNC)
            .map_err(|_| io::Error::other("the kernel's FUSE is too old"))?;
        // Keeps small the part of fuser's buffer that is ever touched. The default works too.
        let _ = config.set_max_write(128 << 10);
        // The kernel holds back cached reads and releases past this many, and any of them may be parked.
        let _ = config.set_max_background(u16::MAX);
        Ok(())
    }

    fn interrupt(&self, _: &Request, request: fuser::RequestId) -> Result<(), Errno> {
        self.view.interrupt(RequestId(request.0));
        Ok(())
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.view.at_once(|view| view.tree.lookup(NodeId(parent.0), name), replies::entry(reply));
    }

    fn forget(&self, _: &Request, node: INodeNo, lookups: u64) {
        let forget = |view: &mut View| {
            view.tree.forget(NodeId(node.0), lookups);
            Ok(())
        };
        self.view.at_once(forget, drop);
    }

    fn getattr(&self, request: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.view.serve(
            caller(request),
            move |view, _| view.tree.attributes(NodeId(node.0)),
            replies::attributes(NodeId(node.0), reply),
        );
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
            Change { permissions, user, group, len, accessed: self.time(accessed), modified: self.time(modified) };
        let (node, handle) = (NodeId(node.0), handle.map(|handle| HandleId(handle.0)));
        self.view
            .at_once(|view| view.files.change(&mut view.tree, node, handle, change), replies::attributes(node, reply));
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
            return self.refuse_special_file(reply);
        }
        // This is two calls in one, so it cannot be made again.
        let (request, thread) = caller(request);
        let context = CallContext { request, thread, lock_wait: LockWait::LastTry, is_interrupted: false };
        let make = |View { tree, files }: &mut View| {
            let (found, opened) =
                files.create(tree, (NodeId(parent.0), name), OFlags::WRONLY | OFlags::EXCL, mode, context)?;
            files.release(tree, opened.handle, context.lock_wait).map(|()| found)
        };
        self.view.at_once(make, replies::entry(reply));
    }

    fn symlink(&self, _: &Request, _: INodeNo, _: &OsStr, _: &Path, _: Owner, reply: ReplyEntry) {
        self.refuse_special_file(reply);
    }

    fn link(&self, _: &Request, _: INodeNo, _: INodeNo, _: &OsStr, reply: ReplyEntry) {
        self.refuse_special_file(reply);
    }

    fn mkdir(&self, request: &Request, parent: INodeNo, name: &OsStr, mode: u32, _: u32, _: Owner, reply: ReplyEntry) {
        let (parent, name) = (NodeId(parent.0), name.to_owned());
        let make =
            move |view: &mut View, context: CallContext| view.tree.make_dir(parent, &name, mode, context.lock_wait);
        self.view.serve(caller(request), make, replies::entry(reply));
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (parent, name) = (NodeId(parent.0), name.to_owned());
        let unlink = move |view: &mut View, context: CallContext| view.tree.unlink(parent, &name, context);
        self.view.serve(caller(request), unlink, replies::empty(reply));
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (parent, name) = (NodeId(parent.0), name.to_owned());
        let remove =
            move |view: &mut View, context: CallContext| view.tree.remove_dir(parent, &name, context.lock_wait);
        self.view.serve(caller(request), remove, replies::empty(reply));
    }

    fn rename(
        &self,
        request: &Request,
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
        let (name, new_name) = (name.to_owned(), new_name.to_owned());
        let rename = move |view: &mut View, context: CallContext| {
            view::rename(
                &mut view.tree,
                (NodeId(parent.0), &name),
                (NodeId(new_parent.0), &new_name),
                overwrite,
                context,
            )
        };
        self.view.serve(caller(request), rename, replies::empty(reply));
    }

    fn open(&self, request: &Request, node: INodeNo, flags: OpenFlags, _kill_suid_gid: bool, reply: ReplyOpen) {
        let (node, flags) = (NodeId(node.0), oflags(flags.0));
        let open = move |view: &mut View, context: CallContext| view.files.open(&mut view.tree, node, flags, context);
        self.view.serve(caller(request), open, replies::opened(reply));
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
        let name = name.to_owned();
        let create = move |view: &mut View, context: CallContext| {
            view.files.create(&mut view.tree, (NodeId(parent.0), &name), oflags(flags), mode, context)
        };
        self.view.serve(caller(request), create, replies::created(reply));
    }

    fn read(
        &self,
        request: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        len: u32,
        _: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        // Only a direct read has an owner.
        let (span, notifier) = (Span { offset, len: len as usize, is_cached: owner.is_none() }, self.notifier.clone());
        let read = move |view: &mut View, context: CallContext| {
            view.files.read(&mut view.tree, HandleId(handle.0), span, context)
        };
        self.view.serve(caller(request), read, move |result| match result {
            Ok(read) => {
                if let Some((notifier, (offset, byte))) = notifier.get().zip(read.last_byte)
                    && let Err(error) = notifier.store(node, offset, &[byte])
                {
                    log::warn!("cannot tell the kernel a file's size: {error}");
                }
                reply.data(&read.bytes);
            }
            Err(error) => reply.error(errno(&error)),
        });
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
        let write = |view: &mut View| view.files.write(&mut view.tree, HandleId(handle.0), offset, data);
        self.view.at_once(write, |result| match result {
            Ok(()) => reply.written(data.len() as u32),
            Err(error) => reply.error(errno(&error)),
        });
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
        let allocate = |view: &mut View| view.files.allocate(HandleId(handle.0), mode.cast_unsigned(), offset, len);
        self.view.at_once(allocate, replies::empty(reply));
    }

    fn flush(&self, request: &Request, _: INodeNo, handle: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        let flush =
            move |view: &mut View, context: CallContext| view.files.flush(&mut view.tree, HandleId(handle.0), context);
        self.view.serve(caller(request), flush, replies::empty(reply));
    }

    fn release(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let release = move |view: &mut View, context: CallContext| {
            view.files.release(&mut view.tree, HandleId(handle.0), context.lock_wait)
        };
        self.view.serve(caller(request), release, replies::empty(reply));
    }

    fn fsync(&self, _: &Request, node: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        self.view
            .at_once(|view| view.files.sync(&view.tree, NodeId(node.0), HandleId(handle.0)), replies::empty(reply));
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let answer = |result: view::Result<HandleId>| match result {
            Ok(handle) => reply.opened(FileHandle(handle.0), FopenFlags::empty()),
            Err(error) => reply.error(errno(&error)),
        };
        self.view.at_once(|view| view.files.open_dir(), answer);
    }

    fn readdir(&self, _: &Request, node: INodeNo, handle: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let list = |view: &mut View| {
            let entries = view.files.read_dir(&view.tree, NodeId(node.0), HandleId(handle.0), offset)?;
            for (entry, next) in entries.iter().zip(offset + 1..) {
                if reply.add(INodeNo(entry.inode), next, file_type(entry.kind), &entry.name) {
                    break;
                }
            }
            Ok(())
        };
        let mut listed = Ok(());
        self.view.at_once(list, |result| listed = result);
        match listed {
            Ok(()) => reply.ok(),
            Err(error) => reply.error(errno(&error)),
        }
    }

    fn releasedir(&self, request: &Request, node: INodeNo, handle: FileHandle, flags: OpenFlags, reply: ReplyEmpty) {
        self.release(request, node, handle, flags, None, false, reply);
    }

    fn fsyncdir(&self, request: &Request, node: INodeNo, handle: FileHandle, datasync: bool, reply: ReplyEmpty) {
        self.fsync(request, node, handle, datasync, reply);
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        self.view.at_once(|view| view.tree.space(), replies::space(reply));
    }
}
