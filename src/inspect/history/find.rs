//! Finding the hops of a task, or the recent ones, from the stored headers alone.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::hops::{Hop, State};
use crate::cli::screen;
use crate::handoff::{Handoff, header};
use crate::inspect::snapshot::Observer;
use crate::project::Project;
use crate::queue::follow::lookup::{self, Days, Match, Stored};
use crate::queue::follow::undelivered;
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
pub fn observe(project: Project) -> Result<Observer> {
    let observer = Observer::new(project)?;
    for (mailbox, _) in observer.mailboxes.iter().filter(|(_, reach)| reach.hides_mail()) {
        screen::warn(&format!("{} is left out; run `handoff-fs doctor`", mailbox.path().display()))?;
    }
    Ok(observer)
}

pub fn recent(observer: &Observer) -> Result<Vec<Hop>> {
    let mut files = all_files(observer)?;
    if files.len() < RECENT {
        let last_days = observer.readable().filter_map(|mailbox| mailbox.archived_days().ok()?.pop_last());
        files.extend(archived(observer, &Days::Only(last_days.max().into_iter().collect()))?);
    }
    // Names tell which are recent, so the rest need not be opened.
    let age = |file: &Stored| file.name().map(|name| (name.ticket.time, name.ticket.sequence));
    let ages: BTreeSet<_> = files.iter().filter_map(age).collect();
    let cutoff = ages.into_iter().nth_back(RECENT * observer.mailboxes.len());
    files.retain(|file| age(file).is_none_or(|age| Some(age) > cutoff));
    let mut hops = hops_in(observer, files)?;
    Ok(hops.split_off(hops.len().saturating_sub(RECENT)))
}

/// `subject` is a TASK or an ID.
pub fn about(observer: &Observer, subject: &str, search: Search) -> Result<(Vec<Hop>, Match)> {
    let mut files = all_files(observer)?;
    let days = match (search, Days::for_finding(subject)) {
        (Search::ArchiveLast, days) => match lookup::find_task_or_id(&files, subject) {
            Err(queue::Error::NoMatch(NoMatch::Unknown { .. })) => days,
            found => {
                return found.map_err(Into::into).and_then(|found| Ok((of_ids(observer, files, &found.ids())?, found)));
            }
        },
        (Search::Since(start), Days::All) => Days::Since(start),
        (_, days) => days,
    };
    files.extend(archived(observer, &days)?);
    let found = lookup::find_task_or_id(&files, subject)?;
    Ok((of_ids(observer, files, &found.ids())?, found))
}

pub fn of_ids<'a>(observer: &'a Observer, mut files: Vec<Stored<'a>>, ids: &BTreeSet<String>) -> Result<Vec<Hop>> {
    files.retain(|file| file.name().is_none_or(|name| ids.contains(name.id)));
    Ok(hops_in(observer, files)?.into_iter().filter(|hop| ids.contains(&hop.id)).collect())
}

fn archived<'a>(observer: &'a Observer, days: &Days) -> Result<Vec<Stored<'a>>> {
    lookup::archived_in(&observer.readable().collect::<Vec<_>>(), days).context(UNREADABLE)
}

/// Every hop of the handoffs that have a file in `folders`.
pub fn in_folders(observer: &Observer, folders: &[Folder]) -> Result<Vec<Hop>> {
    let files = all_files(observer)?;
    let there: Vec<&Stored> = files.iter().filter(|file| folders.contains(&file.folder)).collect();
    let ids = lookup::read_heads(&there, |_, head| Some(head.id().to_owned()))?;
    of_ids(observer, files, &ids.into_iter().collect())
}

/// Every hop of the handoffs to which something may have happened within `span`.
pub fn since(observer: &Observer, span: Duration) -> Result<Vec<Hop>> {
    let (mut files, start) = (all_files(observer)?, start_of(observer, span));
    files.extend(archived(observer, &Days::Since(start))?);
    let is_recent = |file: &Stored, head: &Handoff| {
        let stamps = [header::CREATED_AT, header::ENQUEUED_AT, header::DEQUEUED_AT, header::COMPLETED_AT];
        let has_recent_stamp = stamps.iter().any(|name| head.time(name) >= Some(start));
        // Mail in the other folders may have changed without getting one of these stamps.
        has_recent_stamp || !matches!(file.folder, Folder::Completed | Folder::Sent | Folder::Archive)
    };
    let may_be_recent = |file: &&Stored| {
        file.folder != Folder::Sent || file.name().is_none_or(|name| name.ticket.time.as_second() >= start.as_second())
    };
    let candidates: Vec<&Stored> = files.iter().filter(may_be_recent).collect();
    let ids = lookup::read_heads(&candidates, |file, head| is_recent(file, &head).then(|| head.id().to_owned()))?;
    of_ids(observer, files, &ids.into_iter().collect())
}

pub fn start_of(observer: &Observer, span: Duration) -> Timestamp {
    observer.swarm.clock.now().checked_sub(span).unwrap_or(Timestamp::MIN)
}

pub fn all_files(observer: &Observer) -> Result<Vec<Stored<'_>>> {
    use Folder::{Completed, Failed, InProcess, Moved, New, Outbox, Sent};
    let mailboxes: Vec<&Mailbox> = observer.readable().collect();
    let files = lookup::stored_in(&mailboxes, &[New, InProcess, Completed, Failed, Moved, Sent, Outbox]);
    let mut files = files.context(UNREADABLE)?;
    let awaiting = undelivered::all(&observer.swarm).unwrap_or_default().into_iter().filter(|one| one.awaits_approval);
    files.extend(awaiting.map(|one| Stored { mailbox: one.mailbox, folder: Outbox, path: one.path }));
    Ok(files)
}

/// Oldest first. The other copies of these handoffs are looked for in the archive.
fn hops_in<'a>(observer: &'a Observer, mut files: Vec<Stored<'a>>) -> Result<Vec<Hop>> {
    let ids: HashSet<String> = files.iter().filter_map(|file| Some(file.name()?.id.to_owned())).collect();
    let copies = archived(observer, &Days::Only(ids.iter().filter_map(|id| layout::day_of(id)).collect()))?;
    files.retain(|file| file.folder != Folder::Archive);
    files.extend(copies.into_iter().filter(|file| file.name().is_some_and(|name| ids.contains(name.id))));
    let found = lookup::read_heads(&files.iter().collect::<Vec<_>>(), |file, head| Some(Hop::all_of(file, &head)))?;
    let mut hops: Vec<Hop> = found.into_iter().collect::<io::Result<Vec<_>>>()?.into_iter().flatten().collect();
    // Senders' copies only add the recipients who have none.
    hops.sort_by_key(|hop| (hop.state == State::Undelivered, hop.state == State::Moved));
    let mut seen = HashSet::new();
    hops.retain(|hop| seen.insert((hop.id.clone(), hop.to.to_lowercase())) && !hop.is_within_pool);
    let order = |hop: &Hop| (hop.created_at, hop.id.clone(), hop.move_count, hop.state != State::Moved, hop.to.clone());
    hops.sort_by_cached_key(order);
    Ok(hops)
}
