//! The history that `trace` shows, rebuilt from stored headers. A hop is one handoff on its way to one recipient.

pub mod find;
pub mod line;
pub mod targets;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::Serialize;

use crate::handoff::{AttemptUsage, Failure, Handoff, Outcome, Report, State, Usage, header};
use crate::inspect::{Snapshot, causes};
use crate::project::git::refs;
use crate::project::{Checkout, attempt_logs};
use crate::queue::lines::{FollowUp, Lines};
use crate::queue::work::elsewhere;
use crate::queue::{CopyId, CopyState, MailFile};

/// One handoff on its way to one recipient.
#[derive(Default, Serialize)]
pub struct Hop {
    pub id: String,
    pub from: String,
    pub to: String,
    #[serde(rename = "type")]
    kind: String,
    task: Option<String>,
    pub subject: String,
    commit: Option<String>,
    /// The id of the mail that this was sent for. For a batch, the id of each item, with commas between.
    pub parent: Option<String>,
    /// The ids of the mail that it was to wait for.
    pub after: Vec<String>,
    pub base: Option<String>,
    pub result_commit: Option<String>,
    /// The refs that keep the work of its attempts.
    pub saved: Vec<String>,
    /// The directory that has those refs.
    #[serde(skip)]
    ref_dir: String,
    pub state: CopyState,
    pub worker: Option<String>,
    /// The role that has the mail now, if `to` is on another machine and has passed it on.
    pub holder: Option<String>,
    pub attempts: u32,
    pub created_at: Option<Timestamp>,
    pub enqueued_at: Option<Timestamp>,
    dequeued_at: Option<Timestamp>,
    completed_at: Option<Timestamp>,
    pub waiting_seconds: Option<f64>,
    pub working_seconds: Option<f64>,
    path: String,
    /// Why the work failed, or why the mail was not delivered.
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
    /// The log files that `run` kept, one for each attempt, oldest first.
    pub outputs: Vec<PathBuf>,
    /// What its attempts have used in all.
    pub usage: Usage,
    #[serde(skip)]
    pub usage_by_attempt: Vec<AttemptUsage>,
    /// The original and the current priority, if the mail has been reordered.
    #[serde(skip)]
    pub priorities: Option<(String, String)>,
    #[serde(skip)]
    pub move_count: u32,
    /// Whether this hop is only a move between a pool and one of its members. Such hops are not shown.
    #[serde(skip)]
    pub is_pool_move: bool,
    /// The text of a note, if that differs from its subject.
    #[serde(skip)]
    pub message: Option<String>,
    /// The `.error` report that says why the work failed, if it did.
    #[serde(skip)]
    pub report: Option<Report>,
    #[serde(skip)]
    pub is_notice: bool,
    /// Whether the mail has been relayed to the recipient's machine, so that it can only be changed there.
    #[serde(skip)]
    pub has_left: bool,
    /// Whether the recipient's machine has confirmed that it has the mail.
    #[serde(skip)]
    pub has_arrived: bool,
    #[serde(skip)]
    pub path_in_store: PathBuf,
}

