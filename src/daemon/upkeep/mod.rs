//! The daemon's background thread: stale work, notices, the archive and alerts. It sleeps while there is no work.

pub mod alerts;
mod timers;

pub use self::timers::{Archivist, Silences};

use std::sync::Arc;
use std::time::Duration;

use self::alerts::{Alerts, Warnings};
use crate::agents::wake::WakeErrors;
use crate::queue::Queue;
use crate::queue::send::notices::Owed;

/// A pause after each wake-up, so that a burst of changes is handled in one pass.
const DEBOUNCE: Duration = Duration::from_millis(20);

pub fn run(queue: &Arc<Queue>, wake_errors: &WakeErrors, warnings: &Arc<Warnings>) -> ! {
    let mut silences = Silences::default();
    let mut owed = Owed::default();
    let mut archivist = Archivist::default();
    let mut alerts = Alerts::new(&queue.swarm(), warnings.clone());
    loop {
        let heard = queue.changes().count();
        let swarm = queue.swarm();
        let due =
            [silences.look(&swarm), owed.look(&swarm), archivist.look(&swarm), alerts.look(&swarm, heard, wake_errors)];
        drop(swarm);
        let deadline = due.into_iter().flatten().min();
        queue.changes().wait(heard, deadline.map(|due| due.saturating_duration_since(queue.clock().instant())));
        queue.clock().sleep(DEBOUNCE);
    }
}
