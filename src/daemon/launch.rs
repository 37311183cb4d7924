//! Getting a daemon to serve: asking the one that runs, or starting one here or in the background.

use std::fs::File;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};

use super::Daemon;
use crate::project::Project;
use crate::service::client::daemon::{self, DaemonCall, DaemonError, DaemonStatus, MountSelection};
use crate::service::client::instance::{self, Instance};
use crate::sys::Clock;
use crate::sys::process::{close_inherited_descriptors, own_command};

pub const COMMAND: &str = "serve";
/// Enough for a first start to recover a very large store.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Starts a daemon in this process, or else has the running one mount `selection`.
pub fn here(project: &Project, selection: &MountSelection) -> Result<(Option<Daemon>, DaemonStatus)> {
    const ATTEMPTS: usize = 100;
    let (checkout, clock) = (&project.checkout, Clock::system());
    let mut cause = DaemonError::TimedOut;
    for _ in 0..ATTEMPTS {
        if let Some(instance) = Instance::acquire(checkout, &clock)? {
            let daemon = Daemon::start(project.clone(), instance, selection, clock)?;
            let report = daemon.report();
            return Ok((Some(daemon), report));
        }
        let pid = instance::running(checkout)?.and_then(|running| running.pid);
        match daemon::ask(checkout, pid, DaemonCall::Mount(selection.clone()), TIMEOUT) {
            Ok(status) => return Ok((None, status)),
            Err(error @ (DaemonError::TimedOut | DaemonError::Failed(_))) => return Err(error.into()),
            // It is stopping, or has just been killed.
            Err(error) => cause = error,
        }
        clock.sleep(Duration::from_millis(50));
    }
    Err(cause.into())
}

/// As `here`, in a process of its own that outlives this one.
pub fn in_background(project: &Project, selection: &MountSelection) -> Result<DaemonStatus> {
    let mut command = own_command();
    command.arg("-C").arg(&project.checkout.root).arg(COMMAND).arg(serde_json::to_string(selection)?);
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let response: Result<DaemonStatus, String> =
        daemon::read_json(child.stdout.take().context("the daemon has no output")?).with_context(|| {
            format!("the daemon died while starting; see {}", project.checkout.log_file().display())
        })?;
    if response.is_err() {
        child.wait()?;
    }
    response.map_err(|error| anyhow!(error))
}

/// The process that `in_background` starts.
pub fn serve(project: Result<Project>, selection: &str) -> Result<()> {
    let started = project.and_then(|project| {
        rustix::process::setsid()?;
        // SAFETY: nothing in this process has opened a descriptor yet. What is closed here was inherited,
        // and holding it would keep the caller's pipes open, or its mounts busy, for as long as we run.
        unsafe { close_inherited_descriptors() };
        here(&project, &serde_json::from_str(selection)?)
    });
    let (daemon, response) = match started {
        Ok((daemon, report)) => (daemon, Ok(report)),
        Err(error) => (None, Err(format!("{error:#}"))),
    };
    let _caller_is_gone = daemon::write_json(io::stdout(), &response);
    rustix::stdio::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
    daemon.map_or(Ok(()), Daemon::serve)
}
