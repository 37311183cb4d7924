//! Serving outboxes that have something in them, and trying again when that does not work.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::queue::{Swarm, Sweep};

const FIRST_RETRY: Duration = Duration::from_millis(20);
const LONGEST_RETRY: Duration = Duration::from_secs(5);

struct Retry {
    due: Instant,
    gap: Duration,
    error: Option<String>,
}

/// The outboxes with a file that is still being written, or that the disk refuses.
#[derive(Default)]
pub(super) struct Outboxes(BTreeMap<PathBuf, Retry>);

impl Outboxes {
    pub fn serve(&mut self, swarm: &Swarm, worktree: &Path) {
        let earlier = self.0.remove(worktree);
        let error = match swarm.mailbox(worktree).map(|mailbox| swarm.sweep_outbox(mailbox, Sweep::Ready)) {
            None | Some(Ok(true)) => return,
            Some(Ok(false)) => None,
            Some(Err(error)) => Some(format!("cannot send from the outbox of {}: {error}", worktree.display())),
        };
        if let Some(error) =
            error.as_ref().filter(|&error| earlier.as_ref().is_none_or(|retry| retry.error.as_ref() != Some(error)))
        {
            log::warn!("{error}");
        }
        let gap = earlier.map_or(FIRST_RETRY, |retry| (retry.gap * 2).min(LONGEST_RETRY));
        self.0.insert(worktree.to_owned(), Retry { due: Instant::now() + gap, gap, error });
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
            .filter(|(_, retry)| retry.due <= Instant::now())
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
