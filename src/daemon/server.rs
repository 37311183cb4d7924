//! The daemon's main thread. It sleeps until a file changes, a command calls or a signal comes.

use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Child;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::process::getpid;

use super::alarm::Alarm;
use super::mounting::Mounts;
use super::socket::{MainThreadCall, SocketServer};
use super::stores::{CreateStores, Stores};
use super::upkeep::alerts::Warnings;
use super::{guardian, logging, upkeep};
use crate::agents::{WakeErrors, wake};
use crate::project::{Checkout, Deliverer, Project};
use crate::queue::send::unsent;
use crate::queue::{ProcessKind, Queue, Swarm, recovery};
use crate::service::client::daemon;
use crate::service::client::instance::{self, socket_name};
use crate::service::{DaemonCall, DaemonStatus, Instance, MountSelection};
use crate::store::{Directories, if_present};
use crate::swarmforge::{Policy, handoffd};
use crate::sys::socket::Listener;
use crate::sys::wait::poll_within;
use crate::sys::{Clock, process};

/// The time that another program gets to finish rewriting `roles.tsv`, or making a worktree.
const RESCAN_DELAY: Duration = Duration::from_millis(50);
/// No event tells when a mailbox is unlocked, so the daemon polls at this interval.
const LOCK_RETRY: Duration = Duration::from_millis(500);

pub struct Daemon {
    checkout: Checkout,
    queue: Arc<Queue>,
    mounts: Mounts,
    stores: Stores,
    wake_errors: Arc<WakeErrors>,
    warnings: Vec<String>,
    alert_warnings: Arc<Warnings>,
    /// When to rescan the roles, the settings and the worktrees.
    rescan_at: Option<Instant>,
    socket: Arc<SocketServer>,
    calls: Receiver<MainThreadCall>,
    stop_signal: UnixStream,
    /// Raised when a mount ends, a mailbox asks for recovery, or the socket has a call.
    alarm: Alarm,
    guardian: Child,
    _instance: Instance,
}

impl Daemon {
    /// Recovers and mounts. When this returns, the mounts are being served.
    pub(super) fn start(
        project: Project,
        instance: Instance,
        selection: &MountSelection,
        clock: Clock,
    ) -> Result<Self> {
        let checkout = project.checkout.clone();
        std::env::set_current_dir("/")?;
        process::tune_for_daemon();
        logging::start(checkout.log_file());
        let (stop_signal, signal_writer) = UnixStream::pair()?;
        signal_hook::low_level::pipe::register(libc::SIGTERM, signal_writer.try_clone()?)?;
        signal_hook::low_level::pipe::register(libc::SIGINT, signal_writer)?;
        // Past `ulimit -f`, a write should fail rather than kill us.
        signal_hook::flag::register(libc::SIGXFSZ, Arc::default())?;
        let listener = socket_name(&checkout, getpid())
            .and_then(|name| Listener::new(&name))
            .context("cannot open the daemon's socket")?;
        let directories = Arc::new(Directories::default());
        let stores = Stores::new(directories.clone())?;
        instance::clear_mounts(&checkout)?;
        let guardian = guardian::spawn(&checkout, &instance).context("cannot start the guardian process")?;
        instance.announce()?;
        if Policy::of(&project.settings).we_deliver() {
            handoffd::take_over(&checkout).context("cannot take over .swarmforge/daemon/handoffd.pid")?;
        }

        let queue = Arc::new(Queue::on_disk(project, ProcessKind::Daemon, clock, directories.clone()));
        let wake_errors = Arc::new(WakeErrors::default());
        let alarm = Alarm::new()?;
        let for_recovery = alarm.clone();
        queue.on_recovery_request(move || for_recovery.raise());
        let (to_main_thread, calls) = channel();
        let socket =
            SocketServer { queue: queue.clone(), to_main_thread, alarm: alarm.clone(), is_stopping: false.into() };
        let mut daemon = Self {
            mounts: Mounts::new(queue.clone(), directories, wake_errors.clone(), alarm.clone()),
            checkout,
            queue,
            stores,
            wake_errors,
            warnings: Vec::new(),
            alert_warnings: Arc::default(),
            rescan_at: None,
            socket: Arc::new(socket),
            calls,
            stop_signal,
            alarm,
            guardian,
            _instance: instance,
        };
        log::info!("handoff-fs {} started, pid {}", env!("CARGO_PKG_VERSION"), std::process::id());
        match daemon.mount(selection).and_then(|()| daemon.start_threads(listener)) {
            Ok(()) => Ok(daemon),
            Err(error) => daemon.stop(Err(error)),
        }
    }

