//! Finding the copy of a handoff that a role holds, wherever it has got to.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use super::Index;
use crate::handoff::{Handoff, RoleName, header};
use crate::store::{Entry, Folder};

/// One recipient's copy of one handoff.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CopyId {
    pub id: String,
    pub role: RoleName,
}

#[derive(Clone, Debug)]
pub struct HeldCopy {
    /// If it is archived, this is the folder that it came from.
    pub folder: Folder,
    pub path: PathBuf,
    /// `None` if the file is damaged.
    pub headers: Option<Handoff>,
}

impl HeldCopy {
    /// Mail that is here counts before mail that has been moved away, and a later move before an earlier one.
    fn rank(&self) -> (bool, u32) {
        (self.folder != Folder::Moved, self.headers.as_ref().map_or(0, Handoff::move_count))
    }
}

#[derive(Default)]
struct Place {
    /// Where copies have been seen. Some may have moved on.
    paths: Vec<PathBuf>,
    /// The roles for which a search has found nothing.
    lacking: Vec<RoleName>,
}

/// The places of the ids that were lately moved or asked for. They only save a search, and are always checked.
#[derive(Default)]
pub(super) struct Places {
    newer: HashMap<String, Place>,
    older: HashMap<String, Place>,
}

impl Places {
    fn of(&mut self, id: &str) -> &mut Place {
        const GENERATION: usize = 4096;
        if self.newer.len() >= GENERATION && !self.newer.contains_key(id) {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.entry(id.to_owned()).or_insert_with(|| self.older.remove(id).unwrap_or_default())
    }

    pub fn add(&mut self, id: &str, path: &Path) {
        const MAX_PATHS: usize = 32;
        let place = self.of(id);
        place.lacking.clear();
        place.paths.retain(|known| known != path);
        place.paths.insert(0, path.to_owned());
        place.paths.truncate(MAX_PATHS);
    }
}

type Found = HashMap<CopyId, HeldCopy>;

impl Index {
    pub fn copy(&mut self, wanted: &CopyId) -> io::Result<Option<HeldCopy>> {
        Ok(self.copies([wanted])?.remove(wanted))
    }

    /// Those of `wanted` that are here. However many they are, they share one search.
    pub fn copies<'a>(&mut self, wanted: impl IntoIterator<Item = &'a CopyId>) -> io::Result<Found> {
        let (mut found, mut missing) = (Found::new(), Vec::new());
        for copy in wanted {
            let place = self.places.get_or_insert_default().of(&copy.id);
            let (paths, is_lacking) = (std::mem::take(&mut place.paths), place.lacking.contains(&copy.role));
            for path in paths.iter().rev() {
                self.examine(&copy.id, path, &mut found)?;
            }
            if !found.contains_key(copy)
                && let Some(path) = self.waiting_path(copy)
            {
                self.examine(&copy.id, &path, &mut found)?;
            }
            missing.extend((!is_lacking && !found.contains_key(copy)).then_some(copy));
        }
        // Twice, since another process may move a file into a folder that has been searched already.
        for folder in [Folder::RECEIVED; 2].concat() {
            self.search(folder, &missing, &mut found)?;
            missing.retain(|&copy| !found.contains_key(copy));
        }
        for (id, path) in self.in_archive(&missing.iter().map(|copy| copy.id.as_str()).collect())? {
            self.examine(&id, &path, &mut found)?;
        }
        for copy in missing.into_iter().filter(|&copy| !found.contains_key(copy)) {
            self.places.get_or_insert_default().of(&copy.id).lacking.push(copy.role.clone());
        }
        Ok(found)
    }

    /// Where a copy waits, going by the names that are remembered. A long queue outgrows `Places`.
    fn waiting_path(&self, copy: &CopyId) -> Option<PathBuf> {
        let names = self.waiting.as_ref()?.get(&copy.role)?;
        let at_priority = |priority: u8| {
            let start = OsString::from(format!("{priority:02}_{}_to_", copy.id));
            names
                .range(start.clone()..)
                .next()
                .filter(|name| name.as_encoded_bytes().starts_with(start.as_encoded_bytes()))
        };
        (0..100).find_map(at_priority).map(|name| Folder::New.join(name))
    }

    fn search(&mut self, folder: Folder, missing: &[&CopyId], found: &mut Found) -> io::Result<()> {
        let may_be_there = |id: &&str| self.ids.as_ref().is_none_or(|ids| ids.may_be_in(folder, id));
        let ids: HashSet<&str> = missing.iter().map(|copy| copy.id.as_str()).filter(may_be_there).collect();
        if ids.is_empty() {
            return Ok(());
        }
        let store = self.store.clone();
        store.walk(folder, |dir, entry| match store.id_at(dir, &entry.name)? {
            Some(id) if ids.contains(id.as_str()) => self.examine(&id, &dir.join(&entry.name), found),
            _ => Ok(()),
        })
    }

    /// Adds the file at `path` to `found`, if it is a recipient's copy of `id`.
    fn examine(&mut self, id: &str, path: &Path, found: &mut Found) -> io::Result<()> {
        let Some(headers) = self.store.load_headers(path)?.map(Result::ok) else { return Ok(()) };
        let (folder, in_batch) =
            match (Entry::of(path), headers.as_ref().and_then(|headers| self.roles.folder_of(path, headers))) {
                (Entry::Mail { folder, in_batch }, _) => (folder, in_batch),
                (_, Some(folder)) if folder != Folder::Sent => (folder, false),
                _ => return Ok(()),
            };
        let is_for_a_recipient =
            in_batch || headers.as_ref().is_some_and(|headers| headers.get(header::RECIPIENT).is_some());
        let is_failed_send = folder == Folder::Failed
            && !is_for_a_recipient
            && self.store.report_on(path)?.is_none_or(|report| report.failure.is_of_a_send());
        let owner = match &headers {
            Some(headers) => self.roles.owner(headers).filter(|_| headers.id() == id),
            None => self.roles.owner_at(&self.store, path)?,
        };
        let Some(role) = owner.filter(|_| !is_failed_send).cloned() else { return Ok(()) };
        let paths = &mut self.places.get_or_insert_default().of(id).paths;
        if !paths.iter().any(|known| known == path) {
            paths.push(path.to_owned());
        }
        let (copy, held) = (CopyId { id: id.to_owned(), role }, HeldCopy { folder, path: path.to_owned(), headers });
        if found.get(&copy).is_none_or(|earlier| earlier.rank() < held.rank()) {
            found.insert(copy, held);
        }
        Ok(())
    }
}
