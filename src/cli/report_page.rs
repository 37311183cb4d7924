//! Renders `report` as text that fits one screen, however much has happened.

use super::screen::{self, BOLD, DIM};
use crate::handoff::Ticket;
use crate::inspect::readiness::BranchState;
use crate::inspect::report::{FailedTask, Landed, MorningReport, PersonsRequest, RequestState};
use crate::inspect::{ProblemMail, count_by_key};
use crate::sys::text::{printable, short_list};

/// One line of a screen of 24 is left for the prompt.
const MAX_LINES: usize = 23;
const USUAL_WIDTH: usize = 80;
const MAX_LINES_PER_ITEM: usize = 4;
const MAX_NAME_WIDTH: usize = 36;
const INDENT: &str = "  ";
const HANGING_INDENT: &str = "    ";

pub struct Page<'a> {
    /// The time that the report covers, as the person wrote it.
    pub period: &'a str,
    /// The command that shows all that is cut, or `None` if nothing is to be cut.
    pub command_for_all: Option<String>,
}

#[derive(Default)]
struct Section {
    title: String,
    summary: String,
    /// Each has a line of its own, or more if there is room.
    items: Vec<String>,
    /// These share one line.
    names: Vec<String>,
    advice: Option<String>,
}

impl Page<'_> {
    pub fn render(&self, report: &MorningReport) -> String {
        let mut sections = vec![requests(report, self.period)];
        sections.extend(report.landed.as_ref().map(landed));
        sections.extend([failed(report), needs_you(report), open(report), cost(report)]);
        let mut text = String::new();
        for (section, room) in sections.iter().zip(share_lines(&sections)) {
            text += &format!("{BOLD}{}:{BOLD:#} {}\n", printable(&section.title), section.summary);
            text += &self.items(&section.items, room);
            text += &self.names(&section.names);
            text.extend(section.advice.iter().map(|advice| format!("{INDENT}{DIM}{}{DIM:#}\n", printable(advice))));
        }
        text
    }

    /// Renders as much of `items` as fits in `room` lines.
    fn items(&self, items: &[String], room: usize) -> String {
        let Some(command) = &self.command_for_all else {
            return items.iter().flat_map(|item| lines_of(item, usize::MAX)).collect();
        };
        if items.len() > room {
            let (shown, rest) = items.split_at(room.saturating_sub(1));
            let text: String = shown.iter().flat_map(|item| lines_of(item, 1)).collect();
            return format!("{text}{INDENT}and {} more: {command}\n", rest.len());
        }
        let wanted: Vec<usize> = items.iter().map(|item| lines_of(item, MAX_LINES_PER_ITEM).len()).collect();
        items.iter().zip(share(room, &wanted)).flat_map(|(item, count)| lines_of(item, count)).collect()
    }

    fn names(&self, names: &[String]) -> String {
        let Some(command) = &self.command_for_all else {
            return lines_of(&names.join(", "), usize::MAX).concat();
        };
        let line_with = |count: usize| {
            let list = short_list(names, count, |name| short_name(name));
            if count < names.len() { format!("{list}: {command}") } else { list }
        };
        // No name is shorter than a column, so no more of them can fit.
        let most = names.len().min(width());
        let fits = |line: &String| INDENT.len() + screen::columns(line) <= width();
        match (0..=most).rev().map(line_with).find(fits) {
            Some(line) if !line.is_empty() => format!("{INDENT}{line}\n"),
            _ => String::new(),
        }
    }
}

fn width() -> usize {
    screen::width().unwrap_or(USUAL_WIDTH)
}

/// Returns how many lines each section has for its items. No item gets a second line before all have their first.
fn share_lines(sections: &[Section]) -> Vec<usize> {
    let other_lines = |it: &Section| 1 + usize::from(!it.names.is_empty()) + usize::from(it.advice.is_some());
    let room = MAX_LINES.saturating_sub(sections.iter().map(other_lines).sum());
    let counts: Vec<usize> = sections.iter().map(|section| section.items.len()).collect();
    let Some(spare) = room.checked_sub(counts.iter().sum()) else { return share(room, &counts) };
    let further_lines = |item: &String| lines_of(item, MAX_LINES_PER_ITEM).len().saturating_sub(1);
    let wanted: Vec<usize> = sections.iter().map(|section| section.items.iter().map(further_lines).sum()).collect();
    counts.iter().zip(share(spare, &wanted)).map(|(first, further)| first + further).collect()
}

/// Deals out `total` one at a time, in turn, until it is gone or each has what it wants.
fn share(total: usize, wanted: &[usize]) -> Vec<usize> {
    let mut shares = vec![0; wanted.len()];
    let turns = (0..total).flat_map(|round| (0..wanted.len()).filter(move |&index| wanted[index] > round));
    for index in turns.take(total) {
        shares[index] += 1;
    }
    shares
}

/// Wraps `item` into at most `max_lines` indented lines. The last is cut if there is more.
fn lines_of(item: &str, max_lines: usize) -> Vec<String> {
    let item = printable(item);
    let mut rest = item.trim();
    let mut lines = Vec::new();
    while !rest.is_empty() && lines.len() < max_lines {
        let indent = if lines.is_empty() { INDENT } else { HANGING_INDENT };
        let room = width().saturating_sub(indent.len()).max(MAX_NAME_WIDTH);
        let start = screen::start_within(rest, room);
        if start == rest || lines.len() + 1 == max_lines {
            lines.push(format!("{indent}{}\n", screen::cut(rest, room)));
            break;
        }
        let line = start.rsplit_once(' ').map_or(start, |(words, _)| words);
        lines.push(format!("{indent}{line}\n"));
        rest = rest[line.len()..].trim_start();
    }
    lines
}

