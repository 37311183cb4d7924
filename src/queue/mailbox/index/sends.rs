//! The latest sends of each role. Notices are left out, since no agent wrote them.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;

use super::Index;
use crate::handoff::name::{self, StandardName};
use crate::handoff::{Handoff, RoleName, header};
use crate::store::{Folder, Store, layout};

pub const MAX_RECENT_SENDS: usize = 1000;

/// The little that is kept of a sender's copy.
#[derive(Debug)]
pub struct Sending {
    pub id: String,
    pub to: Vec<String>,
    pub task: Option<String>,
    pub created_at: Option<Timestamp>,
}

impl Sending {
    pub fn of(headers: &Handoff) -> Self {
        Self {
            id: headers.id().to_owned(),
            to: headers.recipients().map(str::to_owned).collect(),
            task: headers.get(header::TASK).map(str::to_owned),
            created_at: headers.time(header::CREATED_AT),
        }
    }
}

struct Send {
    path: PathBuf,
    /// Once the file has been read.
    sending: Option<Arc<Sending>>,
}

/// By sender, and then in sending order.
#[derive(Default)]
pub(super) struct RecentSends(HashMap<String, BTreeMap<Vec<u8>, Send>>);

impl RecentSends {
    fn add(&mut self, dir: &Path, name: &OsStr) {
        let is_notice = StandardName::parse(name).is_some_and(|standard| name::is_of_a_notice(standard.id));
        let Some(sender) = name::sender_in(name).filter(|_| !is_notice) else { return };
        let sends = self.0.entry(sender.to_owned()).or_default();
        sends
            .entry(name::without_priority(name).to_vec())
            .or_insert_with(|| Send { path: dir.join(name), sending: None });
        if sends.len() > MAX_RECENT_SENDS {
            sends.pop_first();
        }
    }

    fn latest(&mut self, store: &Store, sender: &RoleName, most: usize) -> io::Result<Vec<Arc<Sending>>> {
        let (own, mut recent) = (self.0.get_mut(sender.as_str()), Vec::new());
        for Send { path, sending } in own.into_iter().flat_map(BTreeMap::values_mut).rev().take(most) {
            if sending.is_none() {
                *sending = store.read_headers(path)?.map(|headers| Arc::new(Sending::of(&headers)));
            }
            recent.extend(sending.clone());
        }
        Ok(recent)
    }
}

impl Index {
    pub(super) fn update_sends(&mut self, path: &Path) -> io::Result<()> {
        match &mut self.sends {
            Some(sends) if self.store.exists(path)? => sends.add(Folder::Sent.path(), layout::file_name(path)),
            // An older send takes the place of this one, and only a listing tells which.
            _ => (self.sends, self.archived_sends) = (None, None),
        }
        Ok(())
    }

    /// Up to `most` of the handoffs of `sender` in `sent/`, the latest first.
    pub fn recent_sends(&mut self, sender: &RoleName, most: usize) -> io::Result<Vec<Arc<Sending>>> {
        if self.sends.is_none() {
            let mut sends = RecentSends::default();
            self.store.list(Folder::Sent.path())?.iter().for_each(|entry| sends.add(Folder::Sent.path(), &entry.name));
            self.sends = Some(sends);
        }
        self.sends.get_or_insert_default().latest(&self.store, sender, most)
    }

    /// The same, from the last few days of the archive.
    pub fn archived_sends(&mut self, sender: &RoleName, most: usize) -> io::Result<Vec<Arc<Sending>>> {
        const MAX_DAYS: usize = 7;
        let days = self.store.archived_days()?;
        // A day that has been deleted takes its sends with it.
        let has_day = |send: &Send| days.contains(layout::parent(&send.path));
        self.archived_sends.take_if(|sends| !sends.0.values().flat_map(BTreeMap::values).all(has_day));
        if self.archived_sends.is_none() {
            let mut sends = RecentSends::default();
            for day in days.iter().rev().take(MAX_DAYS) {
                let is_own = |name: &&OsString| name::sender_in(name).is_some_and(|it| self.roles.role(it).is_some());
                self.store
                    .list(day)?
                    .iter()
                    .map(|entry| &entry.name)
                    .filter(is_own)
                    .for_each(|name| sends.add(day, name));
            }
            self.archived_sends = Some(sends);
        }
        self.archived_sends.get_or_insert_default().latest(&self.store, sender, most)
    }
}
