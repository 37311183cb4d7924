//! Handles `open`, `read`, `write` and `close` on a mount, passing drafts and virtual files to their own modules.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Weak;

use rustix::fs::{Mode, OFlags};

use super::control::{ControlHandle, SavedPoll};
use super::draft::DEFAULT_PERMISSIONS;
use super::ending::EndingFile;
use super::handles::{Handles, OpenFile, OpenResult};
use super::nodes::{LinkState, Node, NodeKind};
use super::tree::Tree;
use super::virtual_file::{VirtualName, VirtualNode, inode_of};
use super::waiters::Waiters;
use super::writing::{self, DraftWriter};
use super::{
    Attributes, CallContext, ChildName, Error, HandleId, LookupResult, NodeId, NotAllowed, PollId, ReadRange, Result,
    SetAttr,
};
use crate::handoff::name::fingerprint;
use crate::queue::Forbidden;
use crate::queue::work::moves;
use crate::store::{DirEntry, Disk, Entry};
use crate::sys::files;

const WRITE_FLAGS: OFlags = OFlags::WRONLY.union(OFlags::RDWR).union(OFlags::TRUNC);
/// The open flags passed on to the real file. `O_APPEND` is left out, since the kernel gives every write an offset.
const PASSED_FLAGS: OFlags = WRITE_FLAGS.union(OFlags::EXCL);

pub type NewFile = (LookupResult, OpenResult);

pub struct ReadData {
    pub bytes: Vec<u8>,
    /// The offset and value of a byte to push into the kernel's page cache before replying, to grow the cached size.
    pub last_byte: Option<(u64, u8)>,
}

/// All the state of one mount.
pub struct View {
    pub tree: Tree,
    pub(super) handles: Handles,
    pub(super) waiters: Waiters,
}

impl View {
    pub(super) fn new(mut tree: Tree) -> Self {
        Self { handles: Handles::restore(&mut tree), tree, waiters: Waiters::default() }
    }

    pub fn open(&mut self, node: NodeId, flags: OFlags, call: CallContext) -> Result<OpenResult> {
        let id = self.handles.next_id(&mut self.tree)?;
        let tree = &mut self.tree;
        let writes = flags.intersects(WRITE_FLAGS);
        let Node { path, kind, .. } = tree.nodes.get_mut(node)?;
        let handle = match (kind.draft(), kind) {
            (_, NodeKind::Virtual(VirtualNode { name: VirtualName::Control, .. })) => {
                OpenFile::Control(ControlHandle::new(id))
            }
            (_, NodeKind::Virtual(VirtualNode { name: VirtualName::Ending(end, caller), .. })) if writes => {
                let inodes = [node.0, inode_of(path)];
                OpenFile::Ending(Box::new(EndingFile::open(&tree.backing, *end, caller.clone(), id, inodes, call)?))
            }
            (_, NodeKind::Virtual(_)) if writes => return Err(Error::ReadOnly),
            (_, NodeKind::Virtual(file)) if file.name.is_wait() && !flags.contains(OFlags::NONBLOCK) => {
                let waited = file.wait(&tree.backing, &mut self.waiters, id, call);
                tree.nodes.save(node);
                match waited {
                    // Let an `open` that Ctrl-Z interrupted succeed, and continue the wait in `read`: `cat` retries an
                    // interrupted read, but gives up on an interrupted open.
                    Err(Error::Interrupted) if !call.thread.has_signal_to_handle() => {}
                    opened => opened?,
                }
                OpenFile::Virtual { node, blocks: true, text: None }
            }
            (_, NodeKind::Virtual(file)) => {
                file.check_exists(&tree.backing)?;
                tree.nodes.save(node);
                OpenFile::Virtual { node, blocks: false, text: None }
            }
            (draft, _) if writes && is_buffered(path) => {
                let permissions = draft.map_or(DEFAULT_PERMISSIONS, |draft| draft.lock().permissions);
                self.handles.check_draft_limit()?;
                OpenFile::DraftWriter(DraftWriter::open(tree, id, node, flags, permissions, call)?)
            }
            (Some(draft), _) => OpenFile::DraftReader(draft),
            _ if writes && Entry::of(path).is_protected() => return Err(Forbidden::ProtectedMail(path.clone()).into()),
            _ => {
                let stored = tree.backing.stored_path(path)?;
                let file = tree.backing.directory.open_file(&stored, flags & PASSED_FLAGS, Mode::empty())?;
                OpenFile::stored(tree, node, file, false)?
            }
        };
        Ok(self.handles.add(id, handle))
    }

