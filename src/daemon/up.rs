//! Implements `up` and `down`. The supervisor keeps the daemon, `run` and the relay running.
//!
//! In the background it also keeps a standby, which is a copy of itself that takes over if it dies. In the foreground
//! that is the job of whatever has started it.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal, getpid, kill_process};

use super::upkeep::alerts;
use super::{holder, launch, logging};
use crate::agents::run;
use crate::project::{Checkout, Project, run_record};
use crate::service::client::daemon::{self, BUILD_ID, DAEMON_TIMEOUT};
use crate::service::client::instance::{self, Part};
use crate::service::{DaemonCall, Instance, MountSelection};
use crate::sys::process::{self, Process, exit_fd, own_command};
use crate::sys::wait::{Alarm, is_readable_within, poll_within};
use crate::sys::{Clock, ProcessLock};

/// The hidden command for the supervisor and its standby. It takes a `MountSelection`.
pub const COMMAND: &str = "supervise";
/// The hidden flag of `run` that makes it serve the roles for which a command is set, and no other `run` serves.
pub const RUN_FLAG: &str = "for-up";

const MIN_DELAY: Duration = Duration::from_millis(100);
const MAX_DELAY: Duration = Duration::from_secs(30);
/// This signal makes the supervisor start what is missing now, without waiting out its delay.
const TRY_NOW: Signal = Signal::USR1;
/// What is in the supervisor's lock once it has been told to end.
const STOPPING: &str = "stopping";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Program {
    Standby,
    Run,
    Relay,
}

impl Program {
    pub fn name(self) -> &'static str {
        match self {
            Self::Standby => "the standby",
            Self::Run => "run",
            Self::Relay => "relay",
        }
    }

    fn lock(self, checkout: &Checkout) -> Option<PathBuf> {
        match self {
            Self::Standby => None,
            Self::Run => Some(checkout.up_run_lock()),
            Self::Relay => Some(checkout.relay_lock()),
        }
    }

    /// `run` is wanted even with no role to serve, so that it takes one up as soon as the settings give it a command.
    pub fn is_wanted(self, project: &Project) -> bool {
        match self {
            Self::Standby => true,
            Self::Run => run::can_run(project),
            Self::Relay => cfg!(feature = "relay") && project.settings.relay.is_some(),
        }
    }
}

/// The time to wait before something is started again. It grows while that keeps failing.
struct Backoff {
    started: Instant,
    delay: Duration,
}

impl Backoff {
    fn new() -> Self {
        Self { started: Instant::now(), delay: Duration::ZERO }
    }

    fn next_delay(&mut self, was_killed: bool) -> Duration {
        let is_fresh = was_killed || self.started.elapsed() > MAX_DELAY;
        self.delay = if is_fresh { MIN_DELAY } else { (self.delay * 2).clamp(MIN_DELAY, MAX_DELAY) };
        self.delay
    }
}

struct Supervised {
    program: Program,
    /// The process, with a descriptor that is readable once it has exited.
    child: Option<(Child, OwnedFd)>,
    start_at: Option<Instant>,
    backoff: Backoff,
}

impl Supervised {
    /// Notices if the process has ended, and starts one if that is due.
    fn tend(&mut self, checkout: &Checkout, selection: &MountSelection) -> io::Result<()> {
        let name = self.program.name();
        if let Some(exit) = self.child.as_mut().map(|(child, _)| child.try_wait()).transpose()?.flatten() {
            log::warn!("{name} has ended ({exit}), and is started again");
            self.child = None;
            self.start_at = Some(Instant::now() + self.backoff.next_delay(exit.signal() == Some(libc::SIGKILL)));
        }
        if self.start_at.take_if(|at| *at <= Instant::now()).is_some() {
            self.backoff.started = Instant::now();
            if let Err(error) = self.start(checkout, selection) {
                log::warn!("cannot start {name}: {error:#}");
                self.start_at = Some(Instant::now() + self.backoff.next_delay(false));
            }
        }
        Ok(())
    }

    fn start(&mut self, checkout: &Checkout, selection: &MountSelection) -> Result<()> {
        // One that a person or an earlier supervisor has started will do for as long as it lives.
        if let Some(owner) = self.program.lock(checkout).and_then(|lock| ProcessLock::owner(&lock)) {
            let process = Process::open(owner.pid.context("one runs outside this container or sandbox")?);
            thread::Builder::new().name("adopted".to_owned()).spawn(move || {
                let _ = process.iter().try_for_each(Process::await_exit);
                let _ = kill_process(getpid(), TRY_NOW);
            })?;
            return Ok(());
        }
        let mut command = own_command();
        command.arg("-C").arg(&checkout.root).stdin(Stdio::null());
        match self.program {
            Program::Standby => command = supervisor_command(checkout, selection, Stdio::piped())?,
            program if !program.is_wanted(&Project::load(checkout.clone())?) => return Ok(()),
            Program::Run => _ = command.arg("run").arg(format!("--{RUN_FLAG}")),
            Program::Relay => _ = command.arg("relay"),
        }
        // In a group of its own, it gets no Ctrl-C, so the supervisor can end things in order.
        let child = command.process_group(0).spawn()?;
        self.child = Some(exit_fd(&child).map(|exit| (child, exit))?);
        Ok(())
    }
}

