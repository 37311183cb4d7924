use std::time::Duration;

use anyhow::Result;

use crate::cli::trace_table::{self, Remarks, remarks};
use crate::cli::{Globals, controls, screen};
use crate::handoff::RoleName;
use crate::inspect::history::find::{self, ArchiveSearch};
use crate::inspect::history::{self, line};
use crate::project::Project;
use crate::queue::follow::lookup::Precision;
use crate::store::Folder;
use crate::sys::text::{format_duration, parse_duration};

/// Show a task and all that it has led to, hop by hop
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  handoff-fs trace cave-setup\n  handoff-fs trace --since 8h")]
pub struct TraceArgs {
    /// A handoff's id or a task's name; recent traffic if absent
    #[arg(value_name = "ID|TASK")]
    subject: Option<String>,
    /// All that happened in this time, such as 8h, with a summary
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    since: Option<Duration>,
    /// Only what has failed, and why
    #[arg(long)]
    failed: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(globals: &Globals, TraceArgs { subject, since, failed, json }: TraceArgs) -> Result<()> {
    let snapshot = controls::snapshot(Project::load(globals.checkout()?)?)?;
    let start = since.map(|span| find::time_ago(&snapshot, span));
    let search = start.map_or(ArchiveSearch::Everything, ArchiveSearch::Since);
    let mut results = Vec::new();
    let mut hops = match (&subject, start) {
        (Some(subject), _) => {
            let line = line::of(&snapshot, find::by_task_or_id(&snapshot, subject, search, Precision::AnyPart)?.0)?;
            results = line.results;
            line.hops
        }
        (None, _) if failed => find::in_folders(&snapshot, &[Folder::Failed])?,
        (None, Some(start)) => find::since(&snapshot, start)?,
        (None, None) => find::recent(&snapshot)?,
    };
    hops.retain(|hop| hop.last_change() >= start && (hop.has_failed() || !failed));
    history::mark_followed_up(&snapshot, &mut hops)?;
    history::add_attempt_records(&snapshot.swarm.project.checkout, &mut hops);
    if json {
        return screen::print(&(serde_json::json!({ "hops": hops }).to_string() + "\n"));
    }
    // With `--since`, hide notices unless they failed: a notice only repeats how another hop ended.
    hops.retain(|hop| !hop.is_notice || hop.has_failed() || since.is_none());
    let within = since.map(|since| format!(" in the last {}", format_duration(since)));
    let table = || trace_table::table(&hops, snapshot.swarm.clock.now());
    let mut text = match (&subject, since) {
        _ if hops.is_empty() && failed => format!("Nothing has failed{}.\n", within.unwrap_or_default()),
        _ if hops.is_empty() => format!("No handoffs{}.\n", within.as_deref().unwrap_or(" yet")),
        (Some(subject), _) => trace_table::timeline(subject, &hops, &results),
        (None, _) if failed => table() + &remarks(&hops, Remarks::Failures),
        (None, Some(since)) => table() + &trace_table::totals(&hops, since, start.unwrap_or_default()),
        (None, None) => table() + &remarks(&hops, Remarks::All),
    };
    if subject.is_none()
        && !failed
        && let Some(start) = start
    {
        text += &trace_table::refused(find::refused_drafts(&snapshot, start));
    }
    let paused = snapshot.paused_roles();
    if !paused.is_empty() {
        text += &screen::paragraph("Paused: ", &RoleName::join(paused, ", "));
    }
    screen::print(&text)
}
