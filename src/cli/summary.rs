//! What `trace` says below its table: the reasons, results and controls, and where the time went.

use std::collections::BTreeMap;
use std::time::Duration;

use super::screen::{self, BOLD, WARNING, seconds};
use crate::inspect::history::hops::{Hop, State};
use crate::queue::Unsent;
use crate::sys::text::{format_duration, printable, printable_path, truncated};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Remarks {
    /// Only the reasons that someone gave, and the results and the controls.
    All,
    /// A line for each failure, whether or not it has a reason.
    Failures,
}

/// A line for each hop of which there is more to say than its row does. Hops that say the same share one.
pub fn remarks(hops: &[Hop], which: Remarks) -> String {
    let said = hops.iter().filter_map(|hop| Some((hop, remark(hop, which)?)));
    let line = |((hop, text), count): ((&Hop, String), usize)| {
        let text = if count > 1 { format!("{count} times: {text}") } else { text };
        if !hop.has_failed() || hop.is_cancelled {
            return screen::paragraph("- ", &text);
        }
        let output = hop.outputs.last().map(|path| format!("  {}\n", printable_path(path)));
        format!("{WARNING}{}{WARNING:#}{}", screen::paragraph("! ", &text), output.unwrap_or_default())
    };
    let lines: String = screen::grouped(said, |(_, text)| text.clone()).into_iter().map(line).collect();
    if lines.is_empty() { lines } else { format!("\n{lines}") }
}

fn remark(hop: &Hop, which: Remarks) -> Option<String> {
    let reason = hop.reason.clone().filter(|_| which == Remarks::Failures || !hop.lacks_reason);
    let others = [
        hop.result.as_ref().map(|result| format!("done: {result}")),
        hop.moved_to.as_ref().map(|role| format!("moved to {role}")),
        hop.priorities.as_ref().map(|(first, now)| format!("moved from priority {first} to {now}")),
        hop.retried_at.map(|time| format!("retried at {} UTC", time.strftime("%F %T"))),
    ];
    let others = others.into_iter().flatten().filter(|_| which == Remarks::All);
    let said: Vec<String> = reason.into_iter().chain(others).collect();
    let line = || format!("{} ({} → {}): {}", truncated(&hop.subject, 40), hop.from, hop.to, said.join("; "));
    (!said.is_empty()).then(|| printable(&line()))
}

/// The drafts that never became handoffs, such as those that ended a loop.
pub fn refused(drafts: impl Iterator<Item = Unsent>) -> String {
    let line = |(draft, count): (Unsent, usize)| {
        let what = if count > 1 { format!("{count} drafts were") } else { "a draft was".to_owned() };
        let cause = draft.reason.split("; ").next().unwrap_or_default();
        format!("{WARNING}{}{WARNING:#}", screen::paragraph("! ", &printable(&format!("{what} not sent: {cause}"))))
    };
    screen::grouped(drafts, |draft| draft.reason.clone()).into_iter().map(line).collect()
}

/// Where `run` has kept what each attempt printed.
pub fn outputs(hops: &[Hop]) -> String {
    let lines: String =
        hops.iter().flat_map(|hop| &hop.outputs).map(|path| format!("  {}\n", printable_path(path))).collect();
    if lines.is_empty() { lines } else { format!("\nOutput:\n{lines}") }
}

#[derive(Default)]
struct Totals {
    done: usize,
    failed: usize,
    cancelled: usize,
    open: usize,
    put_back: u32,
    waited: f64,
    worked: f64,
}

impl Totals {
    fn add(&mut self, hop: &Hop) {
        self.done += usize::from(hop.state == State::Completed);
        self.failed += usize::from(hop.has_failed() && !hop.is_cancelled);
        self.cancelled += usize::from(hop.is_cancelled);
        self.open += usize::from(hop.state.is_open());
        self.put_back = self.put_back.saturating_add(hop.attempts);
        self.waited += hop.waiting_seconds.unwrap_or(0.0);
        self.worked += hop.working_seconds.unwrap_or(0.0);
    }
}

/// This comes last, so that it is what stays on the screen.
pub fn of_period(hops: &[Hop], period: Duration) -> String {
    let (mut all, mut by_role) = (Totals::default(), BTreeMap::<&String, Totals>::new());
    for hop in hops {
        all.add(hop);
        by_role.entry(&hop.to).or_default().add(hop);
    }
    let row = |(role, totals): (&String, Totals)| {
        let counts = [totals.done, totals.failed, totals.open, totals.put_back as usize].map(|count| count.to_string());
        let times = [totals.waited, totals.worked].map(|time| seconds(Some(time)));
        std::iter::once(printable(role)).chain(counts).chain(times).collect()
    };
    let rows: Vec<Vec<String>> = by_role.into_iter().map(row).collect();
    let heading = ["ROLE", "DONE", "FAILED", "OPEN", "PUT BACK", "WAITED", "WORKED"];
    let table: String = screen::table(&heading, &rows, &[1, 2, 3, 4, 5, 6], 0, 0)
        .iter()
        .map(|line| format!("{}\n", line.trim_end()))
        .collect();
    let cancelled = if all.cancelled > 0 { format!(", {} cancelled", all.cancelled) } else { String::new() };
    let Totals { done, failed, open, .. } = all;
    let headline =
        format!("In the last {}: {done} done, {failed} failed{cancelled}, {open} open", format_duration(period));
    format!("\n{BOLD}{headline}{BOLD:#}\n\n{table}{}", remarks(hops, Remarks::Failures))
}
