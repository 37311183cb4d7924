//! In-memory disks for crash tests, which can fail any call and lose any change that was not synced.
//!
//! They promise only what `Disk` does. Each worktree is a filesystem of its own, unsynced changes
//! to a directory reach the disk in any order unless they touch the same name, a new directory is
//! lost with all that is in it until its parent is synced, and a failed sync loses a file's bytes for good.

mod volume;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rustix::io::Errno;

use self::volume::{Inode, Volume};
use super::disk::{Attach, Attachment, DirEntry, Disk, FileKind, Overwrite, Stat};
use crate::sys::files::{FinishSync, Writers};

/// The faults that a test injects into later calls on the in-memory disks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// Simulates the death of the process just before the disk change with this index, counted from 0.
    pub die_at: Option<usize>,
    /// Makes the disk call with this index, counted from 0, fail with this errno.
    pub fail_at: Option<(usize, Errno)>,
    /// Makes the sync with this index, counted from 0, succeed without making anything durable.
    pub skip_sync: Option<usize>,
    /// Simulates a full disk: empty files can be created, but writing any bytes fails with ENOSPC.
    pub is_full: bool,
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
struct MachineState {
    volumes: BTreeMap<PathBuf, Volume>,
    faults: Faults,
    counts: Counts,
    is_dead: bool,
    observer: Option<Arc<dyn Fn() + Send + Sync>>,
}

#[derive(Clone, Default)]
pub struct Machine(Arc<Mutex<MachineState>>);

impl Machine {
    pub fn disk(&self, worktree: &Path) -> Arc<dyn Disk> {
        let empty = || Volume { inodes: vec![Inode::dir()], ..Volume::default() };
        self.0.lock().volumes.entry(worktree.to_owned()).or_insert_with(empty);
        Arc::new(MemoryDisk { machine: self.clone(), worktree: worktree.to_owned() })
    }

    /// Sets the faults for later disk calls, resets the call counters, and revives a simulated dead process.
    pub fn inject(&self, faults: Faults) {
        let mut state = self.0.lock();
        state.faults = faults;
        state.counts = Counts::default();
        state.is_dead = false;
    }

