//! State shared by the threads of `handoff-fs run`: which roles are idle, and whether to stop.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::handoff::RoleName;

#[derive(Default)]
struct RunProgress {
    /// A counter that tells idle roles to recheck for mail. It grows when an attempt ends or a role is removed.
    generation: u64,
    /// Maps each role to the value of `generation` when it last found no work, or to `None` while it is busy.
    idle_in: HashMap<RoleName, Option<u64>>,
    /// The roles whose watcher thread is currently waiting for a mailbox change.
    watching: HashSet<RoleName>,
    /// Whether the run is shutting down, and so starts no more tasks.
    is_stopping: bool,
    /// Whether a signal has interrupted the run, so that running commands must be killed.
    is_interrupted: bool,
}

#[derive(Default)]
pub(super) struct Coordinator {
    progress: Mutex<RunProgress>,
    changed: Condvar,
}

impl Coordinator {
    /// Waits for up to `timeout`. Returns whether the run is stopping, or has no role left.
    pub fn stops_within(&self, timeout: Duration) -> bool {
        let is_running = |progress: &mut RunProgress| !progress.is_stopping && !progress.idle_in.is_empty();
        !self.changed.wait_while_for(&mut self.progress.lock(), is_running, timeout).timed_out()
    }

    pub fn mark_busy(&self, role: &RoleName) {
        self.progress.lock().idle_in.insert(role.clone(), None);
    }

    /// Returns the change counter, or `None` if stopping. Read it before checking for work, and pass it to `wait_idle`.
    pub fn generation(&self) -> Option<u64> {
        let progress = self.progress.lock();
        (!progress.is_stopping).then_some(progress.generation)
    }

    /// Blocks until the role should check for work again.
    pub fn wait_idle(&self, role: &RoleName, generation: u64, until_idle: bool) {
        let mut progress = self.progress.lock();
        progress.idle_in.insert(role.clone(), Some(generation));
        if until_idle && progress.idle_in.values().all(|&idle_in| idle_in == Some(progress.generation)) {
            progress.is_stopping = true;
            self.changed.notify_all();
        }
        self.changed.wait_while(&mut progress, |progress| {
            let is_outdated = until_idle && progress.generation != generation;
            progress.watching.contains(role) && !progress.is_stopping && !is_outdated
        });
        progress.idle_in.insert(role.clone(), None);
    }

    /// Marks the role as watching its mailbox. Returns false if it is watching already.
    pub fn begin_watch(&self, role: &RoleName) -> bool {
        self.progress.lock().watching.insert(role.clone())
    }

    pub fn end_watch(&self, role: &RoleName) {
        self.update(|progress| _ = progress.watching.remove(role));
    }

    pub fn record_attempt(&self) {
        self.update(|progress| progress.generation += 1);
    }

    /// Unregisters a role, and has the others recheck for work, since its mail may have been reassigned to them.
    pub fn remove_role(&self, role: &RoleName) {
        self.update(|progress| {
            progress.idle_in.remove(role);
            progress.watching.remove(role);
            progress.generation += 1;
        });
    }

    /// Lets every role finish its current task and take no more.
    pub fn stop(&self) {
        self.update(|progress| progress.is_stopping = true);
    }

    pub fn interrupt(&self) {
        self.stop();
        self.progress.lock().is_interrupted = true;
    }

    pub fn is_interrupted(&self) -> bool {
        self.progress.lock().is_interrupted
    }

    fn update(&self, change: impl FnOnce(&mut RunProgress)) {
        change(&mut self.progress.lock());
        self.changed.notify_all();
    }
}
