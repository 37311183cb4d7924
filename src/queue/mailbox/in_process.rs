//! What is in process, and for whom.

use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;

use super::Reader;
use super::local_roles::LocalRoles;
use crate::handoff::{Handoff, header};
use crate::store::{Entry, FileKind, Folder, Store};

/// A handoff, and where it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    pub path: PathBuf,
    pub handoff: Handoff,
}

/// A task or a batch in `in_process/`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub reader: Reader,
    /// The task's file, or the batch's directory.
    pub path: PathBuf,
    /// Never empty.
    pub items: Vec<Item>,
}

impl Assignment {
    pub fn is_batch(&self) -> bool {
        self.items.first().is_some_and(|item| item.path != self.path)
    }

    /// How long ago it was claimed.
    pub fn age(&self, now: Timestamp) -> Option<Duration> {
        let claimed = self.items.iter().filter_map(|item| item.handoff.time(header::DEQUEUED_AT)).min()?;
        Some(now.duration_since(claimed).try_into().unwrap_or_default())
    }

    /// As in `cave-setup from coder (+2)`.
    pub fn summary(&self) -> String {
        let Some((Item { handoff, .. }, rest)) = self.items.split_first() else { return String::new() };
        let more = if rest.is_empty() { String::new() } else { format!(" (+{})", rest.len()) };
        format!("{} from {}{more}", handoff.subject(), handoff.sender())
    }
}

/// What one reader has in process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Work {
    Assigned(Assignment),
    Ambiguous(Vec<PathBuf>),
    None,
}

/// A file in a queue that is no handoff.
pub struct Damaged {
    pub path: PathBuf,
    pub reason: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Headers,
    Whole,
}

/// Some or all of what is in `in_process/`.
#[derive(Default)]
pub struct InProcess {
    pub assignments: Vec<Assignment>,
    pub damaged: Vec<Damaged>,
    pub empty_batches: Vec<PathBuf>,
}

impl InProcess {
    /// The handoffs may lack their bodies.
    pub fn read_all(store: &Store, roles: &LocalRoles) -> io::Result<Self> {
        let mut entries = store.list(Folder::InProcess.path())?;
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Self::read(store, roles, entries.iter().map(|entry| entry.name.as_os_str()), Detail::Headers)
    }

    /// Reads the tasks and batches that have these names. Other names, and those that are gone, are passed over.
    pub fn read<'a>(
        store: &Store,
        roles: &LocalRoles,
        names: impl IntoIterator<Item = &'a OsStr>,
        detail: Detail,
    ) -> io::Result<Self> {
        let mut found = Self::default();
        for path in names.into_iter().map(|name| Folder::InProcess.join(name)) {
            let (files, is_batch) = match Entry::of(&path) {
                Entry::Mail { .. } => (vec![path.clone()], false),
                Entry::Batch(_) if store.stat(&path)?.is_some_and(|stat| stat.kind == FileKind::Directory) => {
                    (store.files_in(&path)?, true)
                }
                _ => continue,
            };
            let mut items = Vec::new();
            for path in files {
                match if detail == Detail::Whole { store.load(&path)? } else { store.load_headers(&path)? } {
                    Some(Ok(handoff)) => items.push(Item { path, handoff }),
                    Some(Err(reason)) => found.damaged.push(Damaged { path, reason }),
                    None => {}
                }
            }
            let reader =
                |item: &Item| Some(Reader { role: roles.owner(&item.handoff)?.clone(), worker: item.handoff.worker() });
            match items.first().and_then(reader) {
                Some(reader) => found.assignments.push(Assignment { reader, path, items }),
                None if is_batch => found.empty_batches.push(path),
                None => {}
            }
        }
        Ok(found)
    }

    pub fn work_of(&self, reader: &Reader) -> Work {
        let own: Vec<&Assignment> = self.assignments.iter().filter(|assignment| assignment.reader == *reader).collect();
        match own.as_slice() {
            [] => Work::None,
            [only] => Work::Assigned((*only).clone()),
            several => Work::Ambiguous(several.iter().map(|assignment| assignment.path.clone()).collect()),
        }
    }
}
