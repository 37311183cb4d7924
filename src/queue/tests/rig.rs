//! A small swarm on a `Machine`, and a view of its files that does not go through the code under test.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::daemon::upkeep::StaleTimer;
use crate::handoff::RoleName;
use crate::project::{Checkout, Deliverer, Project, ReceiveMode, Role, RoleKind, Settings, TaskSettings};
use crate::queue::lines::Scope;
use crate::queue::mailbox::heartbeat;
use crate::queue::recovery::{RecoveryMode, recover, sweep};
use crate::queue::send::notices::PendingNotices;
use crate::queue::work::advance::{Again, advance};
use crate::queue::work::cancel_lines::CancelResult;
use crate::queue::work::finish::{self, Ending};
use crate::queue::work::{claim, moves, pools};
use crate::queue::{
    Author, CurrentWork, Heartbeat, LockWait, Mailbox, Origin, ProcessKind, Queue, Reader, Receipt, Result, Submission,
    Swarm, Sweep, send,
};
use crate::service::request::Caller;
use crate::service::{Call, Control, Request, Response, Service};
use crate::store::memory::Machine;
use crate::store::{Folder, Overwrite};
use crate::sys::Clock;

/// Each role with its worktree. `lead` and `aide` share one, and `cleaner` takes batches.
pub const ROLES: [(&str, &str); 5] =
    [("coder", "/coder"), ("QA", "/QA"), ("cleaner", "/cleaner"), ("lead", "/lead"), ("aide", "/lead")];
/// The pool, and its members, of which `stacker` takes batches.
pub const POOL: &str = "crew";
pub const MEMBERS: [(&str, &str); 3] = [("one", "/one"), ("two", "/two"), ("stacker", "/stacker")];
/// A role on another machine.
pub const FAR: &str = "builder";
const OTHERS: [(&str, &str); 3] = [(HUMAN, "/human"), (POOL, "/crew"), (FAR, "/builder")];
pub const TIMEOUT: LockWait = LockWait::LastTry;
pub const HUMAN: &str = "human";
pub const MAX_ATTEMPTS: u32 = 3;
const STALE_AFTER: Duration = Duration::from_secs(60);
pub const BATCH_LIMIT: usize = 3;
/// Every test handoff ends with this, so that a torn one shows.
const LAST_LINE: &str = "the end\n";

pub fn role(name: &str) -> RoleName {
    name.parse().unwrap()
}

pub fn worktree(name: &str) -> &'static Path {
    Path::new(ROLES.iter().chain(&MEMBERS).chain(&OTHERS).find(|(role, _)| *role == name).unwrap().1)
}

pub fn reader(name: &str, worker: Option<&str>) -> Reader {
    Reader { role: role(name), worker: worker.map(|worker| worker.parse().unwrap()) }
}

pub fn draft(to: &str, priority: u8, message: &str) -> String {
    format!("type: note\nto: {to}\npriority: {priority}\nmessage: {message}\n\n{LAST_LINE}")
}

pub fn written(text: &str) -> Submission<'_> {
    Submission::new(OsStr::new("draft"), text.as_bytes(), Origin::Written, TIMEOUT)
}

/// The name and text of a finished handoff from `coder`, with `extra` headers.
pub fn sealed(number: u32, to: &str, message: &str, extra: &str) -> (String, String) {
    let id = format!("20260615T140531Z_{number:06}_from_coder");
    let headers = format!(
        "id: {id}\nfrom: coder\nto: {to}\npriority: 50\ntype: note\nmessage: {message}\ncreated_at: 2026-06-15T14:05:31Z"
    );
    (format!("50_{id}_to_{}.handoff", to.replace(',', "_")), format!("{headers}\n{extra}\n{message}\n{LAST_LINE}"))
}

pub fn header<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().take_while(|line| !line.is_empty()).find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
}

pub struct Rig {
    pub machine: Machine,
    pub swarm: Arc<Swarm>,
}

impl Rig {
    /// A command, which has not recovered anything.
    pub fn on(machine: Machine) -> Self {
        Self::new(machine, ProcessKind::Command, Deliverer::Own)
    }

    pub fn new(machine: Machine, runner: ProcessKind, delivery: Deliverer) -> Self {
        Self::build(machine, runner, |settings| settings.delivery = delivery)
    }

    pub fn with_settings(machine: Machine, change: impl FnOnce(&mut Settings)) -> Self {
        Self::build(machine, ProcessKind::Daemon, change)
    }

