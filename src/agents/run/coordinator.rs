//! The state that the threads of one `run` share: which roles are idle, and whether to stop.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::handoff::RoleName;

#[derive(Default)]
struct RunProgress {
    /// Grows whenever an attempt ends or a role is removed, since either may give mail to any role.
    generation: u64,
    /// For each role that is served, the generation in which it found no work, or `None` while it is busy.
    idle_in: HashMap<RoleName, Option<u64>>,
    /// The roles whose watcher thread is blocked in a `Watch`.
    watching: HashSet<RoleName>,
    /// No more tasks are started.
    is_stopping: bool,
    /// The running commands are killed too.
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

    /// Returns `None` once the run is stopping. Read this before each check for work, and pass it to `wait_idle`.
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

    /// Returns false if the role's previous watch has not ended.
    pub fn begin_watch(&self, role: &RoleName) -> bool {
        self.progress.lock().watching.insert(role.clone())
    }

    pub fn end_watch(&self, role: &RoleName) {
        self.update(|progress| _ = progress.watching.remove(role));
    }

    pub fn record_attempt(&self) {
        self.update(|progress| progress.generation += 1);
    }

    /// The other roles check for work again, since the removed role's mail may have been reassigned to them.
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
