//! `send`, `next` and `done`: through the mount if there is one, and on the plain directory otherwise.
//!
//! With a daemon running they write nothing outside the caller's worktree, which may be all that its sandbox allows.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Read, Seek, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::io::Errno;

use super::screen;
use crate::daemon::instance::{self, Instance};
use crate::daemon::{guardian, handoffd};
use crate::handoff::text::printable;
use crate::handoff::{Failure, MAX_STORED_BYTES, RoleName, WorkerName};
use crate::project::child::is_readable_within;
use crate::project::{Checkout, Project};
use crate::queue::{Mailbox, Queue, Receipt, SendError, Submission, Swarm, Sweep};
use crate::store::{Directories, Folder, if_present, is_covered, layout};
use crate::view::CONTROL_FILE;
use crate::view::command::{Action, Outcome, Reply, Request};

const ROLE_VARIABLE: &str = "SWARMFORGE_ROLE";

/// How this call reaches the mail.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Mount,
    /// A daemon, ours or SwarmForge's, delivers what is left in the outbox.
    BesideDaemon,
    Alone,
}

pub struct Agent {
    swarm: Arc<Swarm>,
    directories: Arc<Directories>,
    mailbox: Arc<Mailbox>,
    caller: Option<RoleName>,
    way: Way,
}

impl Agent {
    pub fn new(checkout: Checkout, dir: &Path) -> Result<Self> {
        let error = match Project::load(checkout.clone()) {
            Ok(project) => return Self::of(project, dir),
            Err(error) => error,
        };
        // A mount has its last good settings, so a slip in editing them need not stop the swarm.
        let agent = Self::of(Project::without_settings(checkout)?, dir)?;
        if agent.way != Way::Mount {
            return Err(error.into());
        }
        screen::print_error(&format!("handoff-fs: warning: {error}\n"))?;
        Ok(agent)
    }

    fn of(project: Project, dir: &Path) -> Result<Self> {
        let named = std::env::var(ROLE_VARIABLE).ok().filter(|name| !name.is_empty());
        let caller = named
            .map(|name| name.parse::<RoleName>().map_err(|problem| anyhow!(problem)))
            .transpose()
            .context(ROLE_VARIABLE)?;
        let worktree = match &caller {
            Some(role) => project.role(role).context(ROLE_VARIABLE)?.worktree.clone(),
            None => project
                .worktree_containing(dir)
                .with_context(|| format!("this worktree belongs to no role; set {ROLE_VARIABLE}"))?
                .to_owned(),
        };
        let directories = Arc::new(Directories::default());
        let swarm = Queue::on_disk(project, directories.clone()).swarm();
        let mailbox = swarm.mailbox(&worktree).context("the role has no mailbox")?.clone();
        let way = choose_way(&swarm, &mailbox)?;
        Ok(Self { swarm, directories, mailbox, caller, way })
    }

    pub fn send(&self, file: Option<&Path>) -> Result<ExitCode> {
        let file = file.filter(|&file| file != Path::new("-"));
        let mut text = Vec::new();
        let input: io::Result<Box<dyn Read>> =
            file.map_or(Ok(Box::new(io::stdin())), |file| Ok(Box::new(File::open(file)?)));
        input
            .and_then(|input| input.take(MAX_STORED_BYTES as u64 + 1).read_to_end(&mut text))
            .with_context(|| self.explain_unreadable(file))?;

        // A pipe, such as /dev/stdin, is only read.
        let file =
            file.filter(|file| file.is_file() && !file.starts_with("/dev/fd") && file != &Path::new("/dev/stdin"));
        let name: OsString = file.and_then(Path::file_name).map_or("draft".into(), Into::into);
        let in_mailbox: Option<PathBuf> =
            file.and_then(|file| Some(file.canonicalize().ok()?.strip_prefix(self.mailbox.path()).ok()?.to_owned()));
        let source = in_mailbox.clone().filter(|path| layout::may_be_used_up(path)).map(OsString::from);
        let is_ours_to_remove = source.is_none() && !in_mailbox.as_deref().is_some_and(layout::is_mail);

        let mut reply = self.ask(Action::Send { name, source, text })?;
        if let Some(file) = file.filter(|_| is_ours_to_remove && reply.outcome == Outcome::Success)
            && let Err(error) = if_present(fs::remove_file(file))
        {
            reply.stderr += &format!("handoff-fs: it was sent, but {} cannot be removed: {error}\n", file.display());
        }
        finish(&reply)
    }

