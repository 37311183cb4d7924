//! Serving outboxes that have something in them, and trying again when that does not work.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::queue::send::outbox::{Sweep, SweepResult};
use crate::queue::{Swarm, recovery};

const FIRST_GAP: Duration = Duration::from_millis(20);
/// No event tells us when a mailbox is unlocked.
const MAX_GAP: Duration = Duration::from_millis(500);
const MAX_GAP_AFTER_ERROR: Duration = Duration::from_secs(5);

struct Retry {
    due: Instant,
    gap: Duration,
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
        if let Some(error) =
            error.as_ref().filter(|&error| earlier.as_ref().is_none_or(|retry| retry.error.as_ref() != Some(error)))
        {
            log::warn!("{error}");
        }
        let longest = if error.is_some() { MAX_GAP_AFTER_ERROR } else { MAX_GAP };
        let gap = earlier.map_or(FIRST_GAP, |retry| (retry.gap * 2).min(longest));
        self.0.insert(worktree.to_owned(), Retry { due: swarm.clock.instant() + gap, gap, error });
    }

    /// As `serve`, for an event. A failing send makes events of its own, which must not set off the next try.
    pub fn serve_unless_failing(&mut self, swarm: &Swarm, worktree: &Path) {
        if self.0.get(worktree).is_none_or(|retry| retry.error.is_none()) {
            self.serve(swarm, worktree);
        }
    }

    pub fn serve_due(&mut self, swarm: &Swarm) {
        let due: Vec<PathBuf> = self
            .0
            .iter()
            .filter(|(_, retry)| retry.due <= swarm.clock.instant())
            .map(|(worktree, _)| worktree.clone())
            .collect();
        for worktree in due {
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
