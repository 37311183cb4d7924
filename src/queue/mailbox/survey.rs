//! Reading a mailbox's work in process, and counting its mail. No lock is taken, so a long scan delays no mail.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;

use super::{LocalRoles, Mailbox, Reader};
use crate::handoff::{Handoff, RoleName, StandardName, header, name};
use crate::store::{Entry, FileKind, Folder, ParsedHandoff, Store, is_temporary, layout};

/// A parsed handoff with the path of its file.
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
pub enum CurrentWork {
    Assigned(Assignment),
    Ambiguous(Vec<PathBuf>),
    None,
}

/// A file in a mail folder that is not a valid handoff.
pub struct Damaged {
    pub path: PathBuf,
    pub reason: String,
}

/// The result of reading `in_process/`: the claimed work, the damaged files and the empty batches.
#[derive(Default)]
pub struct InProcess {
    pub assignments: Vec<Assignment>,
    pub damaged: Vec<Damaged>,
    pub empty_batches: Vec<PathBuf>,
}

type Load = fn(&Store, &Path) -> io::Result<Option<ParsedHandoff>>;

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

    pub fn work_of(&self, reader: &Reader) -> CurrentWork {
        let own: Vec<&Assignment> = self.assignments.iter().filter(|assignment| assignment.reader == *reader).collect();
        match own.as_slice() {
            [] => CurrentWork::None,
            [only] => CurrentWork::Assigned((*only).clone()),
            several => CurrentWork::Ambiguous(several.iter().map(|assignment| assignment.path.clone()).collect()),
        }
    }
}

/// How many handoffs a role has in each folder.
#[derive(Debug, Default)]
pub struct Totals {
    counts: HashMap<Folder, usize>,
    /// The path of the waiting handoff whose file name has the earliest time.
    pub oldest_waiting: Option<PathBuf>,
}

impl Totals {
    pub fn of(&self, folder: Folder) -> usize {
        self.counts.get(&folder).copied().unwrap_or(0)
    }
}

/// Read-only scans of a mailbox's folders. Call `Mailbox::locate` first, to open the store's directory.
impl Mailbox {
    pub fn tally(&self) -> io::Result<HashMap<RoleName, Totals>> {
        let roles = self.roles();
        let mut tallies: HashMap<_, _> = roles.names.iter().map(|role| (role.clone(), Totals::default())).collect();
        for folder in [Folder::Blocked, Folder::New, Folder::InProcess, Folder::Completed, Folder::Sent, Folder::Failed]
        {
            self.store.walk(folder, |dir, entry| {
                let is_failed_draft = folder == Folder::Failed && !entry.is_batch() && !is_temporary(&entry.name);
                if !(name::is_handoff(&entry.name) || is_failed_draft) {
                    return Ok(());
                }
                let role = if roles.is_shared() { self.role_of_file(folder, &dir.join(&entry.name))? } else { None };
                let role = role.as_ref().or(roles.names.first());
                let Some(tally) = role.and_then(|role| tallies.get_mut(role)) else { return Ok(()) };
                *tally.counts.entry(folder).or_default() += 1;
                let age_key = name::without_priority;
                let is_older = |oldest: &PathBuf| age_key(&entry.name) < age_key(layout::file_name(oldest));
                if folder == Folder::New && tally.oldest_waiting.as_ref().is_none_or(is_older) {
                    tally.oldest_waiting = Some(dir.join(&entry.name));
                }
                Ok(())
            })?;
        }
        Ok(tallies)
    }

    /// Returns the role to count a file for in a shared worktree: the recipient of received mail, or else the sender.
    fn role_of_file(&self, folder: Folder, path: &Path) -> io::Result<Option<RoleName>> {
        let roles = self.roles();
        let local = |name: &str| roles.role(name).map(|role| role.name.clone());
        let local_party = |headers: Handoff| local(headers.get(header::RECIPIENT).unwrap_or(headers.sender()));
        Ok(match (folder, StandardName::parse(layout::file_name(path))) {
            (Folder::Sent, Some(name)) => local(name.sender),
            (Folder::Sent | Folder::Failed, _) => self.store.read_headers(path)?.and_then(local_party),
            _ => roles.owner_at(&self.store, path)?.cloned(),
        })
    }

    pub fn current_work(&self, reader: &Reader) -> io::Result<CurrentWork> {
        Ok(self.index()?.in_process(Some(reader))?.work_of(reader))
    }

    pub fn work_in_process(&self) -> io::Result<Vec<Assignment>> {
        Ok(InProcess::read_all(&self.store, &self.roles())?.assignments)
    }

    /// Returns the id and role of the copy at `path`. If its name contains the id, the file need not still be there.
    #[cfg(feature = "relay")]
    pub fn copy_at(&self, path: &Path) -> io::Result<Option<super::CopyId>> {
        let id = self.store.id_at(layout::parent(path), layout::file_name(path))?;
        let role = self.roles().owner_at(&self.store, path)?.cloned();
        Ok(id.zip(role).map(|(id, role)| super::CopyId { id, role }))
    }

    /// The paths of the handoffs in `folder`, batches included.
    pub fn handoffs_in(&self, folder: Folder) -> io::Result<Vec<PathBuf>> {
        Ok(self.handoffs_with_inodes_in(folder)?.into_iter().map(|(path, _)| path).collect())
    }

    pub fn handoffs_with_inodes_in(&self, folder: Folder) -> io::Result<Vec<(PathBuf, u64)>> {
        let mut files = Vec::new();
        self.store.walk(folder, |dir, entry| {
            if name::is_handoff(&entry.name) {
                files.push((dir.join(&entry.name), entry.inode));
            }
            Ok(())
        })?;
        Ok(files)
    }
}
