use anyhow::Result;

use crate::cli::report_page::Page;
use crate::cli::{Globals, controls, screen};
use crate::inspect::history::find;
use crate::inspect::report::MorningReport;
use crate::project::Project;
use crate::sys::text::parse_duration;

const USUAL_PERIOD: &str = "24h";

/// Show what has landed, failed and needs you, and what it cost
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  handoff-fs report\n  handoff-fs report --since 3d")]
pub struct ReportArgs {
    /// How far to look back; what is open or needs you is shown however old it is
    #[arg(long, value_name = "DURATION", default_value = USUAL_PERIOD)]
    since: String,
    /// Cut nothing, even if it takes more than one screen
    #[arg(long)]
    all: bool,
    /// Print JSON, with nothing cut
    #[arg(long)]
    json: bool,
}

pub fn run(globals: &Globals, ReportArgs { since, all, json }: ReportArgs) -> Result<()> {
    let span = parse_duration(&since).map_err(anyhow::Error::msg)?;
    let snapshot = controls::snapshot(Project::load(globals.checkout()?)?)?;
    let report = MorningReport::of(&snapshot, find::time_ago(&snapshot, span))?;
    if json {
        return screen::print(&(serde_json::to_string(&report)? + "\n"));
    }
    // Without its spaces, the period is one word of a command that can be pasted.
    let period: String = since.split_whitespace().collect();
    let command_for_all = match period.as_str() {
        _ if all => None,
        USUAL_PERIOD => Some("handoff-fs report --all".to_owned()),
        _ => Some(format!("handoff-fs report --all --since {period}")),
    };
    screen::print(&Page { period: &period, command_for_all }.render(&report))
}
