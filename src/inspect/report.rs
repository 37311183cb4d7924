//! The data that `handoff-fs report` shows. These types serialize to its JSON.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::causes::Causes;
use super::checks::{self, Depth};
use super::endings::is_request;
use super::history::{self, find};
use super::problem::ProblemMail;
use super::readiness::{BranchState, is_set_up_for_run};
use super::{Hop, Problem, ProblemKind, Snapshot, count_by_key};
use crate::handoff::{Failure, RoleName, Usage};
use crate::project::Project;
use crate::queue::CopyState;
use crate::queue::lines::{Evaluation, LineState, Lines, Node};

#[derive(Serialize)]
pub struct MorningReport {
    since: Timestamp,
    /// The failed ones first, and the newest first of each state.
    pub requests: Vec<PersonsRequest>,
    /// `None` if the project has no `land`.
    pub landed: Option<Landed>,
    /// The failures that nobody has in hand. Those with another failure in their line come last.
    pub failed: Vec<FailedTask>,
    /// The names of the tasks that have failed only because they were to come after one of `failed`.
    pub not_started: Vec<String>,
    /// The mail that waits for the person, other than notices of failure.
    pub mail: Vec<ProblemMail>,
    /// All else that needs the person.
    pub attention: Vec<String>,
    pub open: Vec<OpenTask>,
    pub usage: Usage,
    /// How many of the attempts in `usage` have reported tokens, but no dollars.
    pub attempts_without_cost: usize,
}

#[derive(Serialize)]
pub struct PersonsRequest {
    pub id: String,
    pub task: Option<String>,
    pub subject: String,
    pub state: RequestState,
    /// Its result, or why it has failed.
    pub detail: Option<String>,
}

/// How a request stands, with all that it has led to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RequestState {
    Failed,
    Open,
    Done,
    Cancelled,
}

#[derive(Serialize)]
pub struct Landed {
    pub branch: String,
    pub branch_state: BranchState,
    /// The name of the task of each landing, oldest first.
    pub tasks: Vec<String>,
    /// How many commits have failed to land, whether or not that was followed up.
    pub rejected: usize,
}

#[derive(Serialize)]
pub struct FailedTask {
    pub id: String,
    pub subject: String,
    pub role: Option<RoleName>,
    pub reason: String,
}

#[derive(Serialize)]
pub struct OpenTask {
    id: String,
    pub subject: String,
    role: String,
    pub state: &'static str,
}

impl MorningReport {
    /// Reports on what has happened since `start`, and on all that is still open or needs the person, however old.
    pub fn of(snapshot: &Snapshot, start: Timestamp) -> Result<Self> {
        let project = &snapshot.swarm.project;
        let problems = checks::find(snapshot, Depth::Cheap);
        let causes = Causes::among(&snapshot.swarm, &problems)?;
        let mut hops = find::since(snapshot, start)?;
        hops.retain(|hop| hop.last_change() >= Some(start) || hop.state.is_open());
        let attempts: Vec<Usage> = history::attempts_since(&hops, start).map(|attempt| attempt.usage).collect();
        let open = open_tasks(project, &hops);
        let mut report = Self {
            since: start,
            requests: Vec::new(),
            landed: landed(project, &hops),
            failed: Vec::new(),
            not_started: Vec::new(),
            mail: Vec::new(),
            attention: reasons_to_wait(snapshot, &open),
            open,
            usage: attempts.iter().copied().sum(),
            attempts_without_cost: attempts.iter().filter(|usage| usage.cost_usd.is_none()).count(),
        };
        report.add_problems(&problems, &causes);
        report.add_requests(snapshot, &hops)?;
        Ok(report)
    }

    fn add_problems(&mut self, problems: &[Problem], causes: &Causes) {
        let mut others = Vec::new();
        for problem in problems {
            match (&problem.mail, problem.kind) {
                (None, _) => others.push(problem),
                (Some(notice), ProblemKind::MailForHuman) if !notice.follows.is_empty() => {}
                (Some(mail), ProblemKind::MailForHuman) => self.mail.push(mail.clone()),
                (Some(notice), _) if notice.is_notice && causes.explain(problem) => {}
                (Some(mail), _) if causes.explain(problem) => self.not_started.extend(mail.subject.clone()),
                (Some(mail), _) => self.failed.push(FailedTask {
                    id: mail.id.clone(),
                    subject: mail.subject.clone().unwrap_or_default(),
                    role: problem.role.clone(),
                    reason: mail.text.clone(),
                }),
            }
        }
        let distinct = count_by_key(others, |problem| problem.key());
        self.attention.extend(distinct.iter().map(|(problem, _)| problem.line()));
    }

