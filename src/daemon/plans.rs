//! The daemon's thread that lets blocked and deferred mail go on. It sleeps while no mail waits for a line.

use std::time::Duration;

use super::shared::Shared;
use crate::queue::lines::Scope;
use crate::queue::work::advance::{Again, advance};

/// How soon to look again at what raises no event, or after an error.
const RETRY_DELAY: Duration = Duration::from_millis(500);

pub(super) fn run(shared: &Shared) -> ! {
    let changes = shared.queue.line_changes();
    let mut last_error = None;
    loop {
        let seen = changes.count();
        let again = match shared.is_stopping.read() {
            is_stopping if *is_stopping => Ok(Again::Never),
            _serving => advance(&shared.queue.swarm(), Scope::WaitsAndFailures),
        };
        let error = again.as_ref().err().map(ToString::to_string);
        if let Some(error) = error.as_ref().filter(|_| error != last_error) {
            log::warn!("blocked mail goes on later: {error}");
        }
        last_error = error;
        match again {
            Ok(Again::Now) => {}
            Ok(Again::Never) => changes.wait(seen, None),
            Ok(Again::Soon) => changes.wait(seen, Some(RETRY_DELAY)),
            // A step that fails may itself raise the signal.
            Err(_) => shared.queue.clock().sleep(RETRY_DELAY),
        }
    }
}
