//! Reading the tasks and batches in `in_process/`, and who has each.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;

use super::{LocalRoles, Reader};
use crate::handoff::{Handoff, header};
use crate::store::{Entry, FileKind, Folder, Parsed, Store};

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
    /// The handoffs of the task or batch. There is always at least one.
    pub items: Vec<Item>,
}

impl Assignment {
    pub fn is_batch(&self) -> bool {
        self.items.first().is_some_and(|item| item.path != self.path)
    }

    /// The time since this work was claimed.
    pub fn age(&self, now: Timestamp) -> Option<Duration> {
        let claimed = self.items.iter().filter_map(|item| item.handoff.time(header::DEQUEUED_AT)).min()?;
        Some(now.duration_since(claimed).try_into().unwrap_or_default())
    }

    /// A short description, such as `cave-setup from coder (+2)`.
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

/// A file in a mail folder that is not a valid handoff.
pub struct Damaged {
    pub path: PathBuf,
    pub reason: String,
}

/// Some or all of what is in `in_process/`.
#[derive(Default)]
pub struct InProcess {
    pub assignments: Vec<Assignment>,
    pub damaged: Vec<Damaged>,
    pub empty_batches: Vec<PathBuf>,
}

type Load = fn(&Store, &Path) -> io::Result<Option<Parsed>>;

impl InProcess {
    /// Reads all of `in_process/`. The handoffs may lack their bodies.
    pub fn read_all(store: &Store, roles: &LocalRoles) -> io::Result<Self> {
        let names: BTreeSet<_> = store.list(Folder::InProcess.path())?.into_iter().map(|entry| entry.name).collect();
        Self::read(store, roles, &names, Store::load_headers)
    }

    /// Reads the tasks and batches with these names. A name that is missing, or is not mail, is skipped.
    pub(super) fn read(store: &Store, roles: &LocalRoles, names: &BTreeSet<OsString>, load: Load) -> io::Result<Self> {
        let mut found = Self::default();
        for path in names.iter().map(|name| Folder::InProcess.join(name)) {
            let (files, is_batch) = match Entry::of(&path) {
                Entry::Mail { .. } => (vec![path.clone()], false),
                Entry::Batch(_) if store.stat(&path)?.is_some_and(|stat| stat.kind == FileKind::Directory) => {
                    (store.files_in(&path)?, true)
                }
                _ => continue,
            };
            let mut items = Vec::new();
            for path in files {
                match load(store, &path)? {
                    Some(Ok(handoff)) => items.push(Item { path, handoff }),
                    Some(Err(reason)) => found.damaged.push(Damaged { path, reason }),
                    None => {}
                }
            }
            let first = items.first().map(|item| &item.handoff);
            match first.and_then(|first| Some(Reader { role: roles.owner(first)?.clone(), worker: first.worker() })) {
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
