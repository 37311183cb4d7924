//! Handles `open`, `read`, `write` and `close` on a mount, passing drafts and virtual files to their own modules.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Weak};

use rustix::fs::{Mode, OFlags};

use super::backing::MemoryCharged;
use super::control::ControlHandle;
use super::draft::{DEFAULT_PERMISSIONS, SharedDraft};
use super::ending::EndingFile;
use super::nodes::{LinkState, Node, NodeKind};
use super::tree::Tree;
use super::virtual_file::{FileText, VirtualName, VirtualNode, inode_of};
use super::waiters::Waiters;
use super::writing::OpenDrafts;
use super::{
    Attributes, CallContext, ChildName, Error, HandleId, Limit, LookupResult, NodeId, NotAllowed, ReadRange, Result,
    SetAttr,
};
use crate::queue::Forbidden;
use crate::queue::work::moves;
use crate::store::{DirEntry, Disk, Entry};
use crate::sys::files;

/// The most files that may be open on one mount, since each may use one of the daemon's descriptors.
const MAX_HANDLES: usize = 4096;
const WRITE_FLAGS: OFlags = OFlags::WRONLY.union(OFlags::RDWR).union(OFlags::TRUNC);
/// The open flags passed on to the real file. `O_APPEND` is left out, since the kernel gives every write an offset.
const PASSED_FLAGS: OFlags = WRITE_FLAGS.union(OFlags::EXCL);

#[derive(Clone, Copy, Debug)]
pub struct OpenResult {
    pub handle: HandleId,
    /// Whether reads and writes must bypass the kernel's page cache.
    pub is_direct: bool,
    pub wants_flush: bool,
}

pub type NewFile = (LookupResult, OpenResult);

pub struct ReadData {
    pub bytes: Vec<u8>,
    /// The offset and value of a byte to push into the kernel's page cache before replying, to grow the cached size.
    pub last_byte: Option<(u64, u8)>,
}

enum OpenFile {
    File {
        file: Arc<File>,
        node: NodeId,
        /// Whether the file is new mail that another tool is writing, which is synced when it is closed.
        is_incoming_mail: bool,
    },
    Listing(Option<MemoryCharged<Vec<DirEntry>>>),
    /// A draft that is open for writing. `OpenDrafts` has its state.
    DraftWriter,
    DraftReader(SharedDraft),
    Virtual {
        node: NodeId,
        blocks: bool,
        text: Option<FileText>,
    },
    Control(ControlHandle),
    Ending(Box<EndingFile>),
}

/// All the state of one mount.
pub struct View {
    pub tree: Tree,
    handles: HashMap<HandleId, OpenFile>,
    last_id: u64,
    pub(super) writers: OpenDrafts,
    pub(super) waiters: Waiters,
}

impl View {
    pub(super) fn new(tree: Tree) -> Self {
        Self { tree, handles: HashMap::new(), last_id: 0, writers: OpenDrafts::default(), waiters: Waiters::default() }
    }

    fn next_id(&mut self) -> Result<HandleId> {
        self.last_id += 1;
        if self.handles.len() < MAX_HANDLES { Ok(HandleId(self.last_id)) } else { Err(Limit::Files.into()) }
    }

    fn add(&mut self, id: HandleId, handle: OpenFile) -> OpenResult {
        let is_direct = !matches!(handle, OpenFile::File { .. });
        let wants_flush = matches!(
            handle,
            OpenFile::DraftWriter | OpenFile::Ending(_) | OpenFile::File { is_incoming_mail: true, .. }
        );
        self.handles.insert(id, handle);
        OpenResult { handle: id, is_direct, wants_flush }
    }

    pub fn open(&mut self, node: NodeId, flags: OFlags, call: CallContext) -> Result<OpenResult> {
        let id = self.next_id()?;
        let tree = &mut self.tree;
        let writes = flags.intersects(WRITE_FLAGS);
        let Node { path, kind, .. } = tree.nodes.get_mut(node)?;
        let handle = match (kind.draft(), kind) {
            (_, NodeKind::Virtual(VirtualNode { name: VirtualName::Control, .. })) => {
                OpenFile::Control(ControlHandle::default())
            }
            (_, NodeKind::Virtual(VirtualNode { name: VirtualName::Ending(end, caller), .. })) if writes => {
                let inodes = [node.0, inode_of(path)];
                OpenFile::Ending(Box::new(EndingFile::open(&tree.backing, *end, caller.clone(), inodes, call)?))
            }
            (_, NodeKind::Virtual(_)) if writes => return Err(Error::ReadOnly),
            (_, NodeKind::Virtual(file)) if file.name.is_wait() && !flags.contains(OFlags::NONBLOCK) => {
                match file.wait(&tree.backing, &mut self.waiters, id, call) {
                    // Let an `open` that Ctrl-Z interrupted succeed, and continue the wait in `read`: `cat` retries an
                    // interrupted read, but gives up on an interrupted open.
                    Err(Error::Interrupted) if !call.thread.has_signal_to_handle() => {}
                    opened => opened?,
                }
                OpenFile::Virtual { node, blocks: true, text: None }
            }
            (_, NodeKind::Virtual(file)) => {
                file.check_exists(&tree.backing)?;
                OpenFile::Virtual { node, blocks: false, text: None }
            }
            (draft, _) if writes && is_buffered(path) => {
                let permissions = draft.map_or(DEFAULT_PERMISSIONS, |draft| draft.lock().permissions);
                self.writers.open(tree, id, node, flags, permissions, call)?;
                OpenFile::DraftWriter
            }
            (Some(draft), _) => OpenFile::DraftReader(draft),
            _ if writes && Entry::of(path).is_protected() => return Err(Forbidden::ProtectedMail(path.clone()).into()),
            _ => {
                let stored = tree.backing.stored_path(path)?;
                let file = tree.backing.directory.open_file(&stored, flags & PASSED_FLAGS, Mode::empty())?;
                file_handle(tree, node, file, false)?
            }
        };
        Ok(self.add(id, handle))
    }