impl Hop {
    fn new(MailFile { mailbox, path, .. }: &MailFile, headers: &Handoff, to: &str, state: CopyState) -> Self {
        let text = |name: &str| headers.get(name).map(str::to_owned);
        let kinds = &mailbox.roles().settings.kinds;
        let mut hop = Self {
            id: headers.id().to_owned(),
            from: headers.sender().to_owned(),
            to: to.to_owned(),
            kind: headers.kind().to_owned(),
            task: text(header::TASK),
            subject: headers.subject().to_owned(),
            commit: text(header::COMMIT),
            parent: Some(kinds.parents_of(headers).join(",")).filter(|ids| !ids.is_empty()),
            after: kinds.after_of(headers).into_iter().map(str::to_owned).collect(),
            base: kinds.base_of(headers).map(str::to_owned),
            result_commit: text(header::RESULT_COMMIT),
            ref_dir: refs::work_dir(headers.id(), headers.get(header::MOVED_FROM).unwrap_or(to)),
            state,
            worker: text(header::WORKER),
            holder: headers.holder_elsewhere().map(str::to_owned),
            has_left: elsewhere::was_relayed_away(mailbox, headers),
            has_arrived: headers.remote_status_at().is_some(),
            attempts: headers.attempts(),
            created_at: headers.time(header::CREATED_AT),
            enqueued_at: headers.time(header::ENQUEUED_AT),
            dequeued_at: headers.time(header::DEQUEUED_AT),
            path: mailbox.path().join(path).to_string_lossy().into_owned(),
            re: kinds.question_of(headers).map(str::to_owned),
            retried_at: headers.time(header::RETRIED_AT),
            moved_at: headers.time(header::MOVED_AT),
            moved_from: text(header::MOVED_FROM),
            priorities: text(header::ORIGINAL_PRIORITY).zip(text(header::PRIORITY)),
            usage_by_attempt: headers.usage(),
            move_count: headers.move_count(),
            message: text(header::MESSAGE).filter(|message| message != headers.subject()),
            is_notice: headers.is_notice(),
            path_in_store: path.clone(),
            ..Self::default()
        };
        // Use only the headers that fit the mail's state. A crash can leave others that contradict its folder.
        match state {
            CopyState::Blocked | CopyState::Waiting | CopyState::NotHeld => hop.dequeued_at = None,
            CopyState::Done => {
                hop.completed_at = headers.time(header::COMPLETED_AT);
                hop.result = headers.result();
            }
            CopyState::Moved => {
                hop.dequeued_at = None;
                hop.moved_to = text(header::MOVED_TO);
                hop.is_pool_move = headers.pool().is_some();
                hop.move_count = hop.move_count.saturating_sub(1);
            }
            _ => {}
        }
        let now = if state.is_open() { Some(mailbox.clock().now()) } else { None };
        let working_until = match state {
            CopyState::Working => now,
            CopyState::Deferred => headers.time(header::DEFERRED_AT),
            _ => hop.completed_at,
        };
        let waiting_until = if state == CopyState::Working { None } else { hop.completed_at.or(now) };
        hop.waiting_seconds = seconds_between(hop.waiting_since(), hop.dequeued_at.or(waiting_until));
        hop.working_seconds = seconds_between(hop.dequeued_at, working_until);
        hop
    }

    /// Returns the hops for one file: one for a received copy, or one undelivered hop per recipient for a sent copy.
    fn from_file(file: &MailFile, headers: &Handoff) -> io::Result<Vec<Self>> {
        let roles = file.mailbox.roles();
        let folder = roles.folder_of(&file.path, headers).unwrap_or(file.folder);
        let (state, report) = match CopyState::of(file.mailbox, folder, &file.path, Some(headers))? {
            // A file in `failed/` that is not received work is a send that failed, so read its error report.
            (CopyState::Failed, None) => (CopyState::NotHeld, file.mailbox.store.read_report(&file.path)?),
            (state @ (CopyState::NotHeld | CopyState::AwaitingApproval), _) => (state, None),
            (state, failure) => {
                let mut hop = Self::new(file, headers, roles.owner(headers).map_or("", |role| role.as_str()), state);
                if let Some(work) = failure {
                    hop.reason = Some(work.report.reason());
                    hop.is_cancelled = work.report.failure == Failure::Cancelled;
                    hop.failed_at = work.since.try_into().ok();
                    hop.report = Some(work.report);
                }
                return Ok(vec![hop]);
            }
        };
        let reason = |to: &str| report.as_ref()?.undelivered_reason(&to.parse().ok()?);
        Ok(headers.recipients().map(|to| Self { reason: reason(to), ..Self::new(file, headers, to, state) }).collect())
    }

    /// Returns as much of a hop as its sender knows, or `None` if no recipient has the mail.
    pub fn from_outcome(outcome: Outcome) -> Option<Self> {
        let state = match outcome.state {
            State::Blocked => CopyState::Blocked,
            State::Deferred => CopyState::Deferred,
            State::Waiting => CopyState::Waiting,
            State::Working | State::Answered => CopyState::Working,
            State::Done => CopyState::Done,
            State::Failed => CopyState::Failed,
            State::Undelivered | State::Unknown => return None,
        };
        let subject = outcome.task.unwrap_or_else(|| "no task".to_owned());
        let reason = if state == CopyState::Failed { outcome.detail } else { None };
        let Outcome { id, recipient: to, is_cancelled, .. } = outcome;
        Some(Self { id, to, subject, state, reason, is_cancelled, ..Self::default() })
    }

    pub fn has_failed(&self) -> bool {
        self.reason.is_some()
    }

    fn copy(&self) -> Option<CopyId> {
        Some(CopyId { id: self.id.clone(), role: self.to.parse().ok()? })
    }

    pub fn failure(&self) -> Option<Failure> {
        self.report.as_ref().map(|report| report.failure)
    }

    pub fn stopped_by(&self) -> Option<&String> {
        causes::stopped_by(self.report.as_ref()?)
    }

    pub fn is_followed_up(&self) -> bool {
        self.failure() == Some(Failure::FollowedUp)
    }

