use anyhow::Result;

use crate::cli::{Globals, screen};
use crate::setup::deinit::{self, Remains};
use crate::sys::text::{printable, printable_path};

/// Remove the swarm; its mail and unmerged work are kept
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs deinit")]
pub struct DeinitArgs {}

pub fn run(globals: &Globals) -> Result<()> {
    let Remains { mail_dir, branches, refs } = deinit::run(&globals.project()?.checkout)?;
    let mut text = format!("The mail, the logs and the settings are now in {}\n", printable_path(mail_dir));
    if !branches.is_empty() {
        text +=
            &screen::paragraph("", &printable(&format!("These branches hold work, and stay: {}", branches.join(", "))));
    }
    if refs > 0 {
        text += "Work that is on no branch stays too. To list it: git for-each-ref refs/handoff-fs/\n";
    }
    screen::print(&text)
}