    pub fn next(&self, worker: Option<WorkerName>, wait: bool, json: bool) -> Result<ExitCode> {
        let next = || self.ask(Action::Next { worker: worker.clone(), json });
        let mut reply = next()?;
        let mut watch = None;
        while wait && reply.outcome == Outcome::NoWork {
            // Held until the claim is made: while it is open, the task is kept from other waiters.
            let _turn = match self.way {
                Way::Mount => Some(self.open_wait_file(worker.as_ref())?),
                _ => self.await_change(&mut watch).map(|()| None)?,
            };
            reply = next()?;
        }
        finish(&reply)
    }

    pub fn done(&self, worker: Option<WorkerName>, only: Option<String>, then_next: bool) -> Result<ExitCode> {
        finish(&self.ask(Action::Done { worker, only, then_next })?)
    }

    /// An agent that hears only "cannot read" of a draft that has been sent would send it again.
    fn explain_unreadable(&self, file: Option<&Path>) -> String {
        let Some(file) = file else { return "cannot read standard input".to_owned() };
        let in_mailbox = || {
            let dir = std::path::absolute(file).ok()?.parent()?.canonicalize().ok()?;
            Some(dir.strip_prefix(self.mailbox.path()).ok()?.join(file.file_name()?))
        };
        let hint = match in_mailbox() {
            Some(path) if layout::is_send(&path) => " (writing to outbox/ is a send: look in sent/ and failed/)",
            _ => "",
        };
        format!("cannot read {}{hint}", file.display())
    }

    fn ask(&self, action: Action) -> Result<Reply> {
        let request = Request { caller: self.caller.clone(), action };
        if self.way == Way::Mount {
            return self.ask_mount(&request).with_context(|| {
                format!("the mount at {} gave no answer; run `handoff-fs status`", self.mailbox.path().display())
            });
        }
        if self.way == Way::Alone {
            self.finish_interrupted_sends()?;
        }
        Ok(request.execute(&self.swarm, &self.mailbox, |submission| match self.way {
            Way::BesideDaemon => {
                self.await_delivery(self.swarm.send(&self.mailbox, Submission { hand_over: true, ..submission })?)
            }
            _ => self.swarm.send(&self.mailbox, submission),
        }))
    }

    fn ask_mount(&self, request: &Request) -> io::Result<Reply> {
        let mut control = File::options().read(true).write(true).open(self.mailbox.path().join(CONTROL_FILE))?;
        control.write_all(&request.encode()?)?;
        control.rewind()?;
        Ok(serde_json::from_reader(io::BufReader::with_capacity(128 << 10, control))?)
    }

    /// With no daemon, whoever comes next finishes the send of a command that was killed.
    fn finish_interrupted_sends(&self) -> Result<()> {
        for mailbox in self.swarm.mailboxes() {
            if let Err(error) = self.swarm.sweep_outbox(mailbox, Sweep::Committed) {
                screen::print_error(&format!(
                    "handoff-fs: warning: cannot send from {}: {error}\n",
                    mailbox.path().display()
                ))?;
            }
        }
        Ok(())
    }

    /// Learns what the daemon makes of a committed send, which takes it about a millisecond.
    fn await_delivery(&self, committed: Receipt) -> Result<Receipt, SendError> {
        const PATIENCE: Duration = Duration::from_secs(10);
        let (name, start) = (layout::file_name(&committed.path), Instant::now());
        let checkout = &self.swarm.project.checkout;
        // inotify would cost more than the wait: closing a watch takes the kernel 10 ms.
        while self.mailbox.inspect().and_then(|_locked| self.mailbox.has(&committed.path)).unwrap_or(true) {
            if !self.swarm.project.settings.delivers_itself()
                || handoffd::running(checkout).is_some()
                || start.elapsed() > PATIENCE
            {
                return Ok(committed);
            }
            if instance::running(checkout).is_ok_and(|daemon| daemon.is_none())
                && self.swarm.mailboxes().all(|mailbox| !is_mounted(mailbox))
            {
                // It stays committed whatever happens here, and the next command tries again.
                let _ = self.swarm.sweep_outbox(&self.mailbox, Sweep::Committed);
            }
            sleep((start.elapsed() / 4).clamp(Duration::from_micros(200), Duration::from_millis(20)));
        }
        let (failed, sent) = (Folder::Failed.join(name), Folder::Sent.join(name));
        // An earlier try may have left its failure behind.
        let is_outdated =
            self.mailbox.has(&sent)? && self.swarm.unsent(&self.mailbox)?.iter().all(|entry| entry.path != failed);
        match self.mailbox.report_on(&failed)?.filter(|report| report.failure.is_of_a_send() && !is_outdated) {
            Some(report) if report.failure == Failure::PartlyDelivered => {
                Ok(Receipt { path: failed, lacking: Some(report) })
            }
            Some(report) => {
                let errno = if report.failure == Failure::Invalid { Errno::BADMSG } else { Errno::HOSTUNREACH };
                Err(SendError::Refused { path: failed, report, errno })
            }
            None => Ok(Receipt { path: sent, lacking: None }),
        }
    }

