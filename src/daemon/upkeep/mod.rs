//! The daemon's housekeeping thread. It puts back stale work, sends notices, archives old mail, looks after
//! the refs that keep commits, and raises alerts.

pub(super) mod alerts;
mod refs;

use std::cell::LazyCell;
use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;

use self::alerts::Alerts;
use self::refs::RefTimer;
use super::shared::Shared;
use crate::project::run_record::is_served_by_run;
use crate::queue::mailbox::{heartbeat, pause};
use crate::queue::send::notices::PendingNotices;
use crate::queue::work::{archive, controls};
use crate::queue::{LockWait, Mailbox, Result, Swarm, lines};
use crate::store::if_present;

/// A pause after each wake-up, so that a burst of changes is handled in one pass.
const DEBOUNCE: Duration = Duration::from_millis(20);

pub(super) fn run(shared: &Arc<Shared>) -> ! {
    let queue = &shared.queue;
    let mut stale_work = StaleTimer::default();
    let mut notices = PendingNotices::default();
    let mut archive = ArchiveTimer::default();
    let mut refs = RefTimer::default();
    let mut alerts = Alerts::new(shared.clone());
    loop {
        let seen = queue.changes().count();
        let swarm = queue.swarm();
        let due = [
            stale_work.poll(&swarm),
            notices.poll(&swarm),
            archive.poll(&swarm),
            refs.poll(&swarm),
            alerts.poll(&swarm, seen),
        ];
        drop(swarm);
        let deadline = due.into_iter().flatten().min();
        queue.changes().wait(seen, deadline.map(|due| due.saturating_duration_since(queue.clock().instant())));
        queue.clock().sleep(DEBOUNCE);
    }
}

/// Times how long the reader of each task or batch has been silent, and puts back stale work.
#[derive(Default)]
pub struct StaleTimer {
    current: SilenceByWork,
    previous: SilenceByWork,
    /// When the work was last checked for staleness, or `None` while no work is in process.
    last_poll: Option<Instant>,
}

/// Maps each task or batch, by worktree and path, to its last heartbeat and the time without one since.
type SilenceByWork = HashMap<(PathBuf, PathBuf), (SystemTime, Duration)>;

impl StaleTimer {
    /// Puts back stale work. Returns when to poll again, or `None` if there is no work to time.
    pub fn poll(&mut self, swarm: &Swarm) -> Option<Instant> {
        let interval = swarm.mailboxes().find_map(|mailbox| heartbeat::interval(mailbox));
        let Some((interval, limit)) = interval.zip(swarm.project.settings.tasks.stale_after) else {
            *self = Self::default();
            return None;
        };
        let now = swarm.clock.instant();
        if let Some(due) = self.last_poll.map(|last| last + interval).filter(|&due| now < due) {
            return Some(due);
        }
        // Cap the elapsed time: a very late poll means that the daemon was suspended, not that the reader was idle.
        let elapsed = self.last_poll.map_or(Duration::ZERO, |last| swarm.clock.since(last).min(interval * 4));
        self.previous = std::mem::take(&mut self.current);
        let mut has_error = false;
        for mailbox in swarm.mailboxes().filter(|mailbox| mailbox.has_agents()) {
            if let Err(error) = self.check(swarm, mailbox, elapsed, limit) {
                log::debug!("cannot look for stale work in {}: {error}", mailbox.path().display());
                has_error |= !error.is_not_found();
            }
        }
        self.last_poll = if has_error || !self.current.is_empty() { Some(now) } else { None };
        self.last_poll.map(|last| last + interval)
    }

