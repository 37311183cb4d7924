//! Receives the kernel's FUSE requests, and turns each into a call on `View`, which implements the filesystem.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use fuser::{
    BsdFileFlags, Errno, FileHandle, Filesystem, FopenFlags, INodeNo, InitFlags, KernelConfig, LockOwner, Notifier,
    OpenFlags, Owner, PollEvents, PollFlags, PollNotifier, RenameFlags, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyOpen, ReplyPoll, ReplyStatfs, ReplyWrite, Request, TimeOrNow, Version,
    WriteFlags,
};
use rustix::fs::OFlags;

use super::KernelOffer;
use super::replies::{self, file_type};
use crate::mount::view::{
    CallContext, ChildName, Dispatcher, HandleId, NodeId, NotAllowed, PollId, ReadData, ReadRange, RequestId, SetAttr,
    View, listing_offset,
};
use crate::queue::LockWait;
use crate::store::Overwrite;
use crate::sys::Thread;

/// The bit that the kernel sets in the id of a request that it sends again.
const RESENT: u64 = 1 << 63;

#[derive(Clone)]
pub(super) struct Adapter {
    pub view: Dispatcher,
    /// Pushes data into the kernel's page cache. It is set once the FUSE session exists.
    pub notifier: Arc<OnceLock<Notifier>>,
    /// What the kernel has offered, once it has.
    pub offer: Arc<OnceLock<KernelOffer>>,
}

impl Adapter {
    fn refuse_special_file(&self, reply: ReplyEntry) {
        self.view.run_once(|_| Err(NotAllowed::SpecialFile.into()), replies::entry(reply));
    }
}

/// Builds the `CallContext` of a FUSE request, as a last try. `Dispatcher::serve` overrides that when it can retry.
fn context(req: &Request) -> CallContext {
    CallContext {
        request: request_id(req.request_id()),
        thread: Thread(req.pid()),
        lock_wait: LockWait::LastTry,
        is_interrupted: false,
        is_repeat: req.request_id().0 & RESENT != 0,
    }
}

fn request_id(id: fuser::RequestId) -> RequestId {
    RequestId(id.0 & !RESENT)
}

fn child(dir: INodeNo, name: &OsStr) -> ChildName {
    ChildName { parent: NodeId(dir.0), name: name.to_owned() }
}

