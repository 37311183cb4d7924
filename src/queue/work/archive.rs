//! Archiving old completed, moved and sent mail: each file is renamed into `archive/DAY/`, by the date in its id.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use crate::handoff::{Handoff, StandardName, header};
use crate::queue::follow::state::is_move_unfinished;
use crate::queue::lines::Id;
use crate::queue::mailbox::transition::{Cause, Mail, remove_batch_if_empty, transition};
use crate::queue::mailbox::{CopyId, LockWait, Mailbox, Result, Swarm};
use crate::queue::send::notices;
use crate::store::{Entry, Folder, layout};

/// The most files to archive in one call, since the mailbox is locked meanwhile.
pub const MAX_FILES_PER_LOCK: usize = 200;

/// The folders to archive, in an order that puts a moved copy before its replacement, and mail before its notice.
const FOLDERS: [Folder; 3] = [Folder::Moved, Folder::Completed, Folder::Sent];

/// Lists the mail sent before the time `before`, judging by file names, in the order in which to archive it.
pub fn candidates(mailbox: &Mailbox, before: Timestamp) -> io::Result<Vec<PathBuf>> {
    let mut all = Vec::new();
    for folder in FOLDERS {
        let paths = mailbox.handoffs_in(folder)?.into_iter();
        let mut dated: Vec<_> = paths.filter_map(|path| Some((sent_at(&path)?, path))).collect();
        dated.retain(|&(time, _)| time < before);
        dated.sort_unstable_by_key(|&(time, _)| time);
        all.extend(dated.into_iter().map(|(_, path)| path));
    }
    Ok(all)
}

/// Removes from `paths` the mail that is `in_use`, as `lines::mail_in_use` has found it.
pub fn exclude_mail_in_use(paths: &mut Vec<PathBuf>, in_use: &HashSet<Id>) {
    paths.retain(|path| StandardName::parse(layout::file_name(path)).is_none_or(|name| !in_use.contains(name.id)));
}

pub fn sent_at(path: &Path) -> Option<Timestamp> {
    Some(StandardName::parse(layout::file_name(path))?.ticket.time)
}

/// Archives each of `paths` that has not changed since `before`. Returns their ids.
pub fn archive(
    swarm: &Swarm,
    mailbox: &Mailbox,
    paths: &[PathBuf],
    before: Timestamp,
    leave_to_daemon: bool,
    lock_wait: LockWait,
) -> Result<Vec<String>> {
    match archive_old_files(swarm, mailbox, paths, before, leave_to_daemon, lock_wait) {
        // The mailbox can move at any step, as when its role is removed. Its mail is archived the next time.
        Err(error) if error.is_not_found() => Ok(Vec::new()),
        archived => archived,
    }
}

fn archive_old_files(
    swarm: &Swarm,
    mailbox: &Mailbox,
    paths: &[PathBuf],
    before: Timestamp,
    leave_to_daemon: bool,
    lock_wait: LockWait,
) -> Result<Vec<String>> {
    mailbox.locate()?;
    let mut ids = Vec::new();
    for folder in FOLDERS {
        let mut old = Vec::new();
        for path in paths {
            if matches!(Entry::of(path), Entry::Mail { folder: its, .. } if its == folder)
                && let Some(headers) = mailbox.store.read_headers(path)?
                && headers.last_stamped_at() < Some(before)
                // Send a handoff's due notice before archiving it, since nothing searches the archive for due notices.
                && (folder != Folder::Completed
                    || notices::due_notice(swarm, mailbox, path)?.is_none()
                    || notices::send(swarm, mailbox, path, leave_to_daemon, lock_wait).is_ok())
            {
                old.push((path, headers));
            }
        }
        if folder == Folder::Sent {
            exclude_needed_notices(mailbox, &mut old)?;
        }
        ids.extend(move_to_day_dirs(mailbox, old, lock_wait)?);
    }
    Ok(ids)
}

/// Removes from `sends` each notice about mail that is not archived yet. Archiving that notice would cause a resend.
fn exclude_needed_notices(mailbox: &Mailbox, sends: &mut Vec<(&PathBuf, Handoff)>) -> io::Result<()> {
    let subject = |headers: &Handoff| {
        let id = if headers.is_notice() { headers.get(header::RE) } else { None };
        Some(CopyId { id: id?.to_owned(), role: headers.sender().parse().ok()? })
    };
    let subjects: Vec<CopyId> = sends.iter().filter_map(|(_, headers)| subject(headers)).collect();
    let mut held = mailbox.index()?.copies(&subjects)?;
    held.retain(|_, held| Entry::of(&held.path) != Entry::Archived);
    sends.retain(|(_, headers)| subject(headers).is_none_or(|copy| !held.contains_key(&copy)));
    Ok(())
}

fn move_to_day_dirs(mailbox: &Mailbox, old: Vec<(&PathBuf, Handoff)>, lock_wait: LockWait) -> Result<Vec<String>> {
    if old.is_empty() {
        return Ok(Vec::new());
    }
    let locked = &mut mailbox.lock(lock_wait)?;
    let mut by_day: BTreeMap<PathBuf, Vec<PathBuf>> = BTreeMap::new();
    let mut ids = Vec::new();
    for (path, headers) in old {
        let is_in_transit = path.starts_with(Folder::Moved.path()) && is_move_unfinished(mailbox, path)?;
        if !is_in_transit
            && let Some(day) = layout::archive_dir_of(headers.id())
            && locked.store.exists(path)?
        {
            by_day.entry(day).or_default().push(path.clone());
            ids.push(headers.id().to_owned());
        }
    }
    for (day, files) in by_day {
        transition(locked, Mail::Files(&files), &day, &Cause::Archived)?;
        files.iter().try_for_each(|file| remove_batch_if_empty(locked, file))?;
    }
    Ok(ids)
}
