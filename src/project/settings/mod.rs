//! The settings in `swarmforge/handoff-fs.toml`.

mod parser;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::parser::Parser;
use super::{Checkout, Error, Role};
use crate::handoff::{Kinds, Notify, Priority, RoleName};

/// Who moves mail from outboxes to inboxes, and wakes its readers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Deliverer {
    Own,
    /// SwarmForge's daemon, whose task board and approvals must not be bypassed.
    Handoffd,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WakeSettings {
    pub message: Option<String>,
    /// The tmux keys that submit the message, if not Enter.
    pub keys: Option<Vec<String>>,
    /// More phrases that mark a dialog.
    pub hold_if: Vec<String>,
    /// A program and its arguments, to run instead of tmux.
    pub command: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TaskSettings {
    pub notify: Notify,
    pub stale_after: Option<Duration>,
    pub max_attempts: Option<u32>,
    pub max_hops: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunSettings {
    pub command: Option<Vec<String>>,
    pub must_finish: bool,
    pub timeout: Option<Duration>,
}

/// The table `[relay]`. Every build reads it, since any build may send to a role elsewhere.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RelaySettings {
    pub url: String,
    /// The swarm's name, which is safe in a NATS stream name or subject.
    pub swarm: String,
    pub git_remote: String,
    /// The listed roles in order, followed by the names and members of the pools that they touch.
    pub addresses: Vec<RoleName>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The paragraph that each task's text starts with. It may be empty.
    pub preamble: String,
    pub run: RunSettings,
    pub protect_mail: bool,
    pub batch_limit: usize,
    pub delivery: Deliverer,
    /// Whether the project's SwarmForge has a task board. This is detected, not read from the file.
    pub has_board: bool,
    pub default_priority: Option<Priority>,
    pub tasks: TaskSettings,
    /// The program, with its arguments, that is run for each alert.
    pub alert_command: Option<Vec<String>>,
    pub wake: WakeSettings,
    pub kinds: Kinds,
    /// The members of each pool.
    pub pools: BTreeMap<RoleName, Vec<RoleName>>,
    pub archive_after: Option<Duration>,
    pub relay: Option<RelaySettings>,
}

impl Settings {
    /// The addresses that other machines know too, wherever they are.
    pub fn shared_addresses(&self) -> &[RoleName] {
        self.relay.as_ref().map_or(&[], |relay| &relay.addresses)
    }

    /// Reads the settings of a checkout that has no roles yet.
    pub fn load_without_roles(checkout: &Checkout) -> Result<Self, Error> {
        checkout.check_owner()?;
        Self::parse(checkout, checkout.read_setup_file(&checkout.settings_file())?.as_deref(), None)
    }

    /// Parses the settings file. Senders and pool members are checked against `roles`, if given.
    pub(super) fn parse(checkout: &Checkout, text: Option<&str>, roles: Option<&[Role]>) -> Result<Self, Error> {
        let names: Option<Vec<RoleName>> = roles.map(|roles| roles.iter().map(|role| role.name.clone()).collect());
        let parser = Parser { text: text.unwrap_or_default(), roles: names.as_deref() };
        parser.parse(checkout.has_board()).map_err(|bad| Error::BadLine(checkout.settings_file(), bad))
    }
}
