//! Checks of each role's work, agent and mail.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::swarm;
use crate::agents::{Activity, Presence};
use crate::handoff::{Failure, Handoff, Kinds, RoleName, header, name};
use crate::inspect::history::find;
use crate::inspect::problem::{Problem, ProblemKind, ProblemMail};
use crate::inspect::snapshot::{Contents, Snapshot};
use crate::inspect::{causes, waits};
use crate::project::git::locks;
use crate::project::run_record::{RunRecord, has_run_died, is_served_by_run};
use crate::project::{Role, RoleKind};
use crate::queue::follow::{handoffd_queue, lookup};
use crate::queue::mailbox::failed::{self, FailedWork};
use crate::queue::mailbox::pause;
use crate::queue::work::elsewhere;
use crate::queue::{Mailbox, PendingWork, Reader, Swarm, Unsent, UnsentState};
use crate::store::{Folder, layout};
use crate::sys::text::{format_duration, printable_path, quoted, truncated};

/// The most characters of a reason or a message that a problem quotes.
const MAX_TEXT_CHARS: usize = 300;

pub fn stuck_work(_: &Snapshot, Contents { mailbox, in_process, .. }: &Contents) -> io::Result<Vec<Problem>> {
    /// The age at which work in process is suspect: its reader may have died or forgotten `done`.
    const STUCK_WORK_AGE: Duration = Duration::from_secs(15 * 60);
    const MAX_PATHS_LISTED: usize = 50;
    let mut problems = Vec::new();
    // Skip roles on other machines: their copies here are not grouped by batch or member, so several are normal.
    if mailbox.is_elsewhere() {
        return Ok(problems);
    }
    // With `stale_after` in force, old work is not a problem: its reader must still be sending heartbeats.
    let has_time_limit = mailbox.roles().settings.tasks.stale_after.is_some() && mailbox.roles().policy.we_deliver();
    for work in &in_process.assignments {
        let Reader { role, worker } = &work.reader;
        let path = work.path.display();
        let age = work.age(mailbox.clock().now()).unwrap_or_default();
        let of_reader = in_process.assignments.iter().filter(|other| other.reader == work.reader);
        let count = of_reader.clone().count();
        let problem = if count > 1 {
            let worker = worker.as_ref().map(|worker| format!(" for worker {worker}")).unwrap_or_default();
            let paths =
                of_reader.take(MAX_PATHS_LISTED).map(|it| format!(" {}", mailbox.absolute_path(&it.path).display()));
            let text = format!("the queue is ambiguous, with {count} in process{worker}:{}", String::from_iter(paths));
            let cure = "move all but one to inbox/new/, or to inbox/completed/ if it is finished";
            let summary = format!("{path} is one of several in process, which blocks `next`; run `handoff-fs doctor`");
            Problem::stalled(role, &text, cure).with_summary(summary)
        } else if age < STUCK_WORK_AGE || has_time_limit || !mailbox.has_agents() {
            continue;
        } else if let Some(worker) = worker {
            let text = format!("worker {worker} has had {} for {}", work.summary(), format_duration(age));
            Problem::stalled(role, &text, &format!("if it is dead, move {path} to inbox/new/"))
        } else if mailbox.index()?.waiting_count(role)? > 0 {
            let text = format!("mail is blocked behind {}, claimed {} ago", work.summary(), format_duration(age));
            Problem::stalled(role, &text, "if that is finished, move it to inbox/completed/")
        } else {
            continue;
        };
        problems.push(problem.with_id(path.to_string()));
    }
    Ok(problems)
}

/// Finds the agents that have been paused automatically, have stopped, or are asking for permission.
pub fn agents(snapshot: &Snapshot, Contents { mailbox, .. }: &Contents) -> io::Result<Vec<Problem>> {
    let mut problems = Vec::new();
    for Role { name: role, .. } in mailbox.roles().roles.iter().filter(|role| role.kind.is_servable()) {
        if let Some(reason) = pause::automatic_reason(mailbox, role)? {
            let text = format!("it is paused, since {reason}");
            let resume = format!("then `handoff-fs resume {role}`");
            let problem = Problem::stalled(role, &text, &format!("remove that cause, {resume}"));
            problems.push(problem.with_summary(format!("{text}; {resume}")));
        }
        problems.extend(stopped_agent(&snapshot.swarm, mailbox, role)?);
        let trouble = trouble_of_run(&snapshot.swarm, mailbox, role)?;
        problems.extend(if trouble.is_some() { trouble } else { dead_run(&snapshot.swarm, mailbox, role)? });
    }
    Ok(problems)
}

