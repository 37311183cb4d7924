//! Reading a mailbox for the people who watch. It takes no lock, so a long look holds up no mail.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use super::failed::{self, FailedWork};
use super::{Assignment, InProcess, Mailbox};
use crate::handoff::name::{self, StandardName};
use crate::handoff::{Handoff, Report, RoleName, header};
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

/// Call `reach` before any of these.
impl Mailbox {
    pub fn tally(&self) -> io::Result<HashMap<RoleName, Tally>> {
        let roles = self.roles();
        let mut tallies: HashMap<RoleName, Tally> =
            roles.names.iter().map(|role| (role.clone(), Tally::default())).collect();
        for folder in [Folder::New, Folder::InProcess, Folder::Completed, Folder::Sent, Folder::Failed] {
            self.store.walk(folder, |dir, entry| {
                let is_failed_draft =
                    folder == Folder::Failed && !entry.is_batch() && layout::subject_of_error(&entry.name).is_none();
                if !(name::is_handoff(&entry.name) || is_failed_draft) {
                    return Ok(());
                }
                let role = match roles.is_shared() {
                    true => self.role_counting(folder, &dir.join(&entry.name))?,
                    false => None,
                };
                let Some(tally) = role.as_ref().or(roles.names.first()).and_then(|role| tallies.get_mut(role)) else {
                    return Ok(());
                };
                *tally.counts.entry(folder).or_default() += 1;
                let is_older = |oldest: &PathBuf| {
                    name::without_priority(&entry.name) < name::without_priority(layout::file_name(oldest))
                };
                if folder == Folder::New && tally.oldest_waiting.as_ref().is_none_or(is_older) {
                    tally.oldest_waiting = Some(dir.join(&entry.name));
                }
                Ok(())
            })?;
        }
        Ok(tallies)
    }

    /// Which of the roles that share this worktree a file belongs to: its sender, unless it was received.
    fn role_counting(&self, folder: Folder, path: &Path) -> io::Result<Option<RoleName>> {
        let roles = self.roles();
        let local = |name: &str| roles.role(name).map(|role| role.name.clone());
        Ok(match (folder, StandardName::parse(layout::file_name(path))) {
            (Folder::Sent, Some(name)) => local(name.sender),
            (Folder::Sent | Folder::Failed, _) => self
                .read_headers(path)?
                .and_then(|headers| local(headers.get(header::RECIPIENT).unwrap_or(headers.sender()))),
            _ => roles.owner_at(&self.store, path)?.cloned(),
        })
    }

    pub fn archived_days(&self) -> io::Result<BTreeSet<PathBuf>> {
        self.store.archived_days()
    }

    pub fn work_in_process(&self) -> io::Result<Vec<Assignment>> {
        Ok(InProcess::read_all(&self.store, &self.roles())?.assignments)
    }

    /// The headers of the handoff at `path`, if it is one.
    pub fn read_headers(&self, path: &Path) -> io::Result<Option<Handoff>> {
        self.store.read_headers(path)
    }

    /// Which copy is at `path`. A standard name tells even if the file has moved on.
    #[cfg(feature = "relay")]
    pub fn copy_at(&self, path: &Path) -> io::Result<Option<super::index::CopyId>> {
        let id = self.store.id_at(layout::parent(path), layout::file_name(path))?;
        Ok(id
            .zip(self.roles().owner_at(&self.store, path)?.cloned())
            .map(|(id, role)| super::index::CopyId { id, role }))
    }

    #[cfg(feature = "relay")]
    pub fn files_in(&self, batch: &Path) -> io::Result<Vec<PathBuf>> {
        self.store.files_in(batch)
    }

    /// The bytes of a file, cut just past the size of the largest handoff.
    pub fn read(&self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        self.store.read(path)
    }

    /// Why `path` is in `failed/`.
    pub fn report_on(&self, path: &Path) -> io::Result<Option<Report>> {
        self.store.report_on(path)
    }

    pub fn failed_work_at(&self, path: &Path) -> io::Result<Option<FailedWork>> {
        failed::work_at(&self.store, path)
    }

    /// The paths of the handoffs in `folder`, batches included.
    pub fn handoffs_in(&self, folder: Folder) -> io::Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        self.store.walk(folder, |dir, entry| {
            paths.extend(name::is_handoff(&entry.name).then(|| dir.join(&entry.name)));
            Ok(())
        })?;
        Ok(paths)
    }
}
