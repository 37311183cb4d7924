//! Finding a role's copy of a handoff, in whichever folder it is.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use super::{Index, is_recipient_copy};
use crate::handoff::{Handoff, RoleName};
use crate::store::{Entry, Folder};

/// One recipient's copy of one handoff.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CopyId {
    pub id: String,
    pub role: RoleName,
}

#[derive(Clone, Debug)]
pub struct HeldCopy {
    /// The copy's folder. For an archived copy, this is the folder that it came from.
    pub folder: Folder,
    pub path: PathBuf,
    /// The copy's headers, or `None` if the file is damaged.
    pub headers: Option<Handoff>,
}

impl HeldCopy {
    /// Ranks files of one copy: mail that is still here beats mail that was moved away, and a later move an earlier one.
    fn rank(&self) -> (bool, u32) {
        (self.folder != Folder::Moved, self.headers.as_ref().map_or(0, Handoff::move_count))
    }
}

#[derive(Default)]
struct Locations {
    /// Where copies have been seen. Some may have moved on.
    paths: Vec<PathBuf>,
    /// The roles for which a search has found nothing.
    absent_for: Vec<RoleName>,
}

/// Where recently moved or requested ids were last seen. Each entry only saves a search, and is checked before use.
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

type FoundCopies = HashMap<CopyId, HeldCopy>;

impl Index {
    pub fn copy(&mut self, wanted: &CopyId) -> io::Result<Option<HeldCopy>> {
        Ok(self.copies([wanted])?.remove(wanted))
    }

    /// Finds the copies in `wanted` that this mailbox has, with one search for all of them.
    pub fn copies<'a>(&mut self, wanted: impl IntoIterator<Item = &'a CopyId>) -> io::Result<FoundCopies> {
        let mut found = FoundCopies::new();
        let mut missing = Vec::new();
        for copy in wanted {
            let locations = self.cache.locations.get_or_insert_default().of(&copy.id);
            let is_known_absent = locations.absent_for.contains(&copy.role);
            for path in std::mem::take(&mut locations.paths).iter().rev() {
                self.add_if_copy(&copy.id, path, &mut found)?;
            }
            if !found.contains_key(copy)
                && let Some(path) = self.waiting_path(copy)
            {
                self.add_if_copy(&copy.id, &path, &mut found)?;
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
        for (id, path) in self.in_archive(&missing.iter().map(|copy| copy.id.as_str()).collect())? {
            self.add_if_copy(&id, &path, &mut found)?;
        }
        for copy in missing.into_iter().filter(|&copy| !found.contains_key(copy)) {
            self.cache.locations.get_or_insert_default().of(&copy.id).absent_for.push(copy.role.clone());
        }
        Ok(found)
    }

    /// Finds a waiting copy among the cached names, since a long queue outgrows `LocationCache`.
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
            Some(id) if ids.contains(id.as_str()) => self.add_if_copy(&id, &dir.join(&entry.name), found),
            _ => Ok(()),
        })
    }

    /// Adds the file at `path` to `found`, if it is a recipient's copy of `id`.
    fn add_if_copy(&mut self, id: &str, path: &Path, found: &mut FoundCopies) -> io::Result<()> {
        let Some(headers) = self.store.load_headers(path)?.map(Result::ok) else { return Ok(()) };
        let origin = headers.as_ref().and_then(|headers| self.roles.folder_of(path, headers));
        let (folder, in_batch) = match (Entry::of(path), origin) {
            (Entry::Mail { folder, in_batch }, _) => (folder, in_batch),
            (_, Some(folder)) if folder != Folder::Sent => (folder, false),
            _ => return Ok(()),
        };
        let is_failed_send = folder == Folder::Failed
            && !(in_batch || headers.as_ref().is_some_and(is_recipient_copy))
            && self.store.report_on(path)?.is_none_or(|report| report.failure.is_of_a_send());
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
        if found.get(&copy).is_none_or(|earlier| earlier.rank() < held.rank()) {
            found.insert(copy, held);
        }
        Ok(())
    }
}
