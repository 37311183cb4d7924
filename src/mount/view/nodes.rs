//! The table of node ids, by which the kernel refers to files.
//!
//! The kernel caches a size and pages for each node, so two processes that shared a node could see each other's data.
//! Drafts and virtual files therefore get a new node at each lookup.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::draft::{DraftBuffer, SharedDraft};
use super::ledger::Ledger;
use super::virtual_file::{SavedVirtualNode, VirtualName, VirtualNode};
use super::{Error, NodeId, Result};
use crate::store::{Entry, FileKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LinkState {
    Linked,
    Unlinked,
    /// The file was sent by a rename, so further writes would be silently lost.
    Sent,
}

pub(super) enum NodeKind {
    /// A file in the store. `open` has its open handles, which serve `fstat` after it has been moved or unlinked.
    Stored {
        identity: (u64, FileKind),
        open: Vec<Weak<File>>,
        link_state: LinkState,
    },
    Virtual(VirtualNode),
    Draft(Weak<Mutex<DraftBuffer>>),
}

impl NodeKind {
    pub fn stored(inode: u64, kind: FileKind) -> Self {
        Self::Stored { identity: (inode, kind), open: Vec::new(), link_state: LinkState::Linked }
    }

    /// Returns this node's draft if it is still in memory. Otherwise the node refers to the file stored at its path.
    pub fn draft(&self) -> Option<SharedDraft> {
        if let Self::Draft(draft) = self { draft.upgrade() } else { None }
    }
}

pub(super) struct Node {
    pub path: PathBuf,
    pub kind: NodeKind,
    lookups: u64,
}

/// The ledger's record of a node.
#[derive(Serialize, Deserialize)]
enum SavedNode {
    Stored { path: OsString, inode: u64, is_dir: bool },
    Virtual { path: OsString, state: SavedVirtualNode },
}

impl SavedNode {
    fn restore(self) -> Option<(PathBuf, NodeKind)> {
        Some(match self {
            Self::Stored { path, inode, is_dir } => {
                (path.into(), NodeKind::stored(inode, if is_dir { FileKind::Directory } else { FileKind::File }))
            }
            Self::Virtual { path, state } => {
                let file = VirtualNode::restore(path.as_ref(), state)?;
                (path.into(), NodeKind::Virtual(file))
            }
        })
    }
}

pub(super) struct Nodes {
    by_id: HashMap<NodeId, Node>,
    /// The ids of the nodes that lookups reuse, sorted by path so that a directory's contents form one range.
    by_path: BTreeMap<PathBuf, NodeId>,
    last_number: u64,
    ledger: Arc<Ledger>,
}

impl Nodes {
    /// Starts with the root, and the nodes that an earlier daemon has saved in `ledger`.
    pub fn new(ledger: Arc<Ledger>) -> Self {
        let root = Node { path: PathBuf::new(), kind: NodeKind::stored(0, FileKind::Directory), lookups: 1 };
        // Start at a high, random number. Other filesystems are unlikely to have such inodes, and we find a draft among
        // a writer's descriptors by its inode alone. Nor will an earlier daemon's handle stand for one of ours.
        let last_number = (1 << 52) | (RandomState::new().hash_one(0) % (1 << 51));
        let saved = ledger.records::<SavedNode>();
        let mut nodes =
            Self { by_id: HashMap::from([(NodeId::ROOT, root)]), by_path: BTreeMap::new(), last_number, ledger };
        for (id, (path, kind)) in saved.into_iter().filter_map(|(id, saved)| Some((NodeId(id), saved.restore()?))) {
            if matches!(kind, NodeKind::Stored { identity: (_, kind), .. } if is_reused(&path, kind)) {
                nodes.by_path.insert(path.clone(), id);
            }
            nodes.by_id.insert(id, Node { path, kind, lookups: 1 });
        }
        nodes
    }

    /// Writes a node to the ledger. That is for the nodes that the kernel cannot simply look up again: directories,
    /// which a process may be in, and files that are open or are being opened.
    pub fn save(&self, id: NodeId) {
        let Some(Node { path, kind, .. }) = self.by_id.get(&id) else { return };
        let path = path.clone().into_os_string();
        match kind {
            &NodeKind::Stored { identity: (inode, kind), link_state: LinkState::Linked, .. } => {
                self.ledger.set(id.0, &SavedNode::Stored { path, inode, is_dir: kind == FileKind::Directory });
            }
            // Commands open the control file afresh if the daemon has changed.
            NodeKind::Virtual(file) if !matches!(file.name, VirtualName::Control) => {
                self.ledger.set(id.0, &SavedNode::Virtual { path, state: file.saved.clone() });
            }
            _ => self.ledger.remove(id.0),
        }
    }

    /// Returns a number that no node, handle or in-memory inode of this mount has.
    pub fn unique_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub fn get(&self, id: NodeId) -> Result<&Node> {
        self.by_id.get(&id).ok_or(Error::Stale)
    }

    pub fn get_mut(&mut self, id: NodeId) -> Result<&mut Node> {
        self.by_id.get_mut(&id).ok_or(Error::Stale)
    }

    pub fn add_new(&mut self, path: PathBuf, kind: NodeKind) -> NodeId {
        let id = NodeId(self.unique_number());
        self.by_id.insert(id, Node { path, kind, lookups: 1 });
        id
    }

    /// Returns the node id for a stored file. The id is reused only while the same inode is at `path`.
    pub fn add_stored(&mut self, path: PathBuf, inode: u64, kind: FileKind) -> NodeId {
        if !is_reused(&path, kind) {
            return self.add_new(path, NodeKind::stored(inode, kind));
        }
        if let Some(&id) = self.by_path.get(&path)
            && let Some(node) = self.by_id.get_mut(&id)
            && matches!(node.kind, NodeKind::Stored { identity, .. } if identity == (inode, kind))
        {
            node.lookups += 1;
            return id;
        }
        let id = self.add_new(path.clone(), NodeKind::stored(inode, kind));
        self.by_path.insert(path, id);
        if kind == FileKind::Directory {
            self.save(id);
        }
        id
    }

    pub fn forget(&mut self, id: NodeId, lookups: u64) {
        let Some(node) = self.by_id.get_mut(&id) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 && id != NodeId::ROOT {
            if self.by_path.get(&node.path) == Some(&id) {
                self.by_path.remove(&node.path);
            }
            self.by_id.remove(&id);
            self.ledger.remove(id.0);
        }
    }

    /// Records that the file at `path` was unlinked or sent, so that later lookups do not reuse its node.
    pub fn detach(&mut self, path: &Path, new_state: LinkState) {
        let Some(id) = self.by_path.remove(path) else { return };
        if let Some(Node { kind: NodeKind::Stored { link_state, .. }, .. }) = self.by_id.get_mut(&id) {
            *link_state = new_state;
        }
        self.ledger.remove(id.0);
    }

    pub fn rename(&mut self, from: &Path, to: &Path) {
        self.detach(to, LinkState::Unlinked);
        let inside =
            self.by_path.range(from.to_owned()..).map_while(|(path, &id)| Some((path.strip_prefix(from).ok()?, id)));
        let moved: Vec<(PathBuf, NodeId)> = inside.map(|(rest, id)| (to.iter().chain(rest).collect(), id)).collect();
        for (path, id) in moved {
            if let Some(node) = self.by_id.get_mut(&id) {
                self.by_path.remove(&std::mem::replace(&mut node.path, path.clone()));
                self.by_path.insert(path, id);
                if self.ledger.has(id.0) {
                    self.save(id);
                }
            }
        }
    }
}

/// Whether lookups of a stored file share one node. A file in the outbox does not, since it may become a draft.
fn is_reused(path: &Path, kind: FileKind) -> bool {
    kind == FileKind::Directory || !Entry::of(path).is_send()
}
