//! Telling whether a mailbox has had an id, which is what makes a repeated send harmless.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use super::Index;
use crate::handoff::name::{self, StandardName};
use crate::handoff::{Handoff, RoleName, header};
use crate::queue::mailbox::in_process::Item;
use crate::store::{Folder, layout};

/// The hashes of every id that a mailbox has been seen to have. A miss is certain; a hit is checked on the disk.
#[derive(Default)]
pub(in crate::queue) struct KnownIds {
    sent: HashSet<u64>,
    received: HashSet<u64>,
    /// Those of the archive's days that have been listed. What is archived later was in the other sets before.
    archived: HashSet<u64>,
    days: HashSet<PathBuf>,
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
    /// The copy of `id` that `role` holds, in any state. `likely_name` usually saves a search.
    pub(in crate::queue) fn held(
        &mut self,
        id: &str,
        role: &RoleName,
        likely_name: &OsStr,
        except: Option<&Path>,
    ) -> io::Result<Option<Item>> {
        let roles = self.roles.clone();
        self.find(id, &Folder::RECEIVED, likely_name, |path, handoff| {
            // In `failed/`, only a recipient's copy is mail that was given up. The rest are sends.
            let is_received = !path.starts_with(Folder::Failed.path()) || handoff.get(header::RECIPIENT).is_some();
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
        if found.is_none() {
            for (_, path) in self.in_archive(&[id].into())? {
                let was_there = |item: &Item| {
                    self.roles.folder_of(&item.path, &item.handoff).is_some_and(|it| folders.contains(&it))
                };
                found = found.or(examine(path)?.filter(was_there));
            }
        }
        Ok(found)
    }

    /// The archived files of `ids`, each with its id. An id tells its day, so no other day is listed.
    pub(super) fn in_archive(&mut self, ids: &HashSet<&str>) -> io::Result<Vec<(String, PathBuf)>> {
        let day_to_list = |id: &&str| {
            layout::day_of(id).filter(|day| self.ids.as_ref().is_none_or(|known| known.may_be_archived(day, id)))
        };
        let (days, mut found) = (ids.iter().filter_map(day_to_list).collect::<BTreeSet<PathBuf>>(), Vec::new());
        for day in days {
            for entry in self.store.list(&day)? {
                let Some(StandardName { id, .. }) = StandardName::parse(&entry.name) else { continue };
                self.ids.iter_mut().for_each(|known| _ = known.archived.insert(name::fingerprint(id)));
                found.extend(ids.contains(id).then(|| (id.to_owned(), day.join(&entry.name))));
            }
            self.ids.iter_mut().for_each(|known| _ = known.days.insert(day.clone()));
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
