//! Implements `doctor --repair`, which applies only the fixes that cannot lose mail.

use std::sync::Arc;

use anyhow::Result;

use crate::project::{self, Checkout, Project, run_record};
use crate::queue::{Swarm, recovery};
use crate::service::client::{daemon, instance};
use crate::service::{DAEMON_TIMEOUT, DaemonCall};
use crate::swarmforge::handoffd;

/// Repairs a moved project, clears stale mounts, and finishes interrupted operations. Keeps unfinished drafts.
pub fn run(checkout: &Checkout) -> Result<()> {
    checkout.check_owner()?;
    if let Err(project::Error::Relocated(relocation)) = Project::load_ignoring_settings(checkout.clone()) {
        // Stop any daemon first, since it still uses the paths from before the move.
        daemon::stop(checkout)?;
        relocation.repair(checkout)?;
    }
    checkout.recreate_setup_files()?;
    checkout.restore_git_files()?;
    run_record::forget_deaths(checkout)?;
    if let Some(daemon) = instance::running(checkout)? {
        daemon::ask(checkout, daemon.pid, DaemonCall::Repair, DAEMON_TIMEOUT)?;
        return Ok(());
    }
    daemon::clean_up(checkout)?;
    // Run recovery only if SwarmForge's daemon is stopped: it takes no lock, and could deliver the same outbox.
    match Project::load_and_prepare(checkout.clone()) {
        Ok(project) if handoffd::running(checkout).is_none() => {
            Ok(recovery::repair(&Swarm::for_command(project, Arc::default()))?)
        }
        _ => Ok(()),
    }
}
