//! The daemon's work on each store: recovering it at start, indexing its changes, and sending the drafts in its outbox.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::watch::{Changes, Watcher};
use crate::queue::recovery::{self, RecoveryMode, recover};
use crate::queue::send::outbox::{self, SweepResult};
use crate::queue::{self, LockWait, Mailbox, Swarm, Sweep};
use crate::store::{Directories, Folder, if_present, layout};
use crate::sys::watch::WATCH_CURE;

/// How long to collect inotify events before reading them. In a mounted store, nearly all are from our own writes.
const BATCH_DELAY: Duration = Duration::from_millis(10);
/// The delay before a rescan, so that another program can finish rewriting `roles.tsv` or creating a worktree.
pub(super) const RESCAN_DELAY: Duration = Duration::from_millis(50);
/// The longest interval between retries on a locked mailbox. Unlocking raises no event, so it must be polled.
const LOCK_RETRY: Duration = Duration::from_millis(500);

fn watch_error_message() -> String {
    format!("cannot watch the project; {WATCH_CURE}")
}

struct SweepRetry {
    due: Instant,
    delay: Duration,
    error: Option<String>,
}

pub(super) struct Stores {
    pub watcher: Watcher,
    /// When to rescan the roles, the settings and the worktrees.
    pub rescan_at: Option<Instant>,
    /// By worktree, when to retry an outbox whose draft was still being written, or met a lock or a disk error.
    retries: BTreeMap<PathBuf, SweepRetry>,
    /// The worktrees whose stores have been recovered.
    recovered: HashSet<PathBuf>,
    /// The worktrees whose stores need another recovery, during which their agents may be using them.
    to_recover_again: HashSet<PathBuf>,
    /// The worktrees whose recovery waits for another process to unlock them.
    locked: HashSet<PathBuf>,
    /// How a store is recovered for the first time, unless it is mounted by then.
    first_recovery: RecoveryMode,
}

/// Which of the missing stores may be created.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CreateStores {
    Any,
    /// Create a store only in a new worktree that has its `.git`, never in one that is being removed.
    InNewWorktrees,
}

impl Stores {
    pub fn new(first_recovery: RecoveryMode) -> Result<Self> {
        let watcher = Watcher::new().with_context(watch_error_message)?;
        let (retries, recovered, to_recover_again, locked) = Default::default();
        Ok(Self { watcher, rescan_at: None, retries, recovered, to_recover_again, locked, first_recovery })
    }

    pub fn rescan_after(&mut self, swarm: &Swarm, delay: Duration) {
        let due = swarm.clock.instant() + delay;
        self.rescan_at = Some(self.rescan_at.map_or(due, |earlier| earlier.min(due)));
    }

    /// Makes the next `attach` recover every store again.
    pub fn recover_all_again(&mut self) {
        self.to_recover_again.extend(self.recovered.drain());
    }

    /// Creates, watches and recovers the stores of `swarm`. Returns a message for each store that fails.
    pub fn attach(&mut self, swarm: &Swarm, directories: &Directories, create: CreateStores) -> Result<Vec<String>> {
        self.recovered.retain(|worktree| swarm.mailbox(worktree).is_some() && worktree.exists());
        directories.retain(|worktree| swarm.mailbox(worktree).is_some());
        let locked_before = std::mem::take(&mut self.locked);
        let mut to_recover = Vec::new();
        let mut failures = Vec::new();
        for mailbox in swarm.mailboxes().map(Arc::as_ref) {
            let is_new = !self.recovered.contains(&mailbox.worktree);
            let is_there = !mailbox.has_agents() || mailbox.worktree.join(".git").exists();
            if create == CreateStores::InNewWorktrees && !(is_new && is_there) {
                continue;
            }
            // Briefly lock the mailbox, because that creates its directories.
            match mailbox.lock(LockWait::Brief).map(drop) {
                Err(queue::Error::Locked(_)) if !locked_before.contains(&mailbox.worktree) => {}
                Err(_) if !mailbox.worktree.exists() => continue,
                Err(error) => {
                    failures.push((mailbox, error));
                    continue;
                }
                Ok(()) => {}
            }
            if is_new {
                to_recover.push(mailbox);
            }
        }
        // Add the inotify watches before scanning the stores, so that no change is missed in between.
        let newly_watched = self.watcher.watch_all(swarm, directories).with_context(watch_error_message)?;
        let is_newly_watched = |mailbox: &Mailbox| newly_watched.mail.contains_key(&mailbox.worktree);
        swarm.mailboxes().filter(|mailbox| is_newly_watched(mailbox)).for_each(|mailbox| mailbox.invalidate());

        let mode_for = |mailbox: &Mailbox| match self.to_recover_again.contains(&mailbox.worktree) {
            true => RecoveryMode::Repair,
            false if mailbox.is_mounted() => RecoveryMode::Restart,
            false => self.first_recovery,
        };
        for mode in [RecoveryMode::Repair, RecoveryMode::Restart, RecoveryMode::Start] {
            let due: Vec<&Mailbox> = to_recover.iter().copied().filter(|mailbox| mode_for(mailbox) == mode).collect();
            failures.extend(recover(swarm, &due, mode));
        }
        let locked = failures.iter().filter(|(_, error)| matches!(error, queue::Error::Locked(_)));
        self.locked = locked.map(|(mailbox, _)| mailbox.worktree.clone()).collect();
        let tried = to_recover.iter().map(|mailbox| mailbox.worktree.clone());
        self.recovered.extend(tried.filter(|worktree| !self.locked.contains(worktree)));
        self.to_recover_again.retain(|worktree| self.locked.contains(worktree));

        for mailbox in swarm.mailboxes() {
            if mailbox.take_recovery_request() || is_newly_watched(mailbox) {
                self.sweep(swarm, &mailbox.worktree);
            }
        }
        if newly_watched.setup {
            self.rescan_after(swarm, RESCAN_DELAY);
        } else if !self.locked.is_empty() {
            self.rescan_after(swarm, LOCK_RETRY);
        }
        let describe = |(mailbox, error): &(&Mailbox, _)| format!("cannot use {}: {error}", mailbox.path().display());
        Ok(failures.iter().map(describe).collect())
    }

