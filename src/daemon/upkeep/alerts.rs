//! Runs `alert.command` once for each new event. The problem's text is passed only in the environment.

use std::cell::LazyCell;
use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};
use std::{io, thread};

use jiff::Timestamp;
use parking_lot::Mutex;
use rustix::process::Pid;

use crate::agents::wake::COMMAND_TIMEOUT;
use crate::daemon::shared::Shared;
use crate::handoff::{RoleName, StandardName};
use crate::inspect::causes::Causes;
use crate::inspect::checks::{self, Depth};
use crate::inspect::endings::{self, Endings};
use crate::inspect::{Contents, Problem, ProblemKind, Snapshot};
use crate::project::run_record::current_attempts;
use crate::project::{Checkout, RoleKind};
use crate::queue::{Mailbox, Swarm};
use crate::store::{Folder, layout};
use crate::swarmforge::handoffd;
use crate::sys::child::run_with_timeout;
use crate::sys::text::printable;

/// The shortest time between two checks for problems, which limits the cost in a busy swarm.
const MIN_INTERVAL: Duration = Duration::from_millis(200);
/// A problem must last this long to raise an alert. Many pass by themselves, such as a draft that is being written.
const GRACE_PERIOD: Duration = Duration::from_millis(800);
/// How often to check for work and drafts that have grown too old, since ageing raises no event.
const POLL_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Alerts {
    shared: Arc<Shared>,
    /// The keys of the problems that have had an alert. They are saved to disk, so that a restart repeats no alert.
    alerted: Arc<Mutex<BTreeSet<String>>>,
    /// When each current problem was first seen, by key. The time becomes `None` once the alert is queued.
    first_seen: HashMap<String, Option<Instant>>,
    /// The queue's change counter at the last check for problems, and when that check ended.
    last_check: Option<(u64, Instant)>,
    /// The pids of SwarmForge's daemons at the last scan of the process table, and the time of that scan.
    handoffd_scan: Option<(Vec<Pid>, Instant)>,
    next_check: Option<Instant>,
    started: Timestamp,
    /// The channel to the thread that runs alert commands. Each command comes with its problem's key.
    runner: Option<Sender<(Command, String)>>,
}

impl Alerts {
    pub fn new(shared: Arc<Shared>) -> Self {
        let keys: BTreeSet<String> = shared.queue.swarm().project.checkout.sent_alerts().into_iter().collect();
        Self {
            first_seen: keys.iter().map(|key| (key.clone(), None)).collect(),
            alerted: Arc::new(keys.into()),
            last_check: None,
            handoffd_scan: None,
            next_check: None,
            started: shared.queue.clock().now(),
            runner: None,
            shared,
        }
    }

    /// Raises an alert for each new problem. Returns when to check again, if nothing changes before then.
    pub fn poll(&mut self, swarm: &Arc<Swarm>, changes: u64) -> Option<Instant> {
        let Some(command) = &swarm.project.settings.alert_command else {
            *self.shared.alert_error.lock() = None;
            return None;
        };
        let now = swarm.clock.instant();
        if let Some((seen, ended_at)) = self.last_check {
            if seen == changes && self.next_check.is_none_or(|due| due > now) {
                return self.next_check;
            } else if now < ended_at + MIN_INTERVAL {
                return Some(ended_at + MIN_INTERVAL);
            }
        }
        let snapshot = self.snapshot(swarm);
        let mut problems = checks::find(&snapshot, Depth::Cheap);
        let mut is_complete = problems.iter().all(|problem| problem.kind != ProblemKind::Unreadable);
        let mut endings = Endings::default();
        for mailbox in snapshot.readable().filter(|mailbox| mailbox.kind() == RoleKind::Human) {
            match self.just_claimed_mail(&snapshot, mailbox) {
                Ok(found) => problems.extend(found),
                Err(_) => is_complete = false,
            }
            is_complete &= endings.add(swarm, mailbox).is_ok();
        }
        problems.append(&mut endings.alerts);
        if is_complete {
            self.forget_solved_problems(&problems, swarm.clock.now());
        }
        self.raise_due(swarm, command, &problems, &endings, now);
        let mut deadlines: Vec<_> = self.first_seen.values().flatten().map(|&since| since + GRACE_PERIOD).collect();
        // A line also ends with the last attempt at it, for which there is no event if `run` is killed.
        if !is_complete
            || !current_attempts(&swarm.project.checkout).is_empty()
            || snapshot.contents().any(needs_polling)
        {
            deadlines.push(now + POLL_INTERVAL);
        }
        self.next_check = deadlines.into_iter().filter(|&due| due > now).min();
        // Record when the check ended, not when it began, so that slow checks cannot keep this thread busy.
        self.last_check = Some((changes, swarm.clock.instant()));
        self.next_check
    }

