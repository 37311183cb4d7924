//! Finds hops (one handoff to one recipient) by task, id, folder or time, for `trace` and the controls.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::Hop;
use crate::handoff::{Handoff, header};
use crate::inspect::snapshot::Snapshot;
use crate::queue::follow::lookup::{self, Match, Precision};
use crate::queue::{self, CopyState, Days, MailFile, NoMatch, Unsent, UnsentState};
use crate::store::{Folder, layout};

const MAX_RECENT_HOPS: usize = 20;
const UNREADABLE: &str = "a mailbox cannot be read; run `handoff-fs doctor`";

/// How much of the archive to search for a task or id. A search by task is slow, since it opens each file.
#[derive(Clone, Copy)]
pub enum ArchiveSearch {
    Everything,
    Since(Timestamp),
    /// Search the archive only if no unarchived mail matches.
    AsFallback,
}

pub fn recent(snapshot: &Snapshot) -> Result<Vec<Hop>> {
    let mut files = current_files(snapshot)?;
    if files.len() < MAX_RECENT_HOPS {
        let last_days = snapshot.readable().filter_map(|mailbox| mailbox.store.archived_days().ok()?.pop_last());
        files.extend(archived(snapshot, &Days::Only(last_days.max().into_iter().collect()))?);
    }
    // File names show which files are recent, so the rest need not be opened.
    let age = |file: &MailFile| file.name().map(|name| (name.ticket.time, name.ticket.sequence));
    let ages: BTreeSet<_> = files.iter().filter_map(age).collect();
    let cutoff = ages.into_iter().nth_back(MAX_RECENT_HOPS * snapshot.mailboxes.len());
    files.retain(|file| age(file).is_none_or(|age| Some(age) > cutoff));
    let mut hops = read_hops_of(snapshot, files)?;
    Ok(hops.split_off(hops.len().saturating_sub(MAX_RECENT_HOPS)))
}

/// Finds the hops for `subject`, which is a task name or a handoff id. The `Match` says which it was.
pub fn by_task_or_id(
    snapshot: &Snapshot,
    subject: &str,
    search: ArchiveSearch,
    precision: Precision,
) -> Result<(Vec<Hop>, Match)> {
    let mut files = current_files(snapshot)?;
    if matches!(search, ArchiveSearch::AsFallback) {
        match lookup::find_task_or_id(&files, subject, precision) {
            Ok(found) => return Ok((hops_with_ids(snapshot, files, &found.ids)?, found)),
            Err(queue::Error::NoMatch(NoMatch::Unknown { .. })) => {}
            Err(error) => return Err(error.into()),
        }
    }
    let days = match (search, Days::containing_id_or_task(subject)) {
        (ArchiveSearch::Since(start), Days::All) => Days::Since(start),
        (_, days) => days,
    };
    files.extend(archived(snapshot, &days)?);
    let found = lookup::find_task_or_id(&files, subject, precision)?;
    Ok((hops_with_ids(snapshot, files, &found.ids)?, found))
}

pub(super) fn hops_with_ids(snapshot: &Snapshot, mut files: Vec<MailFile>, ids: &BTreeSet<String>) -> Result<Vec<Hop>> {
    files.retain(|file| file.name().is_none_or(|name| ids.contains(name.id)));
    Ok(read_hops_of(snapshot, files)?.into_iter().filter(|hop| ids.contains(&hop.id)).collect())
}

fn archived<'a>(snapshot: &'a Snapshot, days: &Days) -> Result<Vec<MailFile<'a>>> {
    lookup::list_archived(&snapshot.readable().collect::<Vec<_>>(), days).context(UNREADABLE)
}

/// Returns every hop of the handoffs that have a file in `folders`.
pub fn in_folders(snapshot: &Snapshot, folders: &[Folder]) -> Result<Vec<Hop>> {
    let files = current_files(snapshot)?;
    let chosen: Vec<&MailFile> = files.iter().filter(|file| folders.contains(&file.folder)).collect();
    let ids = lookup::read_all_headers(&chosen, |_, headers| Some(headers.id().to_owned()))?;
    hops_with_ids(snapshot, files, &ids.into_iter().collect())
}

/// Returns every hop of the handoffs that may have changed since `start`.
pub fn since(snapshot: &Snapshot, start: Timestamp) -> Result<Vec<Hop>> {
    let mut files = current_files(snapshot)?;
    files.extend(archived(snapshot, &Days::Since(start))?);
    let id_if_recent = |file: &MailFile, headers: Handoff| {
        let stamps = [header::CREATED_AT, header::ENQUEUED_AT, header::DEQUEUED_AT, header::COMPLETED_AT];
        let has_recent_stamp = stamps.iter().any(|name| headers.time(name) >= Some(start));
        // Always include unfinished, failed and moved mail, which can change without getting a new timestamp.
        let has_ended = matches!(file.folder, Folder::Completed | Folder::Sent | Folder::Archive);
        if has_recent_stamp || !has_ended { Some(headers.id().to_owned()) } else { None }
    };
    let may_be_recent = |file: &&MailFile| {
        file.folder != Folder::Sent || file.name().is_none_or(|name| name.ticket.time.as_second() >= start.as_second())
    };
    let ids = lookup::read_all_headers(&files.iter().filter(may_be_recent).collect::<Vec<_>>(), id_if_recent)?;
    hops_with_ids(snapshot, files, &ids.into_iter().collect())
}

