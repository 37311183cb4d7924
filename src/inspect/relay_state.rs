//! What a relay says of itself, for `status` and for alerts. Every build can read it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::project::Checkout;
use crate::sys::ProcessLock;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelayState {
    pub is_connected: bool,
    /// Why mail is held up, by what it is that fails.
    pub troubles: BTreeMap<String, String>,
    /// The error that it has ended with.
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
    /// Never call this in the relay itself, which would lose its lock.
    pub fn of(checkout: &Checkout) -> (Connection, Self) {
        let state: Self =
            checkout.relay_state().and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default();
        let connection = match ProcessLock::is_held(&checkout.relay_lock()) {
            true if state.is_connected => Connection::Connected,
            true => Connection::Disconnected,
            false => Connection::Stopped,
        };
        (connection, state)
    }
}