    fn check(&mut self, swarm: &Swarm, mailbox: &Mailbox, elapsed: Duration, limit: Duration) -> Result<()> {
        let mut result = Ok(());
        // Copy the assignments out, so that the index is unlocked before the loop locks the mailbox.
        let assignments = mailbox.index()?.assignments()?;
        for (reader, path) in assignments {
            let Some(stat) = mailbox.store.stat(&path)? else { continue };
            let key = (mailbox.worktree.clone(), path.clone());
            let silence = match self.previous.get(&key).filter(|(heartbeat, _)| *heartbeat == stat.modified) {
                // The lock of a `run` shows that it is alive, so it need not wake to give heartbeats.
                Some(_) if reader.worker.is_none() && is_served_by_run(&swarm.project.checkout, &reader.role) => {
                    Duration::ZERO
                }
                Some(&(_, silence)) if pause::is_paused(mailbox, &reader.role)? => silence,
                Some(&(_, silence)) => silence + elapsed,
                None => Duration::ZERO,
            };
            self.current.insert(key, (stat.modified, silence));
            if silence >= limit {
                // Keep the first error and continue, so that one task that cannot be put back does not block the rest.
                result = result.and(controls::time_out(swarm, mailbox, &path, stat.modified, limit));
            }
        }
        result
    }
}

/// Archives old mail in the background. It stops scanning while there is no mail left to archive later.
#[derive(Default)]
pub struct ArchiveTimer {
    /// The swarm's change counter at the last poll, and when that value was first seen.
    last_change: Option<(u64, Instant)>,
    last_scan: Option<Instant>,
    has_seen_mail: bool,
    /// The files from the last scan that are still to be archived, in chunks, each with its worktree.
    backlog: VecDeque<(PathBuf, Vec<PathBuf>)>,
}

impl ArchiveTimer {
    /// Archives one chunk of old mail. Returns when to poll again, if nothing changes before then.
    pub fn poll(&mut self, swarm: &Swarm) -> Option<Instant> {
        let max_age = if swarm.policy.we_deliver() { swarm.project.settings.archive_after } else { None };
        let Some(max_age) = max_age else {
            *self = Self::default();
            return None;
        };
        let now = swarm.clock.instant();
        let version = swarm.version();
        let before = swarm.clock.now().checked_sub(max_age).ok()?;
        if self.last_change.is_none_or(|(seen, _)| seen != version) {
            self.last_change = Some((version, now));
        }
        if self.backlog.is_empty() && self.next_scan(max_age, now).is_some_and(|due| due <= now) {
            self.last_scan = Some(now);
            self.scan(swarm, before);
        }
        if let Some((worktree, paths)) = self.backlog.pop_front()
            && let Some(mailbox) = swarm.mailbox(&worktree)
            && let Err(error) = archive::archive(swarm, mailbox, &paths, before, false, LockWait::Brief)
        {
            log::warn!("old mail in {} is archived later: {error}", mailbox.path().display());
            self.backlog.retain(|(other, _)| *other != worktree);
            self.last_change = Some((version, now));
        }
        if self.backlog.is_empty() { self.next_scan(max_age, now) } else { Some(now) }
    }

    fn next_scan(&self, max_age: Duration, now: Instant) -> Option<Instant> {
        let interval = (max_age / 4).clamp(Duration::from_millis(500), Duration::from_secs(60 * 60));
        let Some((scanned, (_, changed))) = self.last_scan.zip(self.last_change) else { return Some(now) };
        let may_grow_old = self.has_seen_mail && scanned.saturating_duration_since(changed) <= max_age;
        if may_grow_old || scanned < changed { Some(scanned + interval) } else { None }
    }

    fn scan(&mut self, swarm: &Swarm, before: Timestamp) {
        self.has_seen_mail = false;
        let in_use = LazyCell::new(|| lines::mail_in_use(swarm));
        for mailbox in swarm.mailboxes() {
            let all = if_present(mailbox.locate().and_then(|()| archive::candidates(mailbox, Timestamp::MAX)));
            self.has_seen_mail |= all.is_err();
            let is_old = |path: &PathBuf| archive::sent_at(path).is_some_and(|time| time < before);
            let (mut old, young): (Vec<_>, Vec<_>) = all.ok().flatten().into_iter().flatten().partition(is_old);
            if !old.is_empty() {
                let Ok(in_use) = (*in_use).as_ref().inspect_err(|_| self.has_seen_mail = true) else { continue };
                archive::exclude_mail_in_use(&mut old, in_use);
            }
            self.has_seen_mail |= !(old.is_empty() && young.is_empty());
            let chunks = old.chunks(archive::MAX_FILES_PER_LOCK);
            self.backlog.extend(chunks.map(|chunk| (mailbox.worktree.clone(), chunk.to_vec())));
        }
    }
}
