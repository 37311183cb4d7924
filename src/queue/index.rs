//! What is remembered of a mailbox's files, so that the cost of an operation does not grow with their number.
//!
//! Each part is read from the disk when it is first needed, and can be dropped at any time.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::local_roles::{LocalRoles, Reader};
use super::work::{Detail, InProcess, Item};
use crate::handoff::{Handoff, RoleName, header, name};
use crate::store::{Entry, FileKind, Folder, Store, layout};

pub struct Index {
    pub(super) store: Arc<Store>,
    pub(super) roles: Arc<LocalRoles>,
    /// The names in `inbox/new/`, by role.
    waiting: Option<HashMap<RoleName, BTreeSet<OsString>>>,
    working: Option<Working>,
    ids: Option<KnownIds>,
    /// How many handoffs have left `inbox/new/`, by role.
    departures: HashMap<RoleName, u64>,
}

/// The names in `inbox/in_process/`, by reader.
#[derive(Default)]
struct Working {
    by_reader: HashMap<Reader, BTreeSet<OsString>>,
    reader_of: HashMap<OsString, Reader>,
    /// Names with a damaged file, and empty batches.
    irregular: BTreeSet<OsString>,
    /// Names that have changed since they were read.
    changed: HashSet<OsString>,
}

/// The hashes of every id that a mailbox has been seen to have. A miss is certain; a hit is checked on the disk.
#[derive(Default)]
pub(super) struct KnownIds {
    sent: HashSet<u64>,
    received: HashSet<u64>,
}

impl KnownIds {
    pub fn insert(&mut self, folder: Folder, id: &str) {
        match folder {
            // It is short, and is always searched.
            Folder::Outbox => {}
            Folder::Sent => _ = self.sent.insert(name::fingerprint(id)),
            _ => _ = self.received.insert(name::fingerprint(id)),
        }
    }

    fn may_be_in(&self, folder: Folder, id: &str) -> bool {
        match folder {
            Folder::Outbox => true,
            Folder::Sent => self.sent.contains(&name::fingerprint(id)),
            _ => self.received.contains(&name::fingerprint(id)),
        }
    }
}

impl Index {
    pub(super) fn new(store: Arc<Store>, roles: Arc<LocalRoles>) -> Self {
        Self { store, roles, waiting: None, working: None, ids: None, departures: HashMap::new() }
    }

    pub(super) fn forget(&mut self) {
        (self.waiting, self.working, self.ids) = (None, None, None);
    }

    pub(super) fn set_roles(&mut self, roles: Arc<LocalRoles>) {
        if self.roles.names != roles.names {
            (self.waiting, self.working) = (None, None);
        }
        self.roles = roles;
    }

    /// Takes the ids from a caller that has just been through all the mail.
    pub(super) fn set_ids(&mut self, ids: KnownIds) {
        self.ids = Some(ids);
    }

    /// Takes in that something has come to `path` or left it.
    pub(super) fn notice(&mut self, path: &Path) -> io::Result<()> {
        let noticed = self.update(path);
        if noticed.is_err() {
            self.forget();
        }
        noticed
    }

    fn update(&mut self, path: &Path) -> io::Result<()> {
        let entry = Entry::of(path);
        let (folder, files) = match entry {
            Entry::Mail { folder, .. } => (folder, vec![path.to_owned()]),
            Entry::Batch(folder) if self.store.stat(path)?.is_some_and(|stat| stat.kind == FileKind::Directory) => {
                (folder, self.store.files_in(path)?)
            }
            Entry::Batch(folder) => (folder, Vec::new()),
            _ => return Ok(()),
        };
        if entry.is_arrival() {
            self.update_waiting(path)?;
        }
        if let Ok(inside) = path.strip_prefix(Folder::InProcess.path()) {
            self.mark_changed(inside.iter().next().unwrap_or_default());
        }
        if let Some(ids) = &mut self.ids {
            for file in files {
                self.store.id_at(layout::parent(&file), layout::file_name(&file))?.inspect(|id| ids.insert(folder, id));
            }
        }
        Ok(())
    }

    fn update_waiting(&mut self, path: &Path) -> io::Result<()> {
        let (Some(waiting), name) = (&mut self.waiting, layout::file_name(path)) else { return Ok(()) };
        if self.store.exists(path)? {
            let owner = self.roles.owner_at(&self.store, path)?;
            owner.map(|owner| waiting.entry(owner.clone()).or_default().insert(name.to_owned()));
            return Ok(());
        }
        for (role, names) in waiting {
            if names.remove(name) {
                *self.departures.entry(role.clone()).or_default() += 1;
            }
        }
        Ok(())
    }

    fn mark_changed(&mut self, name: &OsStr) {
        /// Past this, nobody is asking, and reading the folder afresh is no dearer.
        const MOST_CHANGED: usize = 4096;
        self.working.take_if(|working| working.changed.len() >= MOST_CHANGED);
        if let Some(working) = &mut self.working {
            working.changed.insert(name.to_owned());
        }
    }

    fn waiting(&mut self) -> io::Result<&HashMap<RoleName, BTreeSet<OsString>>> {
        if self.waiting.is_none() {
            let mut waiting: HashMap<RoleName, BTreeSet<OsString>> = HashMap::new();
            let names = self.store.disk().list(Folder::New.path())?.into_iter().map(|entry| entry.name);
            for name in names.filter(|name| name::is_handoff(name)) {
                if let Some(owner) = self.roles.owner_at(&self.store, &Folder::New.join(&name))? {
                    waiting.entry(owner.clone()).or_default().insert(name);
                }
            }
            self.waiting = Some(waiting);
        }
        Ok(self.waiting.get_or_insert_default())
    }

