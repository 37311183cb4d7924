use anyhow::Result;

use crate::cli::{Globals, screen};
use crate::setup::install;
use crate::sys::text::printable_path;

/// Put SwarmForge's own scripts back
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs uninstall")]
pub struct UninstallArgs {}

pub fn run(globals: &Globals) -> Result<()> {
    let changed = install::uninstall(&globals.checkout()?, |script, original| {
        let script = printable_path(script);
        let original = printable_path(original);
        screen::print(&format!("{script} has been replaced since the install, so it stays, and so does {original}.\n"))
    })?;
    screen::print(if changed {
        "SwarmForge's own scripts are back. They take effect at the next ./swarm, which also ends handoff-fs.\n"
    } else {
        "Nothing was installed.\n"
    })
}
