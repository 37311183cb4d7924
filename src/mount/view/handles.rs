//! The table of a mount's open files, and what the ledger keeps of them for the next daemon.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::backing::MemoryCharged;
use super::control::ControlHandle;
use super::draft::SharedDraft;
use super::ending::EndingFile;
use super::ledger::Ledger;
use super::nodes::{Node, NodeKind};
use super::tree::Tree;
use super::virtual_file::FileText;
use super::writing::{DraftWriter, SavedWriter};
use super::{Error, HandleId, Limit, NodeId, Result};
use crate::store::DirEntry;

/// The most files that may be open on one mount, since each may use one of the daemon's descriptors.
const MAX_HANDLES: usize = 4096;
const MAX_OPEN_DRAFTS: usize = 256;
const MAX_OPEN_DRAFT_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug)]
pub struct OpenResult {
    pub handle: HandleId,
    /// Whether reads and writes must bypass the kernel's page cache.
    pub is_direct: bool,
    pub wants_flush: bool,
}

pub(super) enum OpenFile {
    File {
        file: Arc<File>,
        node: NodeId,
        /// Whether the file is new mail that another tool is writing, which is synced when it is closed.
        is_incoming_mail: bool,
    },
    Listing(Option<MemoryCharged<Vec<DirEntry>>>),
    DraftWriter(DraftWriter),
    /// A draft that an earlier daemon had submitted. Any other draft of that daemon has no handle here.
    EarlierWriter(SavedWriter),
    DraftReader(SharedDraft),
    Virtual {
        node: NodeId,
        blocks: bool,
        text: Option<FileText>,
    },
    Control(ControlHandle),
    Ending(Box<EndingFile>),
}

impl OpenFile {
    pub fn stored(tree: &mut Tree, node: NodeId, file: File, is_incoming_mail: bool) -> Result<Self> {
        let file = Arc::new(file);
        if let NodeKind::Stored { open, .. } = &mut tree.nodes.get_mut(node)?.kind {
            open.retain(|earlier| earlier.strong_count() > 0);
            open.push(Arc::downgrade(&file));
        }
        tree.nodes.save(node);
        Ok(Self::File { file, node, is_incoming_mail })
    }
}

/// The ledger's record of an open file. Drafts, endings and the control file write their own.
#[derive(Serialize, Deserialize)]
enum SavedHandle {
    File { node: NodeId, access: u32, is_incoming_mail: bool },
    Listing,
    Text { node: NodeId, blocks: bool, text: Option<String> },
}

impl SavedHandle {
    fn of(handle: &OpenFile) -> Option<Self> {
        Some(match *handle {
            OpenFile::File { ref file, node, is_incoming_mail } => {
                let access = (rustix::fs::fcntl_getfl(file).ok()? & OFlags::RWMODE).bits();
                Self::File { node, access, is_incoming_mail }
            }
            OpenFile::Listing(_) => Self::Listing,
            OpenFile::Virtual { node, blocks, ref text } => {
                Self::Text { node, blocks, text: text.as_ref().map(|text| String::from_utf8_lossy(&text.value).into()) }
            }
            _ => return None,
        })
    }

    /// Fails if a stored file is no longer at its path.
    fn restore(self, tree: &mut Tree) -> Result<OpenFile> {
        match self {
            Self::File { node, access, is_incoming_mail } => {
                let Node { path, kind, .. } = tree.nodes.get(node)?;
                let stored = tree.backing.stored_path(path)?;
                let file =
                    tree.backing.directory.open_file(&stored, OFlags::from_bits_retain(access), Mode::empty())?;
                let found = file.metadata()?.ino();
                let is_same = matches!(kind, NodeKind::Stored { identity: (inode, _), .. } if *inode == found);
                if is_same { OpenFile::stored(tree, node, file, is_incoming_mail) } else { Err(Error::Stale) }
            }
            Self::Listing => Ok(OpenFile::Listing(None)),
            Self::Text { node, blocks, text } => {
                let text = text.map(|text| Arc::new(tree.backing.budget.charge_bytes(text.into_bytes())));
                Ok(OpenFile::Virtual { node, blocks, text })
            }
        }
    }
}

pub(super) struct Handles {
    open: HashMap<HandleId, OpenFile>,
    ledger: Arc<Ledger>,
}

impl Handles {
    /// Starts with the open files that an earlier daemon has saved in the ledger.
    pub fn restore(tree: &mut Tree) -> Self {
        let ledger = tree.backing.ledger.clone();
        let saved = ledger.records::<SavedHandle>().into_iter();
        let files = saved.filter_map(|(id, saved)| Some((id, saved.restore(tree).ok()?)));
        let writers = ledger.records().into_iter().map(|(id, writer)| (id, OpenFile::EarlierWriter(writer)));
        let endings = ledger.records().into_iter().map(|(id, ending)| (id, OpenFile::Ending(ending)));
        Self { open: files.chain(writers).chain(endings).map(|(id, file)| (HandleId(id), file)).collect(), ledger }
    }

    pub fn next_id(&self, tree: &mut Tree) -> Result<HandleId> {
        if self.open.len() < MAX_HANDLES { Ok(HandleId(tree.nodes.unique_number())) } else { Err(Limit::Files.into()) }
    }

    pub fn writers(&self) -> impl Iterator<Item = &DraftWriter> {
        self.open.values().filter_map(|file| if let OpenFile::DraftWriter(writer) = file { Some(writer) } else { None })
    }

    pub fn check_draft_limit(&self) -> Result<()> {
        if self.writers().count() < MAX_OPEN_DRAFTS { Ok(()) } else { Err(Limit::Drafts.into()) }
    }

    /// Returns how many more bytes the open drafts may hold.
    pub fn room_for_drafts(&self) -> usize {
        MAX_OPEN_DRAFT_BYTES.saturating_sub(self.writers().map(|writer| writer.draft.lock().text.len()).sum())
    }

    pub fn add(&mut self, id: HandleId, handle: OpenFile) -> OpenResult {
        let is_direct = !matches!(handle, OpenFile::File { .. });
        let wants_flush = matches!(
            handle,
            OpenFile::DraftWriter(_) | OpenFile::Ending(_) | OpenFile::File { is_incoming_mail: true, .. }
        );
        self.open.insert(id, handle);
        self.save(id);
        OpenResult { handle: id, is_direct, wants_flush }
    }

    pub fn save(&self, id: HandleId) {
        if let Some(saved) = self.open.get(&id).and_then(SavedHandle::of) {
            self.ledger.set(id.0, &saved);
        }
    }

    /// Fails if the file was open only in a daemon that has died.
    pub fn get(&self, id: HandleId) -> Result<&OpenFile> {
        self.open.get(&id).ok_or(Error::Stale)
    }

    pub fn get_mut(&mut self, id: HandleId) -> Result<&mut OpenFile> {
        self.open.get_mut(&id).ok_or(Error::Stale)
    }

    pub fn remove(&mut self, id: HandleId) {
        self.open.remove(&id);
        self.ledger.remove(id.0);
    }
}