/// Reports why `run` cannot serve the role. Once `run` has stopped, that matters only while the role has mail.
fn trouble_of_run(swarm: &Swarm, mailbox: &Mailbox, role: &RoleName) -> io::Result<Option<Problem>> {
    let checkout = &swarm.project.checkout;
    let Some(trouble) = RunRecord::load(checkout, role).trouble else { return Ok(None) };
    let reader = Reader { role: role.clone(), worker: None };
    let cure = match is_served_by_run(checkout, role) {
        true => "it goes on once that is put right",
        false if PendingWork::of(swarm, mailbox, &reader)?.fingerprint().is_some() => {
            "put that right, and start it again"
        }
        false => return Ok(None),
    };
    Ok(Some(Problem::stalled(role, &format!("`run` cannot serve it: {trouble}"), cure).with_id(trouble).shared()))
}

fn dead_run(swarm: &Swarm, mailbox: &Mailbox, role: &RoleName) -> io::Result<Option<Problem>> {
    if !has_run_died(&swarm.project.checkout, role) {
        return Ok(None);
    }
    let pending = PendingWork::of(swarm, mailbox, &Reader { role: role.clone(), worker: None })?;
    let cure =
        "start it again with `handoff-fs up` or `run`; if it is not wanted, `handoff-fs doctor --repair` forgets it";
    let problem = Problem::stalled(role, "its `run` has died, and mail waits for it", cure).shared();
    Ok((pending.waiting.is_some() || !pending.work.is_empty()).then_some(problem))
}

/// Finds the locks that a killed git has left, which make every commit in a worktree fail.
pub fn git_locks(snapshot: &Snapshot) -> Vec<Problem> {
    let project = &snapshot.swarm.project;
    let trees = project.roles.iter().filter_map(|role| project.checkout.linked_worktree(&role.worktree));
    let problem =
        |lock: PathBuf| Problem::of_swarm(&format!("a killed git has left {}", printable_path(lock)), "delete it");
    locks::stale(&trees.collect::<Vec<_>>()).into_iter().map(problem).collect()
}

fn stopped_agent(swarm: &Swarm, mailbox: &Mailbox, role: &RoleName) -> io::Result<Option<Problem>> {
    let Some(presence) = Presence::of(&swarm.project.checkout, role) else { return Ok(None) };
    let problem = |text, cure| Some(Problem::stalled(role, text, cure).with_id(format!("agent {}", presence.since)));
    let reader = Reader { role: role.clone(), worker: None };
    Ok(if presence.activity == Activity::Asking {
        problem("its agent is asking for permission", "answer its dialog")
    } else if presence.activity == Activity::Gone && !pause::is_paused(mailbox, role)? {
        problem("its agent is gone", "start it again, or pause the role")
    } else if let Some(ignored) = presence.ignored_work_hash()
        && PendingWork::of(swarm, mailbox, &reader)?.fingerprint() == Some(ignored)
    {
        let text =
            format!("its agent has stopped with mail or work left, in spite of {} reminders", Presence::MAX_REMINDERS);
        let problem = Problem::stalled(role, &text, "tell it to read inbox/next, or pause the role");
        Some(problem.with_summary(text).with_id(format!("agent {ignored}")))
    } else {
        None
    })
}

pub fn waiting_for_human(
    snapshot: &Snapshot,
    Contents { mailbox, waiting, .. }: &Contents,
) -> io::Result<Vec<Problem>> {
    if mailbox.kind() == RoleKind::Human { mail_for_human(snapshot, mailbox, waiting.clone()) } else { Ok(Vec::new()) }
}

