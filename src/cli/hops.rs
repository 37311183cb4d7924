//! Finding the hops of a task, or the recent ones, from the stored headers alone.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use serde::Serialize;

use super::observer::Observer;
use crate::handoff::name::Standard;
use crate::handoff::text::quoted;
use crate::handoff::{Handoff, header};
use crate::queue::Mailbox;
use crate::store::{Folder, layout};

const RECENT: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    New,
    InProcess,
    Completed,
    GivenUp,
    /// Sent, but the recipient does not hold it.
    Undelivered,
}

/// One handoff on its way to one recipient.
#[derive(Serialize)]
pub struct Hop {
    id: String,
    pub from: String,
    pub to: String,
    #[serde(rename = "type")]
    kind: String,
    task: Option<String>,
    pub subject: String,
    commit: Option<String>,
    pub state: State,
    pub worker: Option<String>,
    pub attempts: u32,
    pub created_at: Option<Timestamp>,
    pub enqueued_at: Option<Timestamp>,
    dequeued_at: Option<Timestamp>,
    completed_at: Option<Timestamp>,
    pub waiting_seconds: Option<f64>,
    pub working_seconds: Option<f64>,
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
    pub fn marks(&self, origin: Timestamp) -> [f64; 3] {
        let start = self.enqueued_at.or(self.created_at).map_or(0.0, |time| time.duration_since(origin).as_secs_f64());
        let claimed = start + self.waiting_seconds.unwrap_or(0.0);
        [start, claimed, claimed + self.working_seconds.unwrap_or(0.0)]
    }
}

struct Stored<'a> {
    mailbox: &'a Mailbox,
    folder: Folder,
    path: PathBuf,
}

impl Stored<'_> {
    fn name(&self) -> Option<Standard<'_>> {
        Standard::parse(layout::file_name(&self.path))
    }
}

pub fn recent(observer: &Observer) -> Result<Vec<Hop>> {
    let mut files = all_files(observer)?;
    // Names tell which are recent, so the rest need not be opened.
    let age = |file: &Stored| file.name().map(|name| (name.ticket.time, name.ticket.sequence));
    let ages: BTreeSet<_> = files.iter().filter_map(age).collect();
    let cutoff = ages.into_iter().nth_back(RECENT * observer.mailboxes.len());
    files.retain(|file| age(file).is_none_or(|age| Some(age) > cutoff));
    let mut hops = hops_in(&files)?;
    Ok(hops.split_off(hops.len().saturating_sub(RECENT)))
}

/// `subject` is an id, a task or a file name.
pub fn about(observer: &Observer, subject: &str) -> Result<Vec<Hop>> {
    let mut files = all_files(observer)?;
    let subject = Standard::parse(subject.as_ref()).map_or(subject, |name| name.id);
    let mut seen = HashSet::new();
    let one_of_each: Vec<&Stored> =
        files.iter().filter(|file| file.name().is_none_or(|name| seen.insert(name.id))).collect();
    let labels = read_labels(&one_of_each)?;
    let is_wanted = |Label { id, task }: &&Label| id == subject || task.as_deref() == Some(subject);
    let ids: HashSet<&str> = labels.iter().filter(is_wanted).map(|label| label.id.as_str()).collect();
    ensure!(!ids.is_empty(), "no handoff has the id or task {}; {}", quoted(subject), suggestion(subject, &labels));

    files.retain(|file| file.name().is_none_or(|name| ids.contains(name.id)));
    Ok(hops_in(&files)?.into_iter().filter(|hop| ids.contains(hop.id.as_str())).collect())
}

fn all_files(observer: &Observer) -> Result<Vec<Stored<'_>>> {
    let mut files = Vec::new();
    for folder in [Folder::New, Folder::InProcess, Folder::Completed, Folder::Failed, Folder::Sent, Folder::Outbox] {
        for mailbox in observer.readable() {
            let paths =
                mailbox.handoffs_in(folder).with_context(|| format!("cannot read {}", mailbox.path().display()))?;
            files.extend(paths.into_iter().map(|path| Stored { mailbox, folder, path }));
        }
    }
    Ok(files)
}

/// What a handoff can be asked for by.
struct Label {
    id: String,
    task: Option<String>,
}

/// On many threads, since old mail is seldom cached and each file is then a wait for the disk.
fn read_labels(files: &[&Stored]) -> Result<Vec<Label>> {
    const THREADS: usize = 16;
    let label = |head: Handoff| Label { id: head.id().to_owned(), task: head.get(header::TASK).map(str::to_owned) };
    let read = |part: &[&Stored]| -> io::Result<Vec<Label>> {
        part.iter().filter_map(|file| file.mailbox.head(&file.path).map(|head| head.map(label)).transpose()).collect()
    };
    thread::scope(|scope| {
        let parts = files.chunks(files.len().div_ceil(THREADS).max(1));
        let readers: Vec<_> = parts.map(|part| scope.spawn(move || read(part))).collect();
        let mut labels = Vec::new();
        for reader in readers {
            labels.extend(reader.join().map_err(|_| anyhow!("a reading thread failed"))??);
        }
        Ok(labels)
    })
}

/// Oldest first.
fn hops_in(files: &[Stored]) -> io::Result<Vec<Hop>> {
    let (mut hops, mut unheld) = (Vec::new(), Vec::new());
    for Stored { mailbox, folder, path } in files {
        let Some(head) = mailbox.head(path)? else { continue };
        let hop =
            |to: &str, state: State| Hop::new(&head, to, state, &mailbox.path().join(path), mailbox.clock().now());
        let roles = mailbox.roles();
        let owner = roles.owner(&head).map_or("", |role| role.as_str());
        match folder {
            Folder::New => hops.push(hop(owner, State::New)),
            Folder::InProcess => hops.push(hop(owner, State::InProcess)),
            Folder::Completed => hops.push(hop(owner, State::Completed)),
            Folder::Failed if head.get(header::RECIPIENT).is_some() => hops.push(hop(owner, State::GivenUp)),
            _ => unheld.extend(head.recipients().map(|to| hop(to, State::Undelivered))),
        }
    }
    // Senders' copies only add the recipients who have none.
    let mut seen = HashSet::new();
    hops.extend(unheld);
    hops.retain(|hop| seen.insert((hop.id.clone(), hop.to.to_lowercase())));
    hops.sort_by(|a, b| (a.created_at, &a.id, &a.to).cmp(&(b.created_at, &b.id, &b.to)));
    Ok(hops)
}

fn suggestion(wanted: &str, labels: &[Label]) -> String {
    let known: HashSet<&String> = labels.iter().flat_map(|label| label.task.iter().chain([&label.id])).collect();
    let wanted = wanted.to_lowercase();
    let likeness = |name: &str| if name.contains(&wanted) { 1.0 } else { strsim::jaro_winkler(&wanted, name) };
    let mut near: Vec<(f64, &String)> = known
        .into_iter()
        .map(|name| (likeness(&name.to_lowercase()), name))
        .filter(|(score, _)| *score > 0.75)
        .collect();
    near.sort_by(|a, b| b.0.total_cmp(&a.0).then_with(|| b.1.cmp(a.1)));
    match near.iter().take(3).map(|(_, name)| format!("{name:?}")).collect::<Vec<_>>() {
        names if names.is_empty() => "`handoff-fs trace` alone lists recent ones".to_owned(),
        names => format!("did you mean {}?", names.join(" or ")),
    }
}