    pub fn create(&mut self, name: &ChildName, flags: OFlags, permissions: u32, call: CallContext) -> Result<NewFile> {
        let id = self.handles.next_id(&mut self.tree)?;
        let tree = &mut self.tree;
        let path = tree.unreserved_path(name)?;
        if is_buffered(&path) && !tree.restamps.is_hidden(&path) {
            self.handles.check_draft_limit()?;
            let node = tree.nodes.add_new(path, NodeKind::Draft(Weak::new()));
            let opened = DraftWriter::open(tree, id, node, flags, permissions & 0o7777, call);
            let writer = opened.inspect_err(|_| tree.nodes.forget(node, 1))?;
            let found = LookupResult { node, attributes: tree.attributes(node)?, is_cacheable: false };
            return Ok((found, self.handles.add(id, OpenFile::DraftWriter(writer))));
        }
        let is_incoming_mail =
            moves::may_write_in_place(&tree.backing.mailbox, &path) && !tree.restamps.is_hidden(&path);
        if Entry::of(&path).is_protected() && !is_incoming_mail {
            return Err(Forbidden::ReservedForMail(path).into());
        }
        let mode = Mode::from_raw_mode(permissions);
        // The kernel has seen that the name is free, so only this call's first try can have taken it.
        let flags = if call.is_repeat { flags - OFlags::EXCL } else { flags };
        let file = tree.backing.directory.open_file(&path, (flags & PASSED_FLAGS) | OFlags::CREATE, mode)?;
        tree.restamps.record_new_file(&path);
        let found = tree.find_stored(path)?;
        let handle = OpenFile::stored(tree, found.node, file, is_incoming_mail)?;
        Ok((found, self.handles.add(id, handle)))
    }

    pub fn read(&mut self, id: HandleId, range: ReadRange, call: CallContext) -> Result<ReadData> {
        let tree = &mut self.tree;
        let bytes = match self.handles.get_mut(id)? {
            OpenFile::File { file, .. } => read_fully(file, range)?,
            OpenFile::DraftReader(draft) => range.slice(&draft.lock().text).to_vec(),
            OpenFile::DraftWriter(writer) => range.slice(&writer.draft.lock().text).to_vec(),
            OpenFile::Control(control) => range.slice(control.read(tree, &mut self.waiters, call)?).to_vec(),
            OpenFile::Virtual { node, blocks, text } => {
                let Tree { backing, nodes, .. } = tree;
                let NodeKind::Virtual(file) = &mut nodes.get_mut(*node)?.kind else { return Err(Error::BadHandle) };
                let is_first_read = text.is_none();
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
                let bytes = range.slice(text).to_vec();
                let data = file.byte_to_cache(text, range).map(|last_byte| ReadData { bytes, last_byte });
                if is_first_read {
                    nodes.save(*node);
                    self.handles.save(id);
                }
                return data;
            }
            OpenFile::EarlierWriter(_) => return Err(Error::Stale),
            OpenFile::Ending(_) => Vec::new(),
            OpenFile::Listing(_) => return Err(Error::BadHandle),
        };
        Ok(ReadData { bytes, last_byte: None })
    }

    pub fn write(&mut self, id: HandleId, offset: u64, data: &[u8], call: CallContext) -> Result<()> {
        let room = self.handles.room_for_drafts();
        match self.handles.get_mut(id)? {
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
            OpenFile::DraftWriter(writer) => writer.write(&mut self.tree, offset, data, room, call.thread),
            OpenFile::EarlierWriter(_) => Err(Error::Stale),
            OpenFile::Control(control) => control.write(&self.tree.backing.budget, data),
            OpenFile::Ending(file) => file.write(&self.tree.backing, data, call),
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
            (_, Some(draft)) => {
                let writer = match change.handle.map(|id| self.handles.get_mut(id)) {
                    Some(Ok(OpenFile::DraftWriter(writer))) => Some(writer),
                    _ => None,
                };
                writing::set_attr(&mut self.tree, node, &draft, writer, change)?;
            }
            (_, None) => self.tree.set_attr(node, change.handle.and_then(|id| self.file(id)), change)?,
        }
        self.tree.attributes(node)
    }

    fn file(&self, id: HandleId) -> Option<&File> {
        if let OpenFile::File { file, .. } = self.handles.get(id).ok()? { Some(file) } else { None }
    }

    pub fn allocate(&self, id: HandleId, flags: u32, offset: u64, len: u64) -> Result<()> {
        Ok(files::allocate(self.file(id).ok_or(Error::Unsupported)?, flags, offset, len)?)
    }

