//! Finding mail by its id in any folder of a mailbox. A repeated send uses this to avoid delivering twice.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};

use super::{Index, Item, is_recipient_copy};
use crate::handoff::{Handoff, RoleName, StandardName, name};
use crate::store::{Entry, Folder, layout};

/// One recipient's copy of one handoff.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CopyId {
    pub id: String,
    pub role: RoleName,
}

impl CopyId {
    /// Names the copy that `role` has of each of `ids`.
    pub fn of_each(ids: &[String], role: &RoleName) -> Vec<Self> {
        ids.iter().map(|id| Self { id: id.clone(), role: role.clone() }).collect()
    }
}

#[derive(Clone, Debug)]
pub struct HeldCopy {
    /// The copy's folder. For an archived copy, this is the folder that it came from.
    pub folder: Folder,
    pub path: PathBuf,
    /// The copy's headers, or `None` if the file is damaged.
    pub headers: Option<Handoff>,
}

#[derive(Default)]
struct Locations {
    /// The paths at which copies of this id were last seen. A path may be out of date.
    paths: Vec<PathBuf>,
    /// The roles that a search has shown to have no copy of this id.
    absent_for: Vec<RoleName>,
}

/// A cache of the paths of recently moved or requested ids, to save searches. Each path is checked before use.
#[derive(Default)]
pub(super) struct LocationCache {
    newer: HashMap<String, Locations>,
    older: HashMap<String, Locations>,
}

impl LocationCache {
    fn of(&mut self, id: &str) -> &mut Locations {
        const GENERATION_SIZE: usize = 4096;
        if self.newer.len() >= GENERATION_SIZE && !self.newer.contains_key(id) {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.entry(id.to_owned()).or_insert_with(|| self.older.remove(id).unwrap_or_default())
    }

    pub fn add(&mut self, id: &str, path: &Path) {
        const MAX_PATHS: usize = 32;
        let locations = self.of(id);
        locations.absent_for.clear();
        locations.paths.retain(|known| known != path);
        locations.paths.insert(0, path.to_owned());
        locations.paths.truncate(MAX_PATHS);
    }
}

/// Hashes of all ids seen in a mailbox, to skip searches: an id that is not here is certainly not on the disk.
#[derive(Default)]
pub struct KnownIds {
    sent: HashSet<u64>,
    received: HashSet<u64>,
    /// The id hashes from the archive days read so far. Mail archived later is already in `sent` or `received`.
    archived: HashSet<u64>,
    days: HashSet<PathBuf>,
}

impl KnownIds {
    pub fn insert(&mut self, folder: Folder, id: &str) {
        match folder {
            // Outbox ids are not recorded: the outbox is small, and is always searched.
            Folder::Outbox => {}
            Folder::Sent => _ = self.sent.insert(name::fingerprint(id)),
            _ => _ = self.received.insert(name::fingerprint(id)),
        }
    }

    fn may_be_archived(&self, day: &Path, id: &str) -> bool {
        !self.days.contains(day)
            || [&self.archived, &self.sent, &self.received].iter().any(|ids| ids.contains(&name::fingerprint(id)))
    }

    fn may_be_in(&self, folder: Folder, id: &str) -> bool {
        match folder {
            Folder::Outbox => true,
            Folder::Sent => self.sent.contains(&name::fingerprint(id)),
            _ => self.received.contains(&name::fingerprint(id)),
        }
    }
}

type FoundCopies = HashMap<CopyId, HeldCopy>;

impl Index {
    pub fn copy(&mut self, wanted: &CopyId) -> io::Result<Option<HeldCopy>> {
        Ok(self.copies([wanted])?.remove(wanted))
    }

