use std::path::PathBuf;

use anyhow::{Result, bail};

use crate::cli::{Globals, screen};
use crate::daemon::{Daemon, launch};
use crate::handoff::RoleName;
use crate::mount::fuse;
use crate::project::{Project, STORE_DIR};
use crate::service::{DaemonStatus, MountSelection};
use crate::sys::HAS_MOUNTS;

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
    // Warn if the shell is inside a mailbox. Check before the launch: a foreground daemon changes directory.
    let is_inside = |here: PathBuf| project.roles.iter().any(|role| here.starts_with(role.worktree.join(STORE_DIR)));
    if selection != MountSelection::Nothing && std::env::current_dir().is_ok_and(is_inside) {
        screen::print_error(
            "handoff-fs: note: a shell that is in a mailbox sees a new mount only after `cd \"$PWD\"`\n",
        )?;
    }
    project.checkout.recreate_setup_files()?;
    let selection = match launch::stop_other_build(project)? {
        Some(mounted) => {
            screen::print("The daemon of another build has been stopped.\n")?;
            selection.including(mounted, project)
        }
        None => selection,
    };
    let (daemon, report) = launch::start(project, &selection, options.foreground)?;
    let printed = print_mounts(project, &report);
    daemon.map_or(printed, Daemon::serve)
}

fn print_mounts(project: &Project, report: &DaemonStatus) -> Result<()> {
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
