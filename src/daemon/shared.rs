//! The state that the daemon's threads share.

use std::ffi::OsString;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use parking_lot::{Mutex, RwLock};

use crate::agents::WakeErrors;
use crate::queue::{Queue, Swarm};
use crate::service::{DaemonCall, DaemonStatus};
use crate::store::Directories;
use crate::sys::wait::Alarm;

/// What only the main thread can carry out.
pub(super) enum MainThreadTask {
    Call(DaemonCall),
    /// Exit, and have the holder start this program as the next daemon.
    GiveWayTo(OsString),
}

/// A task for the main thread, and where to send its result.
pub(super) type MainThreadCall = (MainThreadTask, Sender<anyhow::Result<DaemonStatus>>);

pub(super) struct Shared {
    pub queue: Arc<Queue>,
    pub directories: Arc<Directories>,
    pub wake_errors: Arc<WakeErrors>,
    /// A copy of the main thread's warnings, kept up to date while there is an `alert.command`.
    pub warnings: Mutex<Vec<String>>,
    /// Why the last alert failed, if it did.
    pub alert_error: Mutex<Option<String>>,
    /// Held from the start of an alert's command until the alert is recorded as given.
    pub giving_alert: Mutex<()>,
    pub to_main_thread: Sender<MainThreadCall>,
    /// Wakes the main thread when a mount ends, a mailbox asks for recovery, or a call arrives on the socket.
    pub alarm: Arc<Alarm>,
    /// Set at shutdown. Each mail call holds the read lock, so that shutdown waits for the calls in progress.
    pub is_stopping: RwLock<bool>,
}

impl Shared {
    /// Returns a partial `DaemonStatus`, with only the fields that the checks for problems need.
    pub fn status(&self, swarm: &Swarm, warnings: Vec<String>) -> DaemonStatus {
        let leaves_delivery = !swarm.policy.we_deliver();
        DaemonStatus { warnings, wake_errors: self.wake_errors.all(), leaves_delivery, ..Default::default() }
    }
}
