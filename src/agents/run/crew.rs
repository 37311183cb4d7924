//! What the roles of one `run` tell each other: that work has ended, that all are idle, and that it is time to stop.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
struct State {
    /// How many attempts have ended. Each may have sent mail to any role.
    ends: u64,
    /// The roles that are being served, by seat. For one that has found nothing to do, the count of ends before it looked.
    idle_after: HashMap<u64, Option<u64>>,
    may_have_mail: HashSet<u64>,
    seats_given: u64,
    /// No more tasks are started.
    is_closing: bool,
    /// The commands that are running are ended too.
    is_interrupted: bool,
    has_failure: bool,
}

pub(super) struct Crew {
    until_idle: bool,
    state: Mutex<State>,
    changed: Condvar,
}

impl Crew {
    pub fn new(until_idle: bool) -> Self {
        Self { until_idle, state: Mutex::default(), changed: Condvar::new() }
    }

    pub fn add_seat(self: &Arc<Self>) -> Seat {
        let mut state = self.state.lock();
        state.seats_given += 1;
        let number = state.seats_given;
        state.idle_after.insert(number, None);
        Seat { crew: self.clone(), number }
    }

    /// Waits for up to `limit`. Returns whether it is time to stop, or nobody is left.
    pub fn ends_within(&self, limit: Duration) -> bool {
        let goes_on = |state: &mut State| !state.is_closing && !state.idle_after.is_empty();
        !self.changed.wait_while_for(&mut self.state.lock(), goes_on, limit).timed_out()
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
    }

    pub fn interrupt(&self) {
        self.change(|state| (state.is_closing, state.is_interrupted) = (true, true));
    }

    pub fn has_failure(&self) -> bool {
        self.state.lock().has_failure
    }
}

/// One role's place in the crew.
#[derive(Clone)]
pub(super) struct Seat {
    crew: Arc<Crew>,
    number: u64,
}

impl Seat {
    /// Call this before each look for work, and pass the result to `rest`. `None` means that it is time to stop.
    pub fn begin_look(&self) -> Option<u64> {
        let mut state = self.crew.state.lock();
        state.idle_after.insert(self.number, None);
        (!state.is_closing).then_some(state.ends)
    }

    /// Blocks until it is worth looking again. Returns whether that is because of `ring`.
    pub fn rest(&self, ends_before_look: u64) -> bool {
        let (crew, mut state) = (&self.crew, self.crew.state.lock());
        state.idle_after.insert(self.number, Some(ends_before_look));
        if crew.until_idle && state.idle_after.values().all(|&after| after == Some(state.ends)) {
            state.is_closing = true;
            crew.changed.notify_all();
        }
        crew.changed.wait_while(&mut state, |state| {
            !(state.is_closing
                || state.may_have_mail.contains(&self.number)
                || crew.until_idle && state.ends != ends_before_look)
        });
        state.idle_after.insert(self.number, None);
        state.may_have_mail.remove(&self.number)
    }

    /// Says that this role may have mail.
    pub fn ring(&self) {
        self.crew.change(|state| _ = state.may_have_mail.insert(self.number));
    }

    pub fn note_end(&self, has_failed: bool) {
        self.crew.change(|state| (state.ends, state.has_failure) = (state.ends + 1, state.has_failure || has_failed));
    }

    /// For a role that has been removed. The others look again, since its mail may have gone to them.
    pub fn leave(&self) {
        self.crew.change(|state| {
            state.idle_after.remove(&self.number);
            state.ends += 1;
        });
    }

    /// Lets the others finish what they have, and take no more.
    pub fn close(&self) {
        self.crew.change(|state| state.is_closing = true);
    }

    pub fn is_interrupted(&self) -> bool {
        self.crew.state.lock().is_interrupted
    }
}
