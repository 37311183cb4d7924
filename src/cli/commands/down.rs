use anyhow::Result;

use crate::cli::Globals;
use crate::daemon::up;

/// End run, the relay and the daemon; work goes back to its queue
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs down")]
pub struct DownArgs {}

pub fn run(globals: &Globals) -> Result<()> {
    let checkout = &globals.checkout()?;
    up::down(checkout)?;
    Ok(checkout.restore_git_files()?)
}
