//! `trace`: the hops of a task as a timeline, or recent ones as a table.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::hops::{self, Hop, State};
use super::observer::Observer;
use super::screen::{self, BOLD, DIM, GOOD, WARNING};
use crate::handoff::text::{printable, span};
use crate::project::Project;

const BAR_WIDTH: usize = 24;
const WAITING: char = '░';
const WORKING: char = '█';

pub fn run(project: Project, subject: Option<&str>, json: bool) -> Result<()> {
    let observer = Observer::new(project)?;
    for (mailbox, _) in observer.mailboxes.iter().filter(|(_, reach)| reach.hides_mail()) {
        screen::warn(&format!("{} is left out; run `handoff-fs doctor`", mailbox.path().display()))?;
    }
    let hops = subject.map_or_else(|| hops::recent(&observer), |subject| hops::about(&observer, subject))?;
    screen::print(&match (json, subject) {
        (true, _) => serde_json::json!({ "hops": hops }).to_string() + "\n",
        (false, None) if hops.is_empty() => "No handoffs yet.\n".to_owned(),
        (false, None) => recent(&hops, observer.swarm.clock.now()),
        (false, Some(subject)) => timeline(subject, &hops),
    })
}

fn seconds(seconds: Option<f64>) -> String {
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).map_or("-".to_owned(), span)
}

fn columns(hop: &Hop) -> [String; 4] {
    let state = match hop.state {
        State::New => "waiting",
        State::InProcess => "working",
        State::Completed => "done",
        State::GivenUp => "given up",
        State::Undelivered => "not held",
    };
    let worker = hop.worker.as_ref().map(|worker| format!("@{worker}")).unwrap_or_default();
    let tries = if hop.attempts > 0 { format!(", try {}", hop.attempts.saturating_add(1)) } else { String::new() };
    [
        printable(&format!("{} → {}{worker}", hop.from, hop.to)),
        seconds(hop.waiting_seconds),
        seconds(hop.working_seconds),
        format!("{state}{tries}"),
    ]
}

fn recent(hops: &[Hop], now: Timestamp) -> String {
    let row = |hop: &Hop| {
        let [route, waited, worked, state] = columns(hop);
        vec![
            seconds(hop.created_at.map(|time| now.duration_since(time).as_secs_f64())),
            route,
            printable(&hop.subject),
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