/// Returns a problem for each handoff at `paths` in the person's mailbox.
pub fn mail_for_human(snapshot: &Snapshot, mailbox: &Mailbox, mut paths: Vec<PathBuf>) -> io::Result<Vec<Problem>> {
    let kinds = &snapshot.swarm.project.settings.kinds;
    paths.sort_unstable();
    let mut all = Vec::new();
    for path in paths {
        if let Some(headers) = mailbox.store.read_headers(&path)? {
            all.push((message_of(mailbox, &path, &headers)?, headers));
        }
    }
    // Mail with no task name is named after the task that its sender had.
    let unnamed = all.iter().filter(|(_, headers)| headers.get(header::TASK).is_none());
    let subjects = find::subjects(snapshot, unnamed.flat_map(|(_, headers)| kinds.parents_of(headers)).collect());
    let problem = |(message, headers): &(String, Handoff)| {
        let parents_subject = kinds.parents_of(headers).into_iter().find_map(|id| subjects.get(id));
        let subject = headers.get(header::TASK).or(parents_subject.map(String::as_str));
        let mut text = format!("mail from {}: \"{message}\"", headers.sender());
        if let Some(subject) = subject.filter(|subject| subject != message) {
            text += &format!(", about {}", quoted(subject));
        }
        let mail = ProblemMail {
            id: headers.id().to_owned(),
            subject: subject.map(str::to_owned),
            text: message.clone(),
            is_notice: headers.is_notice(),
            follows: failures_told_of(kinds, headers),
        };
        let cure = "read it with `handoff-fs --as human next`";
        Problem::of_mailbox(ProblemKind::MailForHuman, mailbox, &text, cure).with_id(headers.id()).with_mail(mail)
    };
    Ok(all.iter().map(problem).collect())
}

/// Returns what mail says, on one line. A question that was cut to fit its header is read from the body.
fn message_of(mailbox: &Mailbox, path: &Path, headers: &Handoff) -> io::Result<String> {
    let message = headers.get(header::MESSAGE).unwrap_or(headers.subject());
    if let Some(start) = message.strip_suffix('…')
        && !headers.is_notice()
        && let Some(Ok(whole)) = mailbox.store.load(path)?
        && let Some(at) = whole.body().rfind(start)
    {
        return Ok(truncated(whole.body()[at..].lines().next().unwrap_or(message), MAX_TEXT_CHARS));
    }
    Ok(message.to_owned())
}

/// Returns the id of the mail that has failed, if `headers` are those of the notice of that.
fn failures_told_of(kinds: &Kinds, headers: &Handoff) -> Vec<String> {
    let is_about_failure = headers.get(header::NOTICE_STATE) == Some("failed");
    if is_about_failure { kinds.parents_of(headers).into_iter().map(str::to_owned).collect() } else { Vec::new() }
}

/// Finds the mail for a role on another machine that the other machine has not confirmed.
pub fn relay_backlog(snapshot: &Snapshot, Contents { mailbox, .. }: &Contents) -> io::Result<Vec<Problem>> {
    /// How long mail may stay unconfirmed, with the local relay working, before the other machine is suspected.
    const TIME_TO_ARRIVE: Duration = Duration::from_secs(10);
    if !mailbox.is_elsewhere() {
        return Ok(Vec::new());
    }
    let files = lookup::list_files(&[mailbox], &[Folder::New])?;
    let times = lookup::read_all_headers(&files.iter().collect::<Vec<_>>(), |_, headers| {
        let queued_at = headers.time(header::RETRIED_AT).or(headers.time(header::ENQUEUED_AT));
        if headers.remote_status_at().is_none() { queued_at } else { None }
    })?;
    let Some(oldest) = times.iter().min() else { return Ok(Vec::new()) };
    let age = mailbox.clock().now().duration_since(*oldest).unsigned_abs();
    let count = if times.len() == 1 { "1 handoff".to_owned() } else { format!("{} handoffs", times.len()) };
    let text =
        format!("the relay is behind by {count}, which its machine has not confirmed for {}", format_duration(age));
    let problem = |cure| Problem::of_mailbox(ProblemKind::Stalled, mailbox, &text, cure).with_id("relay");
    Ok(match swarm::relay(snapshot).first() {
        Some(cause) => problem(&cause.cure).with_summary(&text).for_each_role(mailbox),
        None if age < TIME_TO_ARRIVE => Vec::new(),
        None => problem("run `handoff-fs status` there").for_each_role(mailbox),
    })
}

/// Finds the sends that await approval on SwarmForge's board.
pub fn approvals(snapshot: &Snapshot, Contents { mailbox, .. }: &Contents) -> io::Result<Vec<Problem>> {
    let roles = mailbox.roles();
    let problem = |send: &handoffd_queue::QueuedSend| {
        let sender = &roles.role(send.headers.sender())?.name;
        let to = send.headers.get(header::TO).unwrap_or_default();
        let age = send.age().map(|age| format!(" for {}", format_duration(age))).unwrap_or_default();
        let text = format!("{} to {to} is awaiting approval{age}", quoted(send.headers.subject()));
        let id = format!("approval {}", send.headers.id());
        Some(Problem::stalled(sender, &text, "see SwarmForge's dashboard").with_id(id))
    };
    Ok(snapshot.awaiting_approval()?.iter().filter_map(problem).collect())
}

