//! A small swarm on a `Machine`, and a view of its files that does not go through the code under test.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::handoff::RoleName;
use crate::project::{Checkout, Deliverer, Project, ReceiveMode, Role, Settings};
use crate::queue::claim::{self, Completion};
use crate::queue::recover::{Occasion, recover};
use crate::queue::{
    Author, Mailbox, Origin, Patience, Queue, Reader, Receipt, Result, Runner, Submission, Swarm, Work, moves, send,
};
use crate::store::memory::Machine;
use crate::store::{Folder, Overwrite};
use crate::sys::Clock;

/// Each role with its worktree. `lead` and `aide` share one, and `cleaner` takes batches.
pub const ROLES: [(&str, &str); 5] =
    [("coder", "/coder"), ("QA", "/QA"), ("cleaner", "/cleaner"), ("lead", "/lead"), ("aide", "/lead")];
pub const PATIENCE: Patience = Patience::LastTry;
pub const BATCH_LIMIT: usize = 3;
/// Every test handoff ends with this, so that a torn one shows.
const LAST_LINE: &str = "the end\n";

pub fn role(name: &str) -> RoleName {
    name.parse().unwrap()
}

pub fn worktree(name: &str) -> &'static Path {
    Path::new(ROLES.iter().find(|(role, _)| *role == name).unwrap().1)
}

pub fn reader(name: &str, worker: Option<&str>) -> Reader {
    Reader { role: role(name), worker: worker.map(|worker| worker.parse().unwrap()) }
}

pub fn draft(to: &str, priority: u8, message: &str) -> String {
    format!("type: note\nto: {to}\npriority: {priority}\nmessage: {message}\n\n{LAST_LINE}")
}

pub fn written(text: &str) -> Submission<'_> {
    Submission::new(OsStr::new("draft"), text.as_bytes(), Origin::Written, PATIENCE)
}

/// The name and text of a finished handoff from `coder`, with `extra` headers.
pub fn sealed(number: u32, to: &str, message: &str, extra: &str) -> (String, String) {
    let id = format!("20260615T140531Z_{number:06}_from_coder");
    let head = format!(
        "id: {id}\nfrom: coder\nto: {to}\npriority: 50\ntype: note\nmessage: {message}\ncreated_at: 2026-06-15T14:05:31Z"
    );
    (format!("50_{id}_to_{}.handoff", to.replace(',', "_")), format!("{head}\n{extra}\n{message}\n{LAST_LINE}"))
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
        Self::new(machine, Runner::Command, Deliverer::Own)
    }

    pub fn new(machine: Machine, runner: Runner, delivery: Deliverer) -> Self {
        let mode = |name: &str| if name == "cleaner" { ReceiveMode::Batch } else { ReceiveMode::Task };
        let roles = ROLES.map(|(name, path)| Role {
            name: role(name),
            worktree: path.into(),
            tmux_session: String::new(),
            mode: mode(name),
        });
        let checkout = Checkout { root: "/".into(), git_dir: "/.git".into() };
        let project = Project {
            checkout,
            roles: roles.to_vec(),
            settings: Settings { batch_limit: BATCH_LIMIT, delivery, ..Settings::default() },
        };
        let disks = machine.clone();
        let queue = Queue::new(project, runner, Clock::for_test(), Box::new(move |worktree| disks.disk(worktree)));
        Self { swarm: queue.swarm(), machine }
    }

    /// A daemon that has started on `machine`.
    pub fn started(machine: Machine) -> Self {
        let rig = Self::new(machine, Runner::Daemon, Deliverer::Own);
        rig.recover().unwrap();
        rig.swarm.mailboxes().for_each(|mailbox| mailbox.set_mounted(true));
        rig
    }

    /// Fails on any trouble but a missing worktree.
    pub fn recover(&self) -> Result<()> {
        let mailboxes: Vec<&Mailbox> = self.swarm.mailboxes().map(Arc::as_ref).collect();
        let mut errors = recover(&self.swarm, &mailboxes, Occasion::Start).into_iter().map(|(_, error)| error);
        errors.find(|error| !error.is_absence()).map_or(Ok(()), Err)
    }

    pub fn mailbox(&self, name: &str) -> &Mailbox {
        self.swarm.mailbox(worktree(name)).unwrap()
    }

    pub fn submit(&self, from: &str, submission: Submission) -> Result<Receipt> {
        let (caller, home) = (role(from), self.mailbox(from));
        let submission = Submission { author: Author { role: Some(&caller), dir: None }, ..submission };
        send::act_on(send::judge(&self.swarm, home, &submission), &self.swarm, home, &submission)
    }

    pub fn send(&self, from: &str, text: &str) -> Result<Receipt> {
        self.submit(from, written(text))
    }

    /// As `mv PATH outbox/` does.
    pub fn send_file(&self, from: &str, path: &Path) -> Result<Receipt> {
        let (text, origin) = (self.text(from, path), Origin::of_file(path).unwrap());
        self.submit(from, Submission::new(path.file_name().unwrap(), text.as_bytes(), origin, PATIENCE))
    }

    pub fn claim(&self, name: &str, worker: Option<&str>) -> Result<Work> {
        claim::claim(self.mailbox(name), &reader(name, worker), PATIENCE)
    }

    pub fn complete(&self, name: &str, worker: Option<&str>) -> Result<Completion> {
        claim::complete(self.mailbox(name), &reader(name, worker), None, self.swarm.clock.now(), PATIENCE)
    }

    pub fn rename(&self, name: &str, from: &Path, to: &Path) -> Result<()> {
        moves::rename(self.mailbox(name), from, to, Overwrite::Yes, PATIENCE)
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
        let (disk, path) = (self.machine.disk(worktree(name)), path.as_ref());
        let _exists =
            disk.make_dir(path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("sent")));
        disk.write(path, text.as_bytes()).unwrap();
    }

    pub fn text(&self, name: &str, path: &Path) -> String {
        let (_, bytes) = self.machine.files(worktree(name)).into_iter().find(|(found, _)| found == path).unwrap();
        String::from_utf8(bytes.to_vec()).unwrap()
    }
}

