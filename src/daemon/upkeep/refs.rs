//! Makes the refs for the commits of new mail at once, and prunes refs shortly after mail has changed.

use std::time::{Duration, Instant};

use crate::project::run_record;
use crate::queue::{Swarm, kept_refs};

/// The shortest time from a change of mail to the pruning. It is longer where pruning is slow.
const PRUNE_DELAY: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct RefTimer {
    /// The swarm's change counter at the last poll, or `None` before the first.
    version: Option<u64>,
    has_refs: bool,
    prune_at: Option<Instant>,
    last_prune_took: Duration,
    /// When to try again after git has failed to make a ref.
    retry_at: Option<Instant>,
}

impl RefTimer {
    /// Returns when to poll again, if nothing changes before then.
    pub fn poll(&mut self, swarm: &Swarm) -> Option<Instant> {
        if !swarm.policy.we_deliver() {
            return None;
        }
        let now = swarm.clock.instant();
        if self.version.is_none() {
            log_failure(kept_refs::keep_open(swarm));
            self.prune_at = Some(now);
        }
        if self.retry_at.is_none_or(|due| due <= now) {
            let has_made_any = log_failure(kept_refs::keep_delivered(swarm));
            self.has_refs |= has_made_any == Some(true);
            self.retry_at = has_made_any.is_none().then_some(now + RETRY_DELAY);
        }
        let has_changed = self.version.replace(swarm.version()) != self.version;
        // Where `run` has been used, it may have made refs that this process does not know of.
        if has_changed && (self.has_refs || run_record::dir(&swarm.project.checkout).exists()) {
            self.prune_at.get_or_insert(now + PRUNE_DELAY.max(self.last_prune_took * 50));
        }
        if self.prune_at.take_if(|due| *due <= now).is_some() {
            self.has_refs = log_failure(kept_refs::prune(swarm)).unwrap_or(true);
            self.last_prune_took = swarm.clock.since(now);
        }
        self.prune_at.into_iter().chain(self.retry_at).min()
    }
}

fn log_failure<T>(result: std::io::Result<T>) -> Option<T> {
    result.inspect_err(|error| log::warn!("cannot update refs/handoff-fs/: {error}")).ok()
}
