//! Disks in memory that can fail any call and lose any change that was not synced.
//!
//! They promise only what `Disk` does. Each worktree is a filesystem of its own, unsynced changes
//! to a directory reach the disk in any order unless they touch the same name, a new directory is
//! lost with all that is in it until its parent is synced, and a failed sync loses a file's bytes for good.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use rustix::io::Errno;

use super::disk::{Attachment, Disk, Entry, FileKind, FinishSync, IfMissing, Overwrite, Stat};

type InodeId = usize;
type Entries = BTreeMap<OsString, InodeId>;

#[derive(Clone)]
enum Inode {
    File { bytes: Arc<[u8]>, durable: Arc<[u8]>, is_poisoned: bool, modified: SystemTime },
    Dir { entries: Entries, durable: Entries, modified: SystemTime },
}

impl Inode {
    fn dir() -> Self {
        Self::Dir { entries: Entries::new(), durable: Entries::new(), modified: SystemTime::UNIX_EPOCH }
    }
}

/// One atomic change to directories.
#[derive(Clone)]
struct Change {
    /// Each is a directory, a name, and what the name now stands for.
    edits: Vec<(InodeId, OsString, Option<InodeId>)>,
    removed_dir: Option<InodeId>,
}

impl Change {
    fn touches(&self, dir: InodeId) -> bool {
        self.edits.iter().any(|edit| edit.0 == dir)
    }

    fn needs(&self, earlier: &Self) -> bool {
        let same_name = self.edits.iter().any(|a| earlier.edits.iter().any(|b| (a.0, &a.1) == (b.0, &b.1)));
        same_name || self.removed_dir.is_some_and(|dir| earlier.touches(dir))
    }
}

#[derive(Clone)]
struct Volume {
    inodes: Vec<Inode>,
    unsynced: Vec<Change>,
    is_missing: bool,
}

impl Volume {
    fn entries(&self, dir: InodeId) -> io::Result<&Entries> {
        match &self.inodes[dir] {
            Inode::Dir { entries, .. } => Ok(entries),
            Inode::File { .. } => Err(Errno::NOTDIR.into()),
        }
    }

    fn find(&self, path: &Path) -> io::Result<InodeId> {
        path.iter().try_fold(0, |dir, name| Ok(*self.entries(dir)?.get(name).ok_or(Errno::NOENT)?))
    }

    fn slot(&self, path: &Path) -> io::Result<(InodeId, OsString, Option<InodeId>)> {
        let (dir, name) = (self.find(path.parent().unwrap())?, path.file_name().unwrap());
        Ok((dir, name.to_owned(), self.entries(dir)?.get(name).copied()))
    }

    fn kind(&self, inode: InodeId) -> FileKind {
        if self.entries(inode).is_ok() { FileKind::Directory } else { FileKind::File }
    }

    fn apply(&mut self, change: &Change, durably: bool) {
        for (dir, name, target) in &change.edits {
            let Inode::Dir { entries, durable, .. } = &mut self.inodes[*dir] else { unreachable!() };
            let entries = if durably { durable } else { entries };
            match target {
                Some(inode) => entries.insert(name.clone(), *inode),
                None => entries.remove(name),
            };
        }
    }

    fn change(&mut self, edits: Vec<(InodeId, OsString, Option<InodeId>)>, removed_dir: Option<InodeId>) {
        let change = Change { edits, removed_dir };
        self.apply(&change, false);
        self.unsynced.push(change);
    }

    fn create(&mut self, dir: InodeId, name: OsString, inode: Inode) -> InodeId {
        self.inodes.push(inode);
        self.change(vec![(dir, name, Some(self.inodes.len() - 1))], None);
        self.inodes.len() - 1
    }

    /// Makes durable the chosen changes, and those that they need.
    fn persist(&mut self, mut chosen: Vec<bool>) {
        let changes = std::mem::take(&mut self.unsynced);
        for later in (0..changes.len()).rev() {
            for earlier in 0..later {
                chosen[earlier] |= chosen[later] && changes[later].needs(&changes[earlier]);
            }
        }
        for (change, is_chosen) in changes.into_iter().zip(chosen) {
            if is_chosen { self.apply(&change, true) } else { self.unsynced.push(change) }
        }
    }

    fn sync(&mut self, id: InodeId) {
        match &mut self.inodes[id] {
            Inode::File { is_poisoned: true, .. } => {}
            Inode::File { bytes, durable, .. } => *durable = bytes.clone(),
            Inode::Dir { .. } => self.persist(self.unsynced.iter().map(|change| change.touches(id)).collect()),
        }
    }
}

/// What to do to the calls that come.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// The process dies just before this change, counted from 0.
    pub die_at: Option<usize>,
    /// This call, of any kind, fails.
    pub fail_at: Option<(usize, Errno)>,
    /// This sync does nothing.
    pub skip_sync: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct Counts {
    pub calls: usize,
    pub changes: usize,
    /// How many directory entries have been read.
    pub listed: usize,
    pub syncs: Vec<PathBuf>,
}

