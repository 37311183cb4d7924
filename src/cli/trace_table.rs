//! The text that `trace` prints: a table or a timeline of hops, with remarks and totals below it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;

use super::screen::{self, BOLD, DIM, GOOD, WARNING, seconds};
use crate::handoff::{Report, Usage};
use crate::inspect::history::line::{self, Branch};
use crate::inspect::{Hop, count_by_key, history};
use crate::queue::{CopyState, Unsent};
use crate::sys::text::{format_duration, printable, printable_path, quoted, truncated};

const BAR_WIDTH: usize = 24;
const WAITING: &str = "░";
const WORKING: &str = "█";

/// Returns the cells that the table and the timeline share: route, time waited, time worked and state.
fn cells(hop: &Hop) -> [String; 4] {
    let worker = hop.worker.as_ref().map(|worker| format!("@{worker}")).unwrap_or_default();
    let route = printable(&format!("{} → {}{worker}", hop.from, hop.holder.as_ref().unwrap_or(&hop.to)));
    // Add 1 for the current attempt, which `attempts` counts only once the task has run out of attempts.
    let attempt = hop.attempts.saturating_add(u32::from(!hop.report.as_ref().is_some_and(Report::is_out_of_attempts)));
    let state = if attempt > 1 { format!("{}, try {attempt}", hop.state_word()) } else { hop.state_word().to_owned() };
    [route, seconds(hop.waiting_seconds), seconds(hop.working_seconds), state]
}

pub fn table(hops: &[Hop], now: Timestamp) -> String {
    let row = |hop: &Hop| {
        let [route, waited, worked, state] = cells(hop);
        let age = seconds(hop.created_at.map(|time| now.duration_since(time).as_secs_f64()));
        let subject = hop.message.as_ref().map_or(hop.subject.clone(), |words| format!("{}: {words}", hop.subject));
        vec![age, route, screen::text_cell(&subject), waited, worked, state]
    };
    let rows: Vec<_> = hops.iter().map(row).collect();
    screen::table(&["AGO", "HOP", "SUBJECT", "WAITED", "WORKED", "STATE"], &rows, &[0, 3, 4], 2)
}

/// Returns the rows of a tree. Each is indented below the hop that it was sent for, and named if its subject is new.
fn tree_rows(tree: &[Branch]) -> Vec<Vec<String>> {
    /// Deeper hops are indented no further, so that a long chain fits the screen.
    const MAX_DEPTH: usize = 8;
    const MAX_NAME_WIDTH: usize = 24;
    let subjects: HashMap<&String, &String> = tree.iter().map(|it| (&it.hop.id, &it.hop.subject)).collect();
    let name = |text: &String| screen::cut(&printable(text), MAX_NAME_WIDTH);
    let mut rails: Vec<&str> = Vec::new();
    let mut row = |&Branch { hop, parent, depth, is_last }: &Branch| {
        let mut row = cells(hop).to_vec();
        rails.truncate(depth);
        let rail: String = rails.iter().skip(1).take(MAX_DEPTH - 1).copied().collect();
        let fork = parent.map_or("", |_| if is_last { "└ " } else { "├ " });
        rails.push(if is_last { "  " } else { "│ " });
        row[0] = format!("{rail}{fork}{}", row[0]);
        if hop.is_notice && parent.is_some() {
            row[0] += " (notice)";
        } else if parent.is_some_and(|parent| parent.subject != hop.subject) {
            row[0] += &format!(": {}", name(&hop.subject));
        }
        if !hop.after.is_empty() {
            let names: Vec<String> = hop.after.iter().map(|id| name(subjects.get(id).unwrap_or(&id))).collect();
            row[0] += &screen::cut(&format!(", after {}", names.join(", ")), 2 * MAX_NAME_WIDTH);
        }
        row
    };
    tree.iter().map(&mut row).collect()
}

