//! Looking for what is wrong in the stores. It changes nothing and takes no lock.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use crate::handoff::name::{self, StandardName};
use crate::handoff::{RoleName, header};
use crate::queue::follow::lookup::{self, Days};
use crate::queue::mailbox::{Damaged, InProcess};
use crate::queue::{Mailbox, Reader, Work};
use crate::store::{Entry, FileKind, Folder, is_temporary, layout};
use crate::swarmforge::{leftovers, sequence_lock};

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

/// The flaws of `mailboxes`, which have been reached.
pub fn audit<'a>(mailboxes: &[&'a Mailbox]) -> Vec<(&'a Mailbox, Flaw)> {
    // Sends are listed first and inboxes in the order that mail moves, so traffic makes no false gaps.
    let sends_of =
        |mailbox: &&Mailbox| Ok([mailbox.handoffs_in(Folder::Sent)?, mailbox.handoffs_in(Folder::Failed)?].concat());
    let sends: Vec<io::Result<Vec<PathBuf>>> = mailboxes.iter().map(sends_of).collect();
    let mut holdings = Holdings::new();
    let inboxes: Vec<_> = mailboxes.iter().map(|mailbox| audit_inbox(mailbox, &mut holdings)).collect();
    // Only the days that unarchived sends are from can hide one of their copies.
    let day_of = |path: &PathBuf| layout::day_of(StandardName::parse(layout::file_name(path))?.id);
    let days = Days::Only(sends.iter().flatten().flatten().filter_map(day_of).collect());
    for file in lookup::archived_in(mailboxes, &days).unwrap_or_default() {
        let roles = file.mailbox.roles();
        if let (Some(name), Ok(Some(role))) = (file.name(), roles.owner_at(&file.mailbox.store, &file.path)) {
            holdings.entry(role.clone()).or_default().insert(name::fingerprint(name.id));
        }
    }
    let mut flaws = Vec::new();
    for ((&mailbox, sends), inbox) in mailboxes.iter().zip(sends).zip(inboxes) {
        for found in [inbox, sends.and_then(|sends| find_gaps(mailbox, sends, &holdings))] {
            let found = found.unwrap_or_else(|error| vec![Flaw::Unreadable(error)]);
            flaws.extend(found.into_iter().map(|flaw| (mailbox, flaw)));
        }
    }
    flaws
}

fn audit_inbox(mailbox: &Mailbox, holdings: &mut Holdings) -> io::Result<Vec<Flaw>> {
    let (store, roles) = (&mailbox.store, mailbox.roles());
    let mut flaws = audit_in_process(mailbox)?;
    let mut held: Holdings = roles.names.iter().map(|role| (role.clone(), HashSet::new())).collect();
    let mut unfinished: HashMap<(u64, &RoleName), PathBuf> = HashMap::new();
    for folder in [Folder::New, Folder::InProcess, Folder::Completed, Folder::Failed, Folder::Moved] {
        store.walk(folder, |dir, entry| {
            let path = dir.join(&entry.name);
            if let Some(flaw) = flaw_of_entry(mailbox, &path, entry.kind)? {
                flaws.push(flaw);
                return Ok(());
            }
            let is_own_send = folder == Folder::Failed
                && store.read_headers(&path)?.is_none_or(|headers| headers.get(header::RECIPIENT).is_none());
            let Some(id) = store.id_at(dir, &entry.name)?.filter(|_| !is_own_send) else { return Ok(()) };
            let (hash, Some(role)) = (name::fingerprint(&id), roles.owner_at(store, &path)?) else { return Ok(()) };
            held.get_mut(role).map(|ids| ids.insert(hash));
            if let Some(other) = unfinished.get(&(hash, role)).filter(|_| Folder::INBOX.contains(&folder))
                && store.exists(other)?
                && store.exists(&path)?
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

/// What is wrong with one file or directory, taken by itself.
fn flaw_of_entry(mailbox: &Mailbox, path: &Path, kind: FileKind) -> io::Result<Option<Flaw>> {
    let is_leftover = match Entry::of(path) {
        Entry::Restamp => true,
        Entry::Batch(Folder::New) => kind == FileKind::Directory,
        Entry::Mail { folder: Folder::New, .. } => {
            let reason = mailbox.store.load_headers(path)?.and_then(Result::err);
            return Ok(reason.map(|reason| Flaw::Damaged { path: path.to_owned(), reason }));
        }
        Entry::AmongMail if path.starts_with(Folder::New.path()) && kind == FileKind::File => {
            return Ok((!is_temporary(layout::file_name(path))).then(|| Flaw::Stray { path: path.to_owned() }));
        }
        _ => false,
    };
    let is_abandoned = is_leftover && leftovers::is_abandoned(&mailbox.store, mailbox.clock(), path)?;
    Ok(is_abandoned.then(|| Flaw::Leftover { path: path.to_owned() }))
}

fn audit_in_process(mailbox: &Mailbox) -> io::Result<Vec<Flaw>> {
    let in_process = InProcess::read_all(&mailbox.store, &mailbox.roles())?;
    let mut flaws = Vec::new();
    let mut seen = HashSet::new();
    for reader in in_process.assignments.iter().map(|assignment| &assignment.reader) {
        // The copies for a role elsewhere are in no batch, and those for a pool do not say whose they are.
        if seen.insert(reader)
            && !mailbox.is_elsewhere()
            && let Work::Ambiguous(paths) = in_process.work_of(reader)
        {
            flaws.push(Flaw::Ambiguous { reader: reader.clone(), paths });
        }
    }
    flaws.extend(in_process.damaged.into_iter().map(|Damaged { path, reason }| Flaw::Damaged { path, reason }));
    for path in in_process.empty_batches.into_iter().chain([sequence_lock::path().to_owned()]) {
        if leftovers::is_abandoned(&mailbox.store, mailbox.clock(), &path)? {
            flaws.push(Flaw::Leftover { path });
        }
    }
    Ok(flaws)
}

fn find_gaps(mailbox: &Mailbox, sends: Vec<PathBuf>, holdings: &Holdings) -> io::Result<Vec<Flaw>> {
    let by_name: HashMap<&str, (&RoleName, &HashSet<u64>)> =
        holdings.iter().map(|(role, ids)| (role.as_str(), (role, ids))).collect();
    let lacking = |id: &str, recipients: &mut dyn Iterator<Item = &str>| -> Vec<RoleName> {
        let hash = name::fingerprint(id);
        let known = recipients.filter_map(|name| by_name.get(name));
        known.filter(|(_, ids)| !ids.contains(&hash)).map(|&(role, _)| role.clone()).collect()
    };
    let mut flaws = Vec::new();
    // The board's Stop takes mail from its recipients on purpose.
    if mailbox.roles().policy.has_board {
        return Ok(flaws);
    }
    // A failed send has its own report, which `unsent` gives.
    let is_reported = |path: &Path| Ok::<_, io::Error>(mailbox.report_on(path)?.is_some());
    for path in sends {
        let by_its_name = StandardName::parse(layout::file_name(&path))
            .and_then(|name| Some(lacking(name.id, &mut name.recipients()?)));
        if by_its_name.is_some_and(|lacking| lacking.is_empty()) {
            continue;
        }
        let Some(headers) = mailbox.read_headers(&path)?.filter(|headers| headers.get(header::RECIPIENT).is_none())
        else {
            continue;
        };
        let lacking = lacking(headers.id(), &mut headers.recipients());
        if !lacking.is_empty() && !is_reported(&path)? {
            flaws.push(Flaw::Gap { path, lacking });
        }
    }
    Ok(flaws)
}