    /// Whether it has failed, and has been neither cancelled nor followed up.
    pub fn needs_attention(&self) -> bool {
        self.has_failed() && !self.is_cancelled && !self.is_followed_up()
    }

    pub fn state_word(&self) -> &'static str {
        match self.state {
            CopyState::Blocked => "blocked",
            CopyState::Deferred => "deferred",
            CopyState::Waiting => "waiting",
            CopyState::Working => "working",
            CopyState::Done => "done",
            CopyState::Failed if self.is_cancelled => "cancelled",
            CopyState::Failed if self.is_followed_up() => "followed up",
            CopyState::Failed if self.failure() == Some(Failure::NotStarted) => "not started",
            CopyState::Failed if self.report.as_ref().is_some_and(Report::lacks_reason) => "given up",
            CopyState::Failed => "failed",
            CopyState::NotHeld => "not held",
            CopyState::Moved => "moved",
            CopyState::AwaitingApproval => "awaiting approval",
        }
    }

    /// Returns the time of the latest event in this hop.
    pub fn last_change(&self) -> Option<Timestamp> {
        let times = [self.created_at, self.enqueued_at, self.dequeued_at, self.completed_at, self.failed_at];
        let last_attempt = self.usage_by_attempt.last().map(|attempt| attempt.ended_at);
        times.into_iter().chain([self.retried_at, self.moved_at, last_attempt]).flatten().max()
    }

    pub fn waiting_since(&self) -> Option<Timestamp> {
        self.retried_at.or(self.enqueued_at).or(self.created_at)
    }
}

/// Gives each attempt's usage to one hop: the last on its mail's way. A move leaves the stamps on the old copy too.
fn assign_usage(hops: &mut [Hop]) {
    let mut by_copy: HashMap<String, BTreeMap<_, AttemptUsage>> = HashMap::new();
    for hop in hops.iter_mut().filter(|hop| !hop.usage_by_attempt.is_empty()) {
        let attempts = hop.usage_by_attempt.drain(..).map(|attempt| (attempt.key(), attempt));
        by_copy.entry(hop.ref_dir.clone()).or_default().extend(attempts);
    }
    for hop in hops.iter_mut().filter(|hop| !matches!(hop.state, CopyState::Moved | CopyState::NotHeld)) {
        hop.usage_by_attempt = by_copy.remove(&hop.ref_dir).unwrap_or_default().into_values().collect();
        hop.usage = hop.usage_by_attempt.iter().map(|attempt| attempt.usage).sum();
    }
}

/// Returns the usage of each attempt at `hops` that has ended since `start`.
pub fn attempts_since(hops: &[Hop], start: Timestamp) -> impl Iterator<Item = &AttemptUsage> {
    hops.iter().flat_map(|hop| &hop.usage_by_attempt).filter(move |attempt| attempt.ended_at >= start)
}

/// Marks the failures that have been followed up. Only a daemon or `run` writes that into their reports.
pub fn mark_followed_up(snapshot: &Snapshot, hops: &mut [Hop]) -> io::Result<()> {
    let is_unmarked = |hop: &&mut Hop| hop.state == CopyState::Failed && hop.needs_attention();
    let unmarked: Vec<&mut Hop> = hops.iter_mut().filter(is_unmarked).collect();
    if unmarked.is_empty() || snapshot.daemon.is_running() {
        return Ok(());
    }
    let lines = Lines::around(&snapshot.swarm, &unmarked.iter().map(|hop| &hop.id).collect::<Vec<_>>())?;
    let mut evaluation = lines.evaluate();
    for hop in unmarked {
        if hop.copy().is_some_and(|copy| evaluation.follow_up_by_id(&copy) == FollowUp::Done) {
            hop.report = hop.report.take().map(Report::followed_up);
        }
    }
    Ok(())
}

/// Fills in what `run` has kept of each hop's attempts: their logs and their refs.
pub fn add_attempt_records(checkout: &Checkout, hops: &mut [Hop]) {
    // The mail can be traced even where git does not work.
    let kept = checkout.repository().all_kept_refs().unwrap_or_default();
    for hop in hops {
        let files = attempt_logs::log_files(checkout, &hop.id).into_iter();
        hop.outputs = files.filter(|(role, _)| *role == hop.to).map(|(_, path)| path).collect();
        let from_dir = kept.range(hop.ref_dir.clone()..).map(|(name, _)| name);
        hop.saved = from_dir.take_while(|name| name.starts_with(&hop.ref_dir)).cloned().collect();
    }
}

fn seconds_between(start: Option<Timestamp>, end: Option<Timestamp>) -> Option<f64> {
    Some(end?.duration_since(start?).as_secs_f64().max(0.0))
}
