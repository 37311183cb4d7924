//! Telling the log and `status` of what holds mail up: once when it begins, and once when it ends.

use parking_lot::Mutex;

use super::Error;
use crate::inspect::relay_state::RelayState;
use crate::project::Checkout;

const SERVER: &str = "the server";

pub(super) struct Troubles {
    checkout: Checkout,
    state: Mutex<RelayState>,
}

impl Troubles {
    pub fn new(checkout: &Checkout) -> Self {
        let troubles = Self { checkout: checkout.clone(), state: Mutex::default() };
        troubles.save(&RelayState::default());
        troubles
    }

    /// A new session finds out for itself what still fails.
    pub fn connect(&self) {
        self.change(|state| *state = RelayState { is_connected: true, ..RelayState::default() });
    }

    pub fn disconnect(&self, error: &Error) {
        self.change(|state| state.is_connected = false);
        self.set(SERVER, error.to_string());
    }

    pub fn stop(&self, error: &Error) {
        self.change(|state| *state = RelayState { stopped_by: Some(error.to_string()), ..RelayState::default() });
    }

    /// `trouble` goes on from "the relay", and replaces any earlier one about `subject`.
    pub fn set(&self, subject: &str, trouble: String) {
        self.change(|state| {
            if state.troubles.insert(subject.to_owned(), trouble.clone()).as_ref() != Some(&trouble) {
                log::warn!("{trouble}");
            }
        });
    }

    pub fn clear(&self, subject: &str) {
        self.change(|state| {
            if state.troubles.remove(subject).is_some() {
                log::info!("the trouble with {subject} is over");
            }
        });
    }

    fn change(&self, change: impl FnOnce(&mut RelayState)) {
        let mut state = self.state.lock();
        let before = state.clone();
        change(&mut state);
        if *state != before {
            self.save(&state);
        }
    }

    fn save(&self, state: &RelayState) {
        if let Err(error) =
            serde_json::to_vec(state).map_err(Into::into).and_then(|text| self.checkout.save_relay_state(&text))
        {
            log::warn!("cannot tell `status` how the relay stands: {error}");
        }
    }
}
