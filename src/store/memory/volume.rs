//! One in-memory filesystem for crash tests. It tracks which changes are synced, and so would survive a power cut.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::sync::Arc;

use rustix::io::Errno;

use crate::store::disk::FileKind;

pub type InodeId = usize;
pub type Entries = BTreeMap<OsString, InodeId>;

#[derive(Clone)]
pub enum Inode {
    File { bytes: Arc<[u8]>, durable: Arc<[u8]>, is_poisoned: bool },
    Dir { entries: Entries, durable: Entries },
}

impl Inode {
    pub fn dir() -> Self {
        Self::Dir { entries: Entries::new(), durable: Entries::new() }
    }
}

/// One atomic change to directory entries, such as a rename, which a power cut keeps or loses as a whole.
#[derive(Clone)]
pub struct DirChange {
    /// The changed entries: the directory, the name, and the name's new inode, or `None` if the name was removed.
    edits: Vec<(InodeId, OsString, Option<InodeId>)>,
    removed_dir: Option<InodeId>,
}

impl DirChange {
    fn touches(&self, dir: InodeId) -> bool {
        self.edits.iter().any(|edit| edit.0 == dir)
    }

    fn depends_on(&self, earlier: &Self) -> bool {
        let same_name = self.edits.iter().any(|a| earlier.edits.iter().any(|b| (a.0, &a.1) == (b.0, &b.1)));
        same_name || self.removed_dir.is_some_and(|dir| earlier.touches(dir))
    }
}

#[derive(Clone, Default)]
pub struct Volume {
    pub inodes: Vec<Inode>,
    pub unsynced: Vec<DirChange>,
    pub touches: BTreeMap<InodeId, u64>,
    pub is_missing: bool,
    pub is_locked_by_another: bool,
    pub power_cuts: usize,
}

impl Volume {
    pub fn entries(&self, dir: InodeId) -> io::Result<&Entries> {
        match &self.inodes[dir] {
            Inode::Dir { entries, .. } => Ok(entries),
            Inode::File { .. } => Err(Errno::NOTDIR.into()),
        }
    }

    pub fn find(&self, path: &Path) -> io::Result<InodeId> {
        path.iter().try_fold(0, |dir, name| Ok(*self.entries(dir)?.get(name).ok_or(Errno::NOENT)?))
    }

    pub fn resolve_entry(&self, path: &Path) -> io::Result<(InodeId, OsString, Option<InodeId>)> {
        let dir = self.find(path.parent().unwrap())?;
        let name = path.file_name().unwrap();
        Ok((dir, name.to_owned(), self.entries(dir)?.get(name).copied()))
    }

    pub fn kind(&self, inode: InodeId) -> FileKind {
        if self.entries(inode).is_ok() { FileKind::Directory } else { FileKind::File }
    }

    fn apply(&mut self, change: &DirChange, durably: bool) {
        for (dir, name, target) in &change.edits {
            let Inode::Dir { entries, durable, .. } = &mut self.inodes[*dir] else { unreachable!() };
            let entries = if durably { durable } else { entries };
            match target {
                Some(inode) => entries.insert(name.clone(), *inode),
                None => entries.remove(name),
            };
        }
    }

    pub fn change(&mut self, edits: Vec<(InodeId, OsString, Option<InodeId>)>, removed_dir: Option<InodeId>) {
        let change = DirChange { edits, removed_dir };
        self.apply(&change, false);
        self.unsynced.push(change);
    }

    pub fn create(&mut self, dir: InodeId, name: OsString, inode: Inode) -> InodeId {
        self.inodes.push(inode);
        self.change(vec![(dir, name, Some(self.inodes.len() - 1))], None);
        self.inodes.len() - 1
    }

    /// Makes durable the unsynced directory changes marked in `chosen`, and the earlier changes that they depend on.
    pub fn persist(&mut self, mut chosen: Vec<bool>) {
        let changes = std::mem::take(&mut self.unsynced);
        for later in (0..changes.len()).rev() {
            for earlier in 0..later {
                chosen[earlier] |= chosen[later] && changes[later].depends_on(&changes[earlier]);
            }
        }
        for (change, is_chosen) in changes.into_iter().zip(chosen) {
            if is_chosen { self.apply(&change, true) } else { self.unsynced.push(change) }
        }
    }

    pub fn sync(&mut self, id: InodeId) {
        match &mut self.inodes[id] {
            Inode::File { is_poisoned: true, .. } => {}
            Inode::File { bytes, durable, .. } => *durable = bytes.clone(),
            Inode::Dir { .. } => self.persist(self.unsynced.iter().map(|change| change.touches(id)).collect()),
        }
    }
}
