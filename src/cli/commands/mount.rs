use std::path::PathBuf;

use anyhow::{Result, bail};

use crate::cli::{Globals, screen};
use crate::daemon::holder::Holder;
use crate::daemon::launch::{self, OtherBuild};
use crate::handoff::RoleName;
use crate::mount::fuse;
use crate::project::{Project, STORE_DIR};
use crate::service::{DaemonStatus, MountSelection};
use crate::sys::HAS_MOUNTS;

/// Start the daemon, and return once the mailboxes are served
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  handoff-fs mount\n  handoff-fs mount --role coder --role QA")]
pub struct MountArgs {
    /// Stay until SIGTERM or SIGINT, and then unmount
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
    start(project, selection, options.foreground)
}

/// Starts the daemon or has it mount `selection`, and prints what is served. In the foreground, returns at its end.
pub fn start(project: &Project, selection: MountSelection, foreground: bool) -> Result<()> {
    if !project.roles.iter().any(|role| role.worktree.is_dir()) {
        bail!(
            "no role's worktree exists; correct column 3 of {}, or restore them with `git worktree add`",
            project.checkout.roles_file().display()
        );
    }
    if matches!(selection, MountSelection::All | MountSelection::Roles(_)) {
        fuse::check_access()?;
    }
    // Warn if the shell is inside a mailbox. Check before the launch: a holder in the foreground changes directory.
    let is_inside = |here: PathBuf| project.roles.iter().any(|role| here.starts_with(role.worktree.join(STORE_DIR)));
    if selection != MountSelection::Nothing && std::env::current_dir().is_ok_and(is_inside) {
        screen::print_error(
            "handoff-fs: note: a shell that is in a mailbox sees a new mount only after `cd \"$PWD\"`\n",
        )?;
    }
    project.checkout.recreate_setup_files()?;
    let selection = match launch::end_other_build(project)? {
        Some(OtherBuild::Replaced) => {
            screen::print("The daemon of another build has been replaced.\n").map(|()| selection)?
        }
        Some(OtherBuild::Stopped(mounted)) => {
            screen::print("The daemon of another build has been stopped.\n")?;
            selection.including(mounted, project)
        }
        None => selection,
    };
    let (holder, report) = launch::start(project, &selection, foreground)?;
    let printed = print_mounts(project, &report);
    holder.map_or(printed, Holder::run)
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