    pub fn waiting_count(&mut self, role: &RoleName) -> io::Result<usize> {
        Ok(self.waiting()?.get(role).map_or(0, BTreeSet::len))
    }

    /// The first name that waits for `role`, past `after`.
    pub fn next_waiting(&mut self, role: &RoleName, after: Option<&OsStr>) -> io::Result<Option<OsString>> {
        let range = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        Ok(self.waiting()?.get(role).and_then(|names| names.range::<OsStr, _>(range).next().cloned()))
    }

    /// A number that grows whenever `role` takes mail from `inbox/new/`.
    pub fn departures(&self, role: &RoleName) -> u64 {
        self.departures.get(role).copied().unwrap_or(0)
    }

    fn working(&mut self) -> io::Result<&Working> {
        // It is taken out so that a failed read leaves nothing half updated.
        let mut working = match self.working.take() {
            Some(working) => working,
            None => {
                let entries = self.store.disk().list(Folder::InProcess.path())?;
                Working { changed: entries.into_iter().map(|entry| entry.name).collect(), ..Working::default() }
            }
        };
        for name in std::mem::take(&mut working.changed) {
            let found = InProcess::read(&self.store, &self.roles, [name.as_os_str()], Detail::Headers)?;
            working.replace(name, found);
        }
        Ok(self.working.insert(working))
    }

    pub fn has_work(&mut self, reader: &Reader) -> io::Result<bool> {
        Ok(self.working()?.by_reader.contains_key(reader))
    }

    /// Whether the role, or any worker of it, has work in process.
    pub fn is_working(&mut self, role: &RoleName) -> io::Result<bool> {
        Ok(self.working()?.by_reader.keys().any(|reader| reader.role == *role))
    }

    /// Reads the work of `reader`, if one is given, and whatever in `in_process/` is damaged or empty.
    pub(super) fn in_process(&mut self, reader: Option<&Reader>) -> io::Result<InProcess> {
        let working = self.working()?;
        let own = reader.and_then(|reader| working.by_reader.get(reader)).into_iter().flatten();
        let names: BTreeSet<OsString> = own.chain(&working.irregular).cloned().collect();
        InProcess::read(&self.store, &self.roles, names.iter().map(OsString::as_os_str), Detail::Whole)
    }

    /// The copy of `id` that `role` holds, in any state. `likely_name` usually saves a search.
    pub(super) fn held(
        &mut self,
        id: &str,
        role: &RoleName,
        likely_name: &OsStr,
        except: Option<&Path>,
    ) -> io::Result<Option<Item>> {
        let (folders, roles) =
            ([Folder::New, Folder::InProcess, Folder::Failed, Folder::Completed], self.roles.clone());
        self.find(id, &folders, likely_name, |path, handoff| {
            // In `failed/`, only a recipient's copy is mail that was given up. The rest are sends.
            let is_received = !path.starts_with(Folder::Failed.path()) || handoff.get(header::RECIPIENT).is_some();
            is_received && Some(path) != except && roles.owner(handoff) == Some(role)
        })
    }

    pub(super) fn find(
        &mut self,
        id: &str,
        folders: &[Folder],
        likely_name: &OsStr,
        is_wanted: impl Fn(&Path, &Handoff) -> bool,
    ) -> io::Result<Option<Item>> {
        let store = self.store.clone();
        let examine = |path: PathBuf| -> io::Result<Option<Item>> {
            let handoff = store.load(&path)?.and_then(Result::ok);
            let wanted = handoff.filter(|handoff| handoff.id() == id && is_wanted(&path, handoff));
            Ok(wanted.map(|handoff| Item { path, handoff }))
        };
        for &folder in folders {
            if self.ids.as_ref().is_none_or(|ids| ids.may_be_in(folder, id))
                && let Some(found) = examine(folder.join(likely_name))?
            {
                return Ok(Some(found));
            }
        }
        let mut found = None;
        for &folder in folders {
            if found.is_none() && self.ids()?.may_be_in(folder, id) {
                store.walk(folder, |dir, entry| {
                    if found.is_none() && store.id_at(dir, &entry.name)?.is_some_and(|other| other == id) {
                        found = examine(dir.join(&entry.name))?;
                    }
                    Ok(())
                })?;
            }
        }
        Ok(found)
    }

    fn ids(&mut self) -> io::Result<&KnownIds> {
        if self.ids.is_none() {
            let mut ids = KnownIds::default();
            for folder in Folder::ALL {
                self.store.walk(folder, |dir, entry| {
                    self.store.id_at(dir, &entry.name)?.inspect(|id| ids.insert(folder, id));
                    Ok(())
                })?;
            }
            self.ids = Some(ids);
        }
        Ok(self.ids.get_or_insert_default())
    }
}

impl Working {
    /// Takes what has been `found` under `name` in place of what was known of it.
    fn replace(&mut self, name: OsString, found: InProcess) {
        self.irregular.remove(&name);
        if let Some(reader) = self.reader_of.remove(&name)
            && let Some(names) = self.by_reader.get_mut(&reader)
            && names.remove(&name)
            && names.is_empty()
        {
            self.by_reader.remove(&reader);
        }
        if !(found.damaged.is_empty() && found.empty_batches.is_empty()) {
            self.irregular.insert(name.clone());
        }
        if let Some(assignment) = found.assignments.into_iter().next() {
            self.by_reader.entry(assignment.reader.clone()).or_default().insert(name.clone());
            self.reader_of.insert(name, assignment.reader);
        }
    }
}
