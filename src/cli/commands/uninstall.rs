use anyhow::Result;

use crate::cli::Globals;
use crate::setup::install;

/// Put SwarmForge's own scripts back
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs uninstall")]
pub struct UninstallArgs {}

pub fn run(globals: &Globals) -> Result<()> {
    install::uninstall(&globals.checkout()?)
}