fn short_name(subject: &str) -> String {
    screen::cut(&printable(subject), MAX_NAME_WIDTH)
}

/// Leaves out the time at the start of an id. Every command takes what remains.
fn short_id(id: &str) -> &str {
    Ticket::from_id(id).and(id.split_once('_')).map_or(id, |(_, from_number)| from_number)
}

/// Counts each of `words`, as in `2 working, 1 blocked`.
fn tally<'a>(words: impl Iterator<Item = &'a str>) -> String {
    let counts = count_by_key(words, ToString::to_string);
    let parts: Vec<String> = counts.iter().map(|(word, count)| format!("{count} {word}")).collect();
    if parts.is_empty() { "none".to_owned() } else { parts.join(", ") }
}

fn requests(report: &MorningReport, period: &str) -> Section {
    let word = |request: &PersonsRequest| match request.state {
        RequestState::Failed => "failed",
        RequestState::Open => "open",
        RequestState::Done => "done",
        RequestState::Cancelled => "cancelled",
    };
    let item = |request: &PersonsRequest| {
        let mut text = format!("{}: {}", word(request), short_name(&request.subject));
        // `trace` and `cancel` know mail that has no task name only by its id.
        if request.task.is_none() {
            text += &format!(" ({})", short_id(&request.id));
        }
        let is_listed_below = report.failed.iter().any(|task| task.id == request.id);
        match &request.detail {
            Some(detail) if !is_listed_below => format!("{text}: {detail}"),
            _ => text,
        }
    };
    Section {
        title: format!("Your requests, last {period}"),
        summary: tally(report.requests.iter().map(word)),
        items: report.requests.iter().map(item).collect(),
        ..Section::default()
    }
}

fn landed(Landed { branch, branch_state, tasks, rejected }: &Landed) -> Section {
    let advice = match branch_state {
        BranchState::Unmerged => Some(format!("To review: git log -p ..{branch}   To merge: git merge {branch}")),
        BranchState::Missing if *rejected > 0 => {
            Some("Nothing has ever landed. Does the check pass on your own commit?".to_owned())
        }
        BranchState::Missing | BranchState::Merged => None,
    };
    let summary = match tasks.len() {
        0 => "none".to_owned(),
        count if *branch_state == BranchState::Merged => format!("{count}, which you have merged"),
        count => count.to_string(),
    };
    let names = count_by_key(tasks, ToString::to_string).into_iter().map(|(name, _)| name.clone()).collect();
    Section { title: format!("Landed on {branch}"), summary, names, advice, ..Section::default() }
}

fn failed(MorningReport { failed, not_started, .. }: &MorningReport) -> Section {
    let item = |(FailedTask { subject, role, reason, .. }, count): (&FailedTask, usize)| match (count, role) {
        (1, Some(role)) => format!("{} at {role}: {reason}", short_name(subject)),
        (1, None) => format!("{}: {reason}", short_name(subject)),
        _ => format!("{} and {} like it: {reason}", short_name(subject), count - 1),
    };
    let summary = match (failed.len(), not_started.len()) {
        (0, _) => "none".to_owned(),
        (count, 0) => count.to_string(),
        (count, stopped) => format!("{count}, which kept {stopped} more from starting"),
    };
    let advice = "To see more: handoff-fs logs TASK   To try again: handoff-fs retry --failed";
    Section {
        title: "Failed".to_owned(),
        summary,
        items: count_by_key(failed, |task| task.reason.clone()).into_iter().map(item).collect(),
        advice: (!failed.is_empty()).then(|| advice.to_owned()),
        ..Section::default()
    }
}

fn needs_you(MorningReport { mail, attention, failed, .. }: &MorningReport) -> Section {
    let item = |ProblemMail { id, subject, text, .. }: &ProblemMail| {
        let about = subject.as_ref().map(|subject| format!(", about {}", short_name(subject))).unwrap_or_default();
        format!("{}{about}: {text}", short_id(id))
    };
    let items: Vec<String> = attention.iter().cloned().chain(mail.iter().map(item)).collect();
    let advice = "To answer mail: handoff-fs --as human send --re ID -m TEXT";
    let summary = match items.len() {
        0 if failed.is_empty() => "nothing".to_owned(),
        0 => "only what has failed".to_owned(),
        count => count.to_string(),
    };
    Section {
        title: "Needs you".to_owned(),
        summary,
        items,
        advice: (!mail.is_empty()).then(|| advice.to_owned()),
        ..Section::default()
    }
}

fn open(MorningReport { open, .. }: &MorningReport) -> Section {
    Section {
        title: "Still open".to_owned(),
        summary: tally(open.iter().map(|task| task.state)),
        names: open.iter().map(|task| task.subject.clone()).collect(),
        ..Section::default()
    }
}

fn cost(MorningReport { usage, attempts_without_cost, .. }: &MorningReport) -> Section {
    let tokens = format!("{} tokens in, {} out", usage.input_tokens, usage.output_tokens);
    let summary = match usage.cost_usd {
        _ if usage.is_zero() => "none reported".to_owned(),
        None => tokens,
        Some(cost) if *attempts_without_cost > 0 => format!("at least {cost}, for {tokens}"),
        Some(cost) => format!("{cost}, for {tokens}"),
    };
    Section { title: "Cost".to_owned(), summary, ..Section::default() }
}