    /// Syncs a file or a directory. A draft needs no sync: it is durable once it is sent.
    pub fn sync(&self, node: NodeId, id: HandleId) -> Result<()> {
        match self.handles.get(id)? {
            OpenFile::File { file, .. } => Ok(file.sync_all()?),
            OpenFile::Listing(_) => Ok(self.tree.backing.directory.sync(&self.tree.nodes.get(node)?.path)?),
            OpenFile::DraftWriter(writer) => writer.draft.lock().check_not_refused(),
            _ => Ok(()),
        }
    }

    /// Fails for an unknown handle, or a draft that died with an earlier daemon would seem to have been sent.
    pub fn flush(&mut self, id: HandleId, call: CallContext) -> Result<()> {
        match self.handles.get_mut(id)? {
            OpenFile::Ending(file) => file.flush(&self.tree.backing, call),
            OpenFile::File { node, is_incoming_mail: true, .. } => {
                Ok(moves::sync_written_file(&self.tree.backing.mailbox, &self.tree.nodes.get(*node)?.path)?)
            }
            OpenFile::DraftWriter(writer) => writer.flush(&mut self.tree, call),
            OpenFile::EarlierWriter(writer) => writer.flush(&self.tree.backing, call.lock_wait),
            _ => Ok(()),
        }
    }

    pub fn release(&mut self, id: HandleId, call: CallContext) -> Result<()> {
        let closed = match self.handles.get_mut(id) {
            Ok(OpenFile::Ending(file)) => file.close(&self.tree.backing, call.lock_wait),
            Ok(OpenFile::DraftWriter(writer)) => writer.release(&mut self.tree, call.lock_wait),
            Ok(OpenFile::Control(control)) => {
                control.end_wait(&mut self.waiters);
                Ok(())
            }
            _ => Ok(()),
        };
        if !closed.as_ref().is_err_and(|error| error.should_retry(call.lock_wait)) {
            self.handles.remove(id);
            self.waiters.end_reservation(id);
        }
        closed
    }

    /// Succeeds once a read of the file would not have to wait. Until then, the ledger says who is polling it.
    pub fn await_readable(&mut self, id: HandleId, poll: PollId, call: CallContext) -> Result<()> {
        match self.handles.get_mut(id) {
            Ok(OpenFile::Control(control)) => control.await_readable(&self.tree, &mut self.waiters, poll, call),
            _ => Ok(()),
        }
    }

    /// Passes `wake` each poll that an earlier daemon has left waiting. Its process then finds that the file is stale.
    pub fn wake_earlier_polls(&self, mut wake: impl FnMut(PollId)) {
        let ledger = &self.tree.backing.ledger;
        for (id, SavedPoll::Polled(poll)) in ledger.records() {
            wake(poll);
            ledger.remove(id);
        }
    }

    pub fn open_dir(&mut self) -> Result<HandleId> {
        let id = self.handles.next_id(&mut self.tree)?;
        Ok(self.handles.add(id, OpenFile::Listing(None)).handle)
    }

    /// Returns a directory's entries after `offset`. The directory is read at offset 0, and by a new daemon.
    pub fn read_dir(&mut self, node: NodeId, id: HandleId, offset: u64) -> Result<&[DirEntry]> {
        let OpenFile::Listing(listing) = self.handles.get_mut(id)? else { return Err(Error::BadHandle) };
        if offset == 0 || listing.is_none() {
            *listing = None;
            self.tree.backing.budget.check()?;
            let mut entries = self.tree.list(node)?;
            entries.sort_by_cached_key(listing_offset);
            let bytes = entries.iter().map(|entry| size_of::<DirEntry>() + entry.name.len()).sum();
            *listing = Some(self.tree.backing.budget.charge(entries, bytes));
        }
        let entries = listing.as_ref().map_or(&[][..], |listing| &listing.value);
        Ok(&entries[entries.partition_point(|entry| listing_offset(entry) <= offset)..])
    }
}

/// Whether text written to `path` is kept in memory until it is complete.
fn is_buffered(path: &Path) -> bool {
    let entry = Entry::of(path);
    entry.is_send() || entry.is_arrival()
}

/// Returns where a listing goes on after `entry`. It depends on the name alone, so that any daemon can continue there.
pub fn listing_offset(entry: &DirEntry) -> u64 {
    match entry.name.as_encoded_bytes() {
        b"." => 1,
        b".." => 2,
        name => 3 + (fingerprint(name) >> 2),
    }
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
