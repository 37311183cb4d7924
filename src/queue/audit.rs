//! Looking for what is wrong in the stores. It changes nothing and takes no lock.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use super::index::id_at;
use super::sequence::ABANDONED_AFTER;
use super::work::InProcess;
use super::{Mailbox, Reader, Swarm, Work};
use crate::handoff::name::{self, Standard};
use crate::handoff::{RoleName, header};
use crate::store::layout::{self, SEQUENCE_LOCK};
use crate::store::{FileKind, Folder, if_present};

/// Paths are relative to the mailbox.
#[derive(Debug)]
pub enum Flaw {
    Ambiguous {
        reader: Reader,
        paths: Vec<PathBuf>,
    },
    Damaged {
        path: PathBuf,
        reason: String,
    },
    /// One id in two states.
    Repeated {
        path: PathBuf,
        other: PathBuf,
    },
    /// What an interrupted script or move left behind.
    Leftover {
        path: PathBuf,
    },
    /// A file in `inbox/new/` that no claim looks at.
    Stray {
        path: PathBuf,
    },
    /// A handoff in `sent/` or `failed/` that some of its recipients do not hold.
    Gap {
        path: PathBuf,
        lacking: Vec<RoleName>,
    },
    Unreadable(io::Error),
}

/// The ids that each role holds, as hashes.
type Holdings = HashMap<RoleName, HashSet<u64>>;

impl Swarm {
    /// The flaws of `mailboxes`, which have been reached.
    pub fn audit<'a>(&self, mailboxes: &[&'a Mailbox]) -> Vec<(&'a Mailbox, Flaw)> {
        // Sends are listed first and inboxes in the order that mail moves, so traffic makes no false gaps.
        let sends: Vec<_> = mailboxes
            .iter()
            .map(|mailbox| Ok([mailbox.handoffs_in(Folder::Sent)?, mailbox.handoffs_in(Folder::Failed)?].concat()))
            .collect();
        let mut holdings = Holdings::new();
        let inboxes: Vec<_> = mailboxes.iter().map(|mailbox| mailbox.audit_inbox(&mut holdings)).collect();
        let mut flaws = Vec::new();
        for ((&mailbox, sends), inbox) in mailboxes.iter().zip(sends).zip(inboxes) {
            for found in [inbox, sends.and_then(|sends| mailbox.find_gaps(sends, &holdings))] {
                flaws.extend(
                    found.unwrap_or_else(|error| vec![Flaw::Unreadable(error)]).into_iter().map(|flaw| (mailbox, flaw)),
                );
            }
        }
        flaws
    }
}

impl Mailbox {
    fn audit_inbox(&self, holdings: &mut Holdings) -> io::Result<Vec<Flaw>> {
        let residents = self.residents();
        let mut flaws = self.audit_in_process()?;
        let mut held: Holdings = residents.names.iter().map(|role| (role.clone(), HashSet::new())).collect();
        let mut unfinished: HashMap<(u64, &RoleName), PathBuf> = HashMap::new();
        for folder in [Folder::New, Folder::InProcess, Folder::Completed, Folder::Failed] {
            self.store.walk(folder, |dir, entry| {
                let path = dir.join(&entry.name);
                let is_leftover = layout::is_restamp(&entry.name) || folder == Folder::New && entry.is_batch();
                if is_leftover && self.is_old(&path)? {
                    flaws.push(Flaw::Leftover { path });
                    return Ok(());
                }
                let is_stray = !name::is_handoff(&entry.name) && !layout::is_temporary(&entry.name);
                if folder == Folder::New && entry.kind == FileKind::File && is_stray {
                    flaws.push(Flaw::Stray { path });
                    return Ok(());
                }
                if folder == Folder::New
                    && name::is_handoff(&entry.name)
                    && let Some(Err(reason)) = self.store.load_head(&path)?
                {
                    flaws.push(Flaw::Damaged { path, reason });
                    return Ok(());
                }
                let is_own_send = folder == Folder::Failed
                    && self.head(&path)?.is_none_or(|head| head.get(header::RECIPIENT).is_none());
                let Some(id) = id_at(&self.store, dir, &entry.name)?.filter(|_| !is_own_send) else { return Ok(()) };
                let (hash, Some(role)) = (name::fingerprint(&id), residents.owner_at(&self.store, &path)?) else {
                    return Ok(());
                };
                held.get_mut(role).map(|ids| ids.insert(hash));
                if let Some(other) = unfinished.get(&(hash, role)).filter(|_| folder != Folder::Failed)
                    && self.store.exists(other)?
                    && self.store.exists(&path)?
                {
                    flaws.push(Flaw::Repeated { path: other.clone(), other: path.clone() });
                }
                if matches!(folder, Folder::New | Folder::InProcess) {
                    unfinished.insert((hash, role), path);
                }
                Ok(())
            })?;
        }
        holdings.extend(held);
        Ok(flaws)
    }

    fn audit_in_process(&self) -> io::Result<Vec<Flaw>> {
        let in_process = if_present(InProcess::read(&self.store, &self.residents()))?.unwrap_or_default();
        let mut flaws = Vec::new();
        let mut seen = HashSet::new();
        for reader in
            in_process.assignments.iter().map(|assignment| &assignment.reader).filter(|&reader| seen.insert(reader))
        {
            if let Work::Ambiguous(paths) = in_process.work_of(reader) {
                flaws.push(Flaw::Ambiguous { reader: reader.clone(), paths });
            }
        }
        flaws.extend(in_process.damaged.into_iter().map(|(path, reason)| Flaw::Damaged { path, reason }));
        for path in in_process.empty_batches.into_iter().chain([SEQUENCE_LOCK.into()]) {
            if self.is_old(&path)? {
                flaws.push(Flaw::Leftover { path });
            }
        }
        Ok(flaws)
    }

    fn is_old(&self, path: &Path) -> io::Result<bool> {
        Ok(self.store.stat(path)?.is_some_and(|stat| stat.kind != FileKind::Other && stat.age() >= ABANDONED_AFTER))
    }

    fn find_gaps(&self, sends: Vec<PathBuf>, holdings: &Holdings) -> io::Result<Vec<Flaw>> {
        let by_name: HashMap<&str, (&RoleName, &HashSet<u64>)> =
            holdings.iter().map(|(role, ids)| (role.as_str(), (role, ids))).collect();
        let lacking = |id: &str, recipients: &mut dyn Iterator<Item = &str>| -> Vec<RoleName> {
            let hash = name::fingerprint(id);
            recipients
                .filter_map(|name| by_name.get(name))
                .filter(|(_, ids)| !ids.contains(&hash))
                .map(|&(role, _)| role.clone())
                .collect()
        };
        let mut flaws = Vec::new();
        for path in sends {
            let by_its_name = Standard::parse(layout::file_name(&path))
                .and_then(|name| Some(lacking(name.id, &mut name.recipients()?)));
            if by_its_name.is_some_and(|lacking| lacking.is_empty()) {
                continue;
            }
            let Some(head) = self.head(&path)?.filter(|head| head.get(header::RECIPIENT).is_none()) else { continue };
            let was_refused =
                self.report_on(&path)?.is_some_and(|report| report.failure == crate::handoff::Failure::Invalid);
            let lacking = lacking(head.id(), &mut head.recipients());
            if !lacking.is_empty() && !was_refused {
                flaws.push(Flaw::Gap { path, lacking });
            }
        }
        Ok(flaws)
    }
}
