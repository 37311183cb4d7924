//! Reading a mailbox for the people who watch. It takes no lock, so a long look holds up no mail.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use super::work::InProcess;
use super::{Assignment, Mailbox};
use crate::handoff::name::{self, Standard};
use crate::handoff::{Handoff, RoleName, header};
use crate::store::{Folder, IfMissing, if_present, layout};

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

impl Mailbox {
    /// Fails if the store cannot be found. Call it before the other methods here.
    pub fn reach(&self) -> io::Result<()> {
        if self.store.disk().attach(IfMissing::Fail)? == crate::store::Attachment::New {
            self.inspect()?.forget();
        }
        Ok(())
    }

    pub fn tally(&self) -> io::Result<HashMap<RoleName, Tally>> {
        let residents = self.residents();
        let mut tallies: HashMap<RoleName, Tally> =
            residents.names.iter().map(|role| (role.clone(), Tally::default())).collect();
        for folder in [Folder::New, Folder::InProcess, Folder::Completed, Folder::Sent, Folder::Failed] {
            self.store.walk(folder, |dir, entry| {
                let is_failed_draft =
                    folder == Folder::Failed && !entry.is_batch() && layout::subject_of_error(&entry.name).is_none();
                if !(name::is_handoff(&entry.name) || is_failed_draft) {
                    return Ok(());
                }
                let role = match residents.is_shared() {
                    true => self.role_counting(folder, &dir.join(&entry.name))?,
                    false => None,
                };
                let Some(tally) = role.as_ref().or(residents.names.first()).and_then(|role| tallies.get_mut(role))
                else {
                    return Ok(());
                };
                *tally.counts.entry(folder).or_default() += 1;
                let after_priority = |name: &std::ffi::OsStr| name.as_encoded_bytes().get(3..).map(<[u8]>::to_vec);
                let is_older =
                    |oldest: &PathBuf| after_priority(&entry.name) < after_priority(layout::file_name(oldest));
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
        let residents = self.residents();
        let resident = |name: &str| residents.role(name).map(|role| role.name.clone());
        Ok(match (folder, Standard::parse(layout::file_name(path))) {
            (Folder::Sent, Some(name)) => resident(name.sender),
            (Folder::Sent | Folder::Failed, _) => {
                self.head(path)?.and_then(|head| resident(head.get(header::RECIPIENT).unwrap_or(head.sender())))
            }
            _ => residents.owner_at(&self.store, path)?.cloned(),
        })
    }

    pub fn work_in_process(&self) -> io::Result<Vec<Assignment>> {
        Ok(if_present(InProcess::read(&self.store, &self.residents()))?.unwrap_or_default().assignments)
    }

    /// The headers of the handoff at `path`, if it is one.
    pub fn head(&self, path: &Path) -> io::Result<Option<Handoff>> {
        Ok(self.store.load_head(path)?.and_then(Result::ok))
    }

    pub fn has(&self, path: &Path) -> io::Result<bool> {
        self.store.exists(path)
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