    fn start_threads(&self, listener: Listener) -> Result<()> {
        let socket = self.socket.clone();
        spawn_essential("socket", move || socket.run(&listener))?;
        let queue = self.queue.clone();
        let errors = self.wake_errors.clone();
        spawn_essential("wake", move || wake::run(&queue, &errors))?;
        let queue = self.queue.clone();
        let errors = self.wake_errors.clone();
        let warnings = self.alert_warnings.clone();
        spawn_essential("keeper", move || upkeep::run(&queue, &errors, &warnings))
    }

    /// Serves until told to stop.
    pub fn serve(mut self) -> Result<()> {
        let result = self.event_loop();
        self.stop(result)
    }

    fn event_loop(&mut self) -> Result<()> {
        let clock = self.queue.clock().clone();
        while !self.has_stop_file() {
            self.pass_warnings_to_alerts();
            let mut sources = [
                PollFd::new(&self.stop_signal, PollFlags::IN),
                PollFd::new(&self.alarm, PollFlags::IN),
                PollFd::new(&self.stores, PollFlags::IN),
            ];
            let deadline = self.rescan_at.into_iter().chain(self.stores.next_due()).min();
            poll_within(&mut sources, deadline.map(|due| due.saturating_duration_since(clock.instant())))?;
            let [is_stopping, is_alarmed, has_events] = sources.map(|source| !source.revents().is_empty());
            if is_stopping {
                break;
            }
            let is_setup_changed = has_events && self.stores.take_events(&self.queue.swarm())?;
            // inotify misses a mount over a worktree, so every call to the main thread leads to a rescan.
            if is_setup_changed || is_alarmed {
                self.alarm.reset();
                self.rescan_after(RESCAN_DELAY);
            }
            while let Ok((call, result)) = self.calls.try_recv() {
                let _ = result.send(self.handle(call).map(|()| self.status()));
            }
            if self.rescan_at.take_if(|due| *due <= clock.instant()).is_some() {
                self.rescan();
            }
            self.stores.serve_due(&self.queue.swarm());
        }
        Ok(())
    }

    fn all_warnings(&self, swarm: &Swarm) -> Vec<String> {
        [self.warnings.clone(), self.stores.errors(swarm)].concat()
    }

    fn pass_warnings_to_alerts(&self) {
        let swarm = self.queue.swarm();
        if swarm.project.settings.alert_command.is_none() {
            return;
        }
        let warnings = self.all_warnings(&swarm);
        if std::mem::replace(&mut *self.alert_warnings.of_daemon.lock(), warnings.clone()) != warnings {
            self.queue.changes().raise();
        }
    }

    fn has_stop_file(&self) -> bool {
        self.queue.swarm().policy.we_deliver() && self.checkout.stop_file().exists()
    }

    fn rescan_after(&mut self, delay: Duration) {
        let due = self.queue.clock().instant() + delay;
        self.rescan_at = Some(self.rescan_at.map_or(due, |earlier| earlier.min(due)));
    }

    fn handle(&mut self, request: DaemonCall) -> Result<()> {
        match request {
            DaemonCall::Status => Ok(()),
            DaemonCall::Mount(selection) => {
                self.reload(Project::load_and_prepare(self.checkout.clone())?)?;
                if self.queue.swarm().policy.we_deliver() {
                    handoffd::take_over(&self.checkout)?;
                }
                self.mount(&selection)
            }
            DaemonCall::Unmount(roles) => {
                self.mounts.exclude(&roles, &self.queue.swarm().project)?;
                self.mounts.drop_ended()
            }
            DaemonCall::Repair => Ok(recovery::repair(&self.queue.swarm())?),
        }
    }

