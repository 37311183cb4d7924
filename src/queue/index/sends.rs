//! The latest sends of each role. Notices are left out, since no agent wrote them.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;

use super::Index;
use crate::handoff::name::{self, Standard};
use crate::handoff::{Handoff, RoleName, header};
use crate::store::{Folder, layout};

pub const MOST_RECENT_SENDS: usize = 1000;

/// The little that is kept of a sender's copy.
#[derive(Debug)]
pub struct Sending {
    pub id: String,
    pub to: Vec<String>,
    pub task: Option<String>,
    pub created_at: Option<Timestamp>,
}

impl Sending {
    pub fn of(head: &Handoff) -> Self {
        Self {
            id: head.id().to_owned(),
            to: head.recipients().map(str::to_owned).collect(),
            task: head.get(header::TASK).map(str::to_owned),
            created_at: head.time(header::CREATED_AT),
        }
    }
}

struct Send {
    name: OsString,
    /// Once the file has been read.
    sending: Option<Arc<Sending>>,
}

/// By sender, and then in sending order.
#[derive(Default)]
pub(super) struct RecentSends(HashMap<String, BTreeMap<Vec<u8>, Send>>);

impl RecentSends {
    fn add(&mut self, name: &OsStr) {
        let is_notice = Standard::parse(name).is_some_and(|standard| name::is_of_a_notice(standard.id));
        let Some(sender) = name::sender_in(name).filter(|_| !is_notice) else { return };
        let sends = self.0.entry(sender.to_owned()).or_default();
        sends.entry(name::without_priority(name).to_vec()).or_insert(Send { name: name.to_owned(), sending: None });
        if sends.len() > MOST_RECENT_SENDS {
            sends.pop_first();
        }
    }
}

impl Index {
    pub(super) fn update_sends(&mut self, path: &Path) -> io::Result<()> {
        match &mut self.sends {
            Some(sends) if self.store.exists(path)? => sends.add(layout::file_name(path)),
            // An older send takes the place of this one, and only a listing tells which.
            _ => self.sends = None,
        }
        Ok(())
    }

    /// Up to `most` of the handoffs of `sender` in `sent/`, the latest first.
    pub fn recent_sends(&mut self, sender: &RoleName, most: usize) -> io::Result<Vec<Arc<Sending>>> {
        if self.sends.is_none() {
            let mut sends = RecentSends::default();
            self.store.list(Folder::Sent.path())?.iter().for_each(|entry| sends.add(&entry.name));
            self.sends = Some(sends);
        }
        let own = self.sends.as_mut().and_then(|sends| sends.0.get_mut(sender.as_str()));
        let mut recent = Vec::new();
        for Send { name, sending } in own.into_iter().flat_map(BTreeMap::values_mut).rev().take(most) {
            if sending.is_none() {
                *sending = self.store.head(&Folder::Sent.join(name))?.map(|head| Arc::new(Sending::of(&head)));
            }
            recent.extend(sending.clone());
        }
        Ok(recent)
    }
}