pub fn unsent(Snapshot { swarm, .. }: &Snapshot, contents: &Contents) -> io::Result<Vec<Problem>> {
    let Contents { mailbox, unsent, .. } = contents;
    let problem = |Unsent { path, reason, state, .. }: &Unsent| {
        let cure = match state {
            UnsentState::NeedsWriter => "finish or correct it and put it in outbox/, or delete it",
            UnsentState::NeedsDaemon => "run `handoff-fs mount`, which sends it",
            UnsentState::Undelivered if swarm.policy.has_board => "have its sender send it again, and delete this",
            UnsentState::Undelivered => {
                "remove that cause and move it into outbox/, which delivers it to those who lack it; or delete it"
            }
        };
        let text = format!("{} was not sent: {reason}", mailbox.absolute_path(path).display());
        let sender =
            name::sender_in(layout::file_name(path)).and_then(|name| Some(mailbox.roles().role(name)?.name.clone()));
        let problem = match sender {
            Some(sender) => Problem::new(ProblemKind::Unsent, Some(&sender), &text, cure),
            None => Problem::of_mailbox(ProblemKind::Unsent, mailbox, &text, cure),
        };
        problem.with_summary(format!("{} was not sent: {reason}", path.display()))
    };
    Ok(unsent.iter().rev().map(problem).collect())
}

pub fn failed_work(snapshot: &Snapshot, Contents { mailbox, .. }: &Contents) -> io::Result<Vec<Problem>> {
    let mut failures = Vec::new();
    for path in mailbox.handoffs_in(Folder::Failed)? {
        failures.extend(failed::read_failed_work(&mailbox.store, &path)?);
    }
    waits::retain_unattended(snapshot, mailbox, &mut failures)?;
    failures.sort_by_key(|work| std::cmp::Reverse(work.since));
    Ok(failures.iter().map(|work| describe_failure(mailbox, work)).collect())
}

fn describe_failure(mailbox: &Mailbox, FailedWork { path, headers, report, .. }: &FailedWork) -> Problem {
    let reason = truncated(&report.reason(), MAX_TEXT_CHARS);
    let headers = match headers {
        Some(headers) if report.failure != Failure::Damaged => headers,
        _ => {
            let path = printable_path(path);
            let cure = format!("repair or delete {path}");
            return Problem::of_mailbox(ProblemKind::FailedWork, mailbox, &reason, &cure).with_id(path);
        }
    };
    let roles = mailbox.roles();
    let role = roles.owner(headers);
    let role_flag = role.map(|role| format!(" --role {role}")).unwrap_or_default();
    let role_flag = if headers.recipients().count() > 1 { &role_flag } else { "" };
    let text = format!("{} from {} failed: {reason}", quoted(headers.subject()), headers.sender());
    let retry = if elsewhere::was_relayed_away(mailbox, headers) { "`retry` on its machine," } else { "`retry`" };
    let cure = format!("{retry} or `cancel` {}{role_flag}", headers.id());
    let kinds = &roles.settings.kinds;
    let mut mail = ProblemMail {
        id: headers.id().to_owned(),
        subject: Some(headers.subject().to_owned()),
        text: reason,
        is_notice: headers.is_notice(),
        follows: failures_told_of(kinds, headers),
    };
    // One failure may stop a great deal of mail, which then has one line and one alert.
    if let Some(cause) = causes::stopped_by(report) {
        mail.follows = kinds.after_of(headers).into_iter().map(str::to_owned).collect();
        mail.text = truncated(&format!("not started, since {cause}"), MAX_TEXT_CHARS);
        let cure = format!("`retry` the cause, or `cancel` {}{role_flag}", headers.id());
        let problem = Problem::new(ProblemKind::FailedWork, role, &text, &cure);
        return problem.with_id(format!("not started: {cause}")).with_mail(mail);
    }
    // Put the claim and retry times in the problem's id, so that a task that fails again raises a new alert.
    let times = [header::DEQUEUED_AT, header::RETRIED_AT].map(|name| headers.get(name).unwrap_or_default());
    let mut problem = Problem::new(ProblemKind::FailedWork, role, &text, &cure);
    problem.group = Some(text);
    problem.with_id(format!("{} {}", headers.id(), times.join(" "))).with_mail(mail)
}