    pub fn create(&mut self, name: &ChildName, flags: OFlags, permissions: u32, call: CallContext) -> Result<NewFile> {
        let id = self.next_id()?;
        let tree = &mut self.tree;
        let path = tree.unreserved_path(name)?;
        if is_buffered(&path) && !tree.restamps.is_hidden(&path) {
            let node = tree.nodes.add_new(path, NodeKind::Draft(Weak::new()));
            let opened = self.writers.open(tree, id, node, flags, permissions & 0o7777, call);
            opened.inspect_err(|_| tree.nodes.forget(node, 1))?;
            let found = LookupResult { node, attributes: tree.attributes(node)?, is_cacheable: false };
            return Ok((found, self.add(id, OpenFile::DraftWriter)));
        }
        let is_incoming_mail =
            moves::may_write_in_place(&tree.backing.mailbox, &path) && !tree.restamps.is_hidden(&path);
        if Entry::of(&path).is_protected() && !is_incoming_mail {
            return Err(Forbidden::ReservedForMail(path).into());
        }
        let mode = Mode::from_raw_mode(permissions);
        let file = tree.backing.directory.open_file(&path, (flags & PASSED_FLAGS) | OFlags::CREATE, mode)?;
        tree.restamps.record_new_file(&path);
        let found = tree.find_stored(path)?;
        let handle = file_handle(tree, found.node, file, is_incoming_mail)?;
        Ok((found, self.add(id, handle)))
    }

    pub fn read(&mut self, id: HandleId, range: ReadRange, call: CallContext) -> Result<ReadData> {
        let tree = &mut self.tree;
        let bytes = match self.handles.get_mut(&id).ok_or(Error::BadHandle)? {
            OpenFile::File { file, .. } => read_fully(file, range)?,
            OpenFile::DraftReader(draft) => range.slice(&draft.lock().text).to_vec(),
            OpenFile::DraftWriter => range.slice(&self.writers.draft_of(id)?.lock().text).to_vec(),
            OpenFile::Control(control) => range.slice(control.read(tree, &mut self.waiters, call)?).to_vec(),
            OpenFile::Virtual { node, blocks, text } => {
                let Tree { backing, nodes, .. } = tree;
                let NodeKind::Virtual(file) = &mut nodes.get_mut(*node)?.kind else { return Err(Error::BadHandle) };
                let text = match text {
                    Some(text) => &text.value,
                    None => {
                        if *blocks && let Some(reader) = file.waiting_reader(backing) {
                            // Skip the stdout check for cached reads: `sendfile` locks stdout, and `open` checked it.
                            let check_output = |()| if range.is_cached { Ok(()) } else { call.check_output_is_read() };
                            let ready = self.waiters.await_work(backing, &reader, call).and_then(check_output);
                            ready.inspect_err(|_| self.waiters.end_reservation(id))?;
                        }
                        let first = file.read(backing, blocks.then_some(&mut self.waiters), call)?;
                        self.waiters.end_reservation(id);
                        &text.insert(first).value
                    }
                };
                return Ok(ReadData { last_byte: file.byte_to_cache(text, range)?, bytes: range.slice(text).to_vec() });
            }
            OpenFile::Ending(_) => Vec::new(),
            OpenFile::Listing(_) => return Err(Error::BadHandle),
        };
        Ok(ReadData { bytes, last_byte: None })
    }

    pub fn write(&mut self, id: HandleId, offset: u64, data: &[u8]) -> Result<()> {
        match self.handles.get_mut(&id).ok_or(Error::BadHandle)? {
            OpenFile::File { file, node, is_incoming_mail } => match self.tree.nodes.get(*node)? {
                Node { kind: NodeKind::Stored { link_state: LinkState::Sent, .. }, path, .. } => {
                    Err(NotAllowed::AlreadySent(path.clone()).into())
                }
                // Refuse the write if the file was renamed into a mail folder after it was opened: mail is read-only.
                Node { path, .. } if Entry::of(path).is_protected() && !*is_incoming_mail => {
                    Err(Forbidden::ProtectedMail(path.clone()).into())
                }
                _ => Ok(file.write_all_at(data, offset)?),
            },
            OpenFile::DraftWriter => self.writers.write(&mut self.tree, id, offset, data),
            OpenFile::Control(control) => control.write(&self.tree.backing.budget, data),
            OpenFile::Ending(file) => file.write(data),
            _ => Err(Error::BadHandle),
        }
    }