fn supervisor_command(checkout: &Checkout, selection: &MountSelection, stdin: Stdio) -> Result<Command> {
    let mut command = own_command();
    command.arg(COMMAND).args([&checkout.root, &checkout.git_dir]).arg(serde_json::to_string(selection)?).stdin(stdin);
    Ok(command)
}

/// What a supervisor writes in its lock, until it begins to stop.
fn purpose(selection: &MountSelection) -> String {
    format!("{BUILD_ID} {selection:?}")
}

/// Ends a supervisor that would not do what this `up` is asked to. Returns whether it was not stopping already.
pub fn end_unlike(checkout: &Checkout, selection: &MountSelection) -> Result<bool> {
    // A daemon that has been told to stop answers nothing more until it has called `ask_to_stop`.
    if let Some(running) = instance::running(checkout)? {
        let _ = daemon::ask(checkout, running.pid, DaemonCall::Status, DAEMON_TIMEOUT);
    }
    let found = fs::read_to_string(checkout.up_lock()).unwrap_or_default();
    if found.is_empty() || found == purpose(selection) || !ProcessLock::is_held(&checkout.up_lock()) {
        return Ok(false);
    }
    down(checkout).map(|()| found != STOPPING)
}

/// Tells the supervisor to end, if there is one, and does not wait for that.
pub(super) fn ask_to_stop(checkout: &Checkout) {
    if let Some(pid) = ProcessLock::owner(&checkout.up_lock()).and_then(|owner| owner.pid) {
        let _may_fail_on_a_full_disk = fs::write(checkout.up_lock(), STOPPING);
        let _ = kill_process(pid, Signal::TERM);
    }
}

/// Takes the lock by which a later supervisor, and `down`, find the `run` that this one has started.
pub fn lock_for_run(checkout: &Checkout) -> Result<ProcessLock> {
    ProcessLock::take(&checkout.up_run_lock())?.context("`up` has started another `run` already")
}

/// Waits for the supervisor to start the daemon, since it alone knows what to mount.
pub fn await_daemon(project: &Project) -> Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(2);
    let clock = Clock::system();
    let start = clock.instant();
    while instance::running(&project.checkout)?.is_none() {
        ensure!(clock.since(start) < TIMEOUT, "`up` has not started it again yet");
        clock.back_off(start, Duration::from_millis(20));
    }
    Ok(())
}

/// Starts the supervisor in the background, or has the running one start what is missing.
pub fn start(checkout: &Checkout, selection: &MountSelection) -> Result<()> {
    if let Some(owner) = ProcessLock::owner(&checkout.up_lock()) {
        owner.pid.into_iter().for_each(|pid| _ = kill_process(pid, TRY_NOW));
        return Ok(());
    }
    let file = checkout.up_log_file();
    let log = logging::open(&file).with_context(|| format!("cannot write {}", file.display()))?;
    let mut command = supervisor_command(checkout, selection, Stdio::null())?;
    let mut child = command.arg("--detach").stdout(log.try_clone()?).stderr(log).spawn()?;
    let clock = Clock::system();
    let start = clock.instant();
    loop {
        let has_exited = child.try_wait()?.is_some();
        if ProcessLock::is_held(&checkout.up_lock()) {
            return Ok(());
        }
        if has_exited || clock.since(start) > DAEMON_TIMEOUT {
            bail!("the supervisor has not started; see {}", file.display());
        }
        clock.back_off(start, Duration::from_millis(20));
    }
}

/// Runs the supervisor in the background. A standby first waits for its standard input to close.
pub fn run_in_background(checkout: &Checkout, selection: &str, detach: bool) -> Result<()> {
    if detach {
        // SAFETY: nothing in this process has a descriptor open yet.
        unsafe { process::detach() }?;
    } else {
        io::copy(&mut io::stdin(), &mut io::sink())?;
    }
    supervise(checkout, &serde_json::from_str(selection)?, &[Program::Standby, Program::Run, Program::Relay])
}

pub fn run_in_foreground(checkout: &Checkout, selection: &MountSelection) -> Result<()> {
    supervise(checkout, selection, &[Program::Run, Program::Relay])
}