    pub(super) fn status(&self) -> DaemonStatus {
        let swarm = self.queue.swarm();
        let unsent = swarm.mailboxes().map(|mailbox| (mailbox.worktree.clone(), unsent::only_in_memory(mailbox)));
        DaemonStatus {
            mounts: self.mounts.descriptors(),
            warnings: self
                .all_warnings(&swarm)
                .into_iter()
                .chain(self.alert_warnings.of_alerts.lock().clone())
                .collect(),
            wake_errors: self.wake_errors.all(),
            unsent: unsent.filter(|(_, entries)| !entries.is_empty()).collect(),
            leaves_delivery: !swarm.policy.we_deliver(),
            build_id: daemon::BUILD_ID.to_owned(),
        }
    }

    fn mount(&mut self, selection: &MountSelection) -> Result<()> {
        self.mounts.drop_ended()?;
        self.mounts.want(selection, &self.queue.swarm().project)?;
        let problems = self.attach_stores(CreateStores::Any)?;
        match self.mounts.add_wanted().into_iter().next() {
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
        let (problems, errors) =
            match self.mounts.drop_ended().and_then(|()| self.attach_stores(CreateStores::InNewWorktrees)) {
                Ok(problems) => (problems, self.mounts.add_wanted()),
                Err(error) => (Vec::new(), vec![error]),
            };
        self.set_warnings(problems, reloaded.err().into_iter().chain(errors));
        // Wake every waiter: the tmux socket may have changed, or a hook may have reported a change in its agent.
        self.queue.swarm().mailboxes().for_each(|mailbox| mailbox.announce_change());
    }

    fn attach_stores(&mut self, create: CreateStores) -> Result<Vec<String>> {
        let problems = self.stores.attach(&self.queue.swarm(), create)?;
        if self.stores.has_locked_store() {
            self.rescan_after(LOCK_RETRY);
        }
        if self.stores.may_have_missed_setup() {
            self.rescan_after(RESCAN_DELAY);
        }
        Ok(problems)
    }

    fn reload_keeping_deliverer(&mut self) -> Result<()> {
        let mut project = Project::load_and_prepare(self.checkout.clone())?;
        // Cleaning `.swarmforge/board/` away must not start us delivering past its approvals. Only `mount` does.
        let policy = self.queue.swarm().policy;
        if !policy.we_deliver() {
            project.settings.delivery = Deliverer::Handoffd;
            project.settings.has_board |= policy.has_board;
        }
        self.reload(project)
    }

    fn reload(&mut self, project: Project) -> Result<()> {
        let before = self.queue.swarm();
        match (before.project.settings.delivery, project.settings.delivery) {
            (Deliverer::Own, Deliverer::Handoffd) => handoffd::remove_pid(&self.checkout)?,
            // The mail that was left for `handoffd` is now ours to send.
            (Deliverer::Handoffd, Deliverer::Own) => self.stores.recover_all_again(),
            _ => {}
        }
        if project != before.project {
            log::info!("the roles or settings have changed");
            self.queue.reconfigure(project);
        }
        Ok(())
    }

    /// Replaces the warnings. Each is logged once, however long it lasts.
    fn set_warnings(&mut self, mut warnings: Vec<String>, errors: impl IntoIterator<Item = anyhow::Error>) {
        warnings.extend(errors.into_iter().map(|error| format!("{error:#}")));
        warnings.iter().filter(|warning| !self.warnings.contains(warning)).for_each(|warning| log::warn!("{warning}"));
        self.warnings = warnings;
    }

    /// Unmounts and cleans up, whatever `result` is.
    fn stop<T>(mut self, result: Result<T>) -> Result<T> {
        *self.socket.is_stopping.write() = true;
        let unmounted = self.mounts.unmount_all();
        let swarm = self.queue.swarm();
        self.stores.empty_outboxes(&swarm);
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

/// Starts a thread whose end aborts the daemon. `status` reports a dead daemon, but could not see a missing thread.
fn spawn_essential(name: &str, run: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().name(name.to_owned()).spawn(move || {
        let _ = catch_unwind(AssertUnwindSafe(run));
        std::process::abort();
    })?;
    Ok(())
}
