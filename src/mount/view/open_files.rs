//! Calls on open files. Plain files pass through here; drafts and virtual files are passed on.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Weak};

use rustix::fs::{Mode, OFlags};

use super::backing::Held;
use super::control::{Control, Surroundings};
use super::draft::{DEFAULT_PERMISSIONS, SharedDraft};
use super::nodes::{Body, Fate, Node};
use super::open_drafts::OpenDrafts;
use super::tree::Tree;
use super::virtual_file::{Text, Virtual};
use super::waiters::Waiters;
use super::{Attributes, CallContext, Change, Error, Found, HandleId, Limit, NodeId, NotAllowed, Result, Span};
use crate::queue::work::moves;
use crate::queue::{Forbidden, LockWait};
use crate::store::{DirEntry, Disk, Entry};
use crate::sys::files;

/// Each open file may hold a descriptor of the daemon's.
const MAX_HANDLES: usize = 4096;
const WRITES: OFlags = OFlags::WRONLY.union(OFlags::RDWR).union(OFlags::TRUNC);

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

enum Handle {
    File {
        file: Arc<File>,
        node: NodeId,
        /// It is new mail that another tool files, and is made durable when it is closed.
        is_being_filed: bool,
    },
    Listing(Option<Held<Vec<DirEntry>>>),
    /// Its state is in `OpenDrafts`.
    DraftWriter,
    DraftReader(SharedDraft),
    Page {
        node: NodeId,
        blocks: bool,
        text: Option<Text>,
    },
    Control(Control),
}

pub struct OpenFiles {
    handles: HashMap<HandleId, Handle>,
    last: u64,
    pub(super) drafts: OpenDrafts,
    pub(super) waiters: Waiters,
}

impl OpenFiles {
    pub(super) fn new(waiters: Waiters) -> Self {
        Self { handles: HashMap::new(), last: 0, drafts: OpenDrafts::default(), waiters }
    }

    fn unused_id(&mut self) -> Result<HandleId> {
        self.last += 1;
        if self.handles.len() < MAX_HANDLES { Ok(HandleId(self.last)) } else { Err(Limit::Files.into()) }
    }

    fn add(&mut self, id: HandleId, handle: Handle) -> Opened {
        let (is_direct, wants_flush) = (
            !matches!(handle, Handle::File { .. }),
            matches!(handle, Handle::DraftWriter | Handle::File { is_being_filed: true, .. }),
        );
        self.handles.insert(id, handle);
        Opened { handle: id, is_direct, wants_flush }
    }

    pub fn open(&mut self, tree: &mut Tree, node: NodeId, flags: OFlags, context: CallContext) -> Result<Opened> {
        let (id, writes) = (self.unused_id()?, flags.intersects(WRITES));
        let Node { path, body, .. } = tree.nodes.get(node)?;
        let handle = match (body, body.draft()) {
            (Body::Virtual(page), _) if matches!(page.file, Virtual::Control) => Handle::Control(Control::default()),
            (Body::Virtual(_), _) if writes => return Err(Error::ReadOnly),
            (Body::Virtual(_), _) => self.open_page(tree, (id, node), !flags.contains(OFlags::NONBLOCK), context)?,
            (_, draft) if writes && is_drafted(path) => {
                let permissions = draft.map_or(DEFAULT_PERMISSIONS, |draft| draft.lock().permissions);
                self.drafts.open(tree, (id, node), flags, permissions, context)?;
                Handle::DraftWriter
            }
            (_, Some(draft)) => Handle::DraftReader(draft),
            _ if writes && Entry::of(path).is_protected() => return Err(Forbidden::ProtectedMail(path.clone()).into()),
            _ => {
                let stored = tree.backing.stored_path(path)?;
                let file = tree.backing.directory.open_file(&stored, passed_on(flags), Mode::empty())?;
                file_handle(tree, node, file, false)?
            }
        };
        Ok(self.add(id, handle))
    }

    fn open_page(
        &mut self,
        tree: &mut Tree,
        (id, node): (HandleId, NodeId),
        blocks: bool,
        context: CallContext,
    ) -> Result<Handle> {
        let Body::Virtual(page) = &mut tree.nodes.get_mut(node)?.body else { return Err(Error::Stale) };
        match page.open((&tree.backing, &mut self.waiters), id, blocks, context) {
            // After Ctrl-Z, `cat` gives up on an interrupted open but repeats an interrupted read.
            // So the open succeeds, and the wait goes on in the read.
            Err(Error::Interrupted) if !context.thread.has_signal_to_handle() => {}
            opened => opened?,
        }
        Ok(Handle::Page { node, blocks, text: None })
    }