    fn open_wait_file(&self, worker: Option<&WorkerName>) -> Result<File> {
        let residents = self.mailbox.residents();
        let reader = residents.reader(self.caller.as_ref(), worker).context("the role is unknown")?;
        let name = match (residents.is_shared(), &reader.worker) {
            (true, Some(worker)) => format!("wait@{}@{worker}", reader.role),
            (true, None) => format!("wait@{}", reader.role),
            (false, Some(worker)) => format!("wait@{worker}"),
            (false, None) => "wait".to_owned(),
        };
        File::open(self.mailbox.path().join(layout::INBOX).join(name))
            .context("the wait was ended, and nothing was claimed")
    }

    /// Blocks until the inbox changes. The first call only starts watching, so that the caller looks once more.
    fn await_change(&self, watch: &mut Option<OwnedFd>) -> Result<()> {
        if let Some(inotify) = watch {
            is_readable_within(&*inotify, None)?;
            let mut buffer = [MaybeUninit::uninit(); 4096];
            let mut events = inotify::Reader::new(&*inotify, &mut buffer);
            while events.next().is_ok() {}
        }
        let inotify = match watch {
            Some(inotify) => inotify,
            None => watch.insert(
                inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
                    .context("cannot watch the inbox; raise fs.inotify.max_user_instances")?,
            ),
        };
        self.mailbox.lock()?.forget();
        for folder in [Folder::New, Folder::InProcess] {
            let events = WatchFlags::MOVED_TO | WatchFlags::CLOSE_WRITE | WatchFlags::DELETE_SELF;
            self.directories.of(&self.mailbox.worktree).watch(&*inotify, folder.path(), events)?;
        }
        Ok(())
    }
}

fn is_mounted(mailbox: &Mailbox) -> bool {
    mailbox.reach().is_err_and(|error| is_covered(&error))
}

fn choose_way(swarm: &Swarm, home: &Mailbox) -> Result<Way> {
    let checkout = &swarm.project.checkout;
    let has_daemon = || instance::running(checkout).map(|daemon| daemon.is_some());
    if is_mounted(home) && !crate::fuse::is_dead(&home.path()) {
        return Ok(Way::Mount);
    }
    // Reached before asking, so that a daemon that starts now cannot hide a recipient from us.
    let covered = swarm.mailboxes().filter(|mailbox| is_mounted(mailbox)).count();
    if covered > 0
        && !has_daemon()?
        && let Some(_instance) = Instance::acquire(checkout)?
    {
        guardian::clear_mounts(checkout).context("a dead daemon's mounts are in the way; run `handoff-fs unmount`")?;
    }
    Ok(match has_daemon()? || handoffd::running(checkout).is_some() {
        true if is_mounted(home) => Way::Mount,
        true => Way::BesideDaemon,
        false => Way::Alone,
    })
}

fn finish(reply: &Reply) -> Result<ExitCode> {
    screen::print_error(&reply.stderr)?;
    if io::stdout().is_terminal() {
        let harmless = |line: &str| line.split('\t').map(printable).collect::<Vec<_>>().join("\t") + "\n";
        screen::print_raw(reply.stdout.lines().map(harmless).collect::<String>().as_bytes())?;
    } else {
        screen::print_raw(reply.stdout.as_bytes())?;
    }
    Ok(ExitCode::from(match reply.outcome {
        Outcome::Success | Outcome::NoWork => 0,
        Outcome::Failure => 1,
        Outcome::Invalid => 2,
    }))
}
