//! An index of a mailbox's files, so that the cost of an operation does not grow with their number.
//!
//! Each part is read from the disk when it is first needed, and can be dropped at any time.

mod copies;
mod sends;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::copies::LocationCache;
use self::sends::{AnswerCache, RecentSends};
use super::local_roles::Reader;
use super::survey::{Assignment, InProcess, Item};
use super::{LocalRoles, is_recipient_copy};
use crate::handoff::{Handoff, RoleName, StandardName, WorkerName, name};
use crate::project::ReceiveMode;
use crate::store::{Entry, FileKind, Folder, Stat, Store, layout};

pub use self::copies::{CopyId, HeldCopy, KnownIds};
pub use self::sends::{MAX_RECENT_SENDS, ReceivedAnswer, SendSummary};

pub struct Index {
    store: Arc<Store>,
    roles: Arc<LocalRoles>,
    /// How many handoffs have left `inbox/new/`, for each role.
    departures: HashMap<RoleName, u64>,
    cache: IndexCache,
}

#[derive(Default)]
struct IndexCache {
    /// The file names in `inbox/new/`, grouped by the role that each waits for.
    waiting: Option<HashMap<RoleName, BTreeSet<OsString>>>,
    working: Option<WorkByReader>,
    ids: Option<KnownIds>,
    locations: Option<LocationCache>,
    sends: Option<RecentSends>,
    archived_sends: Option<RecentSends>,
    answers: Option<AnswerCache>,
    /// Cached header values of the files in `inbox/new/` that have been read, by file name.
    facts: HashMap<OsString, CachedHeaders>,
    /// The paths in `completed/` and `failed/` that have changed since the last call of `take_ended_paths`.
    ended: Option<BTreeSet<PathBuf>>,
}

/// Cached values from a waiting handoff's headers, which its file name does not show.
#[derive(Default)]
pub struct CachedHeaders {
    pub is_urgent_or_answer: bool,
    /// The pool that the mail was taken from.
    pub pool: Option<RoleName>,
}

/// The names of the tasks and batches in `inbox/in_process/`, grouped by the reader that claimed each.
#[derive(Default)]
struct WorkByReader {
    by_reader: HashMap<Reader, BTreeSet<OsString>>,
    reader_of: HashMap<OsString, Reader>,
    /// The names in `in_process/` that are damaged files, batches with a damaged file, or empty batches.
    damaged_or_empty: BTreeSet<OsString>,
    /// The names in `in_process/` that have changed on the disk, and must be read again.
    changed: HashSet<OsString>,
}

impl WorkByReader {
    /// Updates the cache for the task or batch `name`, with the contents just read from the disk (`found`).
    fn replace(&mut self, name: OsString, found: InProcess) {
        self.damaged_or_empty.remove(&name);
        if let Some(reader) = self.reader_of.remove(&name)
            && let Some(names) = self.by_reader.get_mut(&reader)
            && names.remove(&name)
            && names.is_empty()
        {
            self.by_reader.remove(&reader);
        }
        if !(found.damaged.is_empty() && found.empty_batches.is_empty()) {
            self.damaged_or_empty.insert(name.clone());
        }
        if let Some(assignment) = found.assignments.into_iter().next() {
            self.by_reader.entry(assignment.reader.clone()).or_default().insert(name.clone());
            self.reader_of.insert(name, assignment.reader);
        }
    }
}

impl Index {
    pub(super) fn new(store: Arc<Store>, roles: Arc<LocalRoles>) -> Self {
        Self { store, roles, departures: HashMap::new(), cache: IndexCache::default() }
    }

    pub(super) fn invalidate(&mut self) {
        self.cache = IndexCache::default();
    }

    /// Drops the cached work of batch readers, since inotify does not report changes inside a batch.
    pub(super) fn invalidate_batches(&mut self) {
        if self.roles.roles.iter().any(|role| role.mode == ReceiveMode::Batch) {
            self.cache.working = None;
        }
    }

    pub(super) fn set_roles(&mut self, roles: Arc<LocalRoles>) {
        self.roles = roles;
        self.cache = IndexCache { ids: self.cache.ids.take(), ..IndexCache::default() };
    }

    /// Replaces the index's set of known ids with `ids`, which the caller has collected by a scan of all the mail.
    pub(in crate::queue) fn set_ids(&mut self, ids: KnownIds) {
        self.cache.ids = Some(ids);
    }

    /// Updates the index after a file or batch has appeared at `path` or left it.
    pub(in crate::queue) fn refresh(&mut self, path: &Path) -> io::Result<()> {
        self.update(path).inspect_err(|_| self.invalidate())
    }

    /// As `refresh`, for a change that another process has made, and that the store therefore knows nothing of.
    pub(in crate::queue) fn refresh_external(&mut self, path: &Path) -> io::Result<()> {
        self.store.report_external_change(path);
        self.refresh(path)
    }