    pub fn create(
        &mut self,
        tree: &mut Tree,
        (parent, name): (NodeId, &OsStr),
        flags: OFlags,
        permissions: u32,
        context: CallContext,
    ) -> Result<(Found, Opened)> {
        let (id, path) = (self.unused_id()?, tree.changeable_path(parent, name)?);
        if is_drafted(&path) && !tree.restamps.is_hidden(&path) {
            let node = tree.nodes.add_fresh(path, Body::Draft(Weak::new()));
            let opened = self.drafts.open(tree, (id, node), flags, permissions & 0o7777, context);
            opened.inspect_err(|_| tree.forget(node, 1))?;
            let found = Found { node, attributes: tree.attributes(node)?, is_fixed: false };
            return Ok((found, self.add(id, Handle::DraftWriter)));
        }
        let is_being_filed = moves::may_be_filed(&tree.backing.mailbox, &path) && !tree.restamps.is_hidden(&path);
        if Entry::of(&path).is_protected() && !is_being_filed {
            return Err(Forbidden::PlaceOfMail(path).into());
        }
        let (flags, mode) = (passed_on(flags) | OFlags::CREATE, Mode::from_raw_mode(permissions));
        let file = tree.backing.directory.open_file(&path, flags, mode)?;
        tree.restamps.note_arrival(&path);
        let found = tree.find_stored(path)?;
        let handle = file_handle(tree, found.node, file, is_being_filed)?;
        Ok((found, self.add(id, handle)))
    }

    pub fn read(&mut self, tree: &mut Tree, id: HandleId, span: Span, context: CallContext) -> Result<Read> {
        let Tree { backing, nodes, drafts, budget, .. } = tree;
        let bytes = match self.handles.get_mut(&id).ok_or(Error::BadHandle)? {
            Handle::File { file, .. } => read_fully(file, span)?,
            Handle::DraftReader(draft) => span.of(&draft.lock().text).to_vec(),
            Handle::DraftWriter => span.of(&self.drafts.draft_of(id).ok_or(Error::BadHandle)?.lock().text).to_vec(),
            Handle::Control(control) => {
                control.read(Surroundings { backing, drafts, waiters: &mut self.waiters, budget }, span, context)?
            }
            Handle::Page { node, blocks, text } => {
                let Body::Virtual(page) = &mut nodes.get_mut(*node)?.body else { return Err(Error::BadHandle) };
                let text = match text {
                    Some(text) => text,
                    None => {
                        if let Some(reader) = page.waiting_reader(backing).filter(|_| *blocks) {
                            self.waiters.await_claim(id, &reader, span, context)?;
                        }
                        let first = page.read((backing, &mut self.waiters), budget, *blocks, context)?;
                        self.waiters.end_turn(id);
                        text.insert(first)
                    }
                };
                return Ok(Read { last_byte: page.byte_to_store(text, span)?, bytes: span.of(text).to_vec() });
            }
            Handle::Listing(_) => return Err(Error::BadHandle),
        };
        Ok(Read { bytes, last_byte: None })
    }

    pub fn write(&mut self, tree: &mut Tree, id: HandleId, offset: u64, data: &[u8]) -> Result<()> {
        match self.handles.get_mut(&id).ok_or(Error::BadHandle)? {
            Handle::File { file, node, is_being_filed } => match tree.nodes.get(*node)? {
                Node { body: Body::Stored { fate: Fate::Sent, .. }, path, .. } => {
                    Err(NotAllowed::AlreadySent(path.clone()).into())
                }
                // It was opened under another name, and has become mail since.
                Node { path, .. } if Entry::of(path).is_protected() && !*is_being_filed => {
                    Err(Forbidden::ProtectedMail(path.clone()).into())
                }
                _ => Ok(file.write_all_at(data, offset)?),
            },
            Handle::DraftWriter => self.drafts.write(tree, id, offset, data),
            Handle::Control(control) => control.write(&tree.budget, data),
            _ => Err(Error::BadHandle),
        }
    }

