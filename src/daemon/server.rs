//! The daemon's main thread. It sleeps until a file changes, a command calls or a signal comes.

use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Child;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::thread;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use rustix::process::getpid;

use super::mounting::Mounts;
use super::shared::{MainThreadCall, Shared};
use super::stores::{CreateStores, RESCAN_DELAY, Stores};
use super::{guardian, logging, plans, socket, upkeep};
use crate::agents::wake;
use crate::project::{Checkout, Deliverer, Project};
use crate::queue::send::unsent;
use crate::queue::{ProcessKind, Queue, Swarm, kept_refs, recovery};
use crate::service::client::daemon;
use crate::service::client::instance::{self, socket_name};
use crate::service::{DaemonCall, DaemonStatus, Instance, MountSelection};
use crate::store::{Directories, if_present};
use crate::swarmforge::{Policy, handoffd};
use crate::sys::socket::listen;
use crate::sys::wait::{Alarm, poll_within};
use crate::sys::{Clock, process};

pub struct Daemon {
    checkout: Checkout,
    shared: Arc<Shared>,
    mounts: Mounts,
    stores: Stores,
    /// The errors of the last mount or rescan.
    warnings: Vec<String>,
    calls: Receiver<MainThreadCall>,
    stop_signal: UnixStream,
    guardian: Child,
    /// The socket's directory and the daemon lock, which are released in this order when the daemon ends.
    _held: (Option<tempfile::TempDir>, Instance),
}

impl Daemon {
    /// Starts the daemon: recovers the stores and mounts `selection`. The mounts are being served when this returns.
    pub(super) fn start(project: Project, instance: Instance, selection: &MountSelection) -> Result<Self> {
        let checkout = project.checkout.clone();
        std::env::set_current_dir("/")?;
        process::tune_for_daemon();
        logging::start(checkout.log_file());
        let (stop_signal, signal_writer) = UnixStream::pair()?;
        signal_hook::low_level::pipe::register(libc::SIGTERM, signal_writer.try_clone()?)?;
        signal_hook::low_level::pipe::register(libc::SIGINT, signal_writer)?;
        // Catch SIGXFSZ, so that a write past `ulimit -f` fails instead of killing the daemon.
        signal_hook::flag::register(libc::SIGXFSZ, Arc::default())?;
        let listener = socket_name(&checkout, getpid()).and_then(|name| listen(&name));
        let (listener, socket_dir) = listener.context("cannot open the daemon's socket")?;
        let stores = Stores::new()?;
        instance::clear_mounts(&checkout)?;
        let guardian = guardian::spawn(&checkout, &instance).context("cannot start the guardian process")?;
        instance.publish_pid()?;
        if Policy::of(&project.settings).we_deliver() {
            handoffd::take_over(&checkout).context("cannot take over .swarmforge/daemon/handoffd.pid")?;
        }

        let directories = Arc::new(Directories::default());
        let (to_main_thread, calls) = channel();
        let shared = Arc::new(Shared {
            queue: Arc::new(Queue::on_disk(project, ProcessKind::Daemon, Clock::system(), directories.clone())),
            directories,
            wake_errors: Arc::default(),
            warnings: Mutex::default(),
            alert_error: Mutex::default(),
            to_main_thread,
            alarm: Arc::new(Alarm::new()?),
            is_stopping: false.into(),
        });
        let alarm = shared.alarm.clone();
        shared.queue.on_recovery_request(move || alarm.raise());
        let mounts = Mounts::new(shared.clone());
        let warnings = Vec::new();
        let mut daemon = Self {
            checkout,
            shared,
            mounts,
            stores,
            warnings,
            calls,
            stop_signal,
            guardian,
            _held: (socket_dir, instance),
        };
        log::info!("handoff-fs {} started, pid {}", env!("CARGO_PKG_VERSION"), std::process::id());
        match daemon.mount(selection).and_then(|()| daemon.start_threads(listener)) {
            Ok(()) => Ok(daemon),
            Err(error) => daemon.stop(Err(error)),
        }
    }

