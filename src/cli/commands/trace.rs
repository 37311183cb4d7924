//! `trace`: the hops of a task as a timeline, or recent ones as a table.

use anyhow::Result;
use jiff::Timestamp;
use std::time::Duration;

use crate::cli::Globals;
use crate::cli::screen::{self, BOLD, DIM, GOOD, WARNING, seconds};
use crate::cli::summary::{self, Remarks};
use crate::handoff::RoleName;
use crate::inspect::history::find::{self, Search};
use crate::inspect::history::hops::{Hop, State};
use crate::project::{Project, attempt_logs};
use crate::queue::send::unsent::UnsentState;
use crate::store::Folder;
use crate::sys::text::{format_duration, parse_duration, printable};

const BAR_WIDTH: usize = 24;
const WAITING: char = '░';
const WORKING: char = '█';

/// Show each hop of a task with its waiting and working time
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

pub fn run(globals: &Globals, args: TraceArgs) -> Result<()> {
    let TraceArgs { subject, since, failed, json } = &args;
    let project = Project::load(globals.checkout()?)?;
    let snapshot = find::observe(project)?;
    let start = since.map(|span| find::start_of(&snapshot, span));
    let mut hops = match (subject, since) {
        (Some(subject), _) => find::about(&snapshot, subject, start.map_or(Search::Everything, Search::Since))?.0,
        (None, _) if *failed => find::in_folders(&snapshot, &[Folder::Failed])?,
        (None, Some(span)) => find::since(&snapshot, *span)?,
        (None, None) => find::recent(&snapshot)?,
    };

    hops.retain(|hop| hop.last_change() >= start && (hop.has_failed() || !failed));
    for hop in &mut hops {
        let files = attempt_logs::files_of(&snapshot.swarm.project.checkout, &hop.id).into_iter();
        hop.outputs = files.filter(|(role, _)| *role == hop.to).map(|(_, path)| path).collect();
    }
    if *json {
        return screen::print(&(serde_json::json!({ "hops": hops }).to_string() + "\n"));
    }
    // A notice only repeats how another hop has ended.
    hops.retain(|hop| !hop.is_notice || hop.has_failed() || since.is_none());
    let within = since.map(|since| format!(" in the last {}", format_duration(since)));
    let mut text = match subject {
        _ if hops.is_empty() && *failed => format!("Nothing has failed{}.\n", within.unwrap_or_default()),
        _ if hops.is_empty() => format!("No handoffs{}.\n", within.as_deref().unwrap_or(" yet")),
        Some(subject) => timeline(subject, &hops) + &summary::remarks(&hops, Remarks::All) + &summary::outputs(&hops),
        None if *failed => table(&hops, snapshot.swarm.clock.now()) + &summary::remarks(&hops, Remarks::Failures),
        None => match since {
            Some(since) => table(&hops, snapshot.swarm.clock.now()) + &summary::of_period(&hops, *since),
            None => table(&hops, snapshot.swarm.clock.now()) + &summary::remarks(&hops, Remarks::All),
        },
    };
    if let Some(start) = start.filter(|_| subject.is_none() && !failed) {
        let unsent = snapshot.readable().flat_map(|mailbox| snapshot.unsent(mailbox).unwrap_or_default());
        let recent = unsent.filter(|draft| Timestamp::try_from(draft.since).is_ok_and(|time| time >= start));
        text += &summary::refused(recent.filter(|draft| draft.state == UnsentState::NeedsWriter));
    }
    let paused = snapshot.paused_roles();
    text.extend((!paused.is_empty()).then(|| screen::paragraph("Paused: ", &RoleName::join(paused, ", "))));
    screen::print(&text)
}

fn columns(hop: &Hop) -> [String; 4] {
    let state = hop.state_word();
    let worker = hop.worker.as_ref().map(|worker| format!("@{worker}")).unwrap_or_default();
    // The attempt that used up `max_attempts` has been counted, and was followed by no other.
    let was_the_last =
        hop.state == State::GivenUp && hop.reason.as_ref().is_some_and(|reason| reason.ends_with("(max_attempts)"));
    let number = hop.attempts.saturating_add(u32::from(!was_the_last));
    let tries = if number > 1 { format!(", try {number}") } else { String::new() };
    [
        printable(&format!("{} → {}{worker}", hop.from, hop.holder.as_ref().unwrap_or(&hop.to))),
        seconds(hop.waiting_seconds),
        seconds(hop.working_seconds),
        format!("{state}{tries}"),
    ]
}

fn table(hops: &[Hop], now: Timestamp) -> String {
    let row = |hop: &Hop| {
        let [route, waited, worked, state] = columns(hop);
        vec![
            seconds(hop.created_at.map(|time| now.duration_since(time).as_secs_f64())),
            route,
            printable(&hop.message.as_ref().map_or(hop.subject.clone(), |words| format!("{}: {words}", hop.subject))),
            waited,
            worked,
            state,
        ]
    };
    let lines = screen::table(
        &["AGO", "HOP", "SUBJECT", "WAITED", "WORKED", "STATE"],
        &hops.iter().map(row).collect::<Vec<_>>(),
        &[0, 3, 4],
        2,
        0,
    );
    let styles = std::iter::once(BOLD).chain(std::iter::repeat(anstyle::Style::new()));
    lines.iter().zip(styles).map(|(line, style)| format!("{style}{}{style:#}\n", line.trim_end())).collect()
}

fn timeline(subject: &str, hops: &[Hop]) -> String {
    let origin = hops.iter().filter_map(|hop| hop.enqueued_at.or(hop.created_at)).min().unwrap_or_default();
    let total = hops.iter().map(|hop| hop.marks(origin)[2]).fold(0.0, f64::max);
    let rows: Vec<Vec<String>> = hops.iter().map(|hop| columns(hop).to_vec()).collect();
    let lines = screen::table(&["HOP", "WAITED", "WORKED", "STATE"], &rows, &[1, 2], 0, BAR_WIDTH + 1);
    let bars = std::iter::once(format!("{DIM}{WAITING} waiting  {WORKING} working{DIM:#}"))
        .chain(hops.iter().map(|hop| bar(hop, origin, total)));
    let count = if hops.len() == 1 { "1 hop".to_owned() } else { format!("{} hops", hops.len()) };
    let mut text = format!(
        "{BOLD}{}{BOLD:#}: {count} over {}, from {} UTC\n\n",
        printable(subject),
        seconds(Some(total)),
        origin.strftime("%F %T")
    );
    text.extend(lines.iter().zip(bars).map(|(line, bar)| format!("{}\n", format!("{line}{bar}").trim_end())));
    text
}

fn bar(hop: &Hop, origin: Timestamp, total: f64) -> String {
    if hop.waiting_seconds.or(hop.working_seconds).is_none() {
        return String::new();
    }
    let [start, claimed, end] = hop.marks(origin).map(|mark| (mark / total * BAR_WIDTH as f64).round() as usize);
    let (mut waiting, mut working) = (claimed.saturating_sub(start), end.saturating_sub(claimed));
    // However short a hop was, it shows.
    if waiting + working == 0 {
        *if hop.working_seconds > hop.waiting_seconds { &mut working } else { &mut waiting } = 1;
    }
    let [waiting, working] =
        [(WAITING, waiting), (WORKING, working)].map(|(mark, cells)| mark.to_string().repeat(cells));
    format!("{:indent$}{WARNING}{waiting}{WARNING:#}{GOOD}{working}{GOOD:#}", "", indent = start.min(BAR_WIDTH - 1))
}