    fn build(machine: Machine, runner: ProcessKind, change: impl FnOnce(&mut Settings)) -> Self {
        let mode =
            |name: &str| if matches!(name, "cleaner" | "stacker") { ReceiveMode::Batch } else { ReceiveMode::Task };
        let described = |name: &str| Role {
            name: role(name),
            kind: match name {
                HUMAN => RoleKind::Human,
                POOL => RoleKind::Pool,
                FAR => RoleKind::Elsewhere,
                _ => RoleKind::Agent,
            },
            worktree: worktree(name).into(),
            tmux_session: String::new(),
            mode: mode(name),
        };
        let tasks =
            TaskSettings { stale_after: Some(STALE_AFTER), max_attempts: Some(MAX_ATTEMPTS), ..Default::default() };
        let checkout = Checkout { root: "/".into(), git_dir: "/.git".into() };
        let mut project = Project {
            checkout,
            roles: ROLES.iter().chain(&MEMBERS).map(|(name, _)| described(name)).collect(),
            other_mailboxes: OTHERS.map(|(name, _)| described(name)).to_vec(),
            settings: Settings {
                batch_limit: BATCH_LIMIT,
                tasks,
                pools: [(role(POOL), MEMBERS.map(|(name, _)| role(name)).to_vec())].into(),
                ..Settings::default()
            },
        };
        change(&mut project.settings);
        let disks = machine.clone();
        let queue = Queue::new(project, runner, Clock::for_test(), Box::new(move |worktree| disks.disk(worktree)));
        Self { swarm: queue.swarm(), machine }
    }

    /// A daemon that has started on `machine`.
    pub fn started(machine: Machine) -> Self {
        Self::start(machine).unwrap()
    }

    /// A daemon that has started, or a command that has finished the interrupted sends, as each does with no daemon.
    pub fn restarted(machine: Machine, as_command: bool) -> Self {
        if !as_command {
            return Self::started(machine);
        }
        let rig = Self::on(machine);
        rig.swarm.mailboxes().for_each(|mailbox| _ = sweep(&rig.swarm, mailbox, Sweep::Finished).unwrap());
        rig
    }

    pub fn start(machine: Machine) -> Result<Self> {
        let rig = Self::new(machine, ProcessKind::Daemon, Deliverer::Own);
        rig.recover()?;
        rig.swarm.mailboxes().for_each(|mailbox| mailbox.set_mounted(true));
        Ok(rig)
    }

    /// Panics on any error except a missing worktree.
    pub fn recover(&self) -> Result<()> {
        let mailboxes: Vec<&Mailbox> = self.swarm.mailboxes().map(Arc::as_ref).collect();
        let mut errors = recover(&self.swarm, &mailboxes, RecoveryMode::Start).into_iter().map(|(_, error)| error);
        errors.find(|error| !error.is_not_found()).map_or(Ok(()), Err)?;
        self.settle()
    }

    /// Does what the daemon's threads do after each change: sends the notices, and lets mail go on that has waited.
    pub fn settle(&self) -> Result<()> {
        self.send_notices()?;
        while advance(&self.swarm, Scope::WaitsAndFailures)? == Again::Now {}
        self.send_notices()
    }

    /// Sends the notices that are due, as the daemon does after each change.
    pub fn send_notices(&self) -> Result<()> {
        let mut owed = PendingNotices::default();
        for _ in 0..3 {
            let Some(due) = owed.poll(&self.swarm) else { return Ok(()) };
            self.swarm.clock.sleep(due.saturating_duration_since(self.swarm.clock.instant()));
        }
        Err(std::io::Error::other("a notice is still owed").into())
    }

    /// Lets `stale_after` run out for all readers but those who are `alive`.
    pub fn let_time_pass(&self, alive: &[Reader]) {
        let mut silences = StaleTimer::default();
        let start = self.swarm.clock.instant();
        while let Some(due) = silences.poll(&self.swarm)
            && self.swarm.clock.since(start) < STALE_AFTER * 3 / 2
        {
            self.swarm.clock.sleep(due.saturating_duration_since(self.swarm.clock.instant()));
            alive
                .iter()
                .for_each(|reader| heartbeat::record(self.mailbox(reader.role.as_str()), Heartbeat::Reader(reader)));
        }
    }

