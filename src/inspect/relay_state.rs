//! The state that the relay saves for `status` and alerts. A build without the relay can read it too.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::project::Checkout;
use crate::sys::ProcessLock;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelayState {
    pub is_connected: bool,
    /// The errors that hold up mail, keyed by the operation that fails.
    pub troubles: BTreeMap<String, String>,
    /// The error that stopped the relay.
    pub stopped_by: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Connection {
    Connected,
    Disconnected,
    /// No relay is running.
    Stopped,
}

impl RelayState {
    /// Reads the relay's saved state, and whether it runs. The relay must not call this: that would release its lock.
    pub fn of(checkout: &Checkout) -> (Connection, Self) {
        let state: Self =
            checkout.relay_state().and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default();
        let connection = if !ProcessLock::is_held(&checkout.relay_lock()) {
            Connection::Stopped
        } else if state.is_connected {
            Connection::Connected
        } else {
            Connection::Disconnected
        };
        (connection, state)
    }
}
