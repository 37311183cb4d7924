//! What keeps the cost of an operation flat: the names that wait, and the ids that may be held.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::ops::Bound;
use std::path::{Path, PathBuf};

use super::mailbox::Locked;
use crate::handoff::name::{self, Standard};
use crate::handoff::{Handoff, RoleName, header};
use crate::store::layout::{self, Slot};
use crate::store::{Entry, Folder, Store};

/// The names in `inbox/new/`, by role.
pub(super) type Waiting = HashMap<RoleName, BTreeSet<OsString>>;

/// Every id that a mailbox has been seen to have, as hashes. A miss is certain; a hit is checked on the disk.
#[derive(Default)]
pub(super) struct KnownIds(HashSet<u64>);

impl KnownIds {
    pub fn insert(&mut self, id: &str) {
        self.0.insert(name::fingerprint(id));
    }

    fn may_contain(&self, id: &str) -> bool {
        self.0.contains(&name::fingerprint(id))
    }
}

/// Mail that was found by its id.
pub(super) struct Found {
    pub path: PathBuf,
    pub handoff: Handoff,
}

/// The id of the handoff `name` in `dir`, opening it only if the name does not tell.
pub(super) fn id_at(store: &Store, dir: &Path, name: &OsStr) -> io::Result<Option<String>> {
    if let Some(standard) = Standard::parse(name) {
        return Ok(Some(standard.id.to_owned()));
    }
    if !name::is_handoff(name) {
        return Ok(None);
    }
    Ok(store.load_head(&dir.join(name))?.and_then(Result::ok).map(|head| head.id().to_owned()))
}

impl Locked<'_> {
    fn waiting(&mut self) -> io::Result<&mut Waiting> {
        if self.state.waiting.is_none() {
            let names = self.store.disk().list(Folder::New.path())?.into_iter().map(|entry| entry.name);
            let mut waiting = Waiting::new();
            for name in names.filter(|name| name::is_handoff(name)) {
                if let Some(owner) = self.residents.owner_at(self.store, &Folder::New.join(&name))? {
                    waiting.entry(owner.clone()).or_default().insert(name);
                }
            }
            self.state.waiting = Some(waiting);
        }
        Ok(self.state.waiting.get_or_insert_default())
    }

    pub fn waiting_count(&mut self, role: &RoleName) -> io::Result<usize> {
        Ok(self.waiting()?.get(role).map_or(0, BTreeSet::len))
    }

    /// The first name that waits for `role`, past `after`.
    pub fn next_waiting(&mut self, role: &RoleName, after: Option<&OsStr>) -> io::Result<Option<OsString>> {
        let range = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        Ok(self.waiting()?.get(role).and_then(|names| names.range::<OsStr, _>(range).next().cloned()))
    }

    /// A number that grows whenever `role` takes mail from `new/`.
    pub fn departures(&self, role: &RoleName) -> u64 {
        self.state.departures.get(role).copied().unwrap_or(0)
    }

    pub(super) fn remember_id(&mut self, id: &str) {
        if let Some(ids) = &mut self.state.ids {
            ids.insert(id);
        }
    }

    pub(super) fn remember_waiting(&mut self, name: &OsStr, owner: &RoleName) {
        if let Some(waiting) = &mut self.state.waiting {
            waiting.entry(owner.clone()).or_default().insert(name.to_owned());
        }
    }

    pub(super) fn forget_waiting(&mut self, name: &OsStr) {
        let state = &mut *self.state;
        for (role, names) in state.waiting.iter_mut().flatten() {
            if names.remove(name) {
                *state.departures.entry(role.clone()).or_default() += 1;
            }
        }
    }

    /// Takes in that something has come to `path` or left it.
    pub fn notice(&mut self, path: &Path) -> io::Result<()> {
        self.mailbox.announce_change();
        let Some(Slot { name, .. }) = Slot::of(path) else { return Ok(()) };
        if layout::is_arrival(path) {
            let residents = self.residents.clone();
            match self.store.exists(path)?.then(|| residents.owner_at(self.store, path)).transpose()?.flatten() {
                Some(owner) => self.remember_waiting(name, owner),
                None => self.forget_waiting(name),
            }
        }
        let is_batch = self
            .store
            .stat(path)?
            .is_some_and(|stat| Entry { name: name.to_owned(), kind: stat.kind, inode: 0 }.is_batch());
        let (dir, names) = if is_batch {
            (path, self.store.handoff_names(path)?)
        } else {
            (layout::parent(path), vec![name.to_owned()])
        };
        for name in names {
            id_at(self.store, dir, &name)?.inspect(|id| self.remember_id(id));
        }
        Ok(())
    }

    /// The copy of `id` that `role` holds, in any state. `likely_name` usually saves a search.
    pub(super) fn held(
        &self,
        id: &str,
        role: &RoleName,
        likely_name: &OsStr,
        except: Option<&Path>,
    ) -> io::Result<Option<Found>> {
        let folders = [Folder::New, Folder::InProcess, Folder::Failed, Folder::Completed];
        self.find(id, &folders, likely_name, |path, handoff| {
            // In `failed/`, only a recipient's copy is mail that was given up. The rest are sends.
            let is_received = !path.starts_with(Folder::Failed.path()) || handoff.get(header::RECIPIENT).is_some();
            is_received && Some(path) != except && self.residents.owner(handoff) == Some(role)
        })
    }

    pub(super) fn find(
        &self,
        id: &str,
        folders: &[Folder],
        likely_name: &OsStr,
        is_wanted: impl Fn(&Path, &Handoff) -> bool,
    ) -> io::Result<Option<Found>> {
        if self.state.ids.as_ref().is_some_and(|ids| !ids.may_contain(id)) {
            return Ok(None);
        }
        let examine = |path: PathBuf| -> io::Result<Option<Found>> {
            let handoff = self.store.load(&path)?.and_then(Result::ok);
            Ok(handoff
                .filter(|handoff| handoff.id() == id && is_wanted(&path, handoff))
                .map(|handoff| Found { path, handoff }))
        };
        for folder in folders {
            if let Some(found) = examine(folder.join(likely_name))? {
                return Ok(Some(found));
            }
        }
        let mut found = None;
        for &folder in folders {
            self.store.walk(folder, |dir, entry| {
                if found.is_none() && id_at(self.store, dir, &entry.name)?.is_some_and(|other| other == id) {
                    found = examine(dir.join(&entry.name))?;
                }
                Ok(())
            })?;
            if found.is_some() {
                break;
            }
        }
        Ok(found)
    }
}
