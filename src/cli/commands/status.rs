//! `status`: every role at a glance. `docs/commands.md` describes the JSON.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use crate::agents::presence::{Activity, Presence};
use crate::agents::serving::is_served;
use crate::cli::status_table::render;
use crate::cli::{Globals, NEEDS_ATTENTION, screen};
use crate::handoff::{RoleName, WorkerName, header};
use crate::inspect::checks::{self, Concern, Topic};
use crate::inspect::relay_state::{Connection, RelayState};
use crate::inspect::snapshot::{DaemonState, Reach, Snapshot};
use crate::project::{Deliverer, Project, ReceiveMode, Role, RoleKind};
use crate::queue::follow::handoffd_queue;
use crate::queue::mailbox::pause;
use crate::queue::mailbox::survey::Tally;
use crate::queue::{Assignment, Mailbox, Unsent};
use crate::store::Folder;
use crate::sys::text::printable;

#[derive(Serialize)]
pub struct Status {
    pub project: String,
    pub daemon: DaemonState,
    pub pid: Option<i32>,
    delivery: Deliverer,
    /// `None` if every role is on this machine.
    pub relay: Option<Connection>,
    #[serde(skip)]
    pub wake_notice: Option<&'static str>,
    pub attention: Vec<String>,
    pub roles: Vec<RoleStatus>,
}

#[derive(Serialize)]
pub struct RoleStatus {
    pub role: RoleName,
    pub kind: RoleKind,
    /// Those of a pool.
    pub members: Vec<RoleName>,
    #[serde(skip)]
    pub is_a_member: bool,
    mode: ReceiveMode,
    worktree: PathBuf,
    mounted: bool,
    pub paused: bool,
    /// What its hooks last told.
    pub agent: Option<Activity>,
    pub run: bool,
    pub new: usize,
    in_process: usize,
    pub completed: usize,
    pub sent: usize,
    pub failed: usize,
    pub oldest_waiting_seconds: Option<f64>,
    pub work: Vec<WorkStatus>,
    unsent: Vec<UnsentStatus>,
    awaiting_approval: Vec<WorkStatus>,
    wake_trouble: Option<String>,
    pub attention: Vec<String>,
    #[serde(skip)]
    pub mailbox_state: &'static str,
}

#[derive(Serialize)]
pub struct WorkStatus {
    path: String,
    ids: Vec<String>,
    pub summary: String,
    pub worker: Option<WorkerName>,
    pub age_seconds: Option<f64>,
}

#[derive(Serialize)]
struct UnsentStatus {
    path: String,
    reason: String,
}

/// Show who works on what, what waits, and what needs attention
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs status --watch")]
pub struct StatusArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Show it again every second
    #[arg(long)]
    watch: bool,
    /// Exit with 3 if anything needs attention
    #[arg(long, conflicts_with = "watch")]
    check: bool,
}

