//! The latest sends of each role. Notices are left out, since no agent wrote them.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;

use super::Index;
use crate::handoff::name::{self, StandardName};
use crate::handoff::{Handoff, RoleName, header};
use crate::store::{Folder, Store, layout};

pub const MAX_RECENT_SENDS: usize = 1000;

/// The few headers that the index keeps of a sent handoff.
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

struct SentFile {
    path: PathBuf,
    /// The file's headers, once they have been read.
    summary: Option<Arc<Sending>>,
}

/// The latest sends of each sender, in sending order.
#[derive(Default)]
pub(super) struct RecentSends(HashMap<String, BTreeMap<Vec<u8>, SentFile>>);

impl RecentSends {
    fn add(&mut self, dir: &Path, name: &OsStr) {
        if StandardName::parse(name).is_some_and(|standard| name::is_of_a_notice(standard.id)) {
            return;
        }
        let Some(sender) = name::sender_in(name) else { return };
        let sends = self.0.entry(sender.to_owned()).or_default();
        let key = name::without_priority(name).to_vec();
        sends.entry(key).or_insert_with(|| SentFile { path: dir.join(name), summary: None });
        if sends.len() > MAX_RECENT_SENDS {
            sends.pop_first();
        }
    }

    fn latest(&mut self, store: &Store, sender: &RoleName, limit: usize) -> io::Result<Vec<Arc<Sending>>> {
        let Some(own) = self.0.get_mut(sender.as_str()) else { return Ok(Vec::new()) };
        let mut recent = Vec::new();
        for SentFile { path, summary } in own.values_mut().rev().take(limit) {
            if summary.is_none() {
                *summary = store.read_headers(path)?.map(|headers| Arc::new(Sending::of(&headers)));
            }
            recent.extend(summary.clone());
        }
        Ok(recent)
    }
}

impl Index {
    pub(super) fn update_sends(&mut self, path: &Path) -> io::Result<()> {
        match &mut self.cache.sends {
            Some(sends) if self.store.exists(path)? => sends.add(Folder::Sent.path(), layout::file_name(path)),
            // A send has left, so an older one becomes recent, and only a new listing can say which.
            _ => {
                self.cache.sends = None;
                self.cache.archived_sends = None;
            }
        }
        Ok(())
    }

    /// The latest sends of `sender` in `sent/`, newest first, up to `limit` of them.
    pub fn recent_sends(&mut self, sender: &RoleName, limit: usize) -> io::Result<Vec<Arc<Sending>>> {
        if self.cache.sends.is_none() {
            let mut sends = RecentSends::default();
            self.store.list(Folder::Sent.path())?.iter().for_each(|entry| sends.add(Folder::Sent.path(), &entry.name));
            self.cache.sends = Some(sends);
        }
        self.cache.sends.get_or_insert_default().latest(&self.store, sender, limit)
    }

    /// The latest sends of `sender` in the last few days of the archive, newest first.
    pub fn archived_sends(&mut self, sender: &RoleName, limit: usize) -> io::Result<Vec<Arc<Sending>>> {
        const MAX_DAYS: usize = 7;
        let days = self.store.archived_days()?;
        // Drop the cache if one of its days has been deleted.
        let has_day = |send: &SentFile| days.contains(layout::parent(&send.path));
        self.cache.archived_sends.take_if(|sends| !sends.0.values().flat_map(BTreeMap::values).all(has_day));
        if self.cache.archived_sends.is_none() {
            let mut sends = RecentSends::default();
            for day in days.iter().rev().take(MAX_DAYS) {
                let is_own = |name: &OsStr| name::sender_in(name).is_some_and(|it| self.roles.role(it).is_some());
                self.store.list(day)?.iter().filter(|it| is_own(&it.name)).for_each(|it| sends.add(day, &it.name));
            }
            self.cache.archived_sends = Some(sends);
        }
        self.cache.archived_sends.get_or_insert_default().latest(&self.store, sender, limit)
    }
}
