//! `status`: every role at a glance. `docs/commands.md` describes the JSON.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::observer::{DaemonState, Observer, Reach, worktree_problem};
use super::orphans;
use super::screen::{self, BOLD, DIM, GOOD, WARNING};
use crate::handoff::text::{printable, span};
use crate::handoff::{RoleName, WorkerName, header};
use crate::project::{Checkout, Deliverer, Project, ReceiveMode, Role};
use crate::queue::survey::Tally;
use crate::queue::{Assignment, Mailbox, Unsent};
use crate::store::Folder;

/// Work this old, with mail behind it, may be a forgotten `done` or a dead worker.
const OLD_WORK: Duration = Duration::from_secs(15 * 60);
const MOST_UNSENT_SHOWN: usize = 5;

#[derive(Serialize)]
struct Status {
    project: String,
    daemon: DaemonState,
    pid: Option<i32>,
    delivery: Deliverer,
    #[serde(skip)]
    wake_notice: Option<&'static str>,
    attention: Vec<String>,
    roles: Vec<RoleStatus>,
}

#[derive(Serialize)]
struct RoleStatus {
    role: RoleName,
    mode: ReceiveMode,
    worktree: PathBuf,
    mounted: bool,
    new: usize,
    in_process: usize,
    completed: usize,
    sent: usize,
    failed: usize,
    oldest_waiting_seconds: Option<f64>,
    work: Vec<WorkStatus>,
    unsent: Vec<UnsentStatus>,
    wake_trouble: Option<String>,
    attention: Vec<String>,
    #[serde(skip)]
    mailbox_state: &'static str,
}

#[derive(Serialize)]
struct WorkStatus {
    path: String,
    ids: Vec<String>,
    summary: String,
    worker: Option<WorkerName>,
    age_seconds: Option<f64>,
}

#[derive(Serialize)]
struct UnsentStatus {
    path: String,
    reason: String,
}