/// Renders the hops as a tree with one bar each, followed by remarks, what `run` has kept, and the `results` to merge.
pub fn timeline(subject: &str, hops: &[Hop], results: &[String]) -> String {
    let origin = hops.iter().filter_map(|hop| hop.enqueued_at.or(hop.created_at)).min().unwrap_or_default();
    let total = hops.iter().map(|hop| time_offsets(hop, origin)[2]).fold(0.0, f64::max);
    let tree = line::as_tree(hops);
    let rows = tree_rows(&tree);
    let lines = screen::table_lines(&["HOP", "WAITED", "WORKED", "STATE"], &rows, &[1, 2], 0, BAR_WIDTH + 1);
    let legend = format!("{DIM}{WAITING} waiting  {WORKING} working{DIM:#}");
    let bars = std::iter::once(legend).chain(tree.iter().map(|branch| bar(branch.hop, origin, total)));
    let count = if hops.len() == 1 { "1 hop".to_owned() } else { format!("{} hops", hops.len()) };
    let span = format!("over {}, from {} UTC", seconds(Some(total)), origin.strftime("%F %T"));
    let mut text = format!("{BOLD}{}{BOLD:#}: {count} {span}\n\n", printable(subject));
    text.extend(lines.iter().zip(bars).map(|(line, bar)| format!("{}\n", format!("{line}{bar}").trim_end())));
    text += &remarks(hops, Remarks::All);
    text += &usage(hops, Timestamp::MIN);
    let logs: String = hops.iter().flat_map(|hop| &hop.outputs).map(|path| log_line(path)).collect();
    let saved: BTreeSet<String> = hops.iter().flat_map(|hop| &hop.saved).map(|name| format!("  {name}\n")).collect();
    let merges = results.iter().map(|commit| format!("  git merge {commit}\n")).collect();
    for (title, lines) in [("Output", logs), ("Kept", saved.into_iter().collect()), ("Result", merges)] {
        if !lines.is_empty() {
            text += &format!("\n{title}:\n{lines}");
        }
    }
    text
}

/// Returns when a hop began to wait, was claimed and ended, in seconds after `origin`.
fn time_offsets(hop: &Hop, origin: Timestamp) -> [f64; 3] {
    let start = hop.waiting_since().map_or(0.0, |time| time.duration_since(origin).as_secs_f64());
    let claimed = start + hop.waiting_seconds.unwrap_or(0.0);
    [start, claimed, claimed + hop.working_seconds.unwrap_or(0.0)]
}

