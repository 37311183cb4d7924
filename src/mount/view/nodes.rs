//! The table of node ids, by which the kernel refers to files.
//!
//! The kernel caches a size and pages for each node, so two processes that shared a node could see each other's data.
//! Drafts and virtual files therefore get a new node at each lookup.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Weak;

use parking_lot::Mutex;

use super::draft::{DraftBuffer, SharedDraft};
use super::virtual_file::VirtualNode;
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

pub(super) struct Nodes {
    by_id: HashMap<NodeId, Node>,
    /// The ids of the nodes that lookups reuse, sorted by path so that a directory's contents form one range.
    by_path: BTreeMap<PathBuf, NodeId>,
    last_number: u64,
}

impl Nodes {
    pub fn new() -> Self {
        let root = Node { path: PathBuf::new(), kind: NodeKind::stored(0, FileKind::Directory), lookups: 1 };
        // Start inode numbers in a high, random range that other filesystems are unlikely to use. We find a draft among
        // a writer's descriptors by its inode number alone, since a sandbox may show it under another mount.
        let last_number = ((1 << 20) | (RandomState::new().hash_one(0) % (1 << 20))) << 32;
        Self { by_id: HashMap::from([(NodeId::ROOT, root)]), by_path: BTreeMap::new(), last_number }
    }

    /// Returns a number that no node or in-memory inode of this mount has.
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
        if Entry::of(&path).is_send() && kind != FileKind::Directory {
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
        }
    }

    /// Records that the file at `path` was unlinked or sent, so that later lookups do not reuse its node.
    pub fn detach(&mut self, path: &Path, new_state: LinkState) {
        let node = self.by_path.remove(path).and_then(|id| self.by_id.get_mut(&id));
        if let Some(Node { kind: NodeKind::Stored { link_state, .. }, .. }) = node {
            *link_state = new_state;
        }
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
            }
        }
    }
}
