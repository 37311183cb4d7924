//! Finding the hops of a task, or the recent ones, from the stored headers alone.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::hops::{Hop, State};
use crate::cli::screen;
use crate::handoff::{Handoff, header};
use crate::inspect::snapshot::Snapshot;
use crate::project::Project;
use crate::queue::follow::handoffd_queue;
use crate::queue::follow::lookup::{self, Days, Match, Stored};
use crate::queue::{self, Mailbox, NoMatch};
use crate::store::{Folder, layout};

const RECENT: usize = 20;
const UNREADABLE: &str = "a mailbox cannot be read; run `handoff-fs doctor`";

/// How much of the archive a search by name takes in. For a task, that means opening each file.
#[derive(Clone, Copy)]
pub enum Search {
    Everything,
    Since(Timestamp),
    /// Only if nothing else has that name.
    ArchiveLast,
}

/// Looks at the swarm, and warns of any mail that a search would miss.
pub fn observe(project: Project) -> Result<Snapshot> {
    let snapshot = Snapshot::new(project)?;
    for (mailbox, _) in snapshot.mailboxes.iter().filter(|(_, reach)| reach.hides_mail()) {
        screen::warn(&format!("{} is left out; run `handoff-fs doctor`", mailbox.path().display()))?;
    }
    Ok(snapshot)
}

pub fn recent(snapshot: &Snapshot) -> Result<Vec<Hop>> {
    let mut files = all_files(snapshot)?;
    if files.len() < RECENT {
        let last_days = snapshot.readable().filter_map(|mailbox| mailbox.archived_days().ok()?.pop_last());
        files.extend(archived(snapshot, &Days::Only(last_days.max().into_iter().collect()))?);
    }
    // Names tell which are recent, so the rest need not be opened.
    let age = |file: &Stored| file.name().map(|name| (name.ticket.time, name.ticket.sequence));
    let ages: BTreeSet<_> = files.iter().filter_map(age).collect();
    let cutoff = ages.into_iter().nth_back(RECENT * snapshot.mailboxes.len());
    files.retain(|file| age(file).is_none_or(|age| Some(age) > cutoff));
    let mut hops = hops_in(snapshot, files)?;
    Ok(hops.split_off(hops.len().saturating_sub(RECENT)))
}

/// `subject` is a TASK or an ID.
pub fn about(snapshot: &Snapshot, subject: &str, search: Search) -> Result<(Vec<Hop>, Match)> {
    let mut files = all_files(snapshot)?;
    let days = match (search, Days::for_finding(subject)) {
        (Search::ArchiveLast, days) => match lookup::find_task_or_id(&files, subject) {
            Err(queue::Error::NoMatch(NoMatch::Unknown { .. })) => days,
            found => {
                return found.map_err(Into::into).and_then(|found| Ok((of_ids(snapshot, files, &found.ids())?, found)));
            }
        },
        (Search::Since(start), Days::All) => Days::Since(start),
        (_, days) => days,
    };
    files.extend(archived(snapshot, &days)?);
    let found = lookup::find_task_or_id(&files, subject)?;
    Ok((of_ids(snapshot, files, &found.ids())?, found))
}

pub fn of_ids<'a>(snapshot: &'a Snapshot, mut files: Vec<Stored<'a>>, ids: &BTreeSet<String>) -> Result<Vec<Hop>> {
    files.retain(|file| file.name().is_none_or(|name| ids.contains(name.id)));
    Ok(hops_in(snapshot, files)?.into_iter().filter(|hop| ids.contains(&hop.id)).collect())
}

fn archived<'a>(snapshot: &'a Snapshot, days: &Days) -> Result<Vec<Stored<'a>>> {
    lookup::archived_in(&snapshot.readable().collect::<Vec<_>>(), days).context(UNREADABLE)
}