fn oflags(flags: i32) -> OFlags {
    OFlags::from_bits_retain(flags.cast_unsigned())
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let Version(major, minor) = config.kernel_abi();
        self.offer.get_or_init(|| KernelOffer { major, minor, flags: config.capabilities().bits() });
        // A change to what follows needs a new `MOUNT_PROTOCOL`, since a mount keeps its first daemon's answer.
        // Have the kernel pass `O_TRUNC` to `open`, so that we can tell a truncating open from an appending one.
        config
            .add_capabilities(InitFlags::FUSE_ATOMIC_O_TRUNC)
            .map_err(|_| io::Error::other("the kernel's FUSE is too old"))?;
        // Cap writes at 128 KiB, which saves memory in fuser's buffer. A failure is harmless: the default works too.
        let _ = config.set_max_write(128 << 10);
        // Raise the limit on background requests, or blocked calls could fill it and delay cached reads and releases.
        let _ = config.set_max_background(u16::MAX);
        Ok(())
    }

    fn interrupt(&self, _: &Request, id: fuser::RequestId) -> Result<(), Errno> {
        self.view.interrupt(request_id(id));
        Ok(())
    }

    fn lookup(&self, _: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.view.run_once(|view| view.tree.lookup(NodeId(dir.0), name), replies::entry(reply));
    }

    fn forget(&self, _: &Request, node: INodeNo, lookups: u64) {
        self.view.run_once(|view| view.tree.forget(NodeId(node.0), lookups), drop);
    }

    fn getattr(&self, req: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let node = NodeId(node.0);
        self.view.serve(context(req), replies::attributes(node, reply), move |view, _| view.tree.attributes(node));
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
        fh: Option<FileHandle>,
        _created: Option<SystemTime>,
        _attributes_changed: Option<SystemTime>,
        _backed_up: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        let resolve = |time| match time {
            TimeOrNow::SpecificTime(time) => time,
            TimeOrNow::Now => self.view.backing.clock().file_time(),
        };
        let [accessed, modified] = [accessed, modified].map(|time| time.map(resolve));
        let change = SetAttr { handle: fh.map(|fh| HandleId(fh.0)), permissions, user, group, len, accessed, modified };
        let node = NodeId(node.0);
        self.view.run_once(|view| view.set_attr(node, change), replies::attributes(node, reply));
    }

    fn mknod(&self, req: &Request, dir: INodeNo, name: &OsStr, mode: u32, _: u32, _: u32, _: Owner, reply: ReplyEntry) {
        if mode & libc::S_IFMT != libc::S_IFREG {
            return self.refuse_special_file(reply);
        }
        // Implement `mknod` as a create and then a release. It runs only once, since a retry would repeat the create.
        let create = |view: &mut View| {
            let (found, file) = view.create(&child(dir, name), OFlags::WRONLY | OFlags::EXCL, mode, context(req))?;
            view.release(file.handle, context(req)).map(|()| found)
        };
        self.view.run_once(create, replies::entry(reply));
    }

    fn symlink(&self, _: &Request, _: INodeNo, _: &OsStr, _: &Path, _: Owner, reply: ReplyEntry) {
        self.refuse_special_file(reply);
    }

    fn link(&self, _: &Request, _: INodeNo, _: INodeNo, _: &OsStr, reply: ReplyEntry) {
        self.refuse_special_file(reply);
    }

    fn mkdir(&self, req: &Request, dir: INodeNo, name: &OsStr, mode: u32, _: u32, _: Owner, reply: ReplyEntry) {
        let name = child(dir, name);
        self.view.serve(context(req), replies::entry(reply), move |view, call| view.tree.make_dir(&name, mode, call));
    }

    fn unlink(&self, req: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = child(dir, name);
        self.view.serve(context(req), replies::empty(reply), move |view, call| view.tree.unlink(&name, call));
    }

    fn rmdir(&self, req: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = child(dir, name);
        self.view.serve(context(req), replies::empty(reply), move |view, call| view.tree.remove_dir(&name, call));
    }

    fn rename(
        &self,
        req: &Request,
        dir: INodeNo,
        name: &OsStr,
        new_dir: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        if !RenameFlags::RENAME_NOREPLACE.contains(flags) {
            return reply.error(Errno::EINVAL);
        }
        let overwrite = if flags.is_empty() { Overwrite::Yes } else { Overwrite::No };
        let from = child(dir, name);
        let to = child(new_dir, new_name);
        let rename = move |view: &mut View, call| view.tree.rename(&from, &to, overwrite, call);
        self.view.serve(context(req), replies::empty(reply), rename);
    }

    fn open(&self, req: &Request, node: INodeNo, flags: OpenFlags, _kill_suid_gid: bool, reply: ReplyOpen) {
        let node = NodeId(node.0);
        self.view.serve(context(req), replies::opened(reply), move |view, call| view.open(node, oflags(flags.0), call));
    }

    fn create(
        &self,
        req: &Request,
        dir: INodeNo,
        name: &OsStr,
        mode: u32,
        _: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let name = child(dir, name);
        let create = move |view: &mut View, call| view.create(&name, oflags(flags), mode, call);
        self.view.serve(context(req), replies::created(reply), create);
    }

    fn read(
        &self,
        req: &Request,
        node: INodeNo,
        fh: FileHandle,
        offset: u64,
        len: u32,
        _: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        // A read without a lock owner comes from the page cache: the kernel passes an owner only for direct reads.
        let range = ReadRange { offset, len: len as usize, is_cached: owner.is_none() };
        let notifier = self.notifier.clone();
        let respond = replies::callback(reply, ReplyData::error, move |reply, data: ReadData| {
            if let Some((notifier, (offset, byte))) = notifier.get().zip(data.last_byte)
                && let Err(error) = notifier.store(node, offset, &[byte])
            {
                log::warn!("cannot tell the kernel a file's size: {error}");
            }
            reply.data(&data.bytes);
        });
        self.view.serve(context(req), respond, move |view, call| view.read(HandleId(fh.0), range, call));
    }

    fn poll(
        &self,
        req: &Request,
        _: INodeNo,
        fh: FileHandle,
        notifier: PollNotifier,
        _: PollEvents,
        _: PollFlags,
        reply: ReplyPoll,
    ) {
        let ids = (HandleId(fh.0), PollId(notifier.handle().0));
        let readable = PollEvents::POLLIN | PollEvents::POLLRDNORM;
        let writable = PollEvents::POLLOUT | PollEvents::POLLWRNORM;
        let respond = |is_readable| reply.poll(if is_readable { readable | writable } else { writable });
        // Waking fails only if the mount has ended, which wakes the process too.
        self.view.poll(context(req), ids, respond, || _ = notifier.notify());
    }

    fn write(
        &self,
        req: &Request,
        _: INodeNo,
        fh: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let respond = replies::callback(reply, ReplyWrite::error, |reply, ()| reply.written(data.len() as u32));
        self.view.run_once(|view| view.write(HandleId(fh.0), offset, data, context(req)), respond);
    }

    fn fallocate(&self, _: &Request, _: INodeNo, fh: FileHandle, offset: u64, len: u64, mode: i32, reply: ReplyEmpty) {
        let mode = mode.cast_unsigned();
        self.view.run_once(|view| view.allocate(HandleId(fh.0), mode, offset, len), replies::empty(reply));
    }

    fn flush(&self, req: &Request, _: INodeNo, fh: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        self.view.serve(context(req), replies::empty(reply), move |view, call| view.flush(HandleId(fh.0), call));
    }

    fn release(
        &self,
        req: &Request,
        _: INodeNo,
        fh: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.view.serve(context(req), replies::empty(reply), move |view, call| view.release(HandleId(fh.0), call));
    }

    fn fsync(&self, _: &Request, node: INodeNo, fh: FileHandle, _: bool, reply: ReplyEmpty) {
        self.view.run_once(|view| view.sync(NodeId(node.0), HandleId(fh.0)), replies::empty(reply));
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let opened = |reply: ReplyOpen, handle: HandleId| reply.opened(FileHandle(handle.0), FopenFlags::empty());
        self.view.run_once(|view| view.open_dir(), replies::callback(reply, ReplyOpen::error, opened));
    }

    fn readdir(&self, _: &Request, node: INodeNo, fh: FileHandle, offset: u64, mut reply: ReplyDirectory) {
        let list = |view: &mut View| {
            let entries = view.read_dir(NodeId(node.0), HandleId(fh.0), offset)?;
            for entry in entries {
                if reply.add(INodeNo(entry.inode), listing_offset(entry), file_type(entry.kind), &entry.name) {
                    break;
                }
            }
            Ok(())
        };
        let mut listed = Ok(());
        self.view.run_once(list, |result| listed = result);
        replies::callback(reply, ReplyDirectory::error, |reply, ()| reply.ok())(listed);
    }

    fn releasedir(&self, req: &Request, node: INodeNo, fh: FileHandle, flags: OpenFlags, reply: ReplyEmpty) {
        self.release(req, node, fh, flags, None, false, reply);
    }

    fn fsyncdir(&self, req: &Request, node: INodeNo, fh: FileHandle, datasync: bool, reply: ReplyEmpty) {
        self.fsync(req, node, fh, datasync, reply);
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        self.view.run_once(|_| Ok(self.view.backing.directory.space()?), replies::space(reply));
    }
}
