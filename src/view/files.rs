//! Calls on open files. Plain files pass through here; drafts and virtual files are passed on.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, Mode, OFlags};
use rustix::io::Errno;

use super::drafting::{DEFAULT_PERMISSIONS, is_drafted};
use super::names::Found;
use super::nodes::{Body, Fate, Node, NodeId};
use super::{Handle, HandleId, Thread, View};
use crate::store::{Disk, layout};

#[derive(Clone, Copy, Debug)]
pub struct Opened {
    pub handle: HandleId,
    /// Whether every read and write must come to us, rather than to the kernel's cache.
    pub is_direct: bool,
    pub wants_flush: bool,
}

pub struct Read {
    pub bytes: Vec<u8>,
    /// With its offset. To be stored in the kernel's cache before the answer.
    pub last_byte: Option<(u64, u8)>,
}

/// The part of a file that a read asks for.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub offset: u64,
    pub len: usize,
    /// Whether the kernel is filling its cache, rather than a caller's buffer.
    pub is_cached: bool,
}

impl Span {
    pub(super) fn of(self, bytes: &[u8]) -> &[u8] {
        let rest = usize::try_from(self.offset).ok().and_then(|offset| bytes.get(offset..)).unwrap_or_default();
        rest.get(..self.len).unwrap_or(rest)
    }
}

impl View {
    /// Opens anything but a `wait` file that should block: see `park`.
    pub fn open(&mut self, id: NodeId, flags: OFlags, thread: Thread) -> io::Result<Opened> {
        let node = self.nodes.get(id)?;
        let writes = flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC);
        let direct = |handle: HandleId, wants_flush: bool| Opened { handle, is_direct: true, wants_flush };
        match (&node.body, node.body.draft()) {
            (Body::Virtual { file, .. }, _) => Ok(direct(self.open_virtual(id, file.clone(), writes)?, false)),
            (_, draft) if writes && is_drafted(&node.path) => {
                let permissions = draft.map_or(DEFAULT_PERMISSIONS, |draft| draft.lock().permissions);
                Ok(direct(self.open_to_write(id, flags, permissions, thread)?, true))
            }
            (_, Some(draft)) => Ok(direct(self.open_to_read(id, draft)?, false)),
            _ if writes && layout::is_mail(&node.path) => Err(Errno::PERM.into()),
            _ => {
                let file = self.directory.open_file(&self.stored_path(&node.path), passed_on(flags), Mode::empty())?;
                self.add_file(id, file)
            }
        }
    }

    pub fn create(
        &mut self,
        parent: NodeId,
        name: &OsStr,
        flags: OFlags,
        permissions: u32,
        thread: Thread,
    ) -> io::Result<(Found, Opened)> {
        let path = self.changeable_path(parent, name)?;
        if is_drafted(&path) && !self.restamps.is_hidden(&path) {
            let node = self.nodes.add_fresh(path, Body::Draft(std::sync::Weak::new()));
            let handle = self
                .open_to_write(node, flags, permissions & 0o7777, thread)
                .inspect_err(|_| self.nodes.forget(node, 1))?;
            let found = Found { node, attributes: self.attributes(node)?, is_fixed: false };
            return Ok((found, Opened { handle, is_direct: true, wants_flush: true }));
        }
        if layout::is_mail(&path) {
            return Err(Errno::PERM.into());
        }
        let file =
            self.directory.open_file(&path, passed_on(flags) | OFlags::CREATE, Mode::from_raw_mode(permissions))?;
        self.restamps.note_arrival(&path, &*self.directory);
        let found = self.find_stored(path)?;
        let opened = self.add_file(found.node, file).inspect_err(|_| self.nodes.forget(found.node, 1))?;
        Ok((found, opened))
    }

    fn add_file(&mut self, node: NodeId, file: File) -> io::Result<Opened> {
        let file = Arc::new(file);
        if let Body::Stored { open, .. } = &mut self.nodes.get_mut(node)?.body {
            open.retain(|earlier| earlier.strong_count() > 0);
            open.push(Arc::downgrade(&file));
        }
        Ok(Opened { handle: self.add_handle(Handle::File { file, node })?, is_direct: false, wants_flush: false })
    }

    pub fn read(&mut self, handle: HandleId, span: Span) -> io::Result<Read> {
        let bytes = match self.handles.get(&handle) {
            Some(Handle::File { file, .. }) => read_fully(file, span)?,
            Some(Handle::Draft(handle)) => span.of(&handle.draft.lock().text).to_vec(),
            Some(Handle::Page(_)) => return self.read_page(handle, span),
            Some(Handle::Control(_)) => self.read_control(handle, span)?,
            Some(Handle::Listing(_)) | None => return Err(Errno::BADF.into()),
        };
        Ok(Read { bytes, last_byte: None })
    }

    pub fn write(&mut self, handle: HandleId, offset: u64, data: &[u8]) -> io::Result<()> {
        match self.handles.get_mut(&handle) {
            Some(Handle::File { file, node }) => match self.nodes.get(*node)? {
                Node { body: Body::Stored { fate: Fate::Sent, .. }, .. } => Err(Errno::PERM.into()),
                // It was opened under another name, and has become mail since.
                node if layout::is_mail(&node.path) => Err(Errno::PERM.into()),
                _ => file.write_all_at(data, offset),
            },
            Some(Handle::Draft(handle)) => {
                let handle = handle.clone();
                self.write_draft(&handle, offset, data)
            }
            Some(Handle::Control(control)) => control.write(data),
            _ => Err(Errno::BADF.into()),
        }
    }

    pub fn allocate(&mut self, handle: HandleId, mode: FallocateFlags, offset: u64, len: u64) -> io::Result<()> {
        match self.handles.get(&handle) {
            Some(Handle::File { file, .. }) => Ok(rustix::fs::fallocate(file, mode, offset, len)?),
            _ => Err(Errno::OPNOTSUPP.into()),
        }
    }

    /// A draft has nothing to sync: it is durable once it is sent.
    pub fn sync(&mut self, node: NodeId, handle: HandleId) -> io::Result<()> {
        match self.handles.get(&handle) {
            Some(Handle::File { file, .. }) => file.sync_all(),
            Some(Handle::Listing(_)) => self.directory.sync(&self.nodes.get(node)?.path),
            Some(Handle::Draft(handle)) => handle.draft.lock().refusal(),
            _ => Ok(()),
        }
    }

    pub fn release(&mut self, handle: HandleId) -> io::Result<()> {
        match self.handles.remove(&handle) {
            Some(Handle::Draft(handle)) => self.release_draft(&handle),
            _ => {
                self.waiters.end_turn(handle);
                Ok(())
            }
        }
    }
}

/// The flags that matter beneath. The kernel gives every write its offset, so `O_APPEND` is not one.
fn passed_on(flags: OFlags) -> OFlags {
    flags & (OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC | OFlags::EXCL)
}

/// The kernel takes a short read for the end of the file.
fn read_fully(file: &File, Span { offset, len, .. }: Span) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    let mut filled = 0;
    while filled < len {
        match file.read_at(&mut bytes[filled..], offset + filled as u64)? {
            0 => break,
            count => filled += count,
        }
    }
    bytes.truncate(filled);
    Ok(bytes)
}