    fn update(&mut self, path: &Path) -> io::Result<()> {
        let entry = Entry::of(path);
        let is_dir = |stat: Stat| stat.kind == FileKind::Directory;
        let (folder, files) = match entry {
            Entry::Mail { folder, .. } => (folder, vec![path.to_owned()]),
            Entry::Batch(folder) if self.store.stat(path)?.is_some_and(is_dir) => (folder, self.store.files_in(path)?),
            Entry::Batch(folder) => (folder, Vec::new()),
            Entry::Archived => {
                self.cache.archived_sends = None;
                return Ok(());
            }
            _ => return Ok(()),
        };
        if entry.is_arrival() {
            self.update_waiting(path)?;
        }
        if let Ok(inside) = path.strip_prefix(Folder::InProcess.path()) {
            /// With this many changed names pending, the cache is dropped: rereading `in_process/` costs no more.
            const MAX_CHANGED: usize = 4096;
            self.cache.working.take_if(|working| working.changed.len() >= MAX_CHANGED);
            if let Some(working) = &mut self.cache.working {
                working.changed.insert(inside.iter().next().unwrap_or_default().to_owned());
            }
        }
        files.iter().try_for_each(|file| self.update_file(folder, file))
    }

    fn update_file(&mut self, folder: Folder, path: &Path) -> io::Result<()> {
        /// With this many uncollected paths of ended mail, the list is dropped: a fresh scan costs no more.
        const MAX_ENDED: usize = 50_000;
        self.cache.ended.take_if(|ended| ended.len() >= MAX_ENDED);
        if let (Some(ended), Folder::Completed | Folder::Failed) = (&mut self.cache.ended, folder) {
            ended.insert(path.to_owned());
        }
        match folder {
            Folder::Sent => self.update_sends(path)?,
            _ => self.update_answers(path)?,
        }
        let is_wanted = self.cache.ids.is_some() || self.cache.locations.is_some();
        if is_wanted && let Some(id) = self.store.id_at(layout::parent(path), layout::file_name(path))? {
            if let Some(ids) = &mut self.cache.ids {
                ids.insert(folder, &id);
            }
            if folder != Folder::Sent
                && let Some(locations) = &mut self.cache.locations
            {
                locations.add(&id, path);
            }
        }
        Ok(())
    }

    /// Returns the paths changed in `completed/` and `failed/` since the last call, or `None` if a full scan is needed.
    pub(in crate::queue) fn take_ended_paths(&mut self) -> Option<BTreeSet<PathBuf>> {
        self.cache.ended.replace(BTreeSet::new())
    }

    fn update_waiting(&mut self, path: &Path) -> io::Result<()> {
        let name = layout::file_name(path);
        self.cache.facts.remove(name);
        let Some(waiting) = &mut self.cache.waiting else { return Ok(()) };
        if self.store.exists(path)? {
            if let Some(owner) = self.roles.owner_at(&self.store, path)? {
                waiting.entry(owner.clone()).or_default().insert(name.to_owned());
            }
            return Ok(());
        }
        for (role, names) in waiting {
            if names.remove(name) {
                *self.departures.entry(role.clone()).or_default() += 1;
            }
        }
        Ok(())
    }

    fn waiting(&mut self) -> io::Result<&HashMap<RoleName, BTreeSet<OsString>>> {
        if self.cache.waiting.is_none() {
            let mut waiting: HashMap<RoleName, BTreeSet<OsString>> = HashMap::new();
            let names = self.store.disk().list(Folder::New.path())?.into_iter().map(|entry| entry.name);
            for name in names.filter(|name| name::is_handoff(name)) {
                if let Some(owner) = self.roles.owner_at(&self.store, &Folder::New.join(&name))? {
                    waiting.entry(owner.clone()).or_default().insert(name);
                }
            }
            self.cache.waiting = Some(waiting);
        }
        Ok(self.cache.waiting.get_or_insert_default())
    }

    pub fn waiting_count(&mut self, role: &RoleName) -> io::Result<usize> {
        Ok(self.waiting()?.get(role).map_or(0, BTreeSet::len))
    }

    /// Returns the file name of the first handoff waiting for `role`, starting after the name `after` if given.
    pub fn next_waiting(&mut self, role: &RoleName, after: Option<&OsStr>) -> io::Result<Option<OsString>> {
        let range = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        Ok(self.waiting()?.get(role).and_then(|names| names.range::<OsStr, _>(range).next().cloned()))
    }

