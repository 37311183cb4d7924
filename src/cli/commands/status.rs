use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use crate::cli::{Globals, NEEDS_ATTENTION, screen, status_table};
use crate::inspect::{Snapshot, Status};
use crate::project::Project;
use crate::sys::text::printable;

const HOME_AND_CLEAR: &[u8] = b"\x1b[H\x1b[2J";

/// Show who works on what, what waits, and what needs attention
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs status --watch")]
pub struct StatusArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Show it again every second
    #[arg(long)]
    watch: bool,
    /// Exit with 3 if anything needs attention
    #[arg(long, conflicts_with = "watch")]
    check: bool,
}

pub fn run(globals: &Globals, StatusArgs { json, watch, check }: StatusArgs) -> Result<ExitCode> {
    let checkout = globals.checkout()?;
    let read = || -> Result<(String, Status)> {
        let status = Status::of(&Snapshot::new(Project::load(checkout.clone())?)?);
        Ok((if json { serde_json::to_string(&status)? + "\n" } else { status_table::render(&status) }, status))
    };
    if !watch {
        let (page, status) = read()?;
        screen::print(&page)?;
        return Ok(if check && status.needs_attention() { NEEDS_ATTENTION.into() } else { ExitCode::SUCCESS });
    }
    loop {
        // Show an error and keep watching: SwarmForge rewrites `roles.tsv` at each start, which can fail one read.
        let page = read().map_or_else(|error| printable(&format!("{error:#}")) + "\n", |(page, _)| page);
        if io::stdout().is_terminal() && !json {
            screen::print_raw(HOME_AND_CLEAR)?;
        }
        if !screen::show(&page)? {
            return Ok(ExitCode::SUCCESS);
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}