/// Every hop of the handoffs that have a file in `folders`.
pub fn in_folders(snapshot: &Snapshot, folders: &[Folder]) -> Result<Vec<Hop>> {
    let files = all_files(snapshot)?;
    let there: Vec<&Stored> = files.iter().filter(|file| folders.contains(&file.folder)).collect();
    let ids = lookup::read_all_headers(&there, |_, headers| Some(headers.id().to_owned()))?;
    of_ids(snapshot, files, &ids.into_iter().collect())
}

/// Every hop of the handoffs to which something may have happened within `span`.
pub fn since(snapshot: &Snapshot, span: Duration) -> Result<Vec<Hop>> {
    let (mut files, start) = (all_files(snapshot)?, start_of(snapshot, span));
    files.extend(archived(snapshot, &Days::Since(start))?);
    let is_recent = |file: &Stored, headers: &Handoff| {
        let stamps = [header::CREATED_AT, header::ENQUEUED_AT, header::DEQUEUED_AT, header::COMPLETED_AT];
        let has_recent_stamp = stamps.iter().any(|name| headers.time(name) >= Some(start));
        // Mail in the other folders may have changed without getting one of these stamps.
        has_recent_stamp || !matches!(file.folder, Folder::Completed | Folder::Sent | Folder::Archive)
    };
    let may_be_recent = |file: &&Stored| {
        file.folder != Folder::Sent || file.name().is_none_or(|name| name.ticket.time.as_second() >= start.as_second())
    };
    let candidates: Vec<&Stored> = files.iter().filter(may_be_recent).collect();
    let ids = lookup::read_all_headers(&candidates, |file, headers| {
        is_recent(file, &headers).then(|| headers.id().to_owned())
    })?;
    of_ids(snapshot, files, &ids.into_iter().collect())
}

pub fn start_of(snapshot: &Snapshot, span: Duration) -> Timestamp {
    snapshot.swarm.clock.now().checked_sub(span).unwrap_or(Timestamp::MIN)
}

pub fn all_files(snapshot: &Snapshot) -> Result<Vec<Stored<'_>>> {
    use Folder::{Completed, Failed, InProcess, Moved, New, Outbox, Sent};
    let mailboxes: Vec<&Mailbox> = snapshot.readable().collect();
    let files = lookup::stored_in(&mailboxes, &[New, InProcess, Completed, Failed, Moved, Sent, Outbox]);
    let mut files = files.context(UNREADABLE)?;
    let awaiting =
        handoffd_queue::all(&snapshot.swarm).unwrap_or_default().into_iter().filter(|one| one.awaits_approval);
    files.extend(awaiting.map(|one| Stored { mailbox: one.mailbox, folder: Outbox, path: one.path }));
    Ok(files)
}

/// Oldest first. The other copies of these handoffs are looked for in the archive.
fn hops_in<'a>(snapshot: &'a Snapshot, mut files: Vec<Stored<'a>>) -> Result<Vec<Hop>> {
    let ids: HashSet<String> = files.iter().filter_map(|file| Some(file.name()?.id.to_owned())).collect();
    let copies = archived(snapshot, &Days::Only(ids.iter().filter_map(|id| layout::day_of(id)).collect()))?;
    files.retain(|file| file.folder != Folder::Archive);
    files.extend(copies.into_iter().filter(|file| file.name().is_some_and(|name| ids.contains(name.id))));
    let found =
        lookup::read_all_headers(&files.iter().collect::<Vec<_>>(), |file, headers| Some(Hop::all_of(file, &headers)))?;
    let mut hops: Vec<Hop> = found.into_iter().collect::<io::Result<Vec<_>>>()?.into_iter().flatten().collect();
    // Senders' copies only add the recipients who have none.
    hops.sort_by_key(|hop| (hop.state == State::Undelivered, hop.state == State::Moved));
    let mut seen = HashSet::new();
    hops.retain(|hop| seen.insert((hop.id.clone(), hop.to.to_lowercase())) && !hop.is_within_pool);
    let order = |hop: &Hop| (hop.created_at, hop.id.clone(), hop.move_count, hop.state != State::Moved, hop.to.clone());
    hops.sort_by_cached_key(order);
    Ok(hops)
}
