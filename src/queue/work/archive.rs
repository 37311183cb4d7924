//! Moving mail that has ended into `archive/`, under the day in its id. Each file moves by one rename.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::handoff::name::StandardName;
use crate::handoff::{Handoff, header};
use crate::queue::follow::trail;
use crate::queue::mailbox::transition::{Cause, Mail, remove_batch_if_empty, transition};
use crate::queue::mailbox::{CopyId, LockWait, Mailbox, Result, Swarm};
use crate::queue::send::notices;
use crate::store::{Entry, Folder, if_present, layout};

/// The mailbox is locked while so many files are moved.
pub const MAX_AT_ONCE: usize = 200;

/// What a move left behind goes before the copy that took its place, and a notice after the mail that it is about.
const FOLDERS: [Folder; 3] = [Folder::Moved, Folder::Completed, Folder::Sent];

/// The files whose names say that they may be older than `before`, in the order to archive them.
pub fn candidates(mailbox: &Mailbox, before: Timestamp) -> io::Result<Vec<PathBuf>> {
    let mut all = Vec::new();
    for folder in FOLDERS {
        let sent_at = |path: &Path| Some(StandardName::parse(layout::file_name(path))?.ticket.time);
        let mut dated: Vec<_> =
            mailbox.handoffs_in(folder)?.into_iter().filter_map(|path| Some((sent_at(&path)?, path))).collect();
        dated.retain(|&(time, _)| time < before);
        dated.sort_unstable_by_key(|&(time, _)| time);
        all.extend(dated.into_iter().map(|(_, path)| path));
    }
    Ok(all)
}

/// Archives those of `paths` to which nothing has happened since `before`. Returns their ids.
pub fn archive(
    swarm: &Swarm,
    mailbox: &Mailbox,
    (paths, before): (&[PathBuf], Timestamp),
    leave_to_daemon: bool,
    lock_wait: LockWait,
) -> Result<Vec<String>> {
    mailbox.locate()?;
    let mut ids = Vec::new();
    for folder in FOLDERS {
        let mut old = Vec::new();
        for path in
            paths.iter().filter(|path| matches!(Entry::of(path), Entry::Mail { folder: its, .. } if its == folder))
        {
            old.extend(
                mailbox
                    .read_headers(path)?
                    .filter(|headers| headers.last_step() < Some(before))
                    .map(|headers| (path, headers)),
            );
        }
        match folder {
            // Nobody looks in the archive for a notice that is owed.
            Folder::Completed => {
                for (path, headers) in std::mem::take(&mut old) {
                    let is_told = notices::owed_about(swarm, mailbox, path)?.is_none()
                        || notices::send(swarm, mailbox, path, leave_to_daemon, lock_wait).is_ok();
                    old.extend(is_told.then_some((path, headers)));
                }
            }
            Folder::Sent => keep_needed_notices(mailbox, &mut old)?,
            _ => {}
        }
        ids.extend(move_to_days(mailbox, old, lock_wait)?);
    }
    Ok(ids)
}

/// A notice stays while the mail that it is about does, since it is the record that this has been told.
fn keep_needed_notices(mailbox: &Mailbox, sends: &mut Vec<(&PathBuf, Handoff)>) -> io::Result<()> {
    let subject = |headers: &Handoff| {
        Some(CopyId {
            id: headers.get(header::RE).filter(|_| headers.is_notice())?.to_owned(),
            role: headers.sender().parse().ok()?,
        })
    };
    let subjects: Vec<CopyId> = sends.iter().filter_map(|(_, headers)| subject(headers)).collect();
    let held = mailbox.index()?.copies(&subjects)?;
    sends.retain(|(_, headers)| {
        subject(headers).and_then(|copy| held.get(&copy)).is_none_or(|it| Entry::of(&it.path) == Entry::Archived)
    });
    Ok(())
}

fn move_to_days(mailbox: &Mailbox, old: Vec<(&PathBuf, Handoff)>, lock_wait: LockWait) -> Result<Vec<String>> {
    if old.is_empty() {
        return Ok(Vec::new());
    }
    let locked = &mut mailbox.lock(lock_wait)?;
    let (mut by_day, mut ids) = (BTreeMap::<PathBuf, Vec<PathBuf>>::new(), Vec::new());
    for (path, headers) in old {
        let is_under_way = path.starts_with(Folder::Moved.path()) && trail::is_under_way(mailbox, path)?;
        if let Some(day) = layout::day_of(headers.id()).filter(|_| !is_under_way)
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

/// The daemon's part in `archive_after`. It has no timer once all that could grow old has done so.
#[derive(Default)]
pub struct Archivist {
    /// The swarm's version at the last look, and when it last changed.
    last_change: Option<(u64, Instant)>,
    last_round: Option<Instant>,
    has_seen_mail: bool,
    /// What is left of this round, by worktree.
    backlog: VecDeque<(PathBuf, Vec<PathBuf>)>,
}

impl Archivist {
    /// Archives a little of what is due. Returns when to look again, if nothing changes before then.
    pub fn look(&mut self, swarm: &Swarm) -> Option<Instant> {
        const MIN_GAP: Duration = Duration::from_millis(500);
        const MAX_GAP: Duration = Duration::from_secs(60 * 60);
        let Some(limit) = swarm.project.settings.archive_after.filter(|_| swarm.policy.we_deliver()) else {
            *self = Self::default();
            return None;
        };
        let (now, version, gap) = (swarm.clock.instant(), swarm.version(), (limit / 4).clamp(MIN_GAP, MAX_GAP));
        let before = swarm.clock.now().checked_sub(limit).ok()?;
        if self.last_change.is_none_or(|(seen, _)| seen != version) {
            self.last_change = Some((version, now));
        }
        if self.backlog.is_empty() && self.next_round(limit, gap, now).is_some_and(|due| due <= now) {
            self.begin_round(swarm, before, now);
        }
        if let Some((worktree, paths)) = self.backlog.pop_front()
            && let Some(mailbox) = swarm.mailbox(&worktree)
            && let Err(error) = archive(swarm, mailbox, (&paths, before), false, LockWait::Brief)
        {
            log::warn!("old mail in {} is archived later: {error}", mailbox.path().display());
            self.backlog.retain(|(other, _)| *other != worktree);
            self.last_change = Some((version, now));
        }
        if self.backlog.is_empty() { self.next_round(limit, gap, now) } else { Some(now) }
    }

    fn next_round(&self, limit: Duration, gap: Duration, now: Instant) -> Option<Instant> {
        let Some((round, (_, change))) = self.last_round.zip(self.last_change) else { return Some(now) };
        let may_grow_old = self.has_seen_mail && round.saturating_duration_since(change) <= limit;
        (may_grow_old || round < change).then_some(round + gap)
    }

    fn begin_round(&mut self, swarm: &Swarm, before: Timestamp, now: Instant) {
        (self.last_round, self.has_seen_mail) = (Some(now), false);
        for mailbox in swarm.mailboxes() {
            let all = if_present(mailbox.locate().and_then(|()| candidates(mailbox, Timestamp::MAX)));
            self.has_seen_mail |= !all.as_ref().is_ok_and(|all| all.as_ref().is_none_or(Vec::is_empty));
            let mut old = all.ok().flatten().unwrap_or_default();
            old.retain(|path| {
                StandardName::parse(layout::file_name(path)).is_some_and(|name| name.ticket.time < before)
            });
            self.backlog.extend(old.chunks(MAX_AT_ONCE).map(|some| (mailbox.worktree.clone(), some.to_vec())));
        }
    }
}