/// Returns every hop of the handoffs with these `ids`, also from the archive.
pub fn by_ids(snapshot: &Snapshot, ids: &BTreeSet<String>) -> Result<Vec<Hop>> {
    let mut files = current_files(snapshot)?;
    files.extend(archived(snapshot, &Days::Only(ids.iter().filter_map(|id| layout::archive_dir_of(id)).collect()))?);
    hops_with_ids(snapshot, files, ids)
}

/// Returns the subjects of those of `ids` that are found. It looks first where there is little mail, and stops early.
pub fn subjects(snapshot: &Snapshot, ids: HashSet<&str>) -> HashMap<String, String> {
    let mailboxes: Vec<_> = snapshot.readable().collect();
    let mut subjects = HashMap::new();
    for folder in [Folder::InProcess, Folder::Failed, Folder::Blocked, Folder::New, Folder::Completed] {
        if subjects.len() >= ids.len() {
            break;
        }
        let files = lookup::list_files(&mailboxes, &[folder]).unwrap_or_default();
        let wanted: Vec<&MailFile> =
            files.iter().filter(|it| it.name().is_some_and(|it| ids.contains(it.id))).collect();
        let found = lookup::read_all_headers(&wanted, |_, it| Some((it.id().to_owned(), it.subject().to_owned())));
        subjects.extend(found.unwrap_or_default());
    }
    subjects
}

/// Returns the drafts that have been refused or left unfinished since `start`.
pub fn refused_drafts(snapshot: &Snapshot, start: Timestamp) -> Vec<Unsent> {
    let unsent = snapshot.readable().flat_map(|mailbox| snapshot.unsent(mailbox).unwrap_or_default());
    let recent = unsent.filter(|draft| Timestamp::try_from(draft.since).is_ok_and(|time| time >= start));
    recent.filter(|draft| draft.state == UnsentState::NeedsWriter).collect()
}

pub fn time_ago(snapshot: &Snapshot, span: Duration) -> Timestamp {
    snapshot.swarm.clock.now().checked_sub(span).unwrap_or(Timestamp::MIN)
}

/// Lists the file of every handoff that is not archived.
pub(super) fn current_files(snapshot: &Snapshot) -> Result<Vec<MailFile<'_>>> {
    use Folder::{Blocked, Completed, Failed, InProcess, Moved, New, Outbox, Sent};
    let folders = [Blocked, New, InProcess, Completed, Failed, Moved, Sent, Outbox];
    let mut files = lookup::list_files(&snapshot.readable().collect::<Vec<_>>(), &folders).context(UNREADABLE)?;
    let awaiting = snapshot.awaiting_approval().unwrap_or_default().into_iter();
    files.extend(awaiting.map(|send| MailFile { mailbox: send.mailbox, folder: Outbox, path: send.path }));
    Ok(files)
}

/// Reads the hops of `files`, oldest first. Archived copies of the same handoffs are included.
fn read_hops_of<'a>(snapshot: &'a Snapshot, mut files: Vec<MailFile<'a>>) -> Result<Vec<Hop>> {
    let ids: HashSet<String> = files.iter().filter_map(|file| Some(file.name()?.id.to_owned())).collect();
    let copies = archived(snapshot, &Days::Only(ids.iter().filter_map(|id| layout::archive_dir_of(id)).collect()))?;
    files.retain(|file| file.folder != Folder::Archive);
    files.extend(copies.into_iter().filter(|file| file.name().is_some_and(|name| ids.contains(name.id))));
    let read_hops = |file: &MailFile, headers: Handoff| Some(Hop::from_file(file, &headers));
    let found = lookup::read_all_headers(&files.iter().collect::<Vec<_>>(), read_hops)?;
    let mut hops: Vec<Hop> = found.into_iter().collect::<io::Result<Vec<_>>>()?.into_iter().flatten().collect();
    super::assign_usage(&mut hops);
    // Sort senders' copies last, so that removing duplicates keeps the recipient's copy where there is one.
    hops.sort_by_key(|hop| (hop.state == CopyState::NotHeld, hop.state == CopyState::Moved));
    let mut seen = HashSet::new();
    hops.retain(|hop| seen.insert((hop.id.clone(), hop.to.to_lowercase())) && !hop.is_pool_move);
    let has_stayed = |hop: &Hop| hop.state != CopyState::Moved;
    hops.sort_by_cached_key(|hop| (hop.created_at, hop.id.clone(), hop.move_count, has_stayed(hop), hop.to.clone()));
    Ok(hops)
}
