//! Finding the hops of a task, or the recent ones, from the stored headers alone.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::Serialize;

use super::observer::Observer;
use crate::handoff::{Failure, Handoff, header};
use crate::legacy::board;
use crate::queue::lookup::{self, Match, Stored};
use crate::queue::{Mailbox, held};
use crate::store::Folder;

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
    /// Redirected to another role, which has a hop of its own.
    Moved,
    /// SwarmForge's daemon holds it.
    AwaitingApproval,
}

impl State {
    pub fn is_open(self) -> bool {
        matches!(self, Self::New | Self::InProcess | Self::AwaitingApproval)
    }
}

/// One handoff on its way to one recipient.
#[derive(Serialize)]
pub struct Hop {
    pub id: String,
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
    /// Why it has failed, or was not delivered.
    pub reason: Option<String>,
    pub result: Option<String>,
    #[serde(rename = "cancelled")]
    pub is_cancelled: bool,
    failed_at: Option<Timestamp>,
    re: Option<String>,
    pub retried_at: Option<Timestamp>,
    moved_at: Option<Timestamp>,
    pub moved_to: Option<String>,
    moved_from: Option<String>,
    /// The files with the output of `run`, the first attempt first.
    pub outputs: Vec<PathBuf>,
    /// The priority that it was sent with, and the one that it has, if it has been reordered.
    #[serde(skip)]
    pub priorities: Option<(String, String)>,
    #[serde(skip)]
    move_count: u32,
    /// What a note says, if its subject is a task.
    #[serde(skip)]
    pub message: Option<String>,
    #[serde(skip)]
    pub lacks_reason: bool,
    #[serde(skip)]
    pub is_notice: bool,
    #[serde(skip)]
    pub path_in_store: PathBuf,
}