/// Where each message is, as sorted lines such as `QA inbox/in_process/batch a by w1`.
///
/// A file that is torn, or lacks the stamp or the `.error` that its place calls for, says so in its line.
pub fn snapshot(machine: &Machine) -> Vec<String> {
    let mut worktrees: Vec<&str> = ROLES.iter().map(|(_, worktree)| *worktree).collect();
    worktrees.dedup();
    let mut lines = Vec::new();
    for worktree in worktrees {
        let files: BTreeMap<PathBuf, _> = machine.files(Path::new(worktree)).into_iter().collect();
        for (path, bytes) in &files {
            let (path, text) = (path.to_str().unwrap(), String::from_utf8_lossy(bytes));
            if path == "sequence"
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
            let place = dir.split_once("batch_").map_or(dir.to_owned(), |(folder, _)| format!("{folder}batch"));
            let error = format!("{}.error", path.splitn(3, '/').take(2).collect::<Vec<_>>().join("/"));
            let is_explained = files.get(Path::new(&error)).is_some_and(|text| text.ends_with(b"\n"));
            let lacks = |folder: &str, stamp: &str| dir.starts_with(folder) && header(&text, stamp).is_none();
            let flaw = match () {
                () if !text.ends_with(LAST_LINE) && !text.starts_with("junk") => " TORN",
                () if dir.starts_with("failed") && !is_explained => " UNEXPLAINED",
                () if lacks("inbox/in_process", "dequeued_at") || lacks("inbox/completed", "completed_at") => {
                    " UNSTAMPED"
                }
                () => "",
            };
            let owner = header(&text, "recipient").unwrap_or(&worktree[1..]);
            let worker = header(&text, "worker")
                .filter(|_| dir.starts_with("inbox/in_process"))
                .map(|worker| format!(" by {worker}"));
            lines.push(format!(
                "{owner} {place} {}{}{flaw}",
                header(&text, "message").unwrap_or("junk"),
                worker.unwrap_or_default()
            ));
        }
    }
    lines.sort();
    lines
}