    pub fn service(&self, name: &str) -> Service<'_> {
        Service::new(&self.swarm, self.mailbox(name))
    }

    /// Makes a call as a command of that role or worker would.
    pub fn call(&self, (name, worker): (&str, Option<&str>), call: Call) -> Result<Response> {
        let Reader { role, worker } = reader(name, worker);
        let request =
            Request::new(Caller { role: Some(role), worker, ..Caller::default() }, call, self.swarm.clock.now());
        let answer = self.service(name).answer(&Request { is_last_try: true, ..request });
        answer.map_err(|error| std::io::Error::other(error.to_string()).into())
    }

    pub fn control(&self, name: &str, control: Control) -> Result<()> {
        self.call((name, None), Call::Control(control)).map(drop)
    }

    /// Repeats the call until it changes nothing, as the command does.
    pub fn cancel_line(&self, id: &str) -> Result<()> {
        let call = || Call::CancelLines { ids: vec![id.to_owned()], reason: None, only_own: false };
        let mut errors = Vec::new();
        loop {
            let Response::Cancelled(copies) = self.call((HUMAN, None), call())? else { panic!() };
            let (left, changed): (Vec<_>, Vec<_>) =
                copies.into_iter().partition(|copy| matches!(copy.result, CancelResult::OutOfReach(_)));
            errors.extend(left);
            errors.retain(|error| changed.iter().all(|copy| (&copy.id, &copy.role) != (&error.id, &error.role)));
            if changed.is_empty() {
                return if errors.is_empty() {
                    Ok(())
                } else {
                    Err(std::io::Error::other(format!("{errors:?}")).into())
                };
            }
        }
    }

    /// The id of the handoff that has this message.
    pub fn id_of(&self, message: &str) -> String {
        let files = worktrees().into_iter().flat_map(|worktree| self.machine.files(worktree));
        let texts: Vec<String> = files.map(|(_, bytes)| String::from_utf8_lossy(&bytes).into_owned()).collect();
        texts
            .iter()
            .filter(|text| header(text, "message") == Some(message))
            .find_map(|text| header(text, "id"))
            .unwrap()
            .to_owned()
    }

    pub fn mailbox(&self, name: &str) -> &Mailbox {
        self.swarm.mailbox(worktree(name)).unwrap()
    }

    pub fn submit(&self, from: &str, submission: Submission) -> Result<Receipt> {
        let caller = role(from);
        let home = self.mailbox(from);
        let submission = Submission { author: Author { role: Some(&caller), ..Author::default() }, ..submission };
        send::apply_verdict(send::judge(&self.swarm, home, &submission), &self.swarm, home, &submission)
    }

    pub fn send(&self, from: &str, text: &str) -> Result<Receipt> {
        self.submit(from, written(text))
    }

    /// Sends a stored file, as `mv PATH outbox/` does.
    pub fn send_file(&self, from: &str, path: &Path) -> Result<Receipt> {
        let text = self.text(from, path);
        let origin = Origin::of_file(path).unwrap();
        self.submit(from, Submission::new(path.file_name().unwrap(), text.as_bytes(), origin, TIMEOUT))
    }

    pub fn claim(&self, name: &str, worker: Option<&str>) -> Result<CurrentWork> {
        claim::claim(&self.swarm, self.mailbox(name), &reader(name, worker), TIMEOUT)
    }

    /// Completes the reader's work. Returns whether it had any.
    pub fn complete(&self, name: &str, worker: Option<&str>) -> Result<bool> {
        self.finish(name, worker, Ending::Done { result: None, progress: &Default::default() })
    }

    pub fn finish(&self, name: &str, worker: Option<&str>, ending: Ending) -> Result<bool> {
        let reader = &reader(name, worker);
        let locked = &mut self.mailbox(name).lock(TIMEOUT)?;
        let CurrentWork::Assigned(work) = locked.repair_in_process(Some(reader))?.work_of(reader) else {
            return Ok(false);
        };
        finish::finish(locked, &work, ending, self.swarm.clock.now()).map(|_| true)
    }

    pub fn rename(&self, name: &str, from: &Path, to: &Path) -> Result<()> {
        moves::rename(self.mailbox(name), from, to, Overwrite::Yes, TIMEOUT)
            .inspect(|()| pools::try_return_to_pool(&self.swarm, self.mailbox(name)))
    }

    /// Moves the one task or batch in `from`.
    pub fn move_only(&self, name: &str, from: Folder, to: Folder) -> Result<()> {
        let path = self.only(name, from);
        self.rename(name, &path, &to.join(path.file_name().unwrap()))
    }

    pub fn only(&self, name: &str, folder: Folder) -> PathBuf {
        let files = self
            .machine
            .files(worktree(name))
            .into_iter()
            .map(|(path, _)| path)
            .filter(|path| path.extension().is_none_or(|end| end != "error"));
        let mut tops: Vec<PathBuf> =
            files.filter_map(|path| Some(folder.join(path.strip_prefix(folder.path()).ok()?.iter().next()?))).collect();
        tops.retain(|path| !path.to_string_lossy().contains("/.headers."));
        tops.dedup();
        assert_eq!(tops.len(), 1, "{tops:?}");
        tops.remove(0)
    }

    /// Writes a file as another tool would, unsynced, making its directory if need be.
    pub fn put(&self, name: &str, path: impl AsRef<Path>, text: &str) {
        let disk = self.machine.disk(worktree(name));
        let path = path.as_ref();
        // The directory may already exist.
        let _ = disk.make_dir(path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("sent")));
        disk.write(path, text.as_bytes()).unwrap();
    }

    pub fn text(&self, name: &str, path: &Path) -> String {
        let (_, bytes) = self.machine.files(worktree(name)).into_iter().find(|(found, _)| found == path).unwrap();
        String::from_utf8(bytes.to_vec()).unwrap()
    }
}