    /// Returns the paths of the mail waiting for `role` whose headers `keep` accepts, in queue order.
    pub fn find_waiting(&mut self, role: &RoleName, keep: impl Fn(&CachedHeaders) -> bool) -> io::Result<Vec<PathBuf>> {
        self.waiting()?;
        let kinds = &self.roles.settings.kinds;
        let cache_of = |headers: Handoff| CachedHeaders {
            is_urgent_or_answer: kinds.is_urgent(&headers) || kinds.question_of(&headers).is_some(),
            pool: headers.pool(),
        };
        let mut paths = Vec::new();
        for name in self.cache.waiting.iter().filter_map(|waiting| waiting.get(role)).flatten() {
            if !self.cache.facts.contains_key(name) {
                let headers = self.store.read_headers(&Folder::New.join(name))?;
                self.cache.facts.insert(name.clone(), headers.map(cache_of).unwrap_or_default());
            }
            if self.cache.facts.get(name).is_some_and(&keep) {
                paths.push(Folder::New.join(name));
            }
        }
        Ok(paths)
    }

    /// Returns the open copies in this mailbox that one of `senders` sent.
    pub(in crate::queue) fn open_copies_sent_by(&mut self, senders: &[RoleName]) -> io::Result<Vec<CopyId>> {
        let store = self.store.clone();
        let is_sender = |name: &str| senders.iter().any(|sender| sender.as_str() == name);
        let id_if_theirs = |dir: &Path, name: &OsStr| -> io::Result<Option<String>> {
            let id_in = |headers: Handoff| is_sender(headers.sender()).then(|| headers.id().to_owned());
            Ok(match StandardName::parse(name) {
                Some(standard) => is_sender(standard.sender).then(|| standard.id.to_owned()),
                None if name::is_handoff(name) => store.read_headers(&dir.join(name))?.and_then(id_in),
                None => None,
            })
        };
        let mut open = Vec::new();
        for (role, names) in self.waiting()? {
            for name in names {
                open.extend(id_if_theirs(Folder::New.path(), name)?.map(|id| CopyId { id, role: role.clone() }));
            }
        }
        for folder in [Folder::InProcess, Folder::Blocked] {
            store.walk(folder, |dir, entry| {
                if let Some(id) = id_if_theirs(dir, &entry.name)? {
                    let owner = self.roles.owner_at(&store, &dir.join(&entry.name))?;
                    open.extend(owner.map(|role| CopyId { id, role: role.clone() }));
                }
                Ok(())
            })?;
        }
        Ok(open)
    }

    /// A counter that grows whenever `role` takes mail from `inbox/new/`.
    pub fn taken_count(&self, role: &RoleName) -> u64 {
        self.departures.get(role).copied().unwrap_or(0)
    }

    fn working(&mut self) -> io::Result<&WorkByReader> {
        // Take the cache out of `self` while updating it, so that a failed read cannot leave it half updated.
        let cached = self.cache.working.take();
        let unread = if cached.is_none() { self.store.disk().list(Folder::InProcess.path())? } else { Vec::new() };
        let mut working = cached.unwrap_or_default();
        working.changed.extend(unread.into_iter().map(|entry| entry.name));
        for name in std::mem::take(&mut working.changed) {
            let found = InProcess::read(&self.store, &self.roles, &[name.clone()].into(), Store::load_headers)?;
            working.replace(name, found);
        }
        Ok(self.cache.working.insert(working))
    }

    pub fn has_work(&mut self, reader: &Reader) -> io::Result<bool> {
        Ok(self.working()?.by_reader.contains_key(reader))
    }

    /// The path of each task or batch in process, with its reader.
    pub fn assignments(&mut self) -> io::Result<Vec<(Reader, PathBuf)>> {
        let names = self.working()?.by_reader.iter().flat_map(|(reader, names)| std::iter::repeat(reader).zip(names));
        Ok(names.map(|(reader, name)| (reader.clone(), Folder::InProcess.join(name))).collect())
    }

    /// Whether the role, or any worker of it, has work in process.
    pub fn is_working(&mut self, role: &RoleName) -> io::Result<bool> {
        Ok(self.working()?.by_reader.keys().any(|reader| reader.role == *role))
    }

    /// Reads the work of `role`, or only that of `worker` if one is given. The handoffs may lack their bodies.
    pub(in crate::queue) fn role_work(&self, role: &RoleName, worker: Option<&str>) -> io::Result<Vec<Assignment>> {
        let is_worker = |reader: &Reader| worker.is_none() || reader.worker.as_ref().map(WorkerName::as_str) == worker;
        let all = InProcess::read_all(&self.store, &self.roles)?.assignments;
        Ok(all.into_iter().filter(|work| work.reader.role == *role && is_worker(&work.reader)).collect())
    }

    /// Reads the work in process of `reader`, if given, plus all damaged files and empty batches in `in_process/`.
    pub(in crate::queue) fn in_process(&mut self, reader: Option<&Reader>) -> io::Result<InProcess> {
        let working = self.working()?;
        let own = reader.and_then(|reader| working.by_reader.get(reader)).into_iter().flatten();
        let names: BTreeSet<OsString> = own.chain(&working.damaged_or_empty).cloned().collect();
        InProcess::read(&self.store, &self.roles, &names, Store::load)
    }
}
