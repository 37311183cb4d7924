use std::process::ExitCode;

use anyhow::Result;

use crate::cli::Globals;
use crate::cli::screen::{self, GOOD};
use crate::inspect::checks::diagnose;
use crate::setup;
use crate::swarmforge::Version;
use crate::sys::text::printable;

const MAX_SHOWN: usize = 50;

/// Name each problem and its cure
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs doctor --repair")]
pub struct DoctorArgs {
    /// First apply the cures that cannot lose mail
    #[arg(long)]
    repair: bool,
}

pub fn run(globals: &Globals, DoctorArgs { repair }: DoctorArgs) -> Result<ExitCode> {
    let checkout = &globals.checkout()?;
    let mut before_repair = Vec::new();
    if repair {
        before_repair = diagnose(checkout)?.0;
        setup::repair::run(checkout)?;
    }
    let (problems, wake_hint) = diagnose(checkout)?;
    let cured = before_repair.iter().filter(|old| old.is_repairable && !problems.iter().any(|it| it.text == old.text));
    let mut text: String =
        cured.take(MAX_SHOWN).map(|it| screen::paragraph("Cleared up: ", &printable(&it.text))).collect();
    for problem in problems.iter().take(MAX_SHOWN) {
        text += &screen::attention(&problem.text);
        text += &screen::paragraph("  Cure: ", &printable(&problem.cure));
    }
    text.extend(Version::of(checkout).ok().flatten().map(|version| format!("SwarmForge: {version}.\n")));
    text.extend(wake_hint.map(|hint| screen::paragraph("", hint)));
    text += &match problems.len() {
        0 => format!("{GOOD}No problems found.{GOOD:#}\n"),
        1 => "1 problem.\n".to_owned(),
        count @ ..=MAX_SHOWN => format!("{count} problems.\n"),
        count => format!("{count} problems, of which the first {MAX_SHOWN} are shown.\n"),
    };
    screen::print(&text)?;
    Ok(if problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
