//! The data that `handoff-fs status` shows. These types serialize to its JSON, which `docs/commands.md` describes.

use std::path::PathBuf;

use serde::Serialize;

use super::checks::{self, Depth};
use super::problem::report_unreadable;
use super::relay_state::{Connection, RelayState};
use super::waits::{self, WaitingMail};
use super::{DaemonState, Problem, ProblemKind, Snapshot, count_by_key};
use crate::agents::{Activity, Presence};
use crate::handoff::{RoleName, WorkerName, header};
use crate::project::run_record::serving_run;
use crate::project::{Deliverer, Project, ReceiveMode, Role, RoleKind};
use crate::queue::follow::handoffd_queue::QueuedSend;
use crate::queue::mailbox::survey::Totals;
use crate::queue::{Assignment, Mailbox, Unsent};
use crate::service::Access;
use crate::store::Folder;

#[derive(Serialize)]
pub struct Status {
    project: String,
    pub daemon: DaemonState,
    pub pid: Option<i32>,
    delivery: Deliverer,
    /// The state of the relay's connection, or `None` if every role is on this machine.
    pub relay: Option<Connection>,
    #[serde(skip)]
    pub wake_hint: Option<&'static str>,
    /// The problems that belong to no role.
    pub attention: Vec<String>,
    pub roles: Vec<RoleStatus>,
}

#[derive(Serialize)]
pub struct RoleStatus {
    pub role: RoleName,
    pub kind: RoleKind,
    /// The members of the pool. Empty unless the role is a pool.
    pub members: Vec<RoleName>,
    #[serde(skip)]
    pub is_pool_member: bool,
    mode: ReceiveMode,
    worktree: PathBuf,
    pub mounted: bool,
    #[serde(skip)]
    pub is_reachable: bool,
    pub paused: bool,
    /// What the agent's hooks last reported.
    pub agent: Option<Activity>,
    /// Whether a `handoff-fs run` process is handling this role's tasks.
    pub run: bool,
    /// The pid of that process, unless it is outside this container or sandbox.
    run_pid: Option<i32>,
    pub new: usize,
    in_process: usize,
    /// The mail in `inbox/blocked/`.
    pub blocked: Vec<WaitingMail>,
    pub completed: usize,
    pub sent: usize,
    pub failed: usize,
    pub oldest_waiting_seconds: Option<f64>,
    pub work: Vec<WorkStatus>,
    unsent: Vec<UnsentStatus>,
    awaiting_approval: Vec<WorkStatus>,
    #[serde(rename = "wake_trouble")]
    wake_error: Option<String>,
    pub attention: Vec<String>,
}

#[derive(Serialize)]
pub struct WorkStatus {
    path: PathBuf,
    ids: Vec<String>,
    pub summary: String,
    pub worker: Option<WorkerName>,
    pub age_seconds: Option<f64>,
}

#[derive(Serialize)]
struct UnsentStatus {
    path: PathBuf,
    reason: String,
}

impl Status {
    pub fn of(snapshot: &Snapshot) -> Self {
        let project = &snapshot.swarm.project;
        let mut problems = checks::find(snapshot, Depth::Cheap);
        let mut roles = Vec::new();
        let mut has_blocked = false;
        for (mailbox, access) in snapshot.mailboxes.iter().filter(|(_, access)| !matches!(access, Access::Hidden)) {
            let tallies = if access.is_readable() { mailbox.tally() } else { Ok(Default::default()) };
            let tallies = tallies.inspect_err(|error| report_unreadable(&mut problems, mailbox, error));
            for role in project.roles_in(&mailbox.worktree) {
                let tally = tallies.as_ref().ok().and_then(|tallies| tallies.get(&role.name));
                has_blocked |= tally.is_some_and(|tally| tally.of(Folder::Blocked) > 0);
                let attention = attention_lines(&problems, Some(&role.name));
                roles.push(RoleStatus { attention, ..row_of(snapshot, role, mailbox, access, tally) });
            }
        }
        if has_blocked {
            for waiting in waits::all(&snapshot.swarm).unwrap_or_default() {
                if let Some(role) = roles.iter_mut().find(|it| it.role == waiting.role) {
                    role.blocked.push(waiting);
                }
            }
        }
        let is_always_shown = |status: &RoleStatus| match status.kind {
            RoleKind::Agent | RoleKind::Pool => true,
            // Hide a remote person or pool member unless mail waits for it. A member's work is in its pool's row.
            RoleKind::Elsewhere => !(project.is_human(&status.role) || status.is_pool_member) || status.new > 0,
            RoleKind::Land => status.paused || status.new + status.completed + status.failed > 0,
            RoleKind::Human | RoleKind::Former => false,
        };
        roles.retain(|status| {
            is_always_shown(status)
                || !status.attention.is_empty()
                || !(status.work.is_empty() && status.blocked.is_empty())
        });
        roles.sort_by_cached_key(|status| row_order(project, &status.role));
        Self {
            project: project.checkout.root.to_string_lossy().into_owned(),
            daemon: snapshot.daemon,
            pid: snapshot.pid.map(|pid| pid.as_raw_pid()),
            delivery: project.settings.delivery,
            relay: project.elsewhere().next().map(|_| RelayState::of(&project.checkout).0),
            wake_hint: snapshot.wake_hint(),
            attention: attention_lines(&problems, None),
            roles,
        }
    }

    pub fn needs_attention(&self) -> bool {
        !self.attention.is_empty() || self.roles.iter().any(|role| !role.attention.is_empty())
    }
}

