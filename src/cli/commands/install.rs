use anyhow::Result;

use crate::cli::{Globals, screen};
use crate::setup::install;
use crate::swarmforge::helpers::ORIGINAL_SUFFIX;
use crate::sys::text::printable_path;

/// Make SwarmForge's daemon and helper scripts run handoff-fs
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs install && ./swarm")]
pub struct InstallArgs {}

pub fn run(globals: &Globals) -> Result<()> {
    let checkout = globals.checkout()?;
    let claims_next = install::install(&checkout)?;
    screen::print(&format!(
        "The scripts in {} now run handoff-fs. The originals are beside them, as *{ORIGINAL_SUFFIX}.\n\
         `done_with_current.sh` {}, as it did before.\n\
         This takes effect at the next ./swarm. For a swarm that is running, run `handoff-fs mount` now.\n",
        printable_path(checkout.scripts_dir()),
        if claims_next { "goes on to claim the next task" } else { "only says whether mail is waiting" }
    ))
}