    /// Reads inotify events, updates the indexes and sends new drafts. Returns whether the project needs a rescan.
    pub fn process_file_events(&mut self, swarm: &Swarm) -> io::Result<bool> {
        let mut changes = Changes::default();
        self.watcher.read(&mut changes)?;
        let can_wait = |mailbox: &Arc<Mailbox>| {
            mailbox.is_mounted() || !mailbox.has_agents() && !changes.mail.contains_key(&mailbox.worktree)
        };
        if !changes.mail.is_empty() && swarm.mailboxes().all(can_wait) {
            swarm.clock.sleep(BATCH_DELAY);
            self.watcher.read(&mut changes)?;
        }
        if changes.overflow {
            self.recover_all_again();
        }
        for (worktree, paths) in &changes.mail {
            let Some(mailbox) = swarm.mailbox(worktree) else { continue };
            let in_outbox = || paths.iter().filter(|(path, _)| path.starts_with(Folder::Outbox.path()));
            let mut finished = in_outbox().filter(|&(_, &is_finished)| is_finished);
            let refreshed = mailbox.refresh(paths.keys().map(PathBuf::as_path));
            let refreshed =
                refreshed.and_then(|()| finished.try_for_each(|(path, _)| outbox::record_closed(mailbox, path)));
            if let Err(error) = if_present(refreshed) {
                log::warn!("cannot follow the changes in {}: {error}", mailbox.path().display());
            }
            // A pool member's new mail also calls for a sweep, which returns unclaimed pool mail to the pool.
            let is_a_member = mailbox.roles().names.iter().any(|role| swarm.pools_of(role).next().is_some());
            // Ignore pledge files in a mounted outbox: they are from the daemon's own sends, which handle failure.
            let needs_sweep =
                |path: &Path| !(mailbox.is_mounted() && layout::send_name_of_pledge(layout::file_name(path)).is_some());
            let has_pool_mail = is_a_member && paths.keys().any(|path| path.starts_with(Folder::New.path()));
            // Leave a failing outbox to its retry timer, or each failed send's events would trigger another try.
            let is_failing = self.retries.get(worktree).is_some_and(|retry| retry.error.is_some());
            if !is_failing && (has_pool_mail || in_outbox().any(|(path, _)| needs_sweep(path))) {
                self.sweep(swarm, worktree);
            }
        }
        Ok(changes.setup || changes.overflow)
    }

    /// Sends the drafts in the outbox of `worktree`, and schedules a retry if any is left.
    fn sweep(&mut self, swarm: &Swarm, worktree: &Path) {
        const FIRST_DELAY: Duration = Duration::from_millis(20);
        const MAX_DELAY_AFTER_ERROR: Duration = Duration::from_secs(5);
        let earlier = self.retries.remove(worktree);
        let error = match swarm.mailbox(worktree).map(|mailbox| recovery::sweep(swarm, mailbox, Sweep::Ready)) {
            None | Some(Ok(SweepResult::Done)) => return,
            Some(Ok(SweepResult::TryAgain)) => None,
            Some(Err(error)) => Some(format!("cannot send from the outbox of {}: {error}", worktree.display())),
        };
        if let Some(message) = &error
            && earlier.as_ref().is_none_or(|retry| retry.error != error)
        {
            log::warn!("{message}");
        }
        let max_delay = if error.is_some() { MAX_DELAY_AFTER_ERROR } else { LOCK_RETRY };
        let delay = earlier.map_or(FIRST_DELAY, |retry| (retry.delay * 2).min(max_delay));
        self.retries.insert(worktree.to_owned(), SweepRetry { due: swarm.clock.instant() + delay, delay, error });
    }

    /// Returns when the next rescan or retry is due.
    pub fn next_due(&self) -> Option<Instant> {
        self.retries.values().map(|retry| retry.due).chain(self.rescan_at).min()
    }

    pub fn retry_due_sweeps(&mut self, swarm: &Swarm) {
        let due = self.retries.iter().filter(|(_, retry)| retry.due <= swarm.clock.instant());
        for worktree in due.map(|(worktree, _)| worktree.clone()).collect::<Vec<_>>() {
            self.sweep(swarm, &worktree);
        }
    }

    /// Returns the errors that keep mail from moving at this moment.
    pub fn errors(&self, swarm: &Swarm) -> Vec<String> {
        let mounted = swarm.mailboxes().filter(|mailbox| mailbox.is_mounted() && mailbox.worktree.exists());
        let hidden = mounted.filter_map(|mailbox| {
            Some(format!("cannot use {}: {}", mailbox.path().display(), mailbox.locate().err()?))
        });
        self.retries.values().filter_map(|retry| retry.error.clone()).chain(hidden).collect()
    }

    /// Sends or fails every remaining draft at shutdown, since nothing watches the outboxes afterwards.
    pub fn empty_outboxes(&self, swarm: &Swarm) {
        for mailbox in swarm.mailboxes().filter(|mailbox| self.recovered.contains(&mailbox.worktree)) {
            if let Err(error) = recovery::sweep(swarm, mailbox, Sweep::Everything) {
                log::warn!("cannot empty the outbox of {}: {error}", mailbox.worktree.display());
            }
        }
    }
}