    /// `chmod`, `truncate` and their kin.
    pub fn change(
        &mut self,
        tree: &mut Tree,
        node: NodeId,
        by: Option<HandleId>,
        change: Change,
    ) -> Result<Attributes> {
        let Node { path, body, .. } = tree.nodes.get(node)?;
        if matches!(body, Body::Virtual(_)) {
            return Err(NotAllowed::ReservedName(path.clone()).into());
        }
        if let Some(shared) = body.draft() {
            let mut draft = shared.lock();
            draft.permissions = change.permissions.map_or(draft.permissions, |mode| mode & 0o7777);
            draft.modified = change.modified.unwrap_or(draft.modified);
            drop(draft);
            change.len.map(|len| self.drafts.resize(tree, node, &shared, len, by)).transpose()?;
        } else {
            tree.change_stored(node, by.and_then(|id| self.file(id)), change)?;
        }
        tree.attributes(node)
    }

    fn file(&self, id: HandleId) -> Option<&File> {
        if let Handle::File { file, .. } = self.handles.get(&id)? { Some(file) } else { None }
    }

    pub fn allocate(&self, id: HandleId, flags: u32, offset: u64, len: u64) -> Result<()> {
        Ok(files::allocate(self.file(id).ok_or(Error::Unsupported)?, flags, offset, len)?)
    }

    /// A draft has nothing to sync: it is durable once it is sent.
    pub fn sync(&self, tree: &Tree, node: NodeId, id: HandleId) -> Result<()> {
        match self.handles.get(&id) {
            Some(Handle::File { file, .. }) => Ok(file.sync_all()?),
            Some(Handle::Listing(_)) => Ok(tree.backing.directory.sync(&tree.nodes.get(node)?.path)?),
            _ => self.drafts.draft_of(id).map_or(Ok(()), |draft| draft.lock().refusal()),
        }
    }

    pub fn flush(&mut self, tree: &mut Tree, id: HandleId, context: CallContext) -> Result<()> {
        match self.handles.get(&id) {
            Some(Handle::File { node, is_being_filed: true, .. }) => {
                Ok(moves::finish_filing(&tree.backing.mailbox, &tree.nodes.get(*node)?.path)?)
            }
            _ => self.drafts.flush(tree, id, context),
        }
    }

    pub fn release(&mut self, tree: &mut Tree, id: HandleId, lock_wait: LockWait) -> Result<()> {
        self.handles.remove(&id);
        self.waiters.end_turn(id);
        self.drafts.release(tree, id, lock_wait)
    }

    pub fn open_dir(&mut self) -> Result<HandleId> {
        let id = self.unused_id()?;
        Ok(self.add(id, Handle::Listing(None)).handle)
    }

    /// The entries from `offset` on. They are as they were when the reader was at the start.
    pub fn read_dir(&mut self, tree: &Tree, node: NodeId, id: HandleId, offset: u64) -> Result<&[DirEntry]> {
        let Some(Handle::Listing(listing)) = self.handles.get_mut(&id) else { return Err(Error::BadHandle) };
        if offset == 0 {
            *listing = None;
            tree.budget.check()?;
            let entries = tree.list(node)?;
            let bytes = entries.iter().map(|entry| size_of::<DirEntry>() + entry.name.len()).sum();
            *listing = Some(tree.budget.hold(entries, bytes));
        }
        let rest = || listing.as_ref()?.get(usize::try_from(offset).ok()?..);
        Ok(rest().unwrap_or_default())
    }
}

/// Whether what is written to `path` is held back until it is whole.
fn is_drafted(path: &Path) -> bool {
    let entry = Entry::of(path);
    entry.is_send() || entry.is_arrival()
}

fn file_handle(tree: &mut Tree, node: NodeId, file: File, is_being_filed: bool) -> Result<Handle> {
    let file = Arc::new(file);
    if let Body::Stored { open, .. } = &mut tree.nodes.get_mut(node)?.body {
        open.retain(|earlier| earlier.strong_count() > 0);
        open.push(Arc::downgrade(&file));
    }
    Ok(Handle::File { file, node, is_being_filed })
}

/// The flags that matter beneath. The kernel gives every write its offset, so `O_APPEND` is not one.
fn passed_on(flags: OFlags) -> OFlags {
    flags & (WRITES | OFlags::EXCL)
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
