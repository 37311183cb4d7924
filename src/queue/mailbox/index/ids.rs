//! Checking whether a mailbox has already had an id. This check makes sends idempotent.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use super::{Index, is_recipient_copy};
use crate::handoff::name::{self, StandardName};
use crate::handoff::{Handoff, RoleName};
use crate::queue::mailbox::in_process::Item;
use crate::store::{Folder, layout};

/// The hashes of every id seen in a mailbox. A miss is certain; a hit is checked on the disk.
#[derive(Default)]
pub(in crate::queue) struct KnownIds {
    sent: HashSet<u64>,
    received: HashSet<u64>,
    /// The ids in the archive's listed `days`. Mail that is archived later is already in one of the other sets.
    archived: HashSet<u64>,
    days: HashSet<PathBuf>,
}

impl KnownIds {
    pub fn insert(&mut self, folder: Folder, id: &str) {
        match folder {
            // The outbox is small, and is always searched.
            Folder::Outbox => {}
            Folder::Sent => _ = self.sent.insert(name::fingerprint(id)),
            _ => _ = self.received.insert(name::fingerprint(id)),
        }
    }

    fn may_be_archived(&self, day: &Path, id: &str) -> bool {
        !self.days.contains(day)
            || [&self.archived, &self.sent, &self.received].iter().any(|ids| ids.contains(&name::fingerprint(id)))
    }

    pub(super) fn may_be_in(&self, folder: Folder, id: &str) -> bool {
        match folder {
            Folder::Outbox => true,
            Folder::Sent => self.sent.contains(&name::fingerprint(id)),
            _ => self.received.contains(&name::fingerprint(id)),
        }
    }
}

impl Index {
    /// Loads the copy of `id` that `role` holds, in any state. Trying `likely_name` first usually saves a search.
    pub(in crate::queue) fn held(
        &mut self,
        id: &str,
        role: &RoleName,
        likely_name: &OsStr,
        except: Option<&Path>,
    ) -> io::Result<Option<Item>> {
        let roles = self.roles.clone();
        self.find(id, &Folder::RECEIVED, likely_name, |path, handoff| {
            // In `failed/`, a file that is not a recipient's copy is a failed send.
            let is_received = !path.starts_with(Folder::Failed.path()) || is_recipient_copy(handoff);
            is_received && Some(path) != except && roles.owner(handoff) == Some(role)
        })
    }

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
            for (_, path) in self.in_archive(&[id].into())? {
                let folder_of = |item: &Item| self.roles.folder_of(&item.path, &item.handoff);
                let was_there = |item: &Item| folder_of(item).is_some_and(|folder| folders.contains(&folder));
                found = found.or(load_if_wanted(path)?.filter(was_there));
            }
        }
        Ok(found)
    }

    /// The archived files of `ids`, each with its id. An id contains its date, so only those days are listed.
    pub(super) fn in_archive(&mut self, ids: &HashSet<&str>) -> io::Result<Vec<(String, PathBuf)>> {
        let may_hold =
            |day: &Path, id: &str| self.cache.ids.as_ref().is_none_or(|known| known.may_be_archived(day, id));
        let days: BTreeSet<_> =
            ids.iter().filter_map(|id| layout::day_of(id).filter(|day| may_hold(day, id))).collect();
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