#[derive(Clone, Default)]
struct State {
    volumes: BTreeMap<PathBuf, Volume>,
    faults: Faults,
    counts: Counts,
    is_dead: bool,
}

#[derive(Clone, Default)]
pub struct Machine(Arc<Mutex<State>>);

impl Machine {
    pub fn disk(&self, worktree: &Path) -> Arc<dyn Disk> {
        let empty = || Volume { inodes: vec![Inode::dir()], unsynced: Vec::new(), is_missing: false };
        self.0.lock().volumes.entry(worktree.to_owned()).or_insert_with(empty);
        Arc::new(MemoryDisk { machine: self.clone(), worktree: worktree.to_owned() })
    }

    /// Also starts counting again.
    pub fn inject(&self, faults: Faults) {
        let mut state = self.0.lock();
        (state.faults, state.counts, state.is_dead) = (faults, Counts::default(), false);
    }

    pub fn counts(&self) -> Counts {
        self.0.lock().counts.clone()
    }

    pub fn is_dead(&self) -> bool {
        self.0.lock().is_dead
    }

    pub fn set_missing(&self, worktree: &Path, is_missing: bool) {
        self.0.lock().volumes.get_mut(worktree).unwrap().is_missing = is_missing;
    }

    pub fn sync_everything(&self) {
        for volume in self.0.lock().volumes.values_mut() {
            (0..volume.inodes.len()).for_each(|inode| volume.sync(inode));
        }
    }

    /// A copy as a new process would find it after `kill -9`: what was unsynced is there, and still unsynced.
    pub fn after_kill(&self) -> Self {
        Self(Arc::new(Mutex::new(State { volumes: self.0.lock().volumes.clone(), ..State::default() })))
    }

    pub fn unsynced_changes(&self) -> usize {
        self.0.lock().volumes.values().map(|volume| volume.unsynced.len()).sum()
    }

    /// A copy after a power cut. `survives` picks among the unsynced changes, and `torn` says how
    /// much survives of a file's unsynced bytes.
    pub fn after_power_cut(
        &self,
        mut survives: impl FnMut(usize) -> bool,
        mut torn: impl FnMut(usize) -> usize,
    ) -> Self {
        let copy = self.after_kill();
        let mut numbers = 0..;
        for volume in copy.0.lock().volumes.values_mut() {
            volume.persist(numbers.by_ref().take(volume.unsynced.len()).map(&mut survives).collect());
            volume.unsynced.clear();
            for inode in &mut volume.inodes {
                match inode {
                    Inode::Dir { entries, durable, .. } => *entries = durable.clone(),
                    Inode::File { bytes, durable, is_poisoned, .. } => {
                        if durable.is_empty() && !*is_poisoned {
                            *durable = bytes[..torn(bytes.len())].into();
                        }
                        (*bytes, *is_poisoned) = (durable.clone(), false);
                    }
                }
            }
        }
        copy
    }

    /// Every file of a worktree, without counting as a call.
    pub fn files(&self, worktree: &Path) -> Vec<(PathBuf, Arc<[u8]>)> {
        let state = self.0.lock();
        let volume = &state.volumes[worktree];
        let (mut files, mut todo) = (Vec::new(), vec![(PathBuf::new(), 0)]);
        while let Some((path, inode)) = todo.pop() {
            match &volume.inodes[inode] {
                Inode::File { bytes, .. } => files.push((path, bytes.clone())),
                Inode::Dir { entries, .. } => {
                    todo.extend(entries.iter().map(|(name, &inode)| (path.join(name), inode)))
                }
            }
        }
        files.sort();
        files
    }
}

struct MemoryDisk {
    machine: Machine,
    worktree: PathBuf,
}

impl MemoryDisk {
    fn call<T>(&self, is_change: bool, act: impl FnOnce(&mut Volume) -> io::Result<T>) -> io::Result<T> {
        let state = &mut *self.machine.0.lock();
        state.is_dead |= is_change && state.faults.die_at == Some(state.counts.changes);
        state.counts.changes += usize::from(is_change);
        state.counts.calls += 1;
        let volume = state.volumes.get_mut(&self.worktree).unwrap();
        match state.faults.fail_at {
            _ if state.is_dead => Err(Errno::IO.into()),
            _ if volume.is_missing => Err(Errno::NOENT.into()),
            Some((call, errno)) if call + 1 == state.counts.calls => Err(errno.into()),
            _ => act(volume),
        }
    }
}

impl Disk for MemoryDisk {
    fn attach(&self, _: IfMissing) -> io::Result<Attachment> {
        self.call(false, |_| Ok(Attachment::Same))
    }

