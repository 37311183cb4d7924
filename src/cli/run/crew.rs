//! What the roles of one `run` tell each other: that work has ended, that all are idle, and that it is time to stop.

use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
struct State {
    /// How many attempts have ended. Each may have sent mail to any role.
    ends: u64,
    /// For each role that has found nothing to do, the count of ends when it began to look.
    idle_after: Vec<Option<u64>>,
    may_have_mail: Vec<bool>,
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
    pub fn new(size: usize, until_idle: bool) -> Self {
        let state = State { idle_after: vec![None; size], may_have_mail: vec![false; size], ..State::default() };
        Self { until_idle, state: Mutex::new(state), changed: Condvar::new() }
    }

    pub fn seat(self: &Arc<Self>, number: usize) -> Seat {
        Seat { crew: self.clone(), number }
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
    number: usize,
}

impl Seat {
    /// Call this before each look for work, and pass the result to `rest`. `None` means that it is time to stop.
    pub fn begin_look(&self) -> Option<u64> {
        let mut state = self.crew.state.lock();
        state.idle_after[self.number] = None;
        (!state.is_closing).then_some(state.ends)
    }

    /// Blocks until it is worth looking again. Returns whether that is because of `ring`.
    pub fn rest(&self, ends_before_look: u64) -> bool {
        let (crew, mut state) = (&self.crew, self.crew.state.lock());
        state.idle_after[self.number] = Some(ends_before_look);
        if crew.until_idle && state.idle_after.iter().all(|&after| after == Some(state.ends)) {
            state.is_closing = true;
            crew.changed.notify_all();
        }
        crew.changed.wait_while(&mut state, |state| {
            !(state.is_closing || state.may_have_mail[self.number] || crew.until_idle && state.ends != ends_before_look)
        });
        state.idle_after[self.number] = None;
        std::mem::take(&mut state.may_have_mail[self.number])
    }

    /// Says that this role may have mail.
    pub fn ring(&self) {
        self.crew.change(|state| state.may_have_mail[self.number] = true);
    }

    pub fn note_end(&self, has_failed: bool) {
        self.crew.change(|state| (state.ends, state.has_failure) = (state.ends + 1, state.has_failure || has_failed));
    }

    /// Lets the others finish what they have, and take no more.
    pub fn close(&self) {
        self.crew.change(|state| state.is_closing = true);
    }

    pub fn is_interrupted(&self) -> bool {
        self.crew.state.lock().is_interrupted
    }
}
