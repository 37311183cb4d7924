//! A hop: one handoff at one recipient, as its stored headers tell it.

use std::io;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::Serialize;

use crate::handoff::{Failure, Handoff, header};
use crate::queue::follow::lookup::Stored;
use crate::queue::work::elsewhere;
use crate::store::Folder;
use crate::swarmforge::board;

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
    /// Who has it, if `to` is on another machine and has passed it on.
    pub holder: Option<String>,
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
    pub move_count: u32,
    /// It is only a step between a pool and a member, which the next hop tells of.
    #[serde(skip)]
    pub is_within_pool: bool,
    /// What a note says, if its subject is a task.
    #[serde(skip)]
    pub message: Option<String>,
    #[serde(skip)]
    pub lacks_reason: bool,
    #[serde(skip)]
    pub is_notice: bool,
    /// Only the machine of `to` can change it.
    #[serde(skip)]
    pub has_left: bool,
    /// That machine has confirmed that it has it.
    #[serde(skip)]
    pub has_arrived: bool,
    #[serde(skip)]
    pub path_in_store: PathBuf,
}

impl Hop {
    fn new(Stored { mailbox, path, .. }: &Stored, headers: &Handoff, to: &str, state: State) -> Self {
        let now = mailbox.clock().now();
        let text = |name: &str| headers.get(name).map(str::to_owned);
        let (created_at, enqueued_at) = (headers.time(header::CREATED_AT), headers.time(header::ENQUEUED_AT));
        // The folder is the state. A stamp that it contradicts was left by a crash.
        let dequeued_at = headers
            .time(header::DEQUEUED_AT)
            .filter(|_| !matches!(state, State::New | State::Undelivered | State::Moved));
        let completed_at = headers.time(header::COMPLETED_AT).filter(|_| state == State::Completed);
        let between =
            |start: Option<Timestamp>, end: Option<Timestamp>| Some(end?.duration_since(start?).as_secs_f64().max(0.0));
        let (retried_at, claimed_or_now) = (
            headers.time(header::RETRIED_AT),
            dequeued_at.or(completed_at).or(matches!(state, State::New | State::AwaitingApproval).then_some(now)),
        );
        Self {
            id: headers.id().to_owned(),
            from: headers.sender().to_owned(),
            to: to.to_owned(),
            kind: headers.kind().to_owned(),
            task: text(header::TASK),
            subject: headers.subject().to_owned(),
            commit: text(header::COMMIT),
            state,
            worker: text(header::WORKER),
            holder: headers.holder_elsewhere().map(str::to_owned),
            has_left: elsewhere::has_left(mailbox, headers),
            has_arrived: headers.heard_at().is_some(),
            attempts: headers.attempts(),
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
            re: mailbox.roles().settings.kinds.question_of(headers).map(str::to_owned),
            retried_at,
            moved_at: headers.time(header::MOVED_AT),
            moved_to: text(header::MOVED_TO).filter(|_| state == State::Moved),
            moved_from: text(header::MOVED_FROM),
            priorities: text(header::FIRST_PRIORITY).zip(text(header::PRIORITY)),
            outputs: Vec::new(),
            is_within_pool: state == State::Moved && headers.pool().is_some(),
            move_count: headers.move_count().saturating_sub(u32::from(state == State::Moved)),
            message: text(header::MESSAGE).filter(|message| message != headers.subject()),
            lacks_reason: false,
            is_notice: headers.is_notice(),
            path_in_store: path.clone(),
        }
    }

    /// The hops that one file tells of. A sender's copy has one for each recipient, as if none held it.
    pub fn all_of(file: &Stored, headers: &Handoff) -> io::Result<Vec<Self>> {
        let (roles, mailbox) = (file.mailbox.roles(), file.mailbox);
        let held =
            |state: State| Self::new(file, headers, roles.owner(headers).map_or("", |role| role.as_str()), state);
        let failure = if file.folder == Folder::Failed { mailbox.failed_work_at(&file.path)? } else { None };
        Ok(match (roles.folder_of(&file.path, headers).unwrap_or(file.folder), failure) {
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
                headers.recipients().map(|to| Self::new(file, headers, to, State::AwaitingApproval)).collect()
            }
            (folder, None) => {
                let report = if folder == Folder::Failed { mailbox.report_on(&file.path)? } else { None };
                let reason = |to: &str| report.as_ref()?.about(&to.parse().ok()?);
                let unheld = |to: &str| Self { reason: reason(to), ..Self::new(file, headers, to, State::Undelivered) };
                headers.recipients().map(unheld).collect()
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
