//! The daemon's main thread. It sleeps until a file changes, a command calls or a signal comes.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use rustix::process::getpid;
use serde::{Deserialize, Serialize};

use super::deposit::{Deposit, Message};
use super::holder_link::HolderLink;
use super::mounting::{Mounts, SavedMounts};
use super::shared::{MainThreadCall, MainThreadTask, Shared};
use super::stores::{CreateStores, RESCAN_DELAY, Stores};
use super::{logging, plans, socket, up, upkeep};
use crate::agents::wake;
use crate::project::{Checkout, Deliverer, Project};
use crate::queue::recovery::{self, RecoveryMode};
use crate::queue::send::unsent;
use crate::queue::{ProcessKind, Queue, Swarm, kept_refs};
use crate::service::client::daemon;
use crate::service::client::instance::{self, Part, socket_name};
use crate::service::{DaemonCall, DaemonStatus, MountSelection};
use crate::store::{Directories, if_present};
use crate::swarmforge::{Policy, handoffd};
use crate::sys::socket::listen;
use crate::sys::wait::{Alarm, poll_within};
use crate::sys::{Clock, process};

/// What a daemon starts from. The holder keeps it as the note of its deposit.
#[derive(Serialize, Deserialize)]
pub(super) enum Start {
    First(MountSelection),
    Again { mounts: SavedMounts, left_to_handoffd: Option<LeftToHandoffd> },
}

/// Says that SwarmForge's daemon delivers. That holds until the next `mount`, or deleting the board's files would
/// bypass its approvals.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct LeftToHandoffd {
    has_board: bool,
}

impl LeftToHandoffd {
    fn of(policy: Policy) -> Option<Self> {
        (!policy.we_deliver()).then_some(Self { has_board: policy.has_board })
    }

    fn apply_to(self, project: &mut Project) {
        project.settings.delivery = Deliverer::Handoffd;
        project.settings.has_board |= self.has_board;
    }
}

struct Daemon {
    checkout: Checkout,
    shared: Arc<Shared>,
    mounts: Mounts,
    stores: Stores,
    /// The errors of the last mount or rescan.
    warnings: Vec<String>,
    calls: Receiver<MainThreadCall>,
    stop_signal: Alarm,
    holder: Arc<HolderLink>,
    _socket_dir: Option<tempfile::TempDir>,
}

/// Runs the daemon, in the process that the holder has started for it.
pub fn run(checkout: Checkout) -> Result<()> {
    process::tune_for_daemon()?;
    logging::start(checkout.log_file());
    let stop_signal = Alarm::for_signals([libc::SIGTERM, libc::SIGINT])?;
    // A hang-up is the holder's to judge, which knows whether it runs under `nohup`.
    signal_hook::flag::register(libc::SIGHUP, Arc::default())?;
    let (channel, instance, deposit, _) = Deposit::receive_from_parent(&checkout)?;
    let holder = Arc::new(HolderLink::new(checkout.clone(), instance, channel));
    let result = Daemon::start(checkout, holder.clone(), deposit, stop_signal).and_then(Daemon::serve);
    result.inspect_err(|error| _ = holder.tell(&Message::Failed(format!("{error:#}"))))
}

impl Daemon {
    /// Recovers the stores, and makes or takes over the mounts. They are being served when this returns.
    fn start(checkout: Checkout, holder: Arc<HolderLink>, deposit: Deposit, stop_signal: Alarm) -> Result<Self> {
        let start: Start = serde_json::from_str(&deposit.note).context("the last daemon's note cannot be read")?;
        // A command that starts a daemon has refused bad settings. `up` starts one again all the same.
        let mut project = Project::load_with_last_good_settings(checkout.clone())?;
        let first_recovery = match &start {
            Start::First(_) => RecoveryMode::Start,
            Start::Again { left_to_handoffd, .. } => {
                left_to_handoffd.iter().for_each(|left| left.apply_to(&mut project));
                RecoveryMode::Restart
            }
        };
        let listener = socket_name(&checkout, getpid()).and_then(|name| listen(&name));
        let (listener, socket_dir) = listener.context("cannot open the daemon's socket")?;
        let stores = Stores::new(first_recovery)?;

        let directories = Arc::new(Directories::default());
        let (to_main_thread, calls) = channel();
        let shared = Arc::new(Shared {
            queue: Arc::new(Queue::on_disk(project, ProcessKind::Daemon, Clock::system(), directories.clone())),
            directories,
            wake_errors: Arc::default(),
            warnings: Mutex::default(),
            alert_error: Mutex::default(),
            giving_alert: Mutex::default(),
            to_main_thread,
            alarm: Arc::new(Alarm::new()?),
            is_stopping: false.into(),
        });
        let alarm = shared.alarm.clone();
        shared.queue.on_recovery_request(move || alarm.raise());
        let mut daemon = Self {
            checkout,
            mounts: Mounts::new(shared.clone()),
            shared,
            stores,
            warnings: Vec::new(),
            calls,
            stop_signal,
            holder,
            _socket_dir: socket_dir,
        };
        log::info!("handoff-fs {} started, pid {}", env!("CARGO_PKG_VERSION"), std::process::id());
        match start {
            Start::First(selection) => match daemon.start_afresh(&selection, listener) {
                Ok(()) => Ok(daemon),
                Err(error) => daemon.stop(Err(error)),
            },
            // After an error here the mounts stay, for the holder's next try.
            Start::Again { mounts, .. } => daemon.start_again(mounts, deposit, listener).map(|()| daemon),
        }
    }

