//! `trace`: the hops of a task as a timeline, from the stored headers alone.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use serde::Serialize;

use super::observer::Observer;
use super::screen::{self, BOLD, DIM, GOOD, WARNING};
use crate::handoff::name::Standard;
use crate::handoff::text::{printable, quoted, span};
use crate::handoff::{Handoff, header};
use crate::project::Project;
use crate::queue::Mailbox;
use crate::store::{Folder, layout};

const RECENT: usize = 20;
const BAR_WIDTH: usize = 24;
const WAITING: char = '░';
const WORKING: char = '█';

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum State {
    New,
    InProcess,
    Completed,
    GivenUp,
    /// Sent, but the recipient does not hold it.
    Undelivered,
}

/// One handoff on its way to one recipient.
#[derive(Serialize)]
struct Hop {
    id: String,
    from: String,
    to: String,
    #[serde(rename = "type")]
    kind: String,
    task: Option<String>,
    subject: String,
    commit: Option<String>,
    state: State,
    worker: Option<String>,
    attempts: u32,
    created_at: Option<Timestamp>,
    enqueued_at: Option<Timestamp>,
    dequeued_at: Option<Timestamp>,
    completed_at: Option<Timestamp>,
    waiting_seconds: Option<f64>,
    working_seconds: Option<f64>,
    path: String,
}

impl Hop {
    fn new(head: &Handoff, to: &str, state: State, path: &Path, now: Timestamp) -> Self {
        let text = |name: &str| head.get(name).map(str::to_owned);
        let (created_at, enqueued_at) = (head.time(header::CREATED_AT), head.time(header::ENQUEUED_AT));
        // The folder is the state. A stamp that it contradicts was left by a crash.
        let dequeued_at = head.time(header::DEQUEUED_AT).filter(|_| !matches!(state, State::New | State::Undelivered));
        let completed_at = head.time(header::COMPLETED_AT).filter(|_| state == State::Completed);
        let between =
            |start: Option<Timestamp>, end: Option<Timestamp>| Some(end?.duration_since(start?).as_secs_f64().max(0.0));
        Self {
            id: head.id().to_owned(),
            from: head.sender().to_owned(),
            to: to.to_owned(),
            kind: head.kind().to_owned(),
            task: text(header::TASK),
            subject: head.subject().to_owned(),
            commit: text(header::COMMIT),
            state,
            worker: text(header::WORKER),
            attempts: head.attempts(),
            waiting_seconds: between(enqueued_at.or(created_at), dequeued_at.or((state == State::New).then_some(now))),
            working_seconds: between(dequeued_at, completed_at.or((state == State::InProcess).then_some(now))),
            created_at,
            enqueued_at,
            dequeued_at,
            completed_at,
            path: path.to_string_lossy().into_owned(),
        }
    }

    /// When it began to wait, began to be worked on, and ended, in seconds after `origin`.
    fn marks(&self, origin: Timestamp) -> [f64; 3] {
        let start = self.enqueued_at.or(self.created_at).map_or(0.0, |time| time.duration_since(origin).as_secs_f64());
        let claimed = start + self.waiting_seconds.unwrap_or(0.0);
        [start, claimed, claimed + self.working_seconds.unwrap_or(0.0)]
    }
}

pub fn run(project: Project, subject: Option<&str>, json: bool) -> Result<()> {
    let observer = Observer::new(project)?;
    for (mailbox, _) in observer.mailboxes.iter().filter(|(_, reach)| reach.hides_mail()) {
        screen::print_error(&format!(
            "handoff-fs: warning: {} is left out; run `handoff-fs doctor`\n",
            mailbox.path().display()
        ))?;
    }
    let hops = find_hops(&observer, subject)?;
    screen::print(&match (json, subject) {
        (true, _) => serde_json::json!({ "hops": hops }).to_string() + "\n",
        (false, None) if hops.is_empty() => "No handoffs yet.\n".to_owned(),
        (false, None) => recent(&hops),
        (false, Some(subject)) => timeline(subject, &hops),
    })
}