pub fn run(globals: &Globals, StatusArgs { json, watch, check }: StatusArgs) -> Result<ExitCode> {
    let checkout = globals.checkout()?;
    const HOME_AND_CLEAR: &[u8] = b"\x1b[H\x1b[2J";
    let look = || Ok::<_, anyhow::Error>(gather(&Snapshot::new(Project::load(checkout.clone())?)?));
    let page = |status: &Status| {
        Ok::<_, anyhow::Error>(if json { serde_json::to_string(status)? + "\n" } else { render(status) })
    };
    if !watch {
        let status = look()?;
        screen::print(&page(&status)?)?;
        let is_calm = status.attention.is_empty() && status.roles.iter().all(|role| role.attention.is_empty());
        return Ok(if check && !is_calm { NEEDS_ATTENTION.into() } else { ExitCode::SUCCESS });
    }
    loop {
        // The launcher rewrites `roles.tsv` at each start, and the watcher should sit through that.
        let page = look()
            .and_then(|status| page(&status))
            .unwrap_or_else(|error| format!("{}\n", printable(&format!("{error:#}"))));
        if io::stdout().is_terminal() && !json {
            screen::print_raw(HOME_AND_CLEAR)?;
        }
        if !screen::show(&page)? {
            return Ok(ExitCode::SUCCESS);
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}

/// What has been read of one mailbox.
#[derive(Default)]
struct Contents {
    tallies: std::collections::HashMap<RoleName, Tally>,
    work: Vec<Assignment>,
    unsent: Vec<Unsent>,
    concerns: Vec<Concern>,
}

fn gather(snapshot: &Snapshot) -> Status {
    let project = &snapshot.swarm.project;
    let mut roles = Vec::new();
    for (mailbox, reach) in &snapshot.mailboxes {
        let read = || -> io::Result<Contents> {
            let (work, unsent) = (mailbox.work_in_process()?, snapshot.unsent(mailbox)?);
            let concerns = checks::of_mailbox(&snapshot.swarm, mailbox, &work, &unsent)?;
            Ok(Contents { tallies: mailbox.tally()?, work, unsent, concerns })
        };
        let (contents, problem) = match (reach.is_readable().then(read), reach) {
            (Some(Ok(contents)), _) => (contents, None),
            (Some(Err(error)), _) => (Contents::default(), Some(checks::unreadable(&error))),
            (_, Reach::Failed(error)) => (Contents::default(), Some(checks::unreadable(error))),
            (_, Reach::StaleMount) => (Contents::default(), Some("a dead mount hides its mail".to_owned())),
            _ => (Contents::default(), None),
        };
        for role in project.roles_in(&mailbox.worktree) {
            let mut status = role_status(snapshot, role, (mailbox, reach), &contents);
            status.attention.extend(problem.iter().cloned().chain(checks::of_worktree(mailbox)));
            roles.push(status);
        }
    }
    let is_always_shown = |status: &RoleStatus| match status.kind {
        RoleKind::Agent | RoleKind::Pool => true,
        // What the members of a pool elsewhere have taken is shown with the pool.
        RoleKind::Elsewhere => !(project.is_human(&status.role) || status.is_a_member) || status.new > 0,
        RoleKind::Human | RoleKind::Former => false,
    };
    roles.retain(|status| is_always_shown(status) || !status.attention.is_empty() || !status.work.is_empty());
    roles.sort_by_cached_key(|status| place_in_table(project, &status.role));
    let daemon_problem = snapshot.daemon_problem().map(|(problem, cure)| format!("{problem}; {cure}"));
    let of_swarm = checks::of_swarm(&snapshot.swarm, &snapshot.readable().collect::<Vec<_>>());
    let warnings = snapshot.report.warnings.iter().cloned();
    let attention = daemon_problem.into_iter().chain(warnings).chain(of_swarm.into_iter().map(|it| it.text)).collect();
    Status {
        project: project.checkout.root.to_string_lossy().into_owned(),
        daemon: snapshot.daemon,
        pid: snapshot.pid,
        delivery: project.settings.delivery,
        relay: project.elsewhere().next().map(|_| RelayState::of(&project.checkout).0),
        wake_notice: snapshot.wake_notice(),
        attention,
        roles,
    }
}

/// The order is that of `roles.tsv`, but a pool stands where its first member would, with all its members after it.
fn place_in_table(project: &Project, name: &RoleName) -> (Option<usize>, Option<usize>, Option<usize>) {
    let place = |name: &RoleName| project.everyone().position(|role| role.name == *name);
    let pool = project.pools_of(name).next().unwrap_or(name);
    let first = project.members_of(pool).iter().filter_map(place).min().or(place(name));
    (first, place(pool), place(name).filter(|_| name != pool))
}

fn role_status(
    snapshot: &Snapshot,
    role: &Role,
    (mailbox, reach): (&Mailbox, &Reach),
    contents: &Contents,
) -> RoleStatus {
    let project = &snapshot.swarm.project;
    let wake_trouble = snapshot.report.wake_errors.get(&role.name);
    let now = mailbox.clock().now();
    let absolute = |path: &Path| mailbox.path().join(path).to_string_lossy().into_owned();
    let tally = contents.tallies.get(&role.name);
    let count = |folder: Folder| tally.map_or(0, |tally| tally.of(folder));
    let oldest = tally.and_then(|tally| mailbox.read_headers(tally.oldest_waiting.as_ref()?).ok()?);
    let waiting_since =
        oldest.and_then(|headers| headers.time(header::ENQUEUED_AT).or(headers.time(header::CREATED_AT)));
    let work: Vec<&Assignment> = contents.work.iter().filter(|work| work.reader.role == role.name).collect();
    // A draft does not always say which role of a worktree wrote it.
    let unsent = if mailbox.roles().names.first() == Some(&role.name) { contents.unsent.as_slice() } else { &[] };

    let mut attention = lines_of(contents.concerns.iter().filter(|concern| concern.role.as_ref() == Some(&role.name)));
    attention.extend(wake_trouble.cloned());
    let work_status = |work: &&Assignment| WorkStatus {
        path: absolute(&work.path),
        ids: work.items.iter().map(|item| item.handoff.id().to_owned()).collect(),
        summary: work.summary(),
        worker: work.reader.worker.clone(),
        age_seconds: work.age(now).map(|age| age.as_secs_f64()),
    };
    RoleStatus {
        role: role.name.clone(),
        mode: role.mode,
        worktree: role.worktree.clone(),
        mounted: matches!(reach, Reach::Mounted { .. }),
        paused: mailbox.has_agents() && reach.is_readable() && pause::is_paused(mailbox, &role.name).unwrap_or(false),
        kind: role.kind,
        members: project.members_of(&role.name).to_vec(),
        is_a_member: project.pools_of(&role.name).next().is_some(),
        agent: Presence::of(&project.checkout, &role.name).map(|presence| presence.activity),
        run: is_served(&project.checkout, &role.name),
        new: count(Folder::New),
        in_process: count(Folder::InProcess),
        completed: count(Folder::Completed),
        sent: count(Folder::Sent),
        failed: count(Folder::Failed),
        oldest_waiting_seconds: waiting_since.map(|since| now.duration_since(since).as_secs_f64().max(0.0)),
        work: work.iter().map(work_status).collect(),
        unsent: unsent
            .iter()
            .map(|entry| UnsentStatus { path: absolute(&entry.path), reason: entry.reason.clone() })
            .collect(),
        awaiting_approval: awaiting_approval(snapshot, &role.name),
        wake_trouble: wake_trouble.cloned(),
        attention,
        mailbox_state: match reach {
            Reach::Mounted { .. } => "mounted",
            Reach::Plain | Reach::NotMadeYet => "not mounted",
            Reach::StaleMount | Reach::MissingWorktree | Reach::Failed(_) => "out of reach",
        },
    }
}

fn awaiting_approval(snapshot: &Snapshot, sender: &RoleName) -> Vec<WorkStatus> {
    let all = handoffd_queue::all(&snapshot.swarm).unwrap_or_default().into_iter();
    let described = |one: handoffd_queue::Held| WorkStatus {
        path: one.mailbox.absolute(&one.path).to_string_lossy().into_owned(),
        ids: vec![one.headers.id().to_owned()],
        summary: one.headers.subject().to_owned(),
        worker: None,
        age_seconds: one.age().map(|age| age.as_secs_f64()),
    };
    all.filter(|one| one.awaits_approval && one.headers.sender() == sender.as_str()).map(described).collect()
}

/// Past a few of one topic, the rest are only counted.
fn lines_of<'a>(concerns: impl Iterator<Item = &'a Concern>) -> Vec<String> {
    const MAX_OF_A_TOPIC: usize = 5;
    let (concerns, mut lines) = (concerns.collect::<Vec<_>>(), Vec::new());
    for alike in concerns.chunk_by(|a, b| a.topic == b.topic) {
        let (most, rest) = match alike.first().map(|concern| concern.topic) {
            Some(Topic::Unsent) => (MAX_OF_A_TOPIC, "were not sent"),
            Some(Topic::FailedWork) => (MAX_OF_A_TOPIC, "have failed; see `handoff-fs trace --failed`"),
            Some(Topic::MailForHuman) => (MAX_OF_A_TOPIC, "are waiting"),
            Some(Topic::Other) | None => (usize::MAX, ""),
        };
        let groups = screen::grouped(alike, |concern| concern.gist.clone());
        lines.extend(groups.iter().take(most).map(|(concern, count)| match count - 1 {
            0 => concern.text.clone(),
            others => format!("{} (and {others} more like it)", concern.text),
        }));
        let left_out: usize = groups.iter().skip(most).map(|(_, count)| count).sum();
        lines.extend((left_out > 0).then(|| format!("{left_out} more {rest}")));
    }
    lines
}