    fn start_afresh(&mut self, selection: &MountSelection, listener: UnixListener) -> Result<()> {
        instance::clear_mounts(&self.checkout)?;
        self.holder.instance.publish_pid(Part::Daemon)?;
        if self.swarm().policy.we_deliver() {
            handoffd::take_over(&self.checkout).context("cannot take over .swarmforge/daemon/handoffd.pid")?;
        }
        self.mount(selection)?;
        self.become_ready(listener)
    }

    fn start_again(&mut self, saved: SavedMounts, deposit: Deposit, listener: UnixListener) -> Result<()> {
        self.holder.instance.publish_pid(Part::Daemon)?;
        let kept = self.mounts.restore(saved, &deposit.files)?;
        self.stores.attach(&self.swarm(), &self.shared.directories, CreateStores::InNewWorktrees)?;
        self.mounts.resume(kept)?;
        self.become_ready(listener)?;
        // The pid comes last, so that whoever acts on it finds a daemon that is serving.
        if self.swarm().policy.we_deliver()
            && let Err(error) = handoffd::write_pid(&self.checkout)
        {
            log::warn!("cannot write {}: {error}", self.checkout.pid_file().display());
            // A pid that has gone may be given to another process, which SwarmForge would then stop.
            let _ = handoffd::remove_pid(&self.checkout);
        }
        self.stores.rescan_after(&self.swarm(), Duration::ZERO);
        Ok(())
    }

    fn become_ready(&self, listener: UnixListener) -> Result<()> {
        self.update_deposit()?;
        let holder = self.holder.clone();
        self.spawn_critical_thread("socket", move |shared| socket::run(shared, &listener))?;
        self.spawn_critical_thread("wake", |shared| wake::run(&shared.queue, &shared.wake_errors))?;
        self.spawn_critical_thread("plans", |shared| plans::run(shared))?;
        self.spawn_critical_thread("upkeep", |shared| upkeep::run(shared))?;
        self.spawn_critical_thread("holder", move |_| holder.keep_holder_running())?;
        // If the holder has died, the next one does not need to be told.
        let _ = self.holder.tell(&Message::Ready(serde_json::to_string(&self.status())?));
        Ok(())
    }

    /// Gives the holder what the next daemon would need, if that has changed.
    fn update_deposit(&self) -> Result<()> {
        let swarm = self.swarm();
        let (mounts, files) = self.mounts.to_saved();
        let note = serde_json::to_string(&Start::Again { mounts, left_to_handoffd: LeftToHandoffd::of(swarm.policy) })?;
        self.holder.deposit(Deposit { note, alert_command: swarm.project.settings.alert_command.clone(), files });
        Ok(())
    }

    /// Starts a thread, and aborts the daemon if it ends: the holder replaces a dead daemon, but not a dead thread.
    fn spawn_critical_thread(&self, name: &str, run: impl FnOnce(&Arc<Shared>) + Send + 'static) -> Result<()> {
        let shared = self.shared.clone();
        thread::Builder::new().name(name.to_owned()).spawn(move || {
            let _ = catch_unwind(AssertUnwindSafe(|| run(&shared)));
            std::process::abort();
        })?;
        Ok(())
    }

    /// Serves until told to stop. An error leaves the mounts to the next daemon, as a crash does.
    fn serve(mut self) -> Result<()> {
        self.event_loop()?;
        // A daemon that is stopped on purpose takes `up` with it, which would otherwise start another.
        up::ask_to_stop(&self.checkout);
        self.stop(Ok(()))
    }

    fn event_loop(&mut self) -> Result<()> {
        let clock = self.shared.queue.clock().clone();
        while !self.is_unwanted() {
            self.pass_warnings_to_alerts();
            let descriptors = [
                self.stop_signal.reader.as_fd(),
                self.shared.alarm.reader.as_fd(),
                self.stores.watcher.watches.as_fd(),
            ];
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
            while let Ok((task, sender)) = self.calls.try_recv() {
                let result = match task {
                    MainThreadTask::Call(call) => self.handle(call),
                    MainThreadTask::GiveWayTo(program) => self.give_way_to(program),
                };
                self.update_deposit()?;
                let _ = sender.send(result.map(|()| self.status()));
            }
            if self.stores.rescan_at.take_if(|due| *due <= clock.instant()).is_some() {
                self.rescan();
                self.update_deposit()?;
            }
            self.stores.retry_due_sweeps(&self.swarm());
        }
        Ok(())
    }

    /// Whether the `stop` file is there, or the repository has been deleted, so that no command could stop the daemon.
    fn is_unwanted(&self) -> bool {
        self.swarm().policy.we_deliver() && self.checkout.stop_file().exists() || self.holder.instance.is_deleted()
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

    /// Exits between two calls, and leaves the mounts to a daemon that runs `program`.
    fn give_way_to(&self, program: OsString) -> Result<()> {
        log::info!("giving way to {}", program.display());
        self.holder.tell(&Message::Replace(program)).context("the holder has died")?;
        *self.shared.is_stopping.write() = true;
        self.mounts.freeze();
        std::process::exit(0)
    }

    fn status(&self) -> DaemonStatus {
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
        LeftToHandoffd::of(self.swarm().policy).iter().for_each(|left| left.apply_to(&mut project));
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
        /// How long to wait for an alert that is being given, which the next daemon would otherwise repeat.
        const ALERT_WAIT: Duration = Duration::from_secs(1);
        let _ = self.holder.tell(&Message::Stopping);
        let shared = self.shared.clone();
        let _no_more_alerts = shared.giving_alert.try_lock_for(ALERT_WAIT);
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
        if swarm.policy.we_deliver() {
            if_present(std::fs::remove_file(self.checkout.stop_file()))?;
            handoffd::remove_pid(&self.checkout)?;
        }
        result
    }
}