    /// Adds the requests that have led to any of `hops` or of the failures, and puts the failures in order.
    fn add_requests(&mut self, snapshot: &Snapshot, hops: &[Hop]) -> Result<()> {
        let ids: Vec<&String> = hops.iter().map(|hop| &hop.id).chain(self.failed.iter().map(|it| &it.id)).collect();
        let lines = Lines::around(&snapshot.swarm, &ids)?;
        let mut roots = lines.with_ancestors(&ids);
        roots.retain(|mail| is_request(&lines, mail));
        roots.sort_by_key(|mail| Reverse(mail.mail.created_at));
        let root_ids: BTreeSet<String> = roots.iter().map(|mail| mail.id.to_string()).collect();
        let root_hops = find::by_ids(snapshot, &root_ids)?;
        let results: HashMap<&str, &String> = root_hops
            .iter()
            .filter_map(|hop| Some((hop.id.as_str(), hop.reason.as_ref().or(hop.result.as_ref())?)))
            .collect();
        let mut evaluation = lines.evaluate();
        for root in roots {
            self.requests.push(PersonsRequest::of(&mut evaluation, root, results.get(&*root.id).copied())?);
        }
        self.requests.sort_by_key(|request| request.state);

        let failed_mail = self.failed.iter().filter_map(|task| lines.nodes.get(task.id.as_str()));
        let above_failures = lines.with_ancestors(failed_mail.flat_map(|mail| &mail.mail.parents));
        let has_cause_below: HashSet<&str> = above_failures.iter().map(|mail| &*mail.id).collect();
        // A request's own line gives its reason, so it is listed again only if it is a cause itself.
        self.failed.retain(|task| !(root_ids.contains(&task.id) && has_cause_below.contains(task.id.as_str())));
        self.failed.sort_by_cached_key(|task| (has_cause_below.contains(task.id.as_str()), task.id.clone()));
        Ok(())
    }
}

impl PersonsRequest {
    /// `own_detail` is the result or the reason that its recipient gave.
    fn of<'a>(evaluation: &mut Evaluation<'a>, root: &'a Node, own_detail: Option<&String>) -> Result<Self> {
        let own_failure = root.copies().find_map(|copy| copy.failure);
        let (state, detail) = match evaluation.state(root) {
            LineState::Open => (RequestState::Open, None),
            LineState::EndedWell => (RequestState::Done, own_detail.cloned()),
            LineState::EndedBadly(_) if own_failure == Some(Failure::Cancelled) => (RequestState::Cancelled, None),
            LineState::EndedBadly(_) if own_failure.is_some() => (RequestState::Failed, own_detail.cloned()),
            LineState::EndedBadly(failure) => (RequestState::Failed, Some(evaluation.describe(failure)?)),
        };
        Ok(Self {
            id: root.id.to_string(),
            task: root.mail.task.clone(),
            subject: root.name().to_owned(),
            state,
            detail,
        })
    }
}

fn landed(project: &Project, hops: &[Hop]) -> Option<Landed> {
    let branch = &project.settings.land.as_ref()?.branch;
    let land = project.land()?.name.as_str();
    let sent_to_land = hops.iter().filter(|hop| hop.to == land);
    let landings = sent_to_land.clone().filter(|hop| hop.state == CopyState::Done);
    Some(Landed {
        branch: branch.clone(),
        branch_state: BranchState::of(project, branch),
        tasks: landings.map(|hop| hop.subject.clone()).collect(),
        rejected: sent_to_land.filter(|hop| hop.has_failed() && !hop.is_cancelled).count(),
    })
}

/// Returns the open mail, that in process first. What waits for the person is left out, since it is a problem.
fn open_tasks(project: &Project, hops: &[Hop]) -> Vec<OpenTask> {
    let is_for_human = |hop: &Hop| project.human().is_some_and(|human| human.name.as_str() == hop.to);
    let needs_human = |hop: &Hop| is_for_human(hop) && (hop.is_notice || hop.state == CopyState::Waiting);
    let mut open: Vec<&Hop> = hops.iter().filter(|hop| hop.state.is_open() && !needs_human(hop)).collect();
    open.sort_by_key(|hop| (hop.state != CopyState::Working, hop.state != CopyState::Waiting));
    let task = |hop: &Hop| OpenTask {
        id: hop.id.clone(),
        subject: hop.subject.clone(),
        role: hop.to.clone(),
        state: hop.state_word(),
    };
    open.into_iter().map(task).collect()
}

/// Returns what keeps the `open` work from going on, but is no problem, since the person may have meant it.
fn reasons_to_wait(snapshot: &Snapshot, open: &[OpenTask]) -> Vec<String> {
    let mut reasons = Vec::new();
    if open.is_empty() {
        return reasons;
    }
    // Agents in open sessions may wait for their mail themselves, and then need no wake-ups.
    if is_set_up_for_run(&snapshot.swarm.project) {
        reasons.extend(snapshot.wake_hint().map(str::to_owned));
    }
    let paused = snapshot.paused_roles();
    if !paused.is_empty() {
        reasons.push(format!("Paused until `handoff-fs resume`: {}", RoleName::join(paused, ", ")));
    }
    reasons
}
