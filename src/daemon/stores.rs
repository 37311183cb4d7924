//! Looking after the plain directories: recovering each once, following its changes, and serving its outbox.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::outboxes::Outboxes;
use super::watch::{Changes, Watcher};
use crate::queue::recovery::{self, Occasion, recover};
use crate::queue::send::outbox::{self, Sweep};
use crate::queue::{self, LockWait, Mailbox, Swarm};
use crate::store::{Directories, Folder, if_present, layout};
use crate::sys::watch::WATCH_CURE;

/// Beneath a mount nearly every event is our own doing, so they are gathered and looked at together.
const GATHER: Duration = Duration::from_millis(10);

fn cannot_watch() -> String {
    format!("cannot watch the project; {WATCH_CURE}")
}

/// It is readable when there are events to take.
pub(super) struct Stores {
    directories: Arc<Directories>,
    watcher: Watcher,
    outboxes: Outboxes,
    /// The worktrees whose stores have been recovered.
    recovered: HashSet<PathBuf>,
    /// Those that were recovered once and are to be again. Their users are at work.
    distrusted: HashSet<PathBuf>,
    /// The worktrees whose recovery waits for another process to unlock them.
    locked: HashSet<PathBuf>,
    may_have_missed_setup: bool,
}

impl AsFd for Stores {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.watcher.as_fd()
    }
}

/// Which of the stores that have not been recovered may be made, if they are not there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Create {
    Any,
    /// A worktree that is being removed must not get its mailbox back. One that is being added has its `.git`.
    InNewWorktrees,
}

impl Stores {
    pub fn new(directories: Arc<Directories>) -> Result<Self> {
        let watcher = Watcher::new().with_context(cannot_watch)?;
        let outboxes = Outboxes::default();
        let (recovered, distrusted, locked) = Default::default();
        Ok(Self { directories, watcher, outboxes, recovered, distrusted, locked, may_have_missed_setup: false })
    }

    /// Has the next `take_on` recover every store again.
    pub fn distrust_all(&mut self) {
        self.distrusted.extend(self.recovered.drain());
    }

    /// Whether `take_on` should be called again soon.
    pub fn awaits_a_lock(&self) -> bool {
        !self.locked.is_empty()
    }

    /// Whether the last `take_on` began to watch a place where the roles or settings could have changed since they
    /// were read.
    pub fn may_have_missed_setup(&self) -> bool {
        self.may_have_missed_setup
    }

    /// Makes, watches and recovers the stores of `swarm`. Returns a sentence for each that could not be.
    pub fn take_on(&mut self, swarm: &Swarm, create: Create) -> Result<Vec<String>> {
        self.recovered.retain(|worktree| swarm.mailbox(worktree).is_some() && worktree.exists());
        self.directories.retain(|worktree| swarm.mailbox(worktree).is_some());
        let locked_before = std::mem::take(&mut self.locked);
        let mut to_recover = Vec::new();
        let mut failures = Vec::new();
        for mailbox in swarm.mailboxes().map(Arc::as_ref) {
            let is_new = !self.recovered.contains(&mailbox.worktree);
            let is_there = !mailbox.has_agents() || mailbox.worktree.join(".git").exists();
            if create == Create::InNewWorktrees && !(is_new && is_there) {
                continue;
            }
            // Locking a store makes its directories.
            match mailbox.lock(LockWait::Brief).map(drop) {
                Err(queue::Error::Locked(_)) if !locked_before.contains(&mailbox.worktree) => {}
                Err(error) => {
                    failures.extend(mailbox.worktree.exists().then_some((mailbox, error)));
                    continue;
                }
                Ok(()) => {}
            }
            to_recover.extend(is_new.then_some(mailbox));
        }
        // Watch first, then look, so that nothing comes in between.
        let fresh = self.watcher.cover(swarm, &self.directories).with_context(cannot_watch)?;
        self.may_have_missed_setup = fresh.setup;
        let is_freshly_watched = |mailbox: &Mailbox| fresh.worktrees.contains(&mailbox.worktree);
        swarm.mailboxes().filter(|mailbox| is_freshly_watched(mailbox)).for_each(|mailbox| mailbox.forget());

        let is_in_use = |mailbox: &&Mailbox| mailbox.is_mounted() || self.distrusted.contains(&mailbox.worktree);
        let (in_use, untouched): (Vec<&Mailbox>, Vec<&Mailbox>) = to_recover.iter().copied().partition(is_in_use);
        failures.extend(recover(swarm, &in_use, Occasion::Repair));
        failures.extend(recover(swarm, &untouched, Occasion::Start));
        let locked = failures.iter().filter(|(_, error)| matches!(error, queue::Error::Locked(_)));
        self.locked = locked.map(|(mailbox, _)| mailbox.worktree.clone()).collect();
        let tried = to_recover.iter().map(|mailbox| mailbox.worktree.clone());
        self.recovered.extend(tried.filter(|worktree| !self.locked.contains(worktree)));
        self.distrusted.retain(|worktree| self.locked.contains(worktree));

        for mailbox in swarm.mailboxes() {
            if mailbox.take_recovery_request() || is_freshly_watched(mailbox) {
                self.outboxes.serve(swarm, &mailbox.worktree);
            }
        }
        let describe = |(mailbox, error): &(&Mailbox, _)| format!("cannot use {}: {error}", mailbox.path().display());
        Ok(failures.iter().map(describe).collect())
    }