    /// Raises an alert for each new problem that has lasted long enough, unless another alert tells of the same event.
    fn raise_due(&mut self, swarm: &Swarm, command: &[String], problems: &[Problem], endings: &Endings, now: Instant) {
        // If the causes cannot be read, an alert too many is better than one too few.
        let causes = LazyCell::new(|| Causes::among(swarm, problems).unwrap_or_default());
        let mut told_by_others = Vec::new();
        for problem in problems {
            let is_message =
                problem.kind == ProblemKind::MailForHuman && problem.mail.as_ref().is_some_and(|mail| !mail.is_notice);
            let since = self.first_seen.entry(problem.key()).or_insert(Some(now));
            let is_due = since.is_some_and(|since| is_message || now >= since + GRACE_PERIOD);
            if !is_due || endings.are_about_to_cover(problem) {
                continue;
            }
            *since = None;
            if endings.cover(problem) || causes.explain(problem) {
                told_by_others.push(problem.key());
            } else {
                self.queue_alert(swarm, command, problem);
            }
        }
        if !told_by_others.is_empty() {
            let mut alerted = self.alerted.lock();
            alerted.extend(told_by_others);
            save_keys(&self.shared, &alerted);
        }
    }

    fn snapshot(&mut self, swarm: &Arc<Swarm>) -> Snapshot {
        let expected = usize::from(!swarm.policy.we_deliver());
        // Scanning every process is slow, so a recent scan is reused if it found the expected number of daemons.
        self.handoffd_scan.take_if(|(pids, at)| pids.len() != expected || swarm.clock.since(*at) >= POLL_INTERVAL);
        let scan = || (handoffd::all_running(&swarm.project.checkout), swarm.clock.instant());
        let (pids, _) = self.handoffd_scan.get_or_insert_with(scan);
        let warnings = self.shared.warnings.lock().clone();
        Snapshot::in_daemon(swarm.clone(), self.shared.status(swarm, warnings), pids.clone())
    }

    /// Finds recent mail for the person that is already claimed, as `next --wait` takes it before a check sees it.
    fn just_claimed_mail(&self, snapshot: &Snapshot, mailbox: &Mailbox) -> io::Result<Vec<Problem>> {
        const RECENT_SECONDS: i64 = 60;
        let since = (mailbox.clock().now().as_second() - RECENT_SECONDS).max(self.started.as_second());
        let is_recent = |path: &PathBuf| {
            StandardName::parse(layout::file_name(path)).is_some_and(|name| name.ticket.time.as_second() >= since)
        };
        let mut paths = mailbox.handoffs_in(Folder::InProcess)?;
        paths.extend(mailbox.handoffs_in(Folder::Completed)?.into_iter().filter(is_recent));
        checks::mail_for_human(snapshot, mailbox, paths)
    }