    /// Finds the copies in `wanted` that this mailbox has, with one search for all of them.
    pub fn copies<'a>(&mut self, wanted: impl IntoIterator<Item = &'a CopyId>) -> io::Result<FoundCopies> {
        let wanted: BTreeSet<&CopyId> = wanted.into_iter().collect();
        let mut found = FoundCopies::new();
        let mut missing = Vec::new();
        for &copy in &wanted {
            let locations = self.cache.locations.get_or_insert_default().of(&copy.id);
            let is_known_absent = locations.absent_for.contains(&copy.role);
            for path in std::mem::take(&mut locations.paths).iter().rev() {
                self.record_if_copy_of_id(&copy.id, path, &mut found)?;
            }
            if !found.contains_key(copy)
                && let Some(path) = self.waiting_path(copy)
            {
                self.record_if_copy_of_id(&copy.id, &path, &mut found)?;
            }
            if !is_known_absent && !found.contains_key(copy) {
                missing.push(copy);
            }
        }
        // Search twice, since another process may move a file into a folder that was already searched.
        for folder in [Folder::RECEIVED; 2].concat() {
            self.search(folder, &missing, &mut found)?;
            missing.retain(|&copy| !found.contains_key(copy));
        }
        for (id, path) in self.find_in_archive(&missing.iter().map(|copy| copy.id.as_str()).collect())? {
            self.record_if_copy_of_id(&id, &path, &mut found)?;
        }
        for copy in missing.into_iter().filter(|&copy| !found.contains_key(copy)) {
            self.cache.locations.get_or_insert_default().of(&copy.id).absent_for.push(copy.role.clone());
        }
        // A search by id also finds the copies of the other roles in a shared worktree.
        found.retain(|copy, _| wanted.contains(copy));
        Ok(found)
    }

    /// Looks up a waiting copy's path in the cached listing of `inbox/new/`, which may outgrow `LocationCache`.
    fn waiting_path(&self, copy: &CopyId) -> Option<PathBuf> {
        let names = self.cache.waiting.as_ref()?.get(&copy.role)?;
        let at_priority = |priority: u8| {
            let prefix = OsString::from(format!("{priority:02}_{}_to_", copy.id));
            let next = names.range(prefix.clone()..).next();
            next.filter(|name| name.as_encoded_bytes().starts_with(prefix.as_encoded_bytes()))
        };
        (0..100).find_map(at_priority).map(|name| Folder::New.join(name))
    }

    fn search(&mut self, folder: Folder, missing: &[&CopyId], found: &mut FoundCopies) -> io::Result<()> {
        let may_be_there = |id: &&str| self.cache.ids.as_ref().is_none_or(|ids| ids.may_be_in(folder, id));
        let ids: HashSet<&str> = missing.iter().map(|copy| copy.id.as_str()).filter(may_be_there).collect();
        if ids.is_empty() {
            return Ok(());
        }
        let store = self.store.clone();
        store.walk(folder, |dir, entry| match store.id_at(dir, &entry.name)? {
            Some(id) if ids.contains(id.as_str()) => self.record_if_copy_of_id(&id, &dir.join(&entry.name), found),
            _ => Ok(()),
        })
    }

    /// Adds the file at `path` to `found`, if it is a recipient's copy of `id`.
    fn record_if_copy_of_id(&mut self, id: &str, path: &Path, found: &mut FoundCopies) -> io::Result<()> {
        let Some(headers) = self.store.load_headers(path)?.map(Result::ok) else { return Ok(()) };
        let origin = headers.as_ref().and_then(|headers| self.roles.folder_of(path, headers));
        let (folder, in_batch) = match (Entry::of(path), origin) {
            (Entry::Mail { folder, in_batch }, _) => (folder, in_batch),
            (_, Some(folder)) if folder != Folder::Sent => (folder, false),
            _ => return Ok(()),
        };
        let is_failed_send = folder == Folder::Failed
            && !(in_batch || headers.as_ref().is_some_and(is_recipient_copy))
            && self.store.read_report(path)?.is_none_or(|report| report.failure.is_send_failure());
        if is_failed_send || headers.as_ref().is_some_and(|headers| headers.id() != id) {
            return Ok(());
        }
        let owner = match &headers {
            Some(headers) => self.roles.owner(headers),
            None => self.roles.owner_at(&self.store, path)?,
        };
        let Some(role) = owner.cloned() else { return Ok(()) };
        let paths = &mut self.cache.locations.get_or_insert_default().of(id).paths;
        if !paths.iter().any(|known| known == path) {
            paths.push(path.to_owned());
        }
        let copy = CopyId { id: id.to_owned(), role };
        let held = HeldCopy { folder, path: path.to_owned(), headers };
        // Rank duplicates: prefer a file outside `inbox/moved/`, and then the one that has been moved most often.
        let rank = |it: &HeldCopy| (it.folder != Folder::Moved, it.headers.as_ref().map_or(0, Handoff::move_count));
        if found.get(&copy).is_none_or(|earlier| rank(earlier) < rank(&held)) {
            found.insert(copy, held);
        }
        Ok(())
    }

