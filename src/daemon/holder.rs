//! The holder: a small process that keeps the mounts' connections open, and starts a new daemon when one dies.
//!
//! It serves nothing, so there is little that could kill it. While it has a connection open, calls on that mount wait
//! for a daemon instead of failing. So it must let go if no daemon can start, or they would wait for ever.

use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, Signal, getppid, kill_process};

use super::deposit::{DAEMON_COMMAND, Deposit, Message};
use super::logging;
use super::upkeep::alerts;
use crate::project::Checkout;
use crate::service::client::instance::{self, Part};
use crate::service::{DAEMON_TIMEOUT, Instance};
use crate::swarmforge::handoffd;
use crate::sys::channel::Channel;
use crate::sys::process::{self, Process};
use crate::sys::socket;
use crate::sys::wait::{Alarm, is_readable_within, poll_within};

pub(super) const MAX_STARTS: usize = 5;
/// The wait before each start in a row, in milliseconds. The holder gives up after the last.
const START_DELAYS: [u64; MAX_STARTS] = [0, 100, 200, 400, 800];
/// A daemon that crashes sooner than this after it was ready has failed to start. Being killed is no crash.
const MIN_LIFETIME: Duration = Duration::from_secs(1);

pub struct Holder {
    checkout: Checkout,
    deposit: Deposit,
    daemon: Watched,
    /// The program that the daemon runs, if that is not the holder's own.
    program: Option<PathBuf>,
    stop_signal: Alarm,
    instance: Instance,
}

/// One daemon, and what it has said so far.
struct Watched {
    channel: Channel,
    pid: Pid,
    /// `None` if the daemon has started this holder.
    child: Option<Child>,
    ready: Option<(Instant, String)>,
    error: Option<String>,
    is_stopping: bool,
    successor: Option<PathBuf>,
    exit: Option<ExitStatus>,
}

impl Watched {
    fn new(channel: Channel, pid: Pid, child: Option<Child>) -> Self {
        Self { channel, pid, child, ready: None, error: None, is_stopping: false, successor: None, exit: None }
    }

    fn of_child((channel, child): (Channel, Child)) -> Self {
        Self::new(channel, Pid::from_child(&child), Some(child))
    }

    fn has_failed_to_start(&self) -> bool {
        let has_crashed =
            self.successor.is_none() && self.exit.is_some_and(|exit| exit.signal() != Some(libc::SIGKILL));
        self.ready.as_ref().is_none_or(|(since, _)| has_crashed && since.elapsed() < MIN_LIFETIME)
    }

    fn cause_of_end(&self) -> String {
        self.error.clone().or(self.exit.map(|exit| exit.to_string())).unwrap_or("it has died".to_owned())
    }
}

impl Holder {
    /// Makes this process the holder, and starts the first daemon with `note`. Returns its report once it is ready.
    pub(super) fn start(checkout: Checkout, instance: Instance, note: String) -> Result<(Self, String)> {
        let stop_signal = prepare(&checkout, &instance)?;
        let deposit = Deposit { note, ..Deposit::default() };
        let daemon = deposit.start_partner(None, DAEMON_COMMAND, &checkout, &instance);
        let daemon = Watched::of_child(daemon.context("cannot start the daemon's process")?);
        let mut holder = Self { checkout, deposit, daemon, program: None, stop_signal, instance };
        while holder.receive_message()? {
            if let Some((_, report)) = holder.daemon.ready.clone() {
                return Ok((holder, report));
            }
        }
        let (error, log) = (holder.daemon.error.take(), holder.checkout.log_file());
        holder.release_mounts()?;
        bail!(error.unwrap_or_else(|| format!("the daemon died while starting; see {}", log.display())))
    }

    /// Keeps a daemon running until one is told to stop, or none can start.
    pub fn run(mut self) -> Result<()> {
        let mut failed_starts = 0;
        let mut earlier_program = None;
        loop {
            while self.receive_message()? {}
            if self.daemon.is_stopping {
                return self.finish();
            }
            let mut cause = self.daemon.cause_of_end();
            failed_starts = if self.daemon.has_failed_to_start() { failed_starts + 1 } else { 0 };
            // Go back to the old build if a new one cannot start. `mount` then finds that it has not been replaced.
            if let Some(program) = earlier_program.take().filter(|_| failed_starts > 0) {
                self.program = program;
            }
            match self.daemon.successor.take() {
                Some(program) => earlier_program = Some(self.program.replace(program)),
                None => log::warn!("the daemon with pid {} has ended ({cause})", self.daemon.pid),
            }
            self.daemon = loop {
                let Some(&delay) = START_DELAYS.get(failed_starts) else { return self.give_up(&cause) };
                if is_readable_within(&self.stop_signal.reader, Some(Duration::from_millis(delay)))? {
                    return self.finish();
                }
                match self.deposit.start_partner(
                    self.program.as_deref(),
                    DAEMON_COMMAND,
                    &self.checkout,
                    &self.instance,
                ) {
                    Ok(daemon) => break Watched::of_child(daemon),
                    Err(error) => (cause, failed_starts) = (error.to_string(), failed_starts + 1),
                }
            };
        }
    }