pub fn run(checkout: &Checkout, json: bool, watch: bool) -> Result<()> {
    const HOME_AND_CLEAR: &[u8] = b"\x1b[H\x1b[2J";
    let page = || -> Result<String> {
        let status = gather(&Observer::new(Project::load(checkout.clone())?)?);
        Ok(if json { serde_json::to_string(&status)? + "\n" } else { render(&status) })
    };
    if !watch {
        return screen::print(&page()?);
    }
    loop {
        // The launcher rewrites `roles.tsv` at each start, and the watcher should sit through that.
        let page = page().unwrap_or_else(|error| format!("{}\n", printable(&format!("{error:#}"))));
        if io::stdout().is_terminal() && !json {
            screen::print_raw(HOME_AND_CLEAR)?;
        }
        if !screen::show(&page)? {
            return Ok(());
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
}

fn gather(observer: &Observer) -> Status {
    let project = &observer.swarm.project;
    let unreadable = |error: &io::Error| format!("its mailbox cannot be read: {error}");
    let mut roles = Vec::new();
    for (mailbox, reach) in &observer.mailboxes {
        let read = || {
            Ok::<_, io::Error>(Contents {
                tallies: mailbox.tally()?,
                work: mailbox.work_in_process()?,
                unsent: observer.unsent(mailbox)?,
            })
        };
        let (contents, problem) = match (reach.is_readable().then(read), reach) {
            (Some(Ok(contents)), _) => (contents, None),
            (Some(Err(error)), _) => (Contents::default(), Some(unreadable(&error))),
            (_, Reach::Failed(error)) => (Contents::default(), Some(unreadable(error))),
            (_, Reach::MissingWorktree) => {
                (Contents::default(), Some("its worktree is missing, so it gets no mail".to_owned()))
            }
            (_, Reach::StaleMount) => (Contents::default(), Some("a dead mount hides its mail".to_owned())),
            _ => (Contents::default(), None),
        };
        for role in project.roles_in(&mailbox.worktree) {
            let mut status =
                role_status(role, mailbox, reach, &contents, observer.report.wake_troubles.get(&role.name));
            status.attention.extend(problem.clone());
            status
                .attention
                .extend(worktree_problem(&role.worktree).map(|(problem, cure)| format!("{problem}; {cure}")));
            roles.push(status);
        }
    }
    roles.sort_by_key(|status| project.roles.iter().position(|role| role.name == status.role));
    let daemon_problem = observer.daemon_problem().map(|(problem, cure)| format!("{problem}; {cure}"));
    let orphans = orphans::find(observer).into_iter().map(|(problem, cure)| format!("{problem}; {cure}"));
    let attention = daemon_problem.into_iter().chain(observer.report.warnings.iter().cloned()).chain(orphans).collect();
    Status {
        project: project.checkout.root.to_string_lossy().into_owned(),
        daemon: observer.daemon,
        pid: observer.pid,
        delivery: project.settings.delivery,
        wake_notice: observer.wake_notice(),
        attention,
        roles,
    }
}

fn role_status(
    role: &Role,
    mailbox: &Mailbox,
    reach: &Reach,
    contents: &Contents,
    wake_trouble: Option<&String>,
) -> RoleStatus {
    let now = mailbox.clock().now();
    let absolute = |path: &Path| mailbox.path().join(path).to_string_lossy().into_owned();
    let tally = contents.tallies.get(&role.name);
    let count = |folder: Folder| tally.map_or(0, |tally| tally.of(folder));
    let oldest = tally.and_then(|tally| mailbox.head(tally.oldest_waiting.as_ref()?).ok()?);
    let waiting_since = oldest.and_then(|head| head.time(header::ENQUEUED_AT).or(head.time(header::CREATED_AT)));
    let work: Vec<&Assignment> = contents.work.iter().filter(|work| work.reader.role == role.name).collect();
    // A draft does not always say which role of a worktree wrote it.
    let unsent = if mailbox.roles().names.first() == Some(&role.name) { contents.unsent.as_slice() } else { &[] };

    let mut attention = work_problems(&work, count(Folder::New), now);
    attention.extend(
        unsent
            .iter()
            .rev()
            .take(MOST_UNSENT_SHOWN)
            .map(|entry| format!("{} was not sent: {}", entry.path.display(), entry.reason)),
    );
    attention.extend(
        (unsent.len() > MOST_UNSENT_SHOWN).then(|| format!("{} more were not sent", unsent.len() - MOST_UNSENT_SHOWN)),
    );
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
        mounted: matches!(reach, Reach::Mounted),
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
        wake_trouble: wake_trouble.cloned(),
        attention,
        mailbox_state: match reach {
            Reach::Mounted => "mounted",
            Reach::Plain | Reach::NotMadeYet => "not mounted",
            Reach::StaleMount | Reach::MissingWorktree | Reach::Failed(_) => "out of reach",
        },
    }
}

fn work_problems(work: &[&Assignment], waiting: usize, now: Timestamp) -> Vec<String> {
    let problem = |one: &&Assignment| {
        let age = one.age(now).filter(|&age| age >= OLD_WORK).map(span);
        let path = one.path.display();
        match (&one.reader.worker, age) {
            _ if work.iter().filter(|other| other.reader == one.reader).count() > 1 => {
                Some(format!("{path} is one of several in process, which blocks `next`; run `handoff-fs doctor`"))
            }
            (Some(worker), Some(age)) => {
                Some(format!("worker {worker} has had {path} for {age}; if it is dead, move that to inbox/new/"))
            }
            (None, Some(age)) if waiting > 0 => Some(format!(
                "mail is blocked behind work claimed {age} ago; if that is finished, move it to inbox/completed/"
            )),
            _ => None,
        }
    };
    work.iter().filter_map(problem).collect()
}

fn render(status: &Status) -> String {
    let seconds = |seconds: Option<f64>| {
        seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).map(span).unwrap_or_default()
    };
    let mut rows = Vec::new();
    let mut styles = vec![BOLD];
    for role in &status.roles {
        let waiting = if role.new == 0 {
            "-".to_owned()
        } else {
            format!("{} ({})", role.new, seconds(role.oldest_waiting_seconds)).replace(" ()", "")
        };
        let mut counts = [waiting, role.completed.to_string(), role.sent.to_string(), role.failed.to_string()].to_vec();
        let mut name = role.role.to_string();
        for work in role.work.iter().map(Some).chain(role.work.is_empty().then_some(None)) {
            let worker =
                work.and_then(|work| work.worker.as_ref()).map(|worker| format!("[{worker}] ")).unwrap_or_default();
            let doing = work.map_or("-".to_owned(), |work| format!("{worker}{}", printable(&work.summary)));
            let row = [std::mem::take(&mut name), doing, seconds(work.and_then(|work| work.age_seconds))];
            rows.push(row.into_iter().chain(std::mem::take(&mut counts)).collect());
            styles.push(if !role.attention.is_empty() {
                WARNING
            } else if work.is_some() {
                GOOD
            } else {
                anstyle::Style::new()
            });
        }
    }
    let lines = screen::table(
        &["ROLE", "WORKING ON", "FOR", "WAITING", "DONE", "SENT", "FAILED"],
        &rows,
        &[2, 3, 4, 5, 6],
        1,
        0,
    );
    let mut text: String =
        lines.iter().zip(styles).map(|(line, style)| format!("{style}{}{style:#}\n", line.trim_end())).collect();
    text += &format!("\n{DIM}{}{DIM:#}", screen::paragraph("", &summary(status)));

    let by_role =
        status.roles.iter().flat_map(|role| role.attention.iter().map(|problem| format!("{}: {problem}", role.role)));
    let attention: String = status
        .attention
        .iter()
        .cloned()
        .chain(by_role)
        .map(|problem| screen::paragraph("! ", &printable(&problem)))
        .collect();
    if !attention.is_empty() {
        text += &format!("\n{WARNING}{attention}{WARNING:#}");
    }
    text
}

fn summary(status: &Status) -> String {
    let mut text = match status.daemon {
        DaemonState::Running | DaemonState::Stuck => {
            format!("Daemon: running{}.", status.pid.map(|pid| format!(", pid {pid}")).unwrap_or_default())
        }
        DaemonState::Dead => "Daemon: dead.".to_owned(),
        DaemonState::Handoffd => "Daemon: SwarmForge's handoffd.".to_owned(),
        DaemonState::Stopped => "Daemon: not running.".to_owned(),
    };
    for state in ["mounted", "not mounted", "out of reach"] {
        let roles: Vec<&RoleName> =
            status.roles.iter().filter(|role| role.mailbox_state == state).map(|role| &role.role).collect();
        if roles.len() == status.roles.len() {
            text += &format!(" Mailboxes: {state}.");
        } else if !roles.is_empty() {
            text += &format!(" Mailboxes {state}: {}.", RoleName::join(roles, ", "));
        }
    }
    text.extend(status.wake_notice.map(|notice| format!(" {notice}")));
    text
}