fn find_hops(observer: &Observer, subject: Option<&str>) -> Result<Vec<Hop>> {
    let mut files: Vec<(&Mailbox, Folder, std::path::PathBuf)> = Vec::new();
    // Senders' copies last: they only add the recipients who have none.
    for folder in [Folder::New, Folder::InProcess, Folder::Completed, Folder::Failed, Folder::Sent, Folder::Outbox] {
        for mailbox in observer.readable() {
            let paths =
                mailbox.handoffs_in(folder).with_context(|| format!("cannot read {}", mailbox.path().display()))?;
            files.extend(paths.into_iter().map(|path| (mailbox, folder, path)));
        }
    }
    if subject.is_none() {
        // Names tell which are recent, so the rest need not be opened.
        let age =
            |path: &Path| Standard::parse(layout::file_name(path)).map(|name| (name.ticket.time, name.ticket.sequence));
        let ages: BTreeSet<_> = files.iter().filter_map(|(_, _, path)| age(path)).collect();
        let cutoff = ages.into_iter().nth_back(RECENT * observer.mailboxes.len());
        files.retain(|(_, _, path)| age(path).is_none_or(|age| Some(age) > cutoff));
    }

    let now = Timestamp::now();
    let (mut hops, mut unheld, mut known) = (Vec::new(), Vec::new(), HashSet::new());
    for (mailbox, folder, path) in files {
        let Some(head) = mailbox.head(&path)? else { continue };
        let names = [Some(head.id()), head.get(header::TASK), layout::file_name(&path).to_str()];
        if subject.is_some_and(|subject| !names.contains(&Some(subject))) {
            known.extend(names.into_iter().take(2).flatten().map(str::to_owned));
            continue;
        }
        let hop = |to: &str, state: State| Hop::new(&head, to, state, &mailbox.path().join(&path), now);
        let residents = mailbox.residents();
        let owner = residents.owner(&head).map_or("", |role| role.as_str());
        match folder {
            Folder::New => hops.push(hop(owner, State::New)),
            Folder::InProcess => hops.push(hop(owner, State::InProcess)),
            Folder::Completed => hops.push(hop(owner, State::Completed)),
            Folder::Failed if head.get(header::RECIPIENT).is_some() => hops.push(hop(owner, State::GivenUp)),
            _ => unheld.extend(head.recipients().map(|to| hop(to, State::Undelivered))),
        }
    }
    let mut seen = HashSet::new();
    hops.extend(unheld);
    hops.retain(|hop| seen.insert((hop.id.clone(), hop.to.to_lowercase())));
    hops.sort_by(|a, b| (a.created_at, &a.id, &a.to).cmp(&(b.created_at, &b.id, &b.to)));
    match subject {
        None => Ok(hops.split_off(hops.len().saturating_sub(RECENT))),
        Some(subject) if hops.is_empty() => {
            bail!("no handoff has the id or task {}; {}", quoted(subject), suggestion(subject, known))
        }
        Some(_) => Ok(hops),
    }
}

fn suggestion(wanted: &str, known: HashSet<String>) -> String {
    let wanted = wanted.to_lowercase();
    let likeness = |name: &str| if name.contains(&wanted) { 1.0 } else { strsim::jaro_winkler(&wanted, name) };
    let mut near: Vec<(f64, String)> = known
        .into_iter()
        .map(|name| (likeness(&name.to_lowercase()), name))
        .filter(|(score, _)| *score > 0.75)
        .collect();
    near.sort_by(|a, b| b.0.total_cmp(&a.0).then_with(|| b.1.cmp(&a.1)));
    match near.iter().take(3).map(|(_, name)| format!("{name:?}")).collect::<Vec<_>>() {
        names if names.is_empty() => "`handoff-fs trace` alone lists recent ones".to_owned(),
        names => format!("did you mean {}?", names.join(" or ")),
    }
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

fn recent(hops: &[Hop]) -> String {
    let now = Timestamp::now();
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
