//! Reading a mailbox for status and history. No lock is taken, so a long scan delays no mail.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use super::{Assignment, InProcess, Mailbox};
use crate::handoff::{Handoff, RoleName, StandardName, header, name};
use crate::store::{Folder, layout};

/// How many handoffs a role has in each folder.
#[derive(Debug, Default)]
pub struct Tally {
    counts: HashMap<Folder, usize>,
    /// The handoff that has waited longest, going by its name.
    pub oldest_waiting: Option<PathBuf>,
}

impl Tally {
    pub fn of(&self, folder: Folder) -> usize {
        self.counts.get(&folder).copied().unwrap_or(0)
    }
}

/// Call `locate` before any of these methods.
impl Mailbox {
    pub fn tally(&self) -> io::Result<HashMap<RoleName, Tally>> {
        let roles = self.roles();
        let mut tallies: HashMap<_, _> = roles.names.iter().map(|role| (role.clone(), Tally::default())).collect();
        for folder in [Folder::New, Folder::InProcess, Folder::Completed, Folder::Sent, Folder::Failed] {
            self.store.walk(folder, |dir, entry| {
                let is_report = || layout::subject_of_error(&entry.name).is_some();
                let is_failed_draft = folder == Folder::Failed && !entry.is_batch() && !is_report();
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

    /// The role of a shared worktree that a file is counted for: its recipient, or its sender if it was not received.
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

    pub fn work_in_process(&self) -> io::Result<Vec<Assignment>> {
        Ok(InProcess::read_all(&self.store, &self.roles())?.assignments)
    }

    /// Identifies the copy at `path`. With a standard name, this works even after the file has moved.
    #[cfg(feature = "relay")]
    pub fn copy_at(&self, path: &Path) -> io::Result<Option<super::CopyId>> {
        let id = self.store.id_at(layout::parent(path), layout::file_name(path))?;
        let role = self.roles().owner_at(&self.store, path)?.cloned();
        Ok(id.zip(role).map(|(id, role)| super::CopyId { id, role }))
    }

    /// The paths of the handoffs in `folder`, batches included.
    pub fn handoffs_in(&self, folder: Folder) -> io::Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        self.store.walk(folder, |dir, entry| {
            if name::is_handoff(&entry.name) {
                paths.push(dir.join(&entry.name));
            }
            Ok(())
        })?;
        Ok(paths)
    }
}
