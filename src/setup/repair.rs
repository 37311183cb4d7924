//! `doctor --repair`: the cures that cannot lose mail.

use std::sync::Arc;

use anyhow::Result;

use crate::project::{self, Checkout, Project};
use crate::queue::{Swarm, recovery};
use crate::service::client::{daemon, instance};
use crate::service::{DAEMON_TIMEOUT, DaemonCall};
use crate::swarmforge::handoffd;

/// Repairs a moved project, clears stale mounts, and runs recovery as a starting daemon does. Unfinished drafts stay.
pub fn run(checkout: &Checkout) -> Result<()> {
    checkout.check_owner()?;
    if let Err(project::Error::Relocated(relocation)) = Project::load_ignoring_settings(checkout.clone()) {
        // A daemon that was moved with its project knows only the old paths.
        daemon::stop(checkout)?;
        relocation.repair(checkout)?;
    }
    checkout.recreate_setup_files()?;
    if let Some(daemon) = instance::running(checkout)? {
        daemon::ask(checkout, daemon.pid, DaemonCall::Repair, DAEMON_TIMEOUT)?;
        return Ok(());
    }
    daemon::clean_up(checkout)?;
    // SwarmForge's daemon takes no lock, and could deliver an outbox at the same time as we do.
    match Project::load_and_prepare(checkout.clone()) {
        Ok(project) if handoffd::running(checkout).is_none() => {
            Ok(recovery::repair(&Swarm::for_command(project, Arc::default()))?)
        }
        _ => Ok(()),
    }
}