/// Keeps `programs` and the daemon running until a signal says to stop, and then ends them.
fn supervise(checkout: &Checkout, selection: &MountSelection, programs: &[Program]) -> Result<()> {
    std::env::set_current_dir("/")?;
    logging::start_on_stderr();
    let stop_signal = Arc::new(Alarm::for_signals(process::stop_signals())?);
    let try_now = Alarm::for_signals([TRY_NOW.as_raw()])?;
    let lock = checkout.make_state_dir(&checkout.state_dir()).and_then(|()| ProcessLock::take(&checkout.up_lock()))?;
    let lock = lock.context("`handoff-fs up` is running already; `handoff-fs down` ends it")?;
    let _may_fail_on_a_full_disk = lock.write(purpose(selection).as_bytes());

    let may_start_daemon = Arc::new(Mutex::new(()));
    thread::Builder::new().name("daemon".to_owned()).spawn({
        let (checkout, selection) = (checkout.clone(), selection.clone());
        let (stop_signal, may_start) = (stop_signal.clone(), may_start_daemon.clone());
        move || keep_daemon_running(&checkout, &selection, &stop_signal, &may_start)
    })?;
    let supervised =
        |&program| Supervised { program, child: None, start_at: Some(Instant::now()), backoff: Backoff::new() };
    let mut all: Vec<Supervised> = programs.iter().map(supervised).collect();
    loop {
        all.iter_mut().try_for_each(|supervised| supervised.tend(checkout, selection))?;
        let exits = all.iter().filter_map(|supervised| Some(supervised.child.as_ref()?.1.as_fd()));
        let descriptors = [stop_signal.reader.as_fd(), try_now.reader.as_fd()].into_iter().chain(exits);
        let mut sources: Vec<_> = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let next_start = all.iter().filter_map(|supervised| supervised.start_at).min();
        poll_within(&mut sources, next_start.map(|at| at.saturating_duration_since(Instant::now())))?;
        if !sources[0].revents().is_empty() {
            break;
        }
        if !sources[1].revents().is_empty() {
            try_now.reset();
            all.iter_mut().filter(|it| it.child.is_none()).for_each(|it| it.start_at = Some(Instant::now()));
        }
    }

    let _may_fail_on_a_full_disk = lock.write(STOPPING.as_bytes());
    let _no_more_starts = may_start_daemon.lock();
    let holder = instance::find(checkout, Part::Holder)?;
    for (mut child, _) in all.into_iter().filter_map(|supervised| supervised.child) {
        Process::open(Pid::from_child(&child)).iter().try_for_each(|process| process.stop(DAEMON_TIMEOUT))?;
        child.wait()?;
    }
    stop_run_and_relay(checkout)?;
    // The daemon may have been stopped first, and a person may have started a new one since, which is theirs.
    if instance::find(checkout, Part::Holder)? == holder { daemon::stop(checkout) } else { Ok(()) }
}

/// Starts the daemon each time that it and its holder have both gone. It does so only while it has `may_start`.
fn keep_daemon_running(checkout: &Checkout, selection: &MountSelection, stop_signal: &Alarm, may_start: &Mutex<()>) {
    let mut backoff = Backoff::new();
    let mut failed_starts = 0;
    let mut alert_command = Project::load(checkout.clone()).ok().and_then(|project| project.settings.alert_command);
    loop {
        if let Err(error) = instance::await_end(checkout) {
            log::warn!("cannot watch the daemon: {error}");
        }
        thread::sleep(backoff.next_delay(failed_starts == 0));
        let _starting = may_start.lock();
        // A daemon that was stopped on purpose has signalled this process before it ended.
        if !checkout.git_dir.exists() || is_readable_within(&stop_signal.reader, Some(Duration::ZERO)).unwrap_or(true) {
            return stop_signal.raise();
        }
        log::warn!("the daemon has ended with its holder, and is started again");
        backoff.started = Instant::now();
        let project = Project::load_with_last_good_settings(checkout.clone()).map_err(anyhow::Error::from);
        let project = project.inspect(|project| alert_command.clone_from(&project.settings.alert_command));
        let Err(error) = project.and_then(|project| launch::start(&project, selection, false)) else {
            failed_starts = 0;
            continue;
        };
        log::warn!("cannot start the daemon: {error:#}");
        if let Ok(Some(_instance)) = Instance::acquire(checkout, &Clock::system())
            && let Err(error) = instance::clear_mounts(checkout)
        {
            log::warn!("{error}");
        }
        failed_starts += 1;
        if failed_starts == holder::MAX_STARTS {
            alerts::report_no_daemon(
                alert_command.as_deref(),
                checkout,
                &holder::no_daemon_text(&format!("{error:#}")),
            );
        }
    }
}

/// Ends every `run` and the relay, whoever has started them. A `run` gives its work back first.
fn stop_run_and_relay(checkout: &Checkout) -> Result<()> {
    for lock in [checkout.up_run_lock()].into_iter().chain(run_record::lock_files(checkout)) {
        daemon::stop_each("`handoff-fs run`", || Ok(ProcessLock::owner(&lock)))?;
    }
    run_record::forget_deaths(checkout)?;
    daemon::stop_each("the relay", || Ok(ProcessLock::owner(&checkout.relay_lock())))
}

/// Ends the supervisor, `run`, the relay and the daemon, in that order.
pub fn down(checkout: &Checkout) -> Result<()> {
    daemon::stop_up(checkout)?;
    stop_run_and_relay(checkout)?;
    daemon::stop(checkout)
}
