//! The numbers by which the kernel knows files.
//!
//! The kernel keeps a size and cached pages for each node, and concurrent users of one node would
//! corrupt each other's. So drafts and virtual files get a new node at each lookup.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Weak;

use parking_lot::Mutex;

use super::draft::{Draft, SharedDraft};
use super::virtual_file::Page;
use super::{Error, NodeId, Result};
use crate::store::{Entry, FileKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Linked,
    Unlinked,
    /// Renamed into a send. More writes would be lost in silence.
    Sent,
}

pub(super) enum Body {
    /// `open` serves `fstat` on a file that has since been moved or unlinked.
    Stored {
        identity: (u64, FileKind),
        open: Vec<Weak<File>>,
        fate: Fate,
    },
    Virtual(Page),
    Draft(Weak<Mutex<Draft>>),
}

impl Body {
    pub fn stored(inode: u64, kind: FileKind) -> Self {
        Self::Stored { identity: (inode, kind), open: Vec::new(), fate: Fate::Linked }
    }

    /// The draft, while it is in memory. After that the node stands for whatever is stored at its path.
    pub fn draft(&self) -> Option<SharedDraft> {
        if let Self::Draft(draft) = self { draft.upgrade() } else { None }
    }
}

pub(super) struct Node {
    pub path: PathBuf,
    pub body: Body,
    lookups: u64,
}

pub(super) struct Nodes {
    by_id: HashMap<NodeId, Node>,
    /// The nodes that lookups share. What is in a directory sorts right after it.
    by_path: BTreeMap<PathBuf, NodeId>,
    last: u64,
}

impl Nodes {
    pub fn new() -> Self {
        let root = Node { path: PathBuf::new(), body: Body::stored(0, FileKind::Directory), lookups: 1 };
        // A draft is known among a writer's descriptors by its number alone, since a sandbox may
        // show it under another mount. So start where no other filesystem is likely to be.
        let last = ((1 << 20) | (RandomState::new().hash_one(0) % (1 << 20))) << 32;
        Self { by_id: HashMap::from([(NodeId::ROOT, root)]), by_path: BTreeMap::new(), last }
    }

    /// A number that no node or other inode here has.
    pub fn unique_number(&mut self) -> u64 {
        self.last += 1;
        self.last
    }

    pub fn get(&self, id: NodeId) -> Result<&Node> {
        self.by_id.get(&id).ok_or(Error::Stale)
    }

    pub fn get_mut(&mut self, id: NodeId) -> Result<&mut Node> {
        self.by_id.get_mut(&id).ok_or(Error::Stale)
    }

    pub fn add_fresh(&mut self, path: PathBuf, body: Body) -> NodeId {
        let id = NodeId(self.unique_number());
        self.by_id.insert(id, Node { path, body, lookups: 1 });
        id
    }

    /// The node of a stored file. A stamp replaces the file, and so gives it a new node.
    pub fn add_stored(&mut self, path: PathBuf, inode: u64, kind: FileKind) -> NodeId {
        if Entry::of(&path).is_send() && kind != FileKind::Directory {
            return self.add_fresh(path, Body::stored(inode, kind));
        }
        if let Some(&id) = self.by_path.get(&path)
            && let Some(node) = self.by_id.get_mut(&id)
            && matches!(node.body, Body::Stored { identity, .. } if identity == (inode, kind))
        {
            node.lookups += 1;
            return id;
        }
        let id = self.add_fresh(path.clone(), Body::stored(inode, kind));
        self.by_path.insert(path, id);
        id
    }

    pub fn forget(&mut self, id: NodeId, lookups: u64) {
        let Some(node) = self.by_id.get_mut(&id).filter(|_| id != NodeId::ROOT) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 {
            if self.by_path.get(&node.path) == Some(&id) {
                self.by_path.remove(&node.path);
            }
            self.by_id.remove(&id);
        }
    }

    pub fn detach(&mut self, path: &Path, new_fate: Fate) {
        if let Some(Node { body: Body::Stored { fate, .. }, .. }) =
            self.by_path.remove(path).and_then(|id| self.by_id.get_mut(&id))
        {
            *fate = new_fate;
        }
    }

    pub fn rename(&mut self, from: &Path, to: &Path) {
        self.detach(to, Fate::Unlinked);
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
