//! The daemon's main thread. It sleeps until a file changes, a command calls or a signal comes.

use std::collections::HashSet;
use std::io::{self, Read};
use std::os::unix::net::{UnixListener, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::process::Child;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::control::{self, Report, Request};
use super::instance::Instance;
use super::mounting::{Mounts, Selection};
use super::outboxes::Outboxes;
use super::watch::{Changes, Watcher};
use super::{guardian, handoffd, logging};
use crate::project::child::poll_within;
use crate::project::{Checkout, Delivery, Project};
use crate::queue::{Mailbox, Occasion, Queue, Sweep};
use crate::store::{Directories, Folder, if_present};
use crate::wake::{self, Troubles};

/// For a program to finish rewriting `roles.tsv`, or making a worktree.
const SETUP_SETTLE: Duration = Duration::from_millis(50);
/// Beneath a mount nearly every event is our own doing, so they are gathered and looked at together.
const GATHER: Duration = Duration::from_millis(10);
const INOTIFY_CURE: &str =
    "cannot watch the project; raise fs.inotify.max_user_instances and max_user_watches with sysctl";

pub struct Daemon {
    checkout: Checkout,
    queue: Arc<Queue>,
    directories: Arc<Directories>,
    mounts: Mounts,
    watcher: Watcher,
    outboxes: Outboxes,
    wake_troubles: Arc<Troubles>,
    /// The worktrees whose stores this daemon has recovered.
    recovered: HashSet<PathBuf>,
    warnings: Vec<String>,
    listener: UnixListener,
    stop_signal: UnixStream,
    mount_ended: UnixStream,
    guardian: Child,
    _instance: Instance,
}

impl Daemon {
    /// Recovers and mounts. When this returns, the mounts are being served.
    pub(super) fn start(project: Project, instance: Instance, selection: &Selection) -> Result<Self> {
        let checkout = project.checkout.clone();
        std::env::set_current_dir("/")?;
        tune_process();
        logging::start(checkout.log_file());
        let (stop_signal, signalled) = UnixStream::pair()?;
        signal_hook::low_level::pipe::register(libc::SIGTERM, signalled.try_clone()?)?;
        signal_hook::low_level::pipe::register(libc::SIGINT, signalled)?;
        // Past `ulimit -f`, a write should fail rather than kill us.
        signal_hook::flag::register(libc::SIGXFSZ, Arc::default())?;
        let listener = control::listen(&checkout).context("cannot open the daemon's socket")?;
        let watcher = Watcher::new().context(INOTIFY_CURE)?;
        guardian::clear_mounts(&checkout)?;
        let guardian = guardian::spawn(&checkout, &instance).context("cannot start the guardian process")?;
        instance.announce()?;
        if project.settings.delivers_itself() {
            handoffd::take_over(&checkout).context("cannot take over .swarmforge/daemon/handoffd.pid")?;
        }

        let directories = Arc::new(Directories::default());
        let queue = Arc::new(Queue::on_disk(project, directories.clone()));
        let wake_troubles = Arc::new(Troubles::default());
        let (mount_ended, on_end) = UnixStream::pair()?;
        let mut daemon = Self {
            mounts: Mounts::new(queue.clone(), directories.clone(), wake_troubles.clone(), on_end),
            checkout,
            queue,
            directories,
            watcher,
            outboxes: Outboxes::default(),
            wake_troubles,
            recovered: HashSet::new(),
            warnings: Vec::new(),
            listener,
            stop_signal,
            mount_ended,
            guardian,
            _instance: instance,
        };
        log::info!("handoff-fs {} started, pid {}", env!("CARGO_PKG_VERSION"), std::process::id());
        match daemon.mount(selection).and_then(|()| daemon.start_waking()) {
            Ok(()) => Ok(daemon),
            Err(error) => daemon.stop(Err(error)),
        }
    }

    fn start_waking(&self) -> Result<()> {
        let (queue, troubles) = (self.queue.clone(), self.wake_troubles.clone());
        thread::Builder::new().name("wake".to_owned()).spawn(move || {
            let _logged = catch_unwind(AssertUnwindSafe(|| wake::run(&queue, &troubles)));
            // A daemon that wakes nobody would stall the swarm unseen. A dead one is noticed and restarted.
            std::process::abort();
        })?;
        Ok(())
    }

    /// Serves until told to stop.
    pub fn serve(mut self) -> Result<()> {
        let result = self.event_loop();
        self.stop(result)
    }

    fn event_loop(&mut self) -> Result<()> {
        let mut setup_due: Option<Instant> = None;
        while !self.is_told_to_stop() {
            let (stop, ended) = (&self.stop_signal, &self.mount_ended);
            let mut sources = [
                PollFd::new(stop, PollFlags::IN),
                PollFd::new(ended, PollFlags::IN),
                PollFd::new(&self.listener, PollFlags::IN),
                PollFd::new(&self.watcher, PollFlags::IN),
            ];
            let deadline = setup_due.into_iter().chain(self.outboxes.next_due()).min();
            poll_within(&mut sources, deadline.map(|due| due.saturating_duration_since(Instant::now())))?;
            let [is_stopping, has_mount_ended, has_caller, has_events] =
                sources.map(|source| !source.revents().is_empty());
            if is_stopping {
                break;
            }
            let is_setup_changed =
                has_events && self.take_events()? || has_mount_ended && self.mount_ended.read(&mut [0; 64])? > 0;
            if is_setup_changed {
                setup_due.get_or_insert_with(|| Instant::now() + SETUP_SETTLE);
            }
            if has_caller {
                self.answer_caller();
            }
            if setup_due.take_if(|due| *due <= Instant::now()).is_some() {
                self.follow_setup();
            }
            self.outboxes.serve_due(&self.queue.swarm());
        }
        Ok(())
    }

    /// Under `delivery = "handoffd"` the `stop` file is meant for that daemon.
    fn is_told_to_stop(&self) -> bool {
        self.queue.swarm().project.settings.delivers_itself() && self.checkout.stop_file().exists()
    }

    /// Returns whether the project's setup may have changed.
    fn take_events(&mut self) -> io::Result<bool> {
        let swarm = self.queue.swarm();
        let mut changes = Changes::default();
        self.watcher.read(&mut changes)?;
        if !changes.mail.is_empty() && swarm.mailboxes().all(|mailbox| mailbox.is_mounted()) {
            thread::sleep(GATHER);
            self.watcher.read(&mut changes)?;
        }
        if changes.overflow {
            self.recovered.clear();
        }
        for (worktree, paths) in &changes.mail {
            let Some(mailbox) = swarm.mailbox(worktree) else { continue };
            let noticed = mailbox.inspect().and_then(|mut locked| {
                paths.iter().try_for_each(|path| locked.notice(path).inspect_err(|_| locked.forget()))
            });
            if let Err(error) = if_present(noticed) {
                log::warn!("cannot follow the changes in {}: {error}", mailbox.path().display());
            }
            if paths.iter().any(|path| path.starts_with(Folder::Outbox.path())) {
                self.outboxes.serve_unless_failing(&swarm, worktree);
            }
        }
        Ok(changes.setup || changes.overflow)
    }

    fn answer_caller(&mut self) {
        let answered = self.listener.accept().and_then(|(stream, _)| {
            control::answer(&stream, |request| {
                self.obey(request).map(|()| self.report()).map_err(|error| format!("{error:#}"))
            })
        });
        if let Err(error) = answered {
            log::debug!("a caller went away: {error}");
        }
    }

    fn obey(&mut self, request: Request) -> Result<()> {
        match request {
            Request::Report => Ok(()),
            Request::Mount(selection) => {
                self.reload(Project::load(self.checkout.clone())?)?;
                if self.queue.swarm().project.settings.delivers_itself() {
                    handoffd::take_over(&self.checkout)?;
                }
                self.mount(&selection)
            }
            Request::Unmount(roles) => {
                self.mounts.leave_out(&roles, &self.queue.swarm().project)?;
                self.mounts.drop_ended()
            }
            Request::Repair => Ok(self.queue.swarm().repair()?),
        }
    }

    pub(super) fn report(&self) -> Report {
        Report {
            mounts: self.mounts.descriptors(),
            warnings: self.warnings.iter().chain(self.outboxes.errors()).cloned().collect(),
            wake_troubles: self.wake_troubles.all(),
            leaves_delivery: !self.queue.swarm().project.settings.delivers_itself(),
        }
    }

    fn mount(&mut self, selection: &Selection) -> Result<()> {
        self.mounts.drop_ended()?;
        self.mounts.want(selection, &self.queue.swarm().project)?;
        let mut refusals = self.reconcile(|_| true)?.into_iter();
        match refusals.next() {
            Some(refusal) if *selection != Selection::AllIfPossible => Err(refusal),
            refusal => {
                self.warn(refusal.map(|refusal| format!("{refusal:#}")));
                Ok(())
            }
        }
    }

    fn follow_setup(&mut self) {
        let reloaded = self.follow_project().context("the last good roles and settings stay in force");
        // A worktree that is being removed must not get its mailbox back. One that is being added has its `.git`.
        let known = self.recovered.clone();
        let is_new = |mailbox: &Mailbox| !known.contains(&mailbox.worktree) && mailbox.worktree.join(".git").exists();
        let refusals =
            self.mounts.drop_ended().and_then(|()| self.reconcile(is_new)).unwrap_or_else(|error| vec![error]);
        self.warn(reloaded.err().into_iter().chain(refusals).map(|error| format!("{error:#}")));
    }

    fn follow_project(&mut self) -> Result<()> {
        let mut project = Project::load(self.checkout.clone())?;
        // Cleaning `.swarmforge/board/` away must not start us delivering past its approvals. Only `mount` does.
        if !self.queue.swarm().project.settings.delivers_itself() {
            project.settings.delivery = Delivery::Handoffd;
        }
        self.reload(project)
    }

    fn reload(&mut self, project: Project) -> Result<()> {
        let before = self.queue.swarm();
        match (before.project.settings.delivery, project.settings.delivery) {
            (Delivery::Own, Delivery::Handoffd) => handoffd::remove_pid(&self.checkout)?,
            // What was left for the other daemon is now ours to send.
            (Delivery::Handoffd, Delivery::Own) => self.recovered.clear(),
            _ => {}
        }
        if project != before.project {
            log::info!("the roles or settings have changed");
        }
        self.queue.reconfigure(project);
        Ok(())
    }

    /// Brings stores, watches and mounts in line with the project. Returns the mounts that were refused.
    fn reconcile(&mut self, may_create: impl Fn(&Mailbox) -> bool) -> Result<Vec<anyhow::Error>> {
        let swarm = self.queue.swarm();
        self.recovered.retain(|worktree| swarm.mailbox(worktree).is_some() && worktree.exists());
        self.directories.retain(|worktree| swarm.mailbox(worktree).is_some());
        let mut problems = Vec::new();
        for mailbox in swarm.mailboxes() {
            match may_create(mailbox).then(|| mailbox.lock().map(drop)) {
                Some(Err(error)) if mailbox.worktree.exists() => {
                    problems.push(format!("cannot use {}: {error}", mailbox.path().display()))
                }
                _ => {}
            }
        }
        // Watch first, then look, so that nothing comes in between.
        let freshly_watched = self.watcher.cover(&swarm, &self.directories).context(INOTIFY_CURE)?;
        let is_unknown = |mailbox: &&Mailbox| {
            !self.recovered.contains(&mailbox.worktree) && may_create(mailbox) && mailbox.reach().is_ok()
        };
        let (in_use, untouched): (Vec<&Mailbox>, Vec<&Mailbox>) =
            swarm.mailboxes().map(Arc::as_ref).filter(is_unknown).partition(|mailbox| mailbox.is_mounted());
        for (mailboxes, occasion) in [(&in_use, Occasion::Repair), (&untouched, Occasion::Start)] {
            let failures = swarm.recover(mailboxes, occasion);
            problems.extend(
                failures.iter().map(|(mailbox, error)| format!("cannot recover {}: {error}", mailbox.path().display())),
            );
        }
        for mailbox in freshly_watched
            .iter()
            .filter(|&worktree| self.recovered.contains(worktree))
            .filter_map(|worktree| swarm.mailbox(worktree))
        {
            if_present(mailbox.inspect().map(|mut locked| locked.forget()))?;
        }
        self.recovered.extend(in_use.iter().chain(&untouched).map(|mailbox| mailbox.worktree.clone()));
        for worktree in &freshly_watched {
            self.outboxes.serve(&swarm, worktree);
        }
        let earlier = std::mem::take(&mut self.warnings);
        problems.iter().filter(|problem| !earlier.contains(problem)).for_each(|problem| log::warn!("{problem}"));
        self.warnings = problems;
        Ok(self.mounts.add_wanted())
    }

    fn warn(&mut self, warnings: impl IntoIterator<Item = String>) {
        self.warnings.extend(warnings.into_iter().inspect(|warning| log::warn!("{warning}")));
    }

    /// Unmounts and clears up, whatever `result` is.
    fn stop<T>(mut self, result: Result<T>) -> Result<T> {
        let unmounted = self.mounts.unmount_all();
        let swarm = self.queue.swarm();
        for mailbox in swarm.mailboxes().filter(|mailbox| self.recovered.contains(&mailbox.worktree)) {
            if let Err(error) = swarm.sweep_outbox(mailbox, Sweep::Everything) {
                log::warn!("cannot empty the outbox of {}: {error}", mailbox.worktree.display());
            }
        }
        let result = result.and_then(|value| unmounted.map(|()| value));
        match &result {
            Ok(_) => log::info!("stopped"),
            Err(error) => log::error!("stopped: {error:#}"),
        }
        // This closes its input first, which is its cue.
        self.guardian.wait()?;
        if swarm.project.settings.delivers_itself() {
            if_present(std::fs::remove_file(self.checkout.stop_file()))?;
            handoffd::remove_pid(&self.checkout)?;
        }
        result
    }
}

fn tune_process() {
    let files = getrlimit(Resource::Nofile);
    let _the_default_serves_most =
        setrlimit(Resource::Nofile, Rlimit { current: files.maximum.map(|most| most.min(1 << 16)), ..files });
    // fuser takes a 16 MB buffer for each mount. Left to adapt, glibc would zero them by hand and make them resident.
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes two integers, and no other thread is running yet.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}