    fn lock(&self) -> io::Result<()> {
        self.call(false, |_| Ok(()))
    }

    fn unlock(&self) {}

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        self.call(false, |volume| {
            let (kind, len, modified) = match &volume.inodes[volume.find(path)?] {
                Inode::File { bytes, modified, .. } => (FileKind::File, bytes.len() as u64, *modified),
                Inode::Dir { modified, .. } => (FileKind::Directory, 0, *modified),
            };
            Ok(Stat { kind, len, modified, device: 0 })
        })
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<Entry>> {
        let entries: Vec<Entry> = self.call(false, |volume| {
            let entries = volume.entries(volume.find(dir)?)?.iter().rev();
            Ok(entries
                .map(|(name, &inode)| Entry { name: name.clone(), kind: volume.kind(inode), inode: inode as u64 })
                .collect())
        })?;
        self.machine.0.lock().counts.listed += entries.len();
        Ok(entries)
    }

    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        self.call(false, |volume| match &volume.inodes[volume.find(path)?] {
            Inode::File { bytes, .. } => Ok(bytes[..bytes.len().min(limit)].to_vec()),
            Inode::Dir { .. } => Err(Errno::PERM.into()),
        })
    }

    fn has_writer(&self, _: &Path) -> bool {
        false
    }

    fn write(&self, path: &Path, new: &[u8]) -> io::Result<()> {
        self.call(true, |volume| {
            let (dir, name, existing) = volume.slot(path)?;
            let empty = Inode::File {
                bytes: Arc::default(),
                durable: Arc::default(),
                is_poisoned: false,
                modified: SystemTime::UNIX_EPOCH,
            };
            let inode = existing.unwrap_or_else(|| volume.create(dir, name, empty));
            let Inode::File { bytes, .. } = &mut volume.inodes[inode] else { return Err(Errno::ISDIR.into()) };
            *bytes = new.into();
            Ok(())
        })
    }

    fn set_modified(&self, path: &Path, time: SystemTime) -> io::Result<()> {
        self.call(false, |volume| {
            let inode = volume.find(path)?;
            let (Inode::File { modified, .. } | Inode::Dir { modified, .. }) = &mut volume.inodes[inode];
            *modified = time;
            Ok(())
        })
    }

    fn rename(&self, from: &Path, to: &Path, overwrite: Overwrite) -> io::Result<()> {
        self.call(true, |volume| {
            let ((from_dir, from_name, moved), (to_dir, to_name, replaced)) = (volume.slot(from)?, volume.slot(to)?);
            match (moved, replaced) {
                (None, _) => return Err(Errno::NOENT.into()),
                (_, Some(_)) if overwrite == Overwrite::No => return Err(Errno::EXIST.into()),
                (_, Some(dir)) if volume.entries(dir).is_ok_and(|entries| !entries.is_empty()) => {
                    return Err(Errno::NOTEMPTY.into());
                }
                _ => volume.change(vec![(from_dir, from_name, None), (to_dir, to_name, moved)], replaced),
            }
            Ok(())
        })
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.call(true, |volume| {
            let (dir, name, inode) = volume.slot(path)?;
            inode.ok_or(Errno::NOENT)?;
            volume.change(vec![(dir, name, None)], None);
            Ok(())
        })
    }

    fn make_dir(&self, path: &Path) -> io::Result<()> {
        self.call(true, |volume| {
            let (dir, name, None) = volume.slot(path)? else { return Err(Errno::EXIST.into()) };
            volume.create(dir, name, Inode::dir());
            Ok(())
        })
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.call(true, |volume| {
            let (dir, name, inode) = volume.slot(path)?;
            if !volume.entries(inode.ok_or(Errno::NOENT)?)?.is_empty() {
                return Err(Errno::NOTEMPTY.into());
            }
            volume.change(vec![(dir, name, None)], inode);
            Ok(())
        })
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        let is_skipped = {
            let state = &mut *self.machine.0.lock();
            state.counts.syncs.push(self.worktree.join(path));
            state.faults.skip_sync == Some(state.counts.syncs.len() - 1)
        };
        let synced = self.call(true, |volume| volume.find(path).map(|inode| (!is_skipped).then(|| volume.sync(inode))));
        let state = &mut *self.machine.0.lock();
        let volume = state.volumes.get_mut(&self.worktree).unwrap();
        // Linux marks the pages clean after a failed writeback, so a second sync would succeed and do nothing.
        if synced.is_err()
            && !state.is_dead
            && let Ok(inode) = volume.find(path)
            && let Inode::File { is_poisoned, .. } = &mut volume.inodes[inode]
        {
            *is_poisoned = true;
        }
        synced.map(drop)
    }

    fn start_sync(&self, path: &Path) -> FinishSync {
        let result = self.sync(path);
        Box::new(|| result)
    }
}
