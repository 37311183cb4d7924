//! Starting a daemon in the foreground or the background, or handing the request to the one that is running.

use std::fs::File;
use std::process::Stdio;
use std::time::Duration;
use std::{io, thread};

use anyhow::{Context, Result, anyhow, bail};

use super::holder::Holder;
use super::server::Start;
use crate::handoff::RoleName;
use crate::mount::fuse;
use crate::project::{Checkout, Project, Role, STORE_DIR};
use crate::service::client::daemon::{self, START_TIMEOUT};
use crate::service::client::instance;
use crate::service::{DaemonCall, DaemonError, DaemonStatus, Instance, MountSelection};
use crate::sys::process::{self, own_command};
use crate::sys::{Clock, HAS_MOUNTS};

pub const COMMAND: &str = "serve";

/// What has become of a daemon of another build.
pub enum OtherBuild {
    Replaced,
    /// It could not pass on its mounts, which were those of these roles.
    Stopped(Vec<RoleName>),
}

/// Replaces or else stops a daemon of another build, if one is running.
pub fn end_other_build(project: &Project) -> Result<Option<OtherBuild>> {
    let checkout = &project.checkout;
    let Some(running) = instance::running(checkout)? else { return Ok(None) };
    if !daemon::is_other_build(&daemon::ask(checkout, running.pid, DaemonCall::Status, daemon::DAEMON_TIMEOUT)) {
        return Ok(None);
    }
    let mounts = instance::mounts_of(checkout)?;
    if daemon::replace(checkout, running.pid) {
        return Ok(Some(OtherBuild::Replaced));
    }
    daemon::stop(checkout)?;
    let is_mounted = |role: &&Role| mounts.iter().any(|mount| mount.point == role.worktree.join(STORE_DIR));
    Ok(Some(OtherBuild::Stopped(project.roles.iter().filter(is_mounted).map(|role| role.name.clone()).collect())))
}

impl MountSelection {
    /// Selects every role where FUSE can be used, and otherwise none.
    pub fn best_possible() -> Self {
        if HAS_MOUNTS && fuse::check_access().is_ok() { Self::AllIfPossible } else { Self::Nothing }
    }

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

/// The result of a launch: the holder, if that is this process and the caller must run it, and the daemon's status.
type Launched = (Option<Holder>, DaemonStatus);

/// Starts a daemon unless one is running, and has it mount `selection`.
pub fn start(project: &Project, selection: &MountSelection, foreground: bool) -> Result<Launched> {
    let was_running = instance::running(&project.checkout)?.is_some();
    let (started, status) = if foreground {
        start_here(&project.checkout, selection)?
    } else {
        (None, start_detached(project, selection)?)
    };
    if *selection == MountSelection::All && status.mounts.is_empty() {
        match started {
            Some(holder) => holder.stop()?,
            None if was_running => {}
            None => daemon::stop(&project.checkout)?,
        }
        bail!("no mailbox could be mounted: {}; `handoff-fs doctor` has the cure", status.warnings.join("; "));
    }
    Ok((started, status))
}

/// Starts a daemon with this process as its holder, or else has the running one mount `selection`.
fn start_here(checkout: &Checkout, selection: &MountSelection) -> Result<Launched> {
    const ATTEMPTS: usize = 100;
    let clock = Clock::system();
    let mut cause = DaemonError::TimedOut;
    for _ in 0..ATTEMPTS {
        if let Some(instance) = Instance::acquire(checkout, &clock)? {
            let note = serde_json::to_string(&Start::First(selection.clone()))?;
            let (holder, status) = Holder::start(checkout.clone(), instance, note)?;
            return Ok((Some(holder), serde_json::from_str(&status)?));
        }
        let pid = instance::running(checkout)?.and_then(|running| running.pid);
        match daemon::ask(checkout, pid, DaemonCall::Mount(selection.clone()), START_TIMEOUT) {
            Ok(status) => return Ok((None, status)),
            Err(error @ (DaemonError::TimedOut | DaemonError::Failed(_))) => return Err(error.into()),
            // Try again: the running daemon is stopping, or has just been killed.
            Err(error) => cause = error,
        }
        clock.sleep(Duration::from_millis(50));
    }
    Err(cause.into())
}

/// Spawns a background process that becomes the holder, or asks the running one to mount. Returns the daemon's status.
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
        // `run` may outlive the holder, which must not stay behind as a zombie.
        let _ = thread::Builder::new().name("reaper".to_owned()).spawn(move || child.wait());
    }
    response.map_err(|error| anyhow!(error))
}

/// Runs the background process: reports the start-up result on stdout, and then is the holder until it is stopped.
pub fn serve(checkout: Result<Checkout>, selection: &str) -> Result<()> {
    let started = checkout.and_then(|checkout| {
        // SAFETY: nothing in this process has a descriptor open yet.
        unsafe { process::detach() }?;
        start_here(&checkout, &serde_json::from_str(selection)?)
    });
    let (holder, response) = match started {
        Ok((holder, status)) => (holder, Ok(status)),
        Err(error) => (None, Err(format!("{error:#}"))),
    };
    let _ = daemon::write_json(io::stdout(), &response);
    rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
    holder.map_or(Ok(()), Holder::run)
}