/// Returns the sort key of a role: the order of `roles.tsv`, but with a pool's members together below the pool.
fn row_order(project: &Project, name: &RoleName) -> [Option<usize>; 3] {
    let position = |name: &RoleName| project.everyone().position(|role| role.name == *name);
    let pool = project.pools_of(name).next().unwrap_or(name);
    let first_member = project.members_of(pool).iter().filter_map(position).min().or(position(name));
    [first_member, position(pool), if name == pool { None } else { position(name) }]
}

/// Builds the status row of `role`. The caller fills in `attention` and `blocked`.
fn row_of(snapshot: &Snapshot, role: &Role, mailbox: &Mailbox, access: &Access, tally: Option<&Totals>) -> RoleStatus {
    let project = &snapshot.swarm.project;
    let name = &role.name;
    let now = mailbox.clock().now();
    let count = |folder| tally.map_or(0, |tally| tally.of(folder));
    let oldest = tally.and_then(|tally| mailbox.store.read_headers(tally.oldest_waiting.as_ref()?).ok()?);
    let waiting_since = oldest.and_then(|it| it.time(header::ENQUEUED_AT).or(it.time(header::CREATED_AT)));
    let contents = snapshot.contents().find(|contents| contents.mailbox.worktree == mailbox.worktree);
    let work = contents.iter().flat_map(|it| &it.in_process.assignments).filter(|work| work.reader.role == *name);
    let work_status = |work: &Assignment| WorkStatus {
        path: mailbox.absolute_path(&work.path),
        ids: work.items.iter().map(|item| item.handoff.id().to_owned()).collect(),
        summary: work.summary(),
        worker: work.reader.worker.clone(),
        age_seconds: work.age(now).map(|age| age.as_secs_f64()),
    };
    // List a shared worktree's unsent drafts under its first role, since a draft may not say who wrote it.
    let unsent = contents.filter(|it| it.mailbox.roles().names.first() == Some(name)).map_or(&[][..], |it| &it.unsent);
    let unsent_status = |it: &Unsent| UnsentStatus { path: mailbox.absolute_path(&it.path), reason: it.reason.clone() };
    let queued = snapshot.awaiting_approval().unwrap_or_default();
    let send_status = |send: &QueuedSend| WorkStatus {
        path: send.mailbox.absolute_path(&send.path),
        ids: vec![send.headers.id().to_owned()],
        summary: send.headers.subject().to_owned(),
        worker: None,
        age_seconds: send.age().map(|age| age.as_secs_f64()),
    };
    let run = serving_run(&project.checkout, name);
    RoleStatus {
        role: name.clone(),
        kind: role.kind,
        members: project.members_of(name).to_vec(),
        is_pool_member: project.pools_of(name).next().is_some(),
        mode: role.mode,
        worktree: role.worktree.clone(),
        mounted: matches!(access, Access::Mounted { .. }),
        is_reachable: !access.hides_mail(),
        paused: snapshot.is_paused(role),
        agent: Presence::of(&project.checkout, name).map(|presence| presence.activity),
        run: run.is_some(),
        run_pid: run.and_then(|run| run.pid).map(|pid| pid.as_raw_pid()),
        new: count(Folder::New),
        in_process: count(Folder::InProcess),
        blocked: Vec::new(),
        completed: count(Folder::Completed),
        sent: count(Folder::Sent),
        failed: count(Folder::Failed),
        oldest_waiting_seconds: waiting_since.map(|since| now.duration_since(since).as_secs_f64().max(0.0)),
        work: work.map(work_status).collect(),
        unsent: unsent.iter().map(unsent_status).collect(),
        awaiting_approval: queued.iter().filter(|it| it.headers.sender() == name.as_str()).map(send_status).collect(),
        wake_error: snapshot.daemon_status.wake_errors.get(name).cloned(),
        attention: Vec::new(),
    }
}

/// Returns the problem lines that `status` shows for `role`. A long run of one kind is cut short, with a count.
fn attention_lines(problems: &[Problem], role: Option<&RoleName>) -> Vec<String> {
    const MAX_LINES_PER_KIND: usize = 5;
    let problems: Vec<&Problem> = problems.iter().filter(|problem| problem.role.as_ref() == role).collect();
    let mut lines = Vec::new();
    for same_kind in problems.chunk_by(|a, b| a.kind == b.kind) {
        let (limit, ending) = match same_kind.first().map(|problem| problem.kind) {
            Some(ProblemKind::Unsent) => (MAX_LINES_PER_KIND, "were not sent"),
            Some(ProblemKind::FailedWork) => (MAX_LINES_PER_KIND, "have failed; see `handoff-fs trace --failed`"),
            Some(ProblemKind::MailForHuman) => (MAX_LINES_PER_KIND, "are waiting"),
            Some(ProblemKind::BadFile) => (MAX_LINES_PER_KIND, "files need attention; run `handoff-fs doctor`"),
            _ => (usize::MAX, ""),
        };
        let groups = count_by_key(same_kind, |problem| problem.group.clone().unwrap_or_else(|| problem.key()));
        lines.extend(groups.iter().take(limit).map(|(problem, count)| match count - 1 {
            0 => problem.summary.clone(),
            others => format!("{} (and {others} more like it)", problem.summary),
        }));
        let left_out: usize = groups.iter().skip(limit).map(|(_, count)| count).sum();
        if left_out > 0 {
            lines.push(format!("{left_out} more {ending}"));
        }
    }
    lines
}