    /// Ends the daemon and the holder.
    pub(super) fn stop(self) -> Result<()> {
        self.stop_signal.raise();
        self.run()
    }

    /// Waits for the daemon's next message, and takes note of it. Returns false once the daemon has ended.
    fn receive_message(&mut self) -> Result<bool> {
        /// After this long with no news, the holder gives back the memory that it has used.
        const IDLE_AFTER: Duration = Duration::from_millis(100);
        let daemon = &mut self.daemon;
        let descriptors = [daemon.channel.as_fd(), self.stop_signal.reader.as_fd()];
        let mut sources = descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        if !poll_within(&mut sources, Some(IDLE_AFTER))? {
            process::release_clean_pages();
            poll_within(&mut sources, None)?;
        }
        if sources[0].revents().is_empty() {
            self.stop_signal.reset();
            daemon.is_stopping = true;
            Process::open(daemon.pid).iter().try_for_each(|process| process.stop(DAEMON_TIMEOUT))?;
            return Ok(true);
        }
        let Ok((message, files)) = daemon.channel.receive() else {
            self.reap_daemon()?;
            return Ok(false);
        };
        match message {
            Message::Deposit { note, alert_command } => self.deposit = Deposit::new(note, alert_command, files),
            Message::Ready(report) => daemon.ready = Some((Instant::now(), report)),
            Message::Failed(error) => daemon.error = Some(error),
            Message::Stopping => daemon.is_stopping = true,
            Message::Replace(program) => daemon.successor = Some(program.into()),
            Message::Lock(_) => {}
        }
        Ok(true)
    }

    /// Makes sure that the daemon has gone, since two must never serve at once.
    fn reap_daemon(&mut self) -> Result<()> {
        let daemon = &mut self.daemon;
        // A daemon that is exiting takes no notice of this. One whose message could not be received is still running.
        match &mut daemon.child {
            Some(child) => daemon.exit = Some(child.kill().and_then(|()| child.wait())?),
            None if getppid() == Some(daemon.pid) => {
                _ = kill_process(daemon.pid, Signal::KILL);
                Process::open(daemon.pid).iter().try_for_each(|process| process.stop(DAEMON_TIMEOUT))?;
            }
            None => {}
        }
        instance::socket_name(&self.checkout, daemon.pid).iter().for_each(|name| socket::remove(name));
        Ok(())
    }

    /// Uncovers the plain directories, ends the calls that wait, and releases the daemon lock.
    fn release_mounts(self) -> Result<()> {
        drop(self.deposit);
        Ok(instance::clear_mounts(&self.checkout)?)
    }

    fn finish(mut self) -> Result<()> {
        let error = self.daemon.error.take().filter(|_| self.daemon.is_stopping);
        handoffd::remove_pid(&self.checkout)?;
        self.release_mounts()?;
        error.map_or(Ok(()), |error| Err(anyhow!(error)))
    }

    /// The pid file stays, which is how `status` knows that the daemon has died.
    fn give_up(mut self, cause: &str) -> Result<()> {
        let text = no_daemon_text(cause);
        log::warn!("{text}");
        let (checkout, alert_command) = (self.checkout.clone(), self.deposit.alert_command.take());
        let uncovered = self.release_mounts();
        alerts::report_no_daemon(alert_command.as_deref(), &checkout, &text);
        uncovered.and(Err(anyhow!(text)))
    }
}

pub(super) fn no_daemon_text(cause: &str) -> String {
    format!(
        "the daemon has failed to start {MAX_STARTS} times ({cause}), so the mailboxes are plain directories; \
         remove that cause, then run `handoff-fs mount`"
    )
}

/// Sets this process up as the holder. Returns the alarm that tells it to stop.
fn prepare(checkout: &Checkout, instance: &Instance) -> Result<Alarm> {
    std::env::set_current_dir("/")?;
    process::tune_for_daemon()?;
    logging::start(checkout.log_file());
    let stop_signal = Alarm::for_signals(process::stop_signals())?;
    instance.publish_pid(Part::Holder)?;
    Ok(stop_signal)
}

/// Runs the holder that a daemon has started because its own had died.
pub fn run_for_parent(checkout: Checkout) -> Result<()> {
    let (channel, instance, deposit, pid) = Deposit::receive_from_parent(&checkout)?;
    let stop_signal = prepare(&checkout, &instance)?;
    let daemon = Watched { ready: Some((Instant::now(), String::new())), ..Watched::new(channel, pid, None) };
    Holder { checkout, deposit, daemon, program: None, stop_signal, instance }.run()
}
