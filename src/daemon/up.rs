//! Implements `up` and `down`. The supervisor keeps the daemon, `run` and the relay running.
//!
//! In the background it also keeps a standby, which is a copy of itself that takes over if it dies. In the foreground
//! that is the job of whatever has started it.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal, kill_process};

use super::{launch, logging};
use crate::agents::run;
use crate::project::{Checkout, Project, run_record};
use crate::service::MountSelection;
use crate::service::client::daemon::{self, BUILD_ID, DAEMON_TIMEOUT};
use crate::service::client::instance::{self, Part};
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
        let mut command = own_command();
        command.arg("-C").arg(&checkout.root).stdin(Stdio::null());
        match self.program {
            Program::Standby => command = supervisor_command(checkout, selection, Stdio::piped())?,
            program if !program.is_wanted(&Project::load(checkout.clone())?) => return Ok(()),
            Program::Run => _ = command.arg("run").arg(format!("--{RUN_FLAG}")),
            // One that a person or an earlier supervisor has started will do for as long as it lives.
            Program::Relay if ProcessLock::is_held(&checkout.relay_lock()) => {
                self.start_at = Some(Instant::now() + MAX_DELAY / 10);
                return Ok(());
            }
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

/// Whether a supervisor of another build is running. Each writes its build in its lock.
pub fn is_other_build(checkout: &Checkout) -> bool {
    let is_other = |build: Vec<u8>| !build.is_empty() && build != BUILD_ID.as_bytes();
    ProcessLock::is_held(&checkout.up_lock()) && fs::read(checkout.up_lock()).is_ok_and(is_other)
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
    let _may_fail_on_a_full_disk = lock.write(BUILD_ID.as_bytes());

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

    let _no_more_starts = may_start_daemon.lock();
    let holder = instance::find(checkout, Part::Holder)?;
    for (mut child, _) in all.into_iter().filter_map(|supervised| supervised.child) {
        Process::open(Pid::from_child(&child))?.iter().try_for_each(|process| process.stop(DAEMON_TIMEOUT))?;
        child.wait()?;
    }
    stop_run_and_relay(checkout)?;
    // The daemon may have been stopped first, and a person may have started a new one since, which is theirs.
    if instance::find(checkout, Part::Holder)? == holder { daemon::stop(checkout) } else { Ok(()) }
}

/// Starts the daemon each time that it and its holder have both gone. It does so only while it has `may_start`.
fn keep_daemon_running(checkout: &Checkout, selection: &MountSelection, stop_signal: &Alarm, may_start: &Mutex<()>) {
    let mut backoff = Backoff::new();
    let mut has_failed = false;
    while checkout.git_dir.exists() {
        if let Err(error) = instance::await_end(checkout) {
            log::warn!("cannot watch the daemon: {error}");
        }
        thread::sleep(backoff.next_delay(!has_failed));
        let _starting = may_start.lock();
        // A daemon that was stopped on purpose has signalled this process before it ended.
        if is_readable_within(&stop_signal.reader, Some(Duration::ZERO)).unwrap_or(true) {
            return;
        }
        log::warn!("the daemon has ended with its holder, and is started again");
        backoff.started = Instant::now();
        let project = Project::load_and_prepare(checkout.clone()).map_err(anyhow::Error::from);
        let started = project.and_then(|project| launch::start(&project, selection, false));
        has_failed = started.inspect_err(|error| log::warn!("cannot start the daemon: {error:#}")).is_err();
    }
    stop_signal.raise();
}

/// Ends every `run` and the relay, whoever has started them. A `run` gives its work back first.
fn stop_run_and_relay(checkout: &Checkout) -> Result<()> {
    for lock in run_record::lock_files(checkout) {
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
