//! The settings in `swarmforge/handoff-fs.toml`.

mod parser;
mod run;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::parser::Parser;
use self::run::RunLayer;
pub use self::run::{Amount, Budget, Launch, RunSettings};
use super::Error;
use super::checkout::Checkout;
use super::roles::Role;
use crate::handoff::{Kinds, Notify, Priority, RoleName};

/// Which daemon delivers mail and wakes agents: handoff-fs's own, or SwarmForge's.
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
    /// The tmux keys that submit a wake-up message. `None` means Enter.
    pub keys: Option<Vec<String>>,
    /// Extra phrases that mean a dialog is open. Wake-ups are postponed while one is on screen.
    pub hold_if: Vec<String>,
    /// A command that wakes the agent, used instead of typing into tmux.
    pub command: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TaskSettings {
    pub notify: Notify,
    pub stale_after: Option<Duration>,
    pub max_attempts: Option<u32>,
    pub max_hops: Option<u32>,
    pub max_handoffs: Option<u32>,
}

/// The `[land]` settings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LandSettings {
    /// The branch's name, which is safe in a command line.
    pub branch: String,
    /// The command that has to pass on the merged result.
    pub check: Option<Vec<String>>,
    /// The command that runs in the main checkout once the branch has moved.
    pub then: Option<Vec<String>>,
}

/// The `[relay]` settings. They are parsed even without the `relay` feature, to address roles on other machines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RelaySettings {
    pub url: String,
    /// The swarm's name, which is safe in a NATS stream name or subject.
    pub swarm: String,
    /// It has no default, since `origin` is often public. Only `relay` itself needs it.
    pub git_remote: Option<String>,
    /// Whether to use a server that anyone on its network can use too.
    pub trusted_network: bool,
    /// The addresses that all machines share: `relay.roles` in order, then any related pools and their members.
    pub addresses: Vec<RoleName>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The paragraph that each task's text starts with. It may be empty.
    pub preamble: String,
    /// Read these two with `run_for`.
    pub run: RunLayer,
    pub roles: BTreeMap<RoleName, RunLayer>,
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
    pub land: Option<LandSettings>,
}

impl Settings {
    /// Returns the role and pool names that are shared between machines, or nothing if no relay is configured.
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
