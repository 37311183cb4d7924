use anyhow::Result;

use crate::cli::Globals;
use crate::setup::install;

/// Make SwarmForge's daemon and helper scripts run handoff-fs
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs install && ./swarm")]
pub struct InstallArgs {}

pub fn run(globals: &Globals) -> Result<()> {
    install::install(&globals.checkout()?)
}