    fn start_threads(&self, listener: UnixListener) -> Result<()> {
        self.spawn_critical_thread("socket", move |shared| socket::run(shared, &listener))?;
        self.spawn_critical_thread("wake", |shared| wake::run(&shared.queue, &shared.wake_errors))?;
        self.spawn_critical_thread("plans", |shared| plans::run(shared))?;
        self.spawn_critical_thread("keeper", |shared| upkeep::run(shared))
    }

    /// Starts a thread, and aborts the daemon if it ends: `status` can detect a dead daemon, but not a dead thread.
    fn spawn_critical_thread(&self, name: &str, run: impl FnOnce(&Arc<Shared>) + Send + 'static) -> Result<()> {
        let shared = self.shared.clone();
        thread::Builder::new().name(name.to_owned()).spawn(move || {
            let _ = catch_unwind(AssertUnwindSafe(|| run(&shared)));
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
        let clock = self.shared.queue.clock().clone();
        while !(self.swarm().policy.we_deliver() && self.checkout.stop_file().exists()) {
            self.pass_warnings_to_alerts();
            let descriptors =
                [self.stop_signal.as_fd(), self.shared.alarm.reader.as_fd(), self.stores.watcher.watches.as_fd()];
            let mut sources = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let timeout = self.stores.next_due().map(|due| due.saturating_duration_since(clock.instant()));
            poll_within(&mut sources, timeout)?;
            let [is_stopping, is_alarmed, has_events] = sources.map(|source| !source.revents().is_empty());
            if is_stopping {
                break;
            }
            let is_setup_changed = has_events && self.stores.process_file_events(&self.swarm())?;
            // Rescan after a setup change, and after any wake-up too, since inotify misses a mount over a worktree.
            if is_setup_changed || is_alarmed {
                self.shared.alarm.reset();
                self.stores.rescan_after(&self.swarm(), RESCAN_DELAY);
            }
            while let Ok((call, result)) = self.calls.try_recv() {
                let _ = result.send(self.handle(call).map(|()| self.status()));
            }
            if self.stores.rescan_at.take_if(|due| *due <= clock.instant()).is_some() {
                self.rescan();
            }
            self.stores.retry_due_sweeps(&self.swarm());
        }
        Ok(())
    }

    fn swarm(&self) -> Arc<Swarm> {
        self.shared.queue.swarm()
    }

    fn all_warnings(&self, swarm: &Swarm) -> Vec<String> {
        [self.warnings.clone(), self.stores.errors(swarm)].concat()
    }

    fn pass_warnings_to_alerts(&self) {
        let swarm = self.swarm();
        if swarm.project.settings.alert_command.is_none() {
            return;
        }
        let warnings = self.all_warnings(&swarm);
        if std::mem::replace(&mut *self.shared.warnings.lock(), warnings.clone()) != warnings {
            self.shared.queue.changes().raise();
        }
    }

    fn handle(&mut self, call: DaemonCall) -> Result<()> {
        match call {
            DaemonCall::Status => Ok(()),
            DaemonCall::Mount(selection) => {
                self.reload(Project::load_and_prepare(self.checkout.clone())?)?;
                if self.swarm().policy.we_deliver() {
                    handoffd::take_over(&self.checkout)?;
                }
                self.mount(&selection)
            }
            DaemonCall::Unmount(roles) => {
                self.mounts.exclude(&roles)?;
                self.mounts.drop_unwanted_mounts()
            }
            DaemonCall::Repair => Ok(recovery::repair(&self.swarm())?),
        }
    }

    pub(super) fn status(&self) -> DaemonStatus {
        let swarm = self.swarm();
        let unsent = swarm.mailboxes().map(|mailbox| (mailbox.worktree.clone(), unsent::unsaved_failures(mailbox)));
        let mut warnings = self.all_warnings(&swarm);
        warnings.extend(self.shared.alert_error.lock().clone());
        DaemonStatus {
            mounts: self.mounts.descriptors(),
            unsent: unsent.filter(|(_, entries)| !entries.is_empty()).collect(),
            build_id: daemon::BUILD_ID.to_owned(),
            ..self.shared.status(&swarm, warnings)
        }
    }

    fn mount(&mut self, selection: &MountSelection) -> Result<()> {
        self.mounts.drop_unwanted_mounts()?;
        self.mounts.want(selection)?;
        let problems = self.stores.attach(&self.swarm(), &self.shared.directories, CreateStores::Any)?;
        match self.mounts.mount_wanted().into_iter().next() {
            Some(mount_error) if *selection != MountSelection::AllIfPossible => Err(mount_error),
            mount_error => {
                self.set_warnings(problems, mount_error);
                Ok(())
            }
        }
    }

    /// Loads the project again, and updates the stores and the mounts to match.
    fn rescan(&mut self) {
        let reloaded = self.reload_keeping_deliverer().context("the last good roles and settings stay in force");
        let attach =
            |()| self.stores.attach(&self.shared.queue.swarm(), &self.shared.directories, CreateStores::InNewWorktrees);
        let (problems, errors) = match self.mounts.drop_unwanted_mounts().and_then(attach) {
            Ok(problems) => (problems, self.mounts.mount_wanted()),
            Err(error) => (Vec::new(), vec![error]),
        };
        self.set_warnings(problems, reloaded.err().into_iter().chain(errors));
        // Wake every waiter: the tmux socket may have changed, or a hook may have reported a change in its agent.
        self.swarm().mailboxes().for_each(|mailbox| mailbox.announce_change());
    }

    fn reload_keeping_deliverer(&mut self) -> Result<()> {
        let mut project = Project::load_and_prepare(self.checkout.clone())?;
        // Keep delivery with `handoffd` until the next `mount`, or deleting the board's files would bypass approvals.
        let policy = self.swarm().policy;
        if !policy.we_deliver() {
            project.settings.delivery = Deliverer::Handoffd;
            project.settings.has_board |= policy.has_board;
        }
        self.reload(project)
    }

    fn reload(&mut self, project: Project) -> Result<()> {
        let before = self.swarm();
        match (before.project.settings.delivery, project.settings.delivery) {
            (Deliverer::Own, Deliverer::Handoffd) => handoffd::remove_pid(&self.checkout)?,
            // Delivery has passed to this daemon, so recover every store to send the mail that was left for `handoffd`.
            (Deliverer::Handoffd, Deliverer::Own) => self.stores.recover_all_again(),
            _ => {}
        }
        if project != before.project {
            log::info!("the roles or settings have changed");
            self.shared.queue.reconfigure(project);
        }
        Ok(())
    }

    /// Replaces the daemon's warnings, and logs only those that are new.
    fn set_warnings(&mut self, mut warnings: Vec<String>, errors: impl IntoIterator<Item = anyhow::Error>) {
        warnings.extend(errors.into_iter().map(|error| format!("{error:#}")));
        warnings.iter().filter(|warning| !self.warnings.contains(warning)).for_each(|warning| log::warn!("{warning}"));
        self.warnings = warnings;
    }

    /// Unmounts and cleans up, even if `result` is an error. Returns `result`, or else any error of the clean-up.
    fn stop<T>(mut self, result: Result<T>) -> Result<T> {
        *self.shared.is_stopping.write() = true;
        let unmounted = self.mounts.unmount_all();
        let swarm = self.swarm();
        self.stores.empty_outboxes(&swarm);
        // If git fails, the next `mount` or `run` makes the refs.
        let _ = kept_refs::keep_delivered(&swarm);
        let result = result.and_then(|value| unmounted.map(|()| value));
        match &result {
            Ok(_) => log::info!("stopped"),
            Err(error) => log::error!("stopped: {error:#}"),
        }
        // `wait` first closes the guardian's input, which makes it exit.
        self.guardian.wait()?;
        if swarm.policy.we_deliver() {
            if_present(std::fs::remove_file(self.checkout.stop_file()))?;
            handoffd::remove_pid(&self.checkout)?;
        }
        result
    }
}
