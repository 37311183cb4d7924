//! Sweeping the outboxes that have files in them, and retrying a sweep that has not finished.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::queue::send::outbox::SweepResult;
use crate::queue::{Swarm, Sweep, recovery};

const FIRST_DELAY: Duration = Duration::from_millis(20);
/// No event tells when a mailbox is unlocked, so retries are never further apart than this.
const MAX_DELAY: Duration = Duration::from_millis(500);
const MAX_DELAY_AFTER_ERROR: Duration = Duration::from_secs(5);

struct Retry {
    due: Instant,
    delay: Duration,
    error: Option<String>,
}

/// The outboxes with a file that is still being written, needs a locked mailbox, or is refused by the disk.
#[derive(Default)]
pub(super) struct Outboxes(BTreeMap<PathBuf, Retry>);

impl Outboxes {
    pub fn serve(&mut self, swarm: &Swarm, worktree: &Path) {
        let earlier = self.0.remove(worktree);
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
        let max_delay = if error.is_some() { MAX_DELAY_AFTER_ERROR } else { MAX_DELAY };
        let delay = earlier.map_or(FIRST_DELAY, |retry| (retry.delay * 2).min(max_delay));
        self.0.insert(worktree.to_owned(), Retry { due: swarm.clock.instant() + delay, delay, error });
    }

    /// Like `serve`, after an event. A failing send makes events of its own, which must not trigger the next try.
    pub fn serve_unless_failing(&mut self, swarm: &Swarm, worktree: &Path) {
        if self.0.get(worktree).is_none_or(|retry| retry.error.is_none()) {
            self.serve(swarm, worktree);
        }
    }

    pub fn serve_due(&mut self, swarm: &Swarm) {
        let due = self.0.iter().filter(|(_, retry)| retry.due <= swarm.clock.instant());
        for worktree in due.map(|(worktree, _)| worktree.clone()).collect::<Vec<_>>() {
            self.serve(swarm, &worktree);
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.0.values().map(|retry| retry.due).min()
    }

    pub fn errors(&self) -> impl Iterator<Item = &String> {
        self.0.values().filter_map(|retry| retry.error.as_ref())
    }
}