    /// Loads `role`'s copy of `id`, in any state. The file name `likely_name` is tried first, to save a search.
    pub(in crate::queue) fn load_copy(
        &mut self,
        id: &str,
        role: &RoleName,
        likely_name: &OsStr,
        except: Option<&Path>,
    ) -> io::Result<Option<Item>> {
        let roles = self.roles.clone();
        self.find(id, &Folder::RECEIVED, likely_name, |path, handoff| {
            // Skip failed sends: they share `failed/` with received mail, but have no `recipient` header.
            let is_received = !path.starts_with(Folder::Failed.path()) || is_recipient_copy(handoff);
            is_received && Some(path) != except && roles.owner(handoff) == Some(role)
        })
    }

    /// Loads the first handoff with this `id` that `is_wanted` accepts, searching `folders` and then their archive.
    pub(in crate::queue) fn find(
        &mut self,
        id: &str,
        folders: &[Folder],
        likely_name: &OsStr,
        is_wanted: impl Fn(&Path, &Handoff) -> bool,
    ) -> io::Result<Option<Item>> {
        let store = self.store.clone();
        let load_if_wanted = |path: PathBuf| -> io::Result<Option<Item>> {
            let handoff = store.load(&path)?.and_then(Result::ok);
            let wanted = handoff.filter(|handoff| handoff.id() == id && is_wanted(&path, handoff));
            Ok(wanted.map(|handoff| Item { path, handoff }))
        };
        for &folder in folders {
            if self.cache.ids.as_ref().is_none_or(|ids| ids.may_be_in(folder, id))
                && let Some(found) = load_if_wanted(folder.join(likely_name))?
            {
                return Ok(Some(found));
            }
        }
        let mut found = None;
        for &folder in folders {
            if found.is_none() && self.ids()?.may_be_in(folder, id) {
                store.walk(folder, |dir, entry| {
                    if found.is_none() && store.id_at(dir, &entry.name)?.is_some_and(|other| other == id) {
                        found = load_if_wanted(dir.join(&entry.name))?;
                    }
                    Ok(())
                })?;
            }
        }
        if found.is_none() {
            for (_, path) in self.find_in_archive(&[id].into())? {
                let folder_of = |item: &Item| self.roles.folder_of(&item.path, &item.handoff);
                let was_there = |item: &Item| folder_of(item).is_some_and(|folder| folders.contains(&folder));
                found = found.or(load_if_wanted(path)?.filter(was_there));
            }
        }
        Ok(found)
    }

    /// Returns the id and path of each archived file of `ids`. Only the days named in those ids are listed.
    fn find_in_archive(&mut self, ids: &HashSet<&str>) -> io::Result<Vec<(String, PathBuf)>> {
        let known = self.cache.ids.as_ref();
        let day_to_list =
            |id: &&str| layout::archive_dir_of(id).filter(|day| known.is_none_or(|it| it.may_be_archived(day, id)));
        let days: BTreeSet<_> = ids.iter().filter_map(day_to_list).collect();
        let mut found = Vec::new();
        for day in days {
            let entries = self.store.list(&day)?;
            let files = entries.iter().filter_map(|entry| Some((StandardName::parse(&entry.name)?.id, &entry.name)));
            let files: Vec<_> = files.collect();
            let wanted = files.iter().filter(|(id, _)| ids.contains(id));
            found.extend(wanted.map(|&(id, name)| (id.to_owned(), day.join(name))));
            if let Some(known) = &mut self.cache.ids {
                known.archived.extend(files.iter().map(|&(id, _)| name::fingerprint(id)));
                known.days.insert(day);
            }
        }
        Ok(found)
    }

    fn ids(&mut self) -> io::Result<&KnownIds> {
        if self.cache.ids.is_none() {
            let mut ids = KnownIds::default();
            for folder in Folder::ALL {
                self.store.walk(folder, |dir, entry| {
                    if let Some(id) = self.store.id_at(dir, &entry.name)? {
                        ids.insert(folder, &id);
                    }
                    Ok(())
                })?;
            }
            self.cache.ids = Some(ids);
        }
        Ok(self.cache.ids.get_or_insert_default())
    }
}