    /// Sets attributes, for `chmod`, `truncate` and the like.
    pub fn set_attr(&mut self, node: NodeId, change: SetAttr) -> Result<Attributes> {
        let Node { path, kind, .. } = self.tree.nodes.get(node)?;
        match (kind, kind.draft()) {
            // Each `open` of these starts with no text, so there is nothing to truncate.
            (NodeKind::Virtual(VirtualNode { name: VirtualName::Ending(..), .. }), _) if change.len == Some(0) => {}
            (NodeKind::Virtual(_), _) => return Err(NotAllowed::ReservedName(path.clone()).into()),
            (_, Some(draft)) => self.writers.set_attr(&mut self.tree, node, &draft, change)?,
            (_, None) => self.tree.set_attr(node, change.handle.and_then(|id| self.file(id)), change)?,
        }
        self.tree.attributes(node)
    }

    fn file(&self, id: HandleId) -> Option<&File> {
        if let OpenFile::File { file, .. } = self.handles.get(&id)? { Some(file) } else { None }
    }

    pub fn allocate(&self, id: HandleId, flags: u32, offset: u64, len: u64) -> Result<()> {
        Ok(files::allocate(self.file(id).ok_or(Error::Unsupported)?, flags, offset, len)?)
    }

    /// Syncs a file or a directory. A draft needs no sync: it is durable once it is sent.
    pub fn sync(&self, node: NodeId, id: HandleId) -> Result<()> {
        match self.handles.get(&id) {
            Some(OpenFile::File { file, .. }) => Ok(file.sync_all()?),
            Some(OpenFile::Listing(_)) => Ok(self.tree.backing.directory.sync(&self.tree.nodes.get(node)?.path)?),
            _ => self.writers.draft_of(id).map_or(Ok(()), |draft| draft.lock().check_not_refused()),
        }
    }

    pub fn flush(&mut self, id: HandleId, call: CallContext) -> Result<()> {
        match self.handles.get_mut(&id) {
            Some(OpenFile::Ending(file)) => file.flush(&self.tree.backing, call),
            Some(OpenFile::File { node, is_incoming_mail: true, .. }) => {
                Ok(moves::sync_written_file(&self.tree.backing.mailbox, &self.tree.nodes.get(*node)?.path)?)
            }
            _ => self.writers.flush(&mut self.tree, id, call),
        }
    }

    pub fn release(&mut self, id: HandleId, call: CallContext) -> Result<()> {
        if let Some(OpenFile::Ending(file)) = self.handles.get_mut(&id) {
            let closed = file.close(&self.tree.backing, call.lock_wait);
            if !closed.as_ref().is_err_and(|error| error.should_retry(call.lock_wait)) {
                self.handles.remove(&id);
            }
            return closed;
        }
        self.handles.remove(&id);
        self.waiters.end_reservation(id);
        self.writers.release(&mut self.tree, id, call.lock_wait)
    }

    pub fn open_dir(&mut self) -> Result<HandleId> {
        let id = self.next_id()?;
        Ok(self.add(id, OpenFile::Listing(None)).handle)
    }

    /// Returns a directory's entries from `offset` on. The directory is read afresh only when `offset` is 0.
    pub fn read_dir(&mut self, node: NodeId, id: HandleId, offset: u64) -> Result<&[DirEntry]> {
        let Some(OpenFile::Listing(listing)) = self.handles.get_mut(&id) else { return Err(Error::BadHandle) };
        if offset == 0 {
            *listing = None;
            self.tree.backing.budget.check()?;
            let entries = self.tree.list(node)?;
            let bytes = entries.iter().map(|entry| size_of::<DirEntry>() + entry.name.len()).sum();
            *listing = Some(self.tree.backing.budget.charge(entries, bytes));
        }
        let rest = || listing.as_ref()?.value.get(usize::try_from(offset).ok()?..);
        Ok(rest().unwrap_or_default())
    }
}

/// Whether text written to `path` is kept in memory until it is complete.
fn is_buffered(path: &Path) -> bool {
    let entry = Entry::of(path);
    entry.is_send() || entry.is_arrival()
}

fn file_handle(tree: &mut Tree, node: NodeId, file: File, is_incoming_mail: bool) -> Result<OpenFile> {
    let file = Arc::new(file);
    if let NodeKind::Stored { open, .. } = &mut tree.nodes.get_mut(node)?.kind {
        open.retain(|earlier| earlier.strong_count() > 0);
        open.push(Arc::downgrade(&file));
    }
    Ok(OpenFile::File { file, node, is_incoming_mail })
}

/// Reads until `len` bytes or the end of the file, since the kernel treats a short read as the end.
fn read_fully(file: &File, ReadRange { offset, len, .. }: ReadRange) -> io::Result<Vec<u8>> {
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