    /// Calls `observer` before each later change to a disk. This simulates another thread that reads between steps.
    pub fn observe(&self, observer: impl Fn() + Send + Sync + 'static) {
        self.0.lock().observer = Some(Arc::new(observer));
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

    pub fn set_locked_by_another(&self, worktree: &Path, is_locked: bool) {
        self.0.lock().volumes.get_mut(worktree).unwrap().is_locked_by_another = is_locked;
    }

    pub fn sync_everything(&self) {
        for volume in self.0.lock().volumes.values_mut() {
            (0..volume.inodes.len()).for_each(|inode| volume.sync(inode));
        }
    }

    /// Returns a copy of the disks as `kill -9` would leave them: unsynced changes are visible, but not yet durable.
    pub fn after_kill(&self) -> Self {
        Self(Arc::new(Mutex::new(MachineState { volumes: self.0.lock().volumes.clone(), ..MachineState::default() })))
    }

    pub fn unsynced_changes(&self) -> usize {
        self.0.lock().volumes.values().map(|volume| volume.unsynced.len()).sum()
    }

    /// Returns a copy of the disks as a power cut would leave them. `survives` picks the unsynced directory changes to
    /// keep, and `torn` says how many of a new file's unsynced bytes to keep.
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
            volume.power_cuts += 1;
            for inode in &mut volume.inodes {
                match inode {
                    Inode::Dir { entries, durable, .. } => *entries = durable.clone(),
                    Inode::File { bytes, durable, is_poisoned, .. } => {
                        if durable.is_empty() && !*is_poisoned {
                            *durable = bytes[..torn(bytes.len())].into();
                        }
                        *bytes = durable.clone();
                        *is_poisoned = false;
                    }
                }
            }
        }
        copy
    }

    /// Returns the path and contents of every file in a worktree's store, without counting as a disk call.
    pub fn files(&self, worktree: &Path) -> Vec<(PathBuf, Arc<[u8]>)> {
        let state = self.0.lock();
        let volume = &state.volumes[worktree];
        let mut files = Vec::new();
        let mut todo = vec![(PathBuf::new(), 0)];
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
        if is_change {
            let observer = self.machine.0.lock().observer.clone();
            observer.inspect(|observer| observer());
        }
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
    fn attach(&self, _: Attach) -> io::Result<Attachment> {
        self.call(false, |_| Ok(Attachment::Same))
    }

    fn try_lock(&self) -> io::Result<bool> {
        self.call(false, |volume| Ok(!volume.is_locked_by_another))
    }

    fn boot_id(&self) -> io::Result<String> {
        self.call(false, |volume| Ok(volume.power_cuts.to_string()))
    }

    fn unlock(&self) {}

    fn stat(&self, path: &Path) -> io::Result<Stat> {
        self.call(false, |volume| {
            let inode = volume.find(path)?;
            // Fake an mtime near 1970. The inode number goes in the nanoseconds, so a replaced file's mtime differs.
            let age = Duration::new(volume.touches.get(&inode).copied().unwrap_or(0), inode as u32);
            let (kind, len) = match &volume.inodes[inode] {
                Inode::File { bytes, .. } => (FileKind::File, bytes.len() as u64),
                Inode::Dir { .. } => (FileKind::Directory, 0),
            };
            Ok(Stat { kind, len, modified: SystemTime::UNIX_EPOCH + age, device: 0 })
        })
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<DirEntry>> {
        let entries: Vec<DirEntry> = self.call(false, |volume| {
            let entries = volume.entries(volume.find(dir)?)?.iter().rev();
            Ok(entries
                .map(|(name, &inode)| DirEntry { name: name.clone(), kind: volume.kind(inode), inode: inode as u64 })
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

    fn writers(&self, _: &Path) -> Writers {
        Writers::Absent
    }

    fn write(&self, path: &Path, new: &[u8]) -> io::Result<()> {
        if self.machine.0.lock().faults.is_full && !new.is_empty() {
            return Err(Errno::NOSPC.into());
        }
        self.call(true, |volume| {
            let (dir, name, existing) = volume.resolve_entry(path)?;
            let empty = Inode::File { bytes: Arc::default(), durable: Arc::default(), is_poisoned: false };
            let inode = existing.unwrap_or_else(|| volume.create(dir, name, empty));
            let Inode::File { bytes, .. } = &mut volume.inodes[inode] else { return Err(Errno::ISDIR.into()) };
            *bytes = new.into();
            Ok(())
        })
    }

    fn create(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let is_taken = self.machine.0.lock().volumes[&self.worktree].find(path).is_ok();
        if is_taken { Err(Errno::EXIST.into()) } else { self.write(path, bytes) }
    }

    fn rename(&self, from: &Path, to: &Path, overwrite: Overwrite) -> io::Result<()> {
        self.call(true, |volume| {
            let (from_dir, from_name, moved) = volume.resolve_entry(from)?;
            let (to_dir, to_name, replaced) = volume.resolve_entry(to)?;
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

    fn link(&self, file: &Path, second_name: &Path) -> io::Result<()> {
        self.call(true, |volume| {
            let inode = volume.find(file)?;
            let (dir, name, None) = volume.resolve_entry(second_name)? else {
                return Err(Errno::EXIST.into());
            };
            volume.change(vec![(dir, name, Some(inode))], None);
            Ok(())
        })
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.call(true, |volume| {
            let (dir, name, inode) = volume.resolve_entry(path)?;
            inode.ok_or(Errno::NOENT)?;
            volume.change(vec![(dir, name, None)], None);
            Ok(())
        })
    }

    fn make_dir(&self, path: &Path) -> io::Result<()> {
        self.call(true, |volume| {
            let (dir, name, None) = volume.resolve_entry(path)? else { return Err(Errno::EXIST.into()) };
            volume.create(dir, name, Inode::dir());
            Ok(())
        })
    }

    fn remove_dir(&self, path: &Path) -> io::Result<()> {
        self.call(true, |volume| {
            let (dir, name, inode) = volume.resolve_entry(path)?;
            if !volume.entries(inode.ok_or(Errno::NOENT)?)?.is_empty() {
                return Err(Errno::NOTEMPTY.into());
            }
            volume.change(vec![(dir, name, None)], inode);
            Ok(())
        })
    }

    fn touch(&self, path: &Path) -> io::Result<()> {
        self.call(false, |volume| volume.find(path).map(|inode| *volume.touches.entry(inode).or_default() += 1))
    }

    fn hold_open(&self, _: &Path) -> io::Result<Box<dyn Send>> {
        Ok(Box::new(()))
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
        // After a failed sync, make later syncs of the file do nothing, as Linux does by marking its pages clean.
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
