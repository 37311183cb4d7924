use std::time::Duration;

use anyhow::{Result, bail};

use super::mount;
use crate::agents::run::{self, RunOptions};
use crate::cli::{Globals, screen};
use crate::daemon::up::{self, Program};
use crate::handoff::RoleName;
use crate::inspect::readiness;
use crate::project::run_record::is_served_by_run;
use crate::project::{Project, RoleKind};
use crate::service::MountSelection;
use crate::sys::text::printable_path;
use crate::sys::{Clock, ProcessLock};

/// Mount, start run and the relay, and restart whatever dies
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs up && handoff-fs send --to lead -m 'what is wanted'")]
pub struct UpArgs {
    /// Stay until SIGTERM or SIGINT, and then end it all; this is for a service manager
    #[arg(long)]
    foreground: bool,
    /// Mount nothing; serve the mailboxes as plain directories
    #[arg(long)]
    no_fuse: bool,
}

pub fn run(globals: &Globals, args: UpArgs) -> Result<()> {
    let project = &globals.project()?;
    let checkout = &project.checkout;
    let served = roles_for_run(project)?;
    let selection = if args.no_fuse { MountSelection::Nothing } else { MountSelection::best_possible() };
    if up::end_unlike(checkout, &selection)? {
        screen::print("An `up` of another build, or with other flags, has been stopped.\n")?;
    }
    mount::start(project, selection.clone(), false)?;
    if project.settings.relay.is_some() && !Program::Relay.is_wanted(project) {
        screen::warn("the settings have [relay], but this build has none; install it again with `--features relay`")?;
    }
    if args.foreground {
        return up::run_in_foreground(checkout, &selection);
    }
    up::start(checkout, &selection)?;
    print_started(project, &served)
}

/// Returns the roles that `run` will serve. Fails now if it would fail to start, since nobody would see that later.
fn roles_for_run(project: &Project) -> Result<Vec<RoleName>> {
    if !Program::Run.is_wanted(project) {
        return Ok(Vec::new());
    }
    let options = RunOptions {
        roles: Vec::new(),
        until_idle: false,
        is_for_up: true,
        timeout: None,
        command: Vec::new(),
        start_daemon: up::await_daemon,
    };
    run::check_start(project, &options)?;
    Ok(project.servable().filter(|role| options.wants(project, role)).map(|role| role.name.clone()).collect())
}

/// Waits for `run` and the relay to begin, so that the next command finds them.
fn print_started(project: &Project, served: &[RoleName]) -> Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(5);
    let checkout = &project.checkout;
    let has_relay = Program::Relay.is_wanted(project);
    let clock = Clock::system();
    let start = clock.instant();
    while !served.iter().all(|role| is_served_by_run(checkout, role))
        || has_relay && !ProcessLock::is_held(&checkout.relay_lock())
    {
        if clock.since(start) > TIMEOUT {
            bail!(
                "not all has started, though it is still being tried; see {}",
                printable_path(checkout.up_log_file())
            );
        }
        clock.back_off(start, Duration::from_millis(20));
    }
    if !served.is_empty() {
        screen::print(&format!("Served by run: {}\n", RoleName::join(served, ", ")))?;
    }
    if has_relay {
        screen::print("The relay has started.\n")?;
    }
    let has_agent = project.servable().any(|role| role.kind == RoleKind::Agent && served.contains(&role.name));
    if !has_agent && Program::Run.is_wanted(project) {
        screen::print("No agent is started, since the settings have no `agent` or `command` under [run].\n")?;
    }
    readiness::before_start(project).iter().try_for_each(|problem| screen::print(&screen::attention(&problem.line())))
}