    /// Takes in what other programs have changed. Returns whether that may include the project's setup.
    pub fn take_events(&mut self, swarm: &Swarm) -> io::Result<bool> {
        let mut changes = Changes::default();
        self.watcher.read(&mut changes)?;
        let is_calm = |mailbox: &Arc<Mailbox>| {
            mailbox.is_mounted() || !mailbox.has_agents() && !changes.mail.contains_key(&mailbox.worktree)
        };
        if !changes.mail.is_empty() && swarm.mailboxes().all(is_calm) {
            swarm.clock.sleep(GATHER);
            self.watcher.read(&mut changes)?;
        }
        if changes.overflow {
            self.distrust_all();
        }
        for (worktree, paths) in &changes.mail {
            let Some(mailbox) = swarm.mailbox(worktree) else { continue };
            let in_outbox = || paths.iter().filter(|(path, _)| path.starts_with(Folder::Outbox.path()));
            let mut finished = in_outbox().filter(|&(_, &is_finished)| is_finished);
            let noticed = mailbox.refresh(paths.keys().map(PathBuf::as_path));
            let noticed = noticed.and_then(|()| finished.try_for_each(|(path, _)| outbox::note_closed(mailbox, path)));
            if let Err(error) = if_present(noticed) {
                log::warn!("cannot follow the changes in {}: {error}", mailbox.path().display());
            }
            // Serving an outbox also gives back the mail of a pool that waits with a member.
            let is_a_member = mailbox.roles().names.iter().any(|role| swarm.pools_of(role).next().is_some());
            // Beneath a mount, a pledge is of a send of our own, which asks for care if it fails.
            let is_news =
                |path: &Path| !(mailbox.is_mounted() && layout::subject_of_pledge(layout::file_name(path)).is_some());
            if in_outbox().any(|(path, _)| is_news(path))
                || is_a_member && paths.keys().any(|path| path.starts_with(Folder::New.path()))
            {
                self.outboxes.serve_unless_failing(swarm, worktree);
            }
        }
        Ok(changes.setup || changes.overflow)
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.outboxes.next_due()
    }

    pub fn serve_due(&mut self, swarm: &Swarm) {
        self.outboxes.serve_due(swarm);
    }

    /// What keeps mail from moving at this moment.
    pub fn troubles(&self, swarm: &Swarm) -> Vec<String> {
        let mounted = swarm.mailboxes().filter(|mailbox| mailbox.is_mounted() && mailbox.worktree.exists());
        let hidden = mounted.filter_map(|mailbox| {
            Some(format!("cannot use {}: {}", mailbox.path().display(), mailbox.locate().err()?))
        });
        self.outboxes.errors().cloned().chain(hidden).collect()
    }

    /// Leaves no draft in an outbox, where nobody would look after the daemon has gone.
    pub fn empty_outboxes(&self, swarm: &Swarm) {
        for mailbox in swarm.mailboxes().filter(|mailbox| self.recovered.contains(&mailbox.worktree)) {
            if let Err(error) = recovery::sweep(swarm, mailbox, Sweep::Everything) {
                log::warn!("cannot empty the outbox of {}: {error}", mailbox.worktree.display());
            }
        }
    }
}