    /// Forgets the problems that have gone, so that a problem that comes back raises a new alert.
    fn forget_solved_problems(&mut self, problems: &[Problem], now: Timestamp) {
        let keys: BTreeSet<String> = problems.iter().map(Problem::key).collect();
        let mut alerted = self.alerted.lock();
        // A line that has ended can seem open for a moment, as while its files move.
        let is_kept = |key: &String| keys.contains(key) || endings::may_recur(key, now);
        self.first_seen.retain(|key, since| keys.contains(key) || since.is_none() && is_kept(key));
        if !alerted.iter().all(is_kept) {
            alerted.retain(is_kept);
            save_keys(&self.shared, &alerted);
        }
    }

    fn queue_alert(&mut self, swarm: &Swarm, command_line: &[String], problem: &Problem) {
        let checkout = &swarm.project.checkout;
        let Some(command) = command(command_line, checkout, &problem.line(), problem.role.as_ref()) else { return };
        let runner = self.runner.get_or_insert_with(|| start_runner(self.alerted.clone(), self.shared.clone()));
        if runner.send((command, problem.key())).is_err() {
            self.runner = None;
            self.first_seen.insert(problem.key(), Some(swarm.clock.instant()));
        }
    }
}

fn command(command_line: &[String], checkout: &Checkout, line: &str, role: Option<&RoleName>) -> Option<Command> {
    let (program, arguments) = command_line.split_first()?;
    let mut command = Command::new(program);
    command.args(arguments).current_dir(&checkout.root);
    command.env("HANDOFF_ALERT", line).env("HANDOFF_ROLE", role.map_or("", RoleName::as_str));
    Some(command)
}

/// Raises the alert that no daemon can start, unless that has been done since one last ran.
pub fn report_no_daemon(command_line: Option<&[String]>, checkout: &Checkout, text: &str) {
    // The next daemon finds no problem with this key, and so forgets it.
    let key = "no daemon".to_owned();
    let sent = checkout.sent_alerts();
    if sent.contains(&key) {
        return;
    }
    let Some(mut command) = command(command_line.unwrap_or_default(), checkout, &printable(text), None) else { return };
    let _may_fail_on_a_full_disk = checkout.save_sent_alerts(&sent.iter().chain([&key]).collect::<Vec<_>>());
    if let Err(error) = run_with_timeout(&mut command, COMMAND_TIMEOUT) {
        log::warn!("the last alert failed: {error}");
    }
}

/// Returns whether a problem can arise in this mailbox with no change to it: by age, or because the relay dies.
fn needs_polling(Contents { mailbox, in_process, temporary, .. }: &Contents) -> bool {
    mailbox.has_agents() && !in_process.assignments.is_empty()
        || !temporary.is_empty()
        || mailbox.is_elsewhere()
        || !mailbox.handoffs_in(Folder::Outbox).is_ok_and(|paths| paths.is_empty())
}

/// Starts the thread that runs the alert commands one at a time, so that a slow command delays nothing else.
fn start_runner(alerted: Arc<Mutex<BTreeSet<String>>>, shared: Arc<Shared>) -> Sender<(Command, String)> {
    let (sender, alerts) = channel();
    let run = move || {
        for (mut command, key) in alerts {
            let _giving = shared.giving_alert.lock();
            let error = run_with_timeout(&mut command, COMMAND_TIMEOUT).err();
            let warning = error.map(|error| format!("the last alert failed: {error}; correct `command` under [alert]"));
            *shared.alert_error.lock() = warning.inspect(|warning| log::warn!("{warning}"));
            let mut alerted = alerted.lock();
            alerted.insert(key);
            save_keys(&shared, &alerted);
        }
    };
    if let Err(error) = thread::Builder::new().name("alert".to_owned()).spawn(run) {
        log::warn!("cannot run alert.command for now: {error}");
    }
    sender
}

fn save_keys(shared: &Shared, keys: &BTreeSet<String>) {
    if let Err(error) = shared.queue.swarm().project.checkout.save_sent_alerts(&Vec::from_iter(keys)) {
        log::warn!("alerts may be given again after a restart: {error}");
    }
}