pub fn worktrees() -> Vec<&'static Path> {
    let mut worktrees: Vec<&Path> =
        ROLES.iter().chain(&MEMBERS).chain(&OTHERS).map(|(name, _)| worktree(name)).collect();
    worktrees.dedup();
    worktrees
}

fn is_whole(text: &str) -> bool {
    let is_whole_notice = text.split_once("has ended.\n").is_some_and(|(_, outcome)| outcome.ends_with('\n'));
    text.ends_with(LAST_LINE) || text.starts_with("junk") || is_whole_notice
}

/// Where each message is, as sorted lines such as `QA inbox/in_process/batch a by w1`.
///
/// A file that is torn, or lacks the stamp or the `.error` that its place calls for, says so in its line.
pub fn snapshot(machine: &Machine) -> Vec<String> {
    let mut lines = Vec::new();
    for worktree in worktrees() {
        let files: BTreeMap<PathBuf, _> = machine.files(worktree).into_iter().collect();
        let worktree = worktree.to_str().unwrap();
        for (path, bytes) in &files {
            let path = path.to_str().unwrap();
            let text = String::from_utf8_lossy(bytes);
            lines.extend(path.strip_prefix("inbox/.handoff-fs-paused-").map(|role| format!("{role} paused")));
            if path == "sequence"
                || path.starts_with("inbox/.handoff-fs-")
                || path.ends_with(".moving")
                || path.ends_with(".pledge")
                || path.ends_with(".error")
                || path.contains("tmp/.handoff-fs-")
                || path.starts_with(".handoff-fs-")
                || path.starts_with("outbox/.accepted-")
                || path.contains("/.headers.")
                || path.contains("/sed")
            {
                continue;
            }
            let (dir, _) = path.rsplit_once('/').unwrap();
            let dir = if dir.starts_with("archive/") { "archive" } else { dir };
            let place = dir.split_once("batch_").map_or(dir.to_owned(), |(folder, _)| format!("{folder}batch"));
            let error = format!("{}.error", path.splitn(3, '/').take(2).collect::<Vec<_>>().join("/"));
            let report = files.get(Path::new(&error));
            let is_explained = report.is_some_and(|text| text.ends_with(b"\n"));
            let is_cancelled = report.is_some_and(|text| text.starts_with(b"HANDOFF CANCELLED"));
            let lacks = |folder: &str, stamp: &str| dir.starts_with(folder) && header(&text, stamp).is_none();
            let flaw = match () {
                () if !is_whole(&text) => " TORN",
                () if dir.starts_with("failed") && !is_explained => " UNEXPLAINED",
                // Such a copy is stamped before it moves, and is put right by the next report.
                () if header(&text, "relay.heard").is_some() => "",
                () if lacks("inbox/in_process", "dequeued_at") || lacks("inbox/completed", "completed_at") => {
                    " UNSTAMPED"
                }
                () if dir.starts_with("failed") && is_cancelled => " cancelled",
                () if report.is_some_and(|text| text.starts_with(b"HANDOFF FOLLOWED UP")) => " followed up",
                () if dir == "inbox/new" && header(&text, "after").is_some() && lacks(dir, "unblocked.at") => {
                    " UNSTAMPED"
                }
                () if dir == "inbox/new" && header(&text, "deferred.results").is_some() => " with results",
                () => "",
            };
            let owner = header(&text, "recipient").unwrap_or(&worktree[1..]);
            let worker = if dir.starts_with("inbox/in_process") { header(&text, "worker") } else { None };
            let worker = worker.map(|worker| format!(" by {worker}"));
            // The name gives the order, so the header counts for nothing until the name agrees with it.
            let priority = header(&text, "moved.priority").and(header(&text, "priority"));
            let priority = priority.filter(|now| path.contains(&format!("/{now}_"))).map(|now| format!(", at {now}"));
            let flaw = priority.unwrap_or_default() + header(&text, "relay.left").map_or("", |_| ", left") + flaw;
            // A result commit counts only on ended work. In process, it is overwritten when the work ends.
            let has_result = header(&text, "result_commit").is_some() && !dir.starts_with("inbox/in_process");
            let flaw = flaw + if has_result { ", stamped" } else { "" };
            let flaw = flaw + header(&text, "usage.1").map_or("", |_| ", metered");
            lines.push(format!(
                "{owner} {place} {}{}{flaw}",
                header(&text, "notice.state")
                    .map_or(header(&text, "message").unwrap_or("junk").to_owned(), |state| format!("notice: {state}")),
                worker.unwrap_or_default()
            ));
        }
    }
    lines.sort();
    lines
}
