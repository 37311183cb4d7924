//! `mount` and `unmount`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};

use crate::cli::{Globals, screen};
use crate::daemon::{Daemon, launch};
use crate::handoff::RoleName;
use crate::mount::fuse;
use crate::project::{Checkout, Project, STORE_DIR};
use crate::service::client::daemon::{self, DaemonCall, DaemonStatus, MountSelection};
use crate::service::client::instance::{self};
use crate::swarmforge::handoffd;
use crate::sys::HAS_MOUNTS;

/// Longer than any one operation, including one that waits for git.
pub const TIMEOUT: Duration = Duration::from_secs(15);

/// Start the daemon, and return once the mailboxes are served
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  handoff-fs mount\n  handoff-fs mount --role coder --role QA")]
pub struct MountArgs {
    /// Be the daemon, until SIGTERM or SIGINT
    #[arg(long)]
    foreground: bool,
    /// Mount only this role's worktree; the others are served as plain directories
    #[arg(long = "role", value_name = "ROLE")]
    roles: Vec<RoleName>,
    /// Mount nothing; only deliver and wake
    #[arg(long, conflicts_with = "roles")]
    no_fuse: bool,
    /// Where FUSE cannot be used, warn and carry on as with --no-fuse
    #[arg(long, conflicts_with_all = ["roles", "no_fuse"])]
    fuse_optional: bool,
}

pub fn run(globals: &Globals, options: MountArgs) -> Result<()> {
    let project = &globals.project()?;
    let named: Vec<RoleName> = project.roles_named(&options.roles)?.into_iter().map(|role| role.name.clone()).collect();
    let selection = match &options {
        _ if !HAS_MOUNTS => MountSelection::Nothing,
        MountArgs { no_fuse: true, .. } => MountSelection::Nothing,
        MountArgs { fuse_optional: true, .. } => MountSelection::AllIfPossible,
        MountArgs { roles, .. } if roles.is_empty() => MountSelection::All,
        _ => MountSelection::Roles(named),
    };
    if !project.roles.iter().any(|role| role.worktree.is_dir()) {
        bail!(
            "no role's worktree exists; correct column 3 of {}, or restore them with `git worktree add`",
            project.checkout.roles_file().display()
        );
    }
    if matches!(selection, MountSelection::All | MountSelection::Roles(_)) {
        fuse::check_access()?;
    }
    // Asked first, since a daemon in the foreground leaves its directory.
    let is_inside = |here: PathBuf| project.roles.iter().any(|role| here.starts_with(role.worktree.join(STORE_DIR)));
    if selection != MountSelection::Nothing && std::env::current_dir().is_ok_and(is_inside) {
        screen::print_error(
            "handoff-fs: note: a shell that is in a mailbox sees a new mount only after `cd \"$PWD\"`\n",
        )?;
    }
    project.checkout.put_back_setup()?;
    let selection = stop_other_build(project, selection)?;
    let was_running = instance::running(&project.checkout)?.is_some();
    let (daemon, report) = match options.foreground {
        true => launch::here(project, &selection)?,
        false => (None, launch::in_background(project, &selection)?),
    };
    if selection == MountSelection::All && report.mounts.is_empty() {
        match daemon {
            // Its guardian ends with this process, and nothing is mounted.
            Some(_) => handoffd::remove_pid(&project.checkout)?,
            None if was_running => {}
            None => unmount(&project.checkout, Vec::new())?,
        }
        bail!("no mailbox could be mounted: {}; `handoff-fs doctor` has the cure", report.warnings.join("; "));
    }
    let described = describe(project, &report);
    daemon.map_or(described, Daemon::serve)
}

/// Stops a daemon of another build. Returns `selection`, together with what that daemon had mounted.
fn stop_other_build(project: &Project, selection: MountSelection) -> Result<MountSelection> {
    let checkout = &project.checkout;
    let answer =
        instance::running(checkout)?.map(|daemon| daemon::ask(checkout, daemon.pid, DaemonCall::Status, TIMEOUT));
    if !answer.as_ref().is_some_and(daemon::is_other_build) {
        return Ok(selection);
    }
    let mounts = instance::mounts_of(checkout)?;
    unmount(checkout, Vec::new())?;
    screen::print("The daemon of another build has been stopped.\n")?;
    let mounted =
        project.roles.iter().filter(|role| mounts.iter().any(|mount| mount.point == role.worktree.join(STORE_DIR)));
    let mounted: Vec<RoleName> = mounted.map(|role| role.name.clone()).collect();
    Ok(match selection {
        MountSelection::All | MountSelection::AllIfPossible => selection,
        _ if mounted.len() == project.roles.len() => MountSelection::All,
        MountSelection::Roles(roles) => MountSelection::Roles([roles, mounted].concat()),
        MountSelection::Nothing => MountSelection::Roles(mounted),
    })
}

fn describe(project: &Project, report: &DaemonStatus) -> Result<()> {
    let (present, missing): (Vec<_>, Vec<_>) = project.roles.iter().partition(|role| role.worktree.exists());
    let missing =
        missing.iter().map(|role| format!("the worktree of {} is missing: {}", role.name, role.worktree.display()));
    for warning in missing.chain(report.warnings.iter().cloned()) {
        screen::warn(&warning)?;
    }
    let (mounted, plain): (Vec<_>, Vec<_>) =
        present.into_iter().partition(|role| report.mounts.contains_key(&role.worktree));
    for (roles, how) in [(mounted, "Mounted"), (plain, "Served as plain directories")] {
        if !roles.is_empty() {
            screen::print(&format!("{how}: {}\n", RoleName::join(roles.iter().map(|role| &role.name), ", ")))?;
        }
    }
    if report.leaves_delivery {
        screen::print("SwarmForge's handoffd does the delivering and waking.\n")?;
    }
    Ok(())
}

pub fn unmount(checkout: &Checkout, roles: Vec<RoleName>) -> Result<()> {
    if roles.is_empty() {
        return daemon::stop(checkout);
    }
    let Some(running) = instance::running(checkout)? else {
        Project::load(checkout.clone())?.roles_named(&roles)?;
        return daemon::clean_up(checkout);
    };
    daemon::ask(checkout, running.pid, DaemonCall::Unmount(roles), TIMEOUT)?;
    Ok(())
}

pub use daemon::clean_up as clear_up_after_daemon;
