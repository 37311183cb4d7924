//! The thread that sees to it that work ends and that someone hears. It has no timer while there is no work.

pub mod alerts;

use std::sync::Arc;
use std::time::Duration;

use self::alerts::{Alerts, Warnings};
use crate::agents::wake::WakeErrors;
use crate::queue::Queue;
use crate::queue::send::notices::Owed;
use crate::queue::work::archive::Archivist;
use crate::queue::work::stale::Silences;

/// Long enough for a burst of changes to be looked at once.
const SETTLE: Duration = Duration::from_millis(20);

pub fn run(queue: &Arc<Queue>, wake_errors: &WakeErrors, warnings: &Arc<Warnings>) -> ! {
    let (mut silences, mut owed) = (Silences::default(), Owed::default());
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
        queue.clock().sleep(SETTLE);
    }
}