impl Hop {
    fn new(Stored { mailbox, path, .. }: &Stored, head: &Handoff, to: &str, state: State) -> Self {
        let now = mailbox.clock().now();
        let text = |name: &str| head.get(name).map(str::to_owned);
        let (created_at, enqueued_at) = (head.time(header::CREATED_AT), head.time(header::ENQUEUED_AT));
        // The folder is the state. A stamp that it contradicts was left by a crash.
        let dequeued_at =
            head.time(header::DEQUEUED_AT).filter(|_| !matches!(state, State::New | State::Undelivered | State::Moved));
        let completed_at = head.time(header::COMPLETED_AT).filter(|_| state == State::Completed);
        let between =
            |start: Option<Timestamp>, end: Option<Timestamp>| Some(end?.duration_since(start?).as_secs_f64().max(0.0));
        let (retried_at, claimed_or_now) = (
            head.time(header::RETRIED_AT),
            dequeued_at.or(completed_at).or(matches!(state, State::New | State::AwaitingApproval).then_some(now)),
        );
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
            waiting_seconds: between(retried_at.or(enqueued_at).or(created_at), claimed_or_now),
            working_seconds: between(dequeued_at, completed_at.or((state == State::InProcess).then_some(now))),
            created_at,
            enqueued_at,
            dequeued_at,
            completed_at,
            path: mailbox.path().join(path).to_string_lossy().into_owned(),
            reason: None,
            result: text(header::RESULT).filter(|_| state == State::Completed),
            is_cancelled: false,
            failed_at: None,
            re: mailbox.roles().settings.kinds.question_of(head).map(str::to_owned),
            retried_at,
            moved_at: head.time(header::MOVED_AT),
            moved_to: text(header::MOVED_TO).filter(|_| state == State::Moved),
            moved_from: text(header::MOVED_FROM),
            priorities: text(header::FIRST_PRIORITY).zip(text(header::PRIORITY)),
            outputs: Vec::new(),
            move_count: head.move_count().saturating_sub(u32::from(state == State::Moved)),
            message: text(header::MESSAGE).filter(|message| message != head.subject()),
            lacks_reason: false,
            is_notice: head.is_notice(),
            path_in_store: path.clone(),
        }
    }

    /// The hops that one file tells of. A sender's copy has one for each recipient, as if none held it.
    fn all_of(file: &Stored, head: &Handoff) -> io::Result<Vec<Self>> {
        let (roles, mailbox) = (file.mailbox.roles(), file.mailbox);
        let held = |state: State| Self::new(file, head, roles.owner(head).map_or("", |role| role.as_str()), state);
        let failure = if file.folder == Folder::Failed { mailbox.failed_work_at(&file.path)? } else { None };
        Ok(match (file.folder, failure) {
            (Folder::New, _) => vec![held(State::New)],
            (Folder::InProcess, _) => vec![held(State::InProcess)],
            (Folder::Completed, _) => vec![held(State::Completed)],
            (Folder::Moved, _) => vec![held(State::Moved)],
            (_, Some(work)) => vec![Self {
                reason: Some(work.report.reason()),
                lacks_reason: work.report.lacks_reason(),
                is_cancelled: work.report.failure == Failure::Cancelled,
                failed_at: work.since.try_into().ok(),
                ..held(State::GivenUp)
            }],
            _ if file.path.starts_with(board::PENDING_APPROVAL) => {
                head.recipients().map(|to| Self::new(file, head, to, State::AwaitingApproval)).collect()
            }
            (folder, None) => {
                let report = if folder == Folder::Failed { mailbox.report_on(&file.path)? } else { None };
                let reason = |to: &str| report.as_ref()?.about(&to.parse().ok()?);
                let unheld = |to: &str| Self { reason: reason(to), ..Self::new(file, head, to, State::Undelivered) };
                head.recipients().map(unheld).collect()
            }
        })
    }

    pub fn has_failed(&self) -> bool {
        self.reason.is_some()
    }

    pub fn state_word(&self) -> &'static str {
        match self.state {
            State::New => "waiting",
            State::InProcess => "working",
            State::Completed => "done",
            State::GivenUp if self.is_cancelled => "cancelled",
            State::GivenUp if self.lacks_reason => "given up",
            State::GivenUp => "failed",
            State::Undelivered => "not held",
            State::Moved => "moved",
            State::AwaitingApproval => "awaiting approval",
        }
    }

    /// When anything last happened to it.
    pub fn last_change(&self) -> Option<Timestamp> {
        let times = [self.created_at, self.enqueued_at, self.dequeued_at, self.completed_at, self.failed_at];
        times.into_iter().chain([self.retried_at, self.moved_at]).flatten().max()
    }

    /// When it began to wait, began to be worked on, and ended, in seconds after `origin`.
    pub fn marks(&self, origin: Timestamp) -> [f64; 3] {
        let start = self
            .retried_at
            .or(self.enqueued_at)
            .or(self.created_at)
            .map_or(0.0, |time| time.duration_since(origin).as_secs_f64());
        let claimed = start + self.waiting_seconds.unwrap_or(0.0);
        [start, claimed, claimed + self.working_seconds.unwrap_or(0.0)]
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

/// `subject` is a TASK or an ID.
pub fn about(observer: &Observer, subject: &str) -> Result<(Vec<Hop>, Match)> {
    let files = all_files(observer)?;
    let found = lookup::find_task_or_id(&files, subject)?;
    Ok((of_match(files, &found)?, found))
}

pub fn of_match(files: Vec<Stored>, found: &Match) -> Result<Vec<Hop>> {
    of_ids(files, &found.ids())
}

fn of_ids(mut files: Vec<Stored>, ids: &BTreeSet<String>) -> Result<Vec<Hop>> {
    files.retain(|file| file.name().is_none_or(|name| ids.contains(name.id)));
    Ok(hops_in(&files)?.into_iter().filter(|hop| ids.contains(&hop.id)).collect())
}

/// Every hop of the handoffs that have a file in `folders`.
pub fn in_folders(observer: &Observer, folders: &[Folder]) -> Result<Vec<Hop>> {
    let files = all_files(observer)?;
    let there: Vec<&Stored> = files.iter().filter(|file| folders.contains(&file.folder)).collect();
    let ids = lookup::read_heads(&there, |_, head| Some(head.id().to_owned()))?;
    of_ids(files, &ids.into_iter().collect())
}

/// Every hop of the handoffs to which something may have happened within `span`.
pub fn since(observer: &Observer, span: Duration) -> Result<Vec<Hop>> {
    let (files, start) = (all_files(observer)?, start_of(observer, span));
    let is_recent = |file: &Stored, head: &Handoff| {
        let stamps = [header::CREATED_AT, header::ENQUEUED_AT, header::DEQUEUED_AT, header::COMPLETED_AT];
        let has_recent_stamp = stamps.iter().any(|name| head.time(name) >= Some(start));
        // Mail in the other folders may have changed without getting one of these stamps.
        has_recent_stamp || !matches!(file.folder, Folder::Completed | Folder::Sent)
    };
    let may_be_recent = |file: &&Stored| {
        file.folder != Folder::Sent || file.name().is_none_or(|name| name.ticket.time.as_second() >= start.as_second())
    };
    let candidates: Vec<&Stored> = files.iter().filter(may_be_recent).collect();
    let ids = lookup::read_heads(&candidates, |file, head| is_recent(file, &head).then(|| head.id().to_owned()))?;
    of_ids(files, &ids.into_iter().collect())
}

pub fn start_of(observer: &Observer, span: Duration) -> Timestamp {
    observer.swarm.clock.now().checked_sub(span).unwrap_or(Timestamp::MIN)
}

pub fn all_files(observer: &Observer) -> Result<Vec<Stored<'_>>> {
    use Folder::{Completed, Failed, InProcess, Moved, New, Outbox, Sent};
    let mailboxes: Vec<&Mailbox> = observer.readable().collect();
    let files = lookup::stored_in(&mailboxes, &[New, InProcess, Completed, Failed, Moved, Sent, Outbox]);
    let mut files = files.context("a mailbox cannot be read; run `handoff-fs doctor`")?;
    let awaiting = held::all(&observer.swarm).unwrap_or_default().into_iter().filter(|one| one.awaits_approval);
    files.extend(awaiting.map(|one| Stored { mailbox: one.mailbox, folder: Outbox, path: one.path }));
    Ok(files)
}

/// Oldest first.
fn hops_in(files: &[Stored]) -> io::Result<Vec<Hop>> {
    let found = lookup::read_heads(&files.iter().collect::<Vec<_>>(), |file, head| Some(Hop::all_of(file, &head)))?;
    let mut hops: Vec<Hop> = found.into_iter().collect::<io::Result<Vec<_>>>()?.into_iter().flatten().collect();
    // Senders' copies only add the recipients who have none.
    hops.sort_by_key(|hop| hop.state == State::Undelivered);
    let mut seen = HashSet::new();
    hops.retain(|hop| seen.insert((hop.id.clone(), hop.to.to_lowercase())));
    let order = |hop: &Hop| (hop.created_at, hop.id.clone(), hop.move_count, hop.state != State::Moved, hop.to.clone());
    hops.sort_by_cached_key(order);
    Ok(hops)
}
