//! Starting a daemon in the foreground or the background, or handing the request to the one that is running.

use std::fs::File;
use std::process::Stdio;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result, anyhow, bail};

use super::Daemon;
use crate::handoff::RoleName;
use crate::project::{Project, Role, STORE_DIR};
use crate::service::client::{daemon, instance};
use crate::service::{DaemonCall, DaemonError, DaemonStatus, Instance, MountSelection};
use crate::swarmforge::handoffd;
use crate::sys::Clock;
use crate::sys::process::{close_inherited_descriptors, own_command};

pub const COMMAND: &str = "serve";
/// How long to wait for a running daemon to mount. Its first start may have to recover a very large store.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Stops a daemon of another build, if one is running. Returns the roles that it had mounted.
pub fn stop_other_build(project: &Project) -> Result<Option<Vec<RoleName>>> {
    let checkout = &project.checkout;
    let Some(running) = instance::running(checkout)? else { return Ok(None) };
    if !daemon::is_other_build(&daemon::ask(checkout, running.pid, DaemonCall::Status, daemon::DAEMON_TIMEOUT)) {
        return Ok(None);
    }
    let mounts = instance::mounts_of(checkout)?;
    daemon::stop(checkout)?;
    let is_mounted = |role: &&Role| mounts.iter().any(|mount| mount.point == role.worktree.join(STORE_DIR));
    Ok(Some(project.roles.iter().filter(is_mounted).map(|role| role.name.clone()).collect()))
}

impl MountSelection {
    /// Adds the roles that a replaced daemon had mounted.
    pub fn including(self, mounted: Vec<RoleName>, project: &Project) -> Self {
        match self {
            Self::All | Self::AllIfPossible => self,
            _ if mounted.len() == project.roles.len() => Self::All,
            Self::Roles(roles) => Self::Roles([roles, mounted].concat()),
            Self::Nothing => Self::Roles(mounted),
        }
    }
}

/// The result of a launch: the daemon, if it started in this process and the caller must run it, and its status.
type Launched = (Option<Daemon>, DaemonStatus);

/// Starts a daemon unless one is running, and has it mount `selection`.
pub fn start(project: &Project, selection: &MountSelection, foreground: bool) -> Result<Launched> {
    let was_running = instance::running(&project.checkout)?.is_some();
    let (started, status) =
        if foreground { start_here(project, selection)? } else { (None, start_detached(project, selection)?) };
    if *selection == MountSelection::All && status.mounts.is_empty() {
        match started {
            // The daemon is in this process and mounted nothing, so only its pid file needs cleaning up.
            Some(_) => handoffd::remove_pid(&project.checkout)?,
            None if was_running => {}
            None => daemon::stop(&project.checkout)?,
        }
        bail!("no mailbox could be mounted: {}; `handoff-fs doctor` has the cure", status.warnings.join("; "));
    }
    Ok((started, status))
}

/// Starts a daemon in this process, or else has the running one mount `selection`.
fn start_here(project: &Project, selection: &MountSelection) -> Result<Launched> {
    const ATTEMPTS: usize = 100;
    let checkout = &project.checkout;
    let clock = Clock::system();
    let mut cause = DaemonError::TimedOut;
    for _ in 0..ATTEMPTS {
        if let Some(instance) = Instance::acquire(checkout, &clock)? {
            let daemon = Daemon::start(project.clone(), instance, selection)?;
            let status = daemon.status();
            return Ok((Some(daemon), status));
        }
        let pid = instance::running(checkout)?.and_then(|running| running.pid);
        match daemon::ask(checkout, pid, DaemonCall::Mount(selection.clone()), TIMEOUT) {
            Ok(status) => return Ok((None, status)),
            Err(error @ (DaemonError::TimedOut | DaemonError::Failed(_))) => return Err(error.into()),
            // Try again: the running daemon is stopping, or has just been killed.
            Err(error) => cause = error,
        }
        clock.sleep(Duration::from_millis(50));
    }
    Err(cause.into())
}

/// Spawns a background process that becomes the daemon, or asks the running one to mount. Returns the daemon's status.
fn start_detached(project: &Project, selection: &MountSelection) -> Result<DaemonStatus> {
    let mut command = own_command();
    command.arg("-C").arg(&project.checkout.root).arg(COMMAND).arg(serde_json::to_string(selection)?);
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let response: Result<DaemonStatus, String> =
        daemon::read_json(child.stdout.take().context("the daemon has no output")?).with_context(|| {
            format!("the daemon died while starting; see {}", project.checkout.log_file().display())
        })?;
    if response.is_err() {
        child.wait()?;
    } else {
        // `run` may outlive the daemon, which must not stay behind as a zombie.
        let _ = thread::Builder::new().name("reaper".to_owned()).spawn(move || child.wait());
    }
    response.map_err(|error| anyhow!(error))
}

/// Runs the background daemon process: reports the start-up result on stdout, then serves until stopped.
pub fn serve(project: Result<Project>, selection: &str) -> Result<()> {
    let started = project.and_then(|project| {
        rustix::process::setsid()?;
        // SAFETY: nothing in this process has opened a descriptor yet. What is closed here was inherited,
        // and holding it would keep the caller's pipes open, or its mounts busy, for as long as we run.
        unsafe { close_inherited_descriptors() };
        start_here(&project, &serde_json::from_str(selection)?)
    });
    let (daemon, response) = match started {
        Ok((daemon, status)) => (daemon, Ok(status)),
        Err(error) => (None, Err(format!("{error:#}"))),
    };
    let _ = daemon::write_json(io::stdout(), &response);
    rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
    daemon.map_or(Ok(()), Daemon::serve)
}
