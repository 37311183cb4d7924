//! What is in process, and for whom.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;

use super::mailbox::Residents;
use crate::handoff::{Handoff, RoleName, WorkerName, header, name};
use crate::store::{Folder, Store};

/// Whoever has one current task: a role, or one named worker of a role.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reader {
    pub role: RoleName,
    pub worker: Option<WorkerName>,
}

impl Residents {
    /// Who reads as `name`. Where roles share the worktree, `name` or `caller` has to be one of them.
    pub fn reader(&self, caller: Option<&RoleName>, name: Option<&WorkerName>) -> Option<Reader> {
        if let Some(role) = name.and_then(|name| self.role(name.as_str())).filter(|_| self.is_shared()) {
            return Some(Reader { role: role.name.clone(), worker: None });
        }
        let role = if self.is_shared() { &self.role(caller?.as_str())?.name } else { self.names.first()? };
        Some(Reader { role: role.clone(), worker: name.cloned() })
    }
}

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

/// What `next` has to say.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Work {
    Assigned(Assignment),
    Ambiguous(Vec<PathBuf>),
    None,
}

/// All of `in_process/`. The handoffs may lack their bodies.
#[derive(Default)]
pub(super) struct InProcess {
    pub assignments: Vec<Assignment>,
    /// With the reasons.
    pub damaged: Vec<(PathBuf, String)>,
    pub empty_batches: Vec<PathBuf>,
}

impl InProcess {
    pub fn read(store: &Store, residents: &Residents) -> io::Result<Self> {
        let mut all = Self::default();
        let mut entries = store.disk().list(Folder::InProcess.path())?;
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        for entry in entries.into_iter().filter(|entry| entry.is_batch() || name::is_handoff(&entry.name)) {
            let path = Folder::InProcess.join(&entry.name);
            let files = match entry.is_batch() {
                true => store.handoff_names(&path)?.into_iter().map(|name| path.join(name)).collect(),
                false => vec![path.clone()],
            };
            let mut items = Vec::new();
            for file in files {
                match store.load_head(&file)? {
                    Some(Ok(handoff)) => items.push(Item { path: file, handoff }),
                    Some(Err(reason)) => all.damaged.push((file, reason)),
                    None => {}
                }
            }
            let reader = |item: &Item| {
                Some(Reader { role: residents.owner(&item.handoff)?.clone(), worker: item.handoff.worker() })
            };
            match items.first().and_then(reader) {
                Some(reader) => all.assignments.push(Assignment { reader, path, items }),
                None if entry.is_batch() => all.empty_batches.push(path),
                None => {}
            }
        }
        Ok(all)
    }

    pub fn work_of(&self, reader: &Reader) -> Work {
        match self.assignments.iter().filter(|assignment| assignment.reader == *reader).collect::<Vec<_>>().as_slice() {
            [] => Work::None,
            [only] => Work::Assigned((*only).clone()),
            several => Work::Ambiguous(several.iter().map(|assignment| assignment.path.clone()).collect()),
        }
    }
}