fn bar(hop: &Hop, origin: Timestamp, total: f64) -> String {
    if hop.waiting_seconds.or(hop.working_seconds).is_none() {
        return String::new();
    }
    let [start, claimed, end] =
        time_offsets(hop, origin).map(|time| (time / total * BAR_WIDTH as f64).round() as usize);
    let mut waiting = WAITING.repeat(claimed.saturating_sub(start));
    let mut working = WORKING.repeat(end.saturating_sub(claimed));
    // Draw at least one character, so that a very short hop is still visible.
    if waiting.is_empty() && working.is_empty() {
        if hop.working_seconds > hop.waiting_seconds { working += WORKING } else { waiting += WAITING }
    }
    format!("{:indent$}{WARNING}{waiting}{WARNING:#}{GOOD}{working}{GOOD:#}", "", indent = start.min(BAR_WIDTH - 1))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Remarks {
    /// Results, moves, retries, and the failures for which someone gave a reason.
    All,
    /// Every failure, with or without a reason, and nothing else.
    Failures,
}

/// Returns the notes printed below the hops, such as results and failure reasons. Identical lines are merged.
pub fn remarks(hops: &[Hop], which: Remarks) -> String {
    let all = hops.iter().filter_map(|hop| Some((hop, remark(hop, which)?)));
    let mut lines = String::new();
    for ((hop, text), count) in count_by_key(all, |(hop, text)| hop.stopped_by().unwrap_or(text).clone()) {
        let text = match hop.stopped_by() {
            _ if count == 1 => text,
            Some(cause) => format!("{} and {} more did not start, since {cause}", quoted(&hop.subject), count - 1),
            None => format!("{count} times: {text}"),
        };
        if hop.needs_attention() {
            lines += &screen::attention(&text);
            lines.extend(hop.outputs.last().map(|path| log_line(path)));
        } else {
            lines += &screen::paragraph("- ", &text);
        }
    }
    if lines.is_empty() { lines } else { format!("\n{lines}") }
}

fn remark(hop: &Hop, which: Remarks) -> Option<String> {
    let mut parts = Vec::new();
    if which == Remarks::Failures || !hop.report.as_ref().is_some_and(Report::lacks_reason) {
        parts.extend(hop.reason.clone());
    }
    parts.extend(hop.is_followed_up().then(|| "followed up".to_owned()));
    if which == Remarks::All {
        parts.extend(hop.result.as_ref().map(|result| format!("done: {result}")));
        parts.extend(hop.moved_to.as_ref().map(|role| format!("moved to {role}")));
        parts.extend(hop.priorities.as_ref().map(|(first, now)| format!("moved from priority {first} to {now}")));
        parts.extend(hop.retried_at.map(|time| format!("retried at {} UTC", time.strftime("%F %T"))));
    }
    let line = || format!("{} ({} → {}): {}", truncated(&hop.subject, 40), hop.from, hop.to, parts.join("; "));
    if parts.is_empty() { None } else { Some(printable(&line())) }
}

fn log_line(path: &Path) -> String {
    format!("  {}\n", printable_path(path))
}

/// Returns a warning for each reason why drafts were refused, such as the hop limit that ends a loop.
pub fn refused(drafts: Vec<Unsent>) -> String {
    let line = |(draft, count): (Unsent, usize)| {
        let what = if count > 1 { format!("{count} drafts were") } else { "a draft was".to_owned() };
        let first_clause = draft.reason.split("; ").next().unwrap_or_default();
        screen::attention(&format!("{what} not sent: {first_clause}"))
    };
    count_by_key(drafts, |draft| draft.reason.clone()).into_iter().map(line).collect()
}

/// Renders the totals for `trace --since`, overall and by role. They are printed last, to stay on the screen.
pub fn totals(hops: &[Hop], period: Duration, start: Timestamp) -> String {
    let mut by_role: BTreeMap<&String, Vec<&Hop>> = BTreeMap::new();
    hops.iter().for_each(|hop| by_role.entry(&hop.to).or_default().push(hop));
    let mut rows = Vec::new();
    for (role, hops) in by_role {
        let put_back = hops.iter().map(|hop| hop.attempts).fold(0, u32::saturating_add);
        let waited = hops.iter().filter_map(|hop| hop.waiting_seconds).fold(0.0, |sum, time| sum + time);
        let worked = hops.iter().filter_map(|hop| hop.working_seconds).fold(0.0, |sum, time| sum + time);
        let [done, failed, _, open] = count_states(&hops).map(|count| count.to_string());
        let [waited, worked] = [waited, worked].map(|time| seconds(Some(time)));
        rows.push(vec![printable(role), done, failed, open, put_back.to_string(), waited, worked]);
    }
    let heading = ["ROLE", "DONE", "FAILED", "OPEN", "PUT BACK", "WAITED", "WORKED"];
    let table = screen::table(&heading, &rows, &[1, 2, 3, 4, 5, 6], 0);
    let [done, failed, cancelled, open] = count_states(&hops.iter().collect::<Vec<_>>());
    let cancelled = if cancelled > 0 { format!(", {cancelled} cancelled") } else { String::new() };
    let period = format_duration(period);
    let headline = format!("In the last {period}: {done} done, {failed} failed{cancelled}, {open} open");
    format!("\n{BOLD}{headline}{BOLD:#}\n\n{table}{}{}", usage(hops, start), remarks(hops, Remarks::Failures))
}

/// Renders what the attempts that ended after `start` have used, by role and in all. It is empty if nothing has.
fn usage(hops: &[Hop], start: Timestamp) -> String {
    let mut by_role: BTreeMap<&str, Usage> = BTreeMap::new();
    for attempt in history::attempts_since(hops, start) {
        let total = by_role.entry(attempt.role.as_str()).or_default();
        *total = *total + attempt.usage;
    }
    if by_role.is_empty() {
        return String::new();
    }
    let row = |(role, usage): (&str, Usage)| {
        let cost = usage.cost_usd.map_or("-".to_owned(), |cost| cost.to_string());
        vec![role.to_owned(), usage.input_tokens.to_string(), usage.output_tokens.to_string(), cost]
    };
    let total = ("(all)", by_role.values().copied().sum());
    let rows: Vec<_> = by_role.into_iter().chain([total]).map(row).collect();
    format!("\n{}", screen::table(&["USED BY", "TOKENS IN", "TOKENS OUT", "COST"], &rows, &[1, 2, 3], 0))
}

/// Counts the hops that are done, failed, cancelled and open.
fn count_states(hops: &[&Hop]) -> [usize; 4] {
    let count = |matches: fn(&Hop) -> bool| hops.iter().filter(|hop| matches(hop)).count();
    let failed = count(|hop| hop.has_failed() && !hop.is_cancelled);
    [count(|hop| hop.state == CopyState::Done), failed, count(|hop| hop.is_cancelled), count(|hop| hop.state.is_open())]
}
