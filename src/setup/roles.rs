//! `role add` and `role remove`, on a swarm that may be running.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::init::{self, NewRole};
use super::{connect, exclude, worktrees};
use crate::agents::presence::Presence;
use crate::cli::screen;
use crate::handoff::{RoleName, name};
use crate::inspect::history::find;
use crate::inspect::history::hops::{self, Hop};
use crate::inspect::snapshot::Snapshot;
use crate::project::{Checkout, Project, Role, RoleKind, STORE_DIR, Setup};
use crate::service::Agent;
use crate::service::client::daemon::{self, DaemonCall, MountSelection};
use crate::service::client::instance;
use crate::service::request::Control;
use crate::store::{Folder, if_present, layout};
use crate::swarmforge::Policy;
use crate::sys::child::run_with_timeout;
use crate::sys::text::{printable, printable_path};

pub fn add(project: &Project, NewRole { name, mode, members }: &NewRole, pool: Option<&RoleName>) -> Result<()> {
    let (checkout, worktree) = (&project.checkout, worktrees::place_of(&project.checkout, name));
    Policy::of(&project.settings).require_own_delivery()?;
    ensure!(members.is_empty(), "add one role at a time, as in `handoff-fs role add {name}-1 --pool {name}`");
    let is_taken =
        |other: &Role| other.name.is_like(name) && !matches!(other.kind, RoleKind::Former | RoleKind::Elsewhere);
    ensure!(!name.is_special() && !project.everyone().any(is_taken), "the name {name} is taken; choose another");
    if project.is_elsewhere(name.as_str()) {
        let is_open = |hop: &Hop| hop.to == name.as_str() && hop.state.is_open() && hop.has_arrived;
        let is_busy = open_mail(&Snapshot::new(project.clone())?)?.iter().any(is_open);
        ensure!(!is_busy, "{name} has open mail on another machine, which would be done twice; end that first");
    }
    let mut setup = Setup::read(checkout)?;
    setup.add_row(&worktrees::row(checkout, name, *mode, &worktree)?);
    if let Some(pool) = pool {
        setup.set_pool(pool, &[project.members_of(pool), std::slice::from_ref(name)].concat())?;
    }
    setup.check().context("nothing was changed, since the result would be wrong")?;
    worktrees::check(checkout, name, &worktree)?;

    exclude::add(checkout, &exclude::SWARM)?;
    worktrees::make(checkout, name, &worktree)?;
    let home = checkout.home_of(name);
    if home.exists() && move_mailbox(&home, &worktree)? {
        fs::remove_dir_all(home)?;
    }
    // Its agent may be started as soon as the role is there, so its hooks come first.
    let role = Role { name: name.clone(), kind: RoleKind::Agent, worktree, tmux_session: String::new(), mode: *mode };
    connect::like_the_others(project, &role)?;
    init::write(checkout, &setup)?;
    let changed = Project::load_and_prepare(checkout.clone())?;
    init::make_mailboxes(&changed)?;
    tell_daemon(checkout)?;
    // It was paused when it was last removed.
    Agent::of_role(&changed, changed.role(name)?).control(Control::Resume)?;

    let mut text = format!("ADDED: {name} {}\n", printable_path(&role.worktree));
    text.extend(
        pool.map(|pool| format!("Mail to {pool} goes to one of: {}\n", RoleName::join(changed.members_of(pool), ", "))),
    );
    screen::print(&text)
}

pub fn remove(project: &Project, name: &RoleName, heir: Option<&RoleName>) -> Result<()> {
    let (checkout, role) = (&project.checkout, project.role(name)?);
    let (setup, was_paused) = plan_removal(project, role, heir)?;
    let agent = Agent::of_role(project, role);
    if role.worktree.exists() {
        // From here on it takes nothing more, so what it has can be counted.
        agent.control(Control::Pause { reason: None })?;
        let emptied = match heir {
            Some(heir) => reassign(&agent, name, heir),
            None => check_open_mail(&Snapshot::new(project.clone())?, name, None),
        };
        emptied.inspect_err(|_| _ = (!was_paused).then(|| agent.control(Control::Resume)))?;
    }
    setup.write()?;
    tell_daemon(checkout)?;
    Presence::forget(checkout, name)?;
    screen::print(&format!("REMOVED: {name}\n"))?;
    if is_its_own(project, role) && move_mailbox(&role.worktree, &checkout.make_home(name)?)? {
        tell_daemon(checkout)?;
        // Mail may have come in the last moment.
        let changed = Project::load_and_prepare(checkout.clone())?;
        let former = Agent::of_role(&changed, changed.anyone(name)?);
        heir.map(|heir| reassign(&former, name, heir)).transpose()?;
        clear_worktree(checkout, role)?;
    }
    Ok(())
}

fn is_its_own(project: &Project, role: &Role) -> bool {
    role.worktree.exists() && project.roles_in(&role.worktree).count() == 1
}

/// Checks all that could stop a removal, and changes nothing. Also says whether the role is paused.
fn plan_removal<'a>(project: &'a Project, role: &Role, heir: Option<&RoleName>) -> Result<(Setup<'a>, bool)> {
    let (name, snapshot) = (&role.name, Snapshot::new(project.clone())?);
    snapshot.swarm.policy.require_own_delivery()?;
    ensure!(project.roles.len() > 1, "{name} is the last role; add another first");
    if let Some(heir) = heir {
        project.addressee(heir)?;
        ensure!(
            heir != name && project.members_of(heir) != std::slice::from_ref(name),
            "{heir} would be gone too; name another with --to"
        );
    }
    let is_hidden =
        snapshot.mailboxes.iter().any(|(mailbox, reach)| mailbox.worktree == role.worktree && reach.hides_mail());
    ensure!(!(role.worktree.exists() && is_hidden), "the mail of {name} cannot be read; run `handoff-fs doctor`");
    check_open_mail(&snapshot, name, heir)?;
    if is_its_own(project, role) && Checkout::is_worktree(&role.worktree) {
        worktrees::check_committed(&role.worktree)?;
    }
    let mut setup = Setup::read(&project.checkout)?;
    setup.remove_row(name);
    for pool in project.pools_of(name) {
        let members: Vec<RoleName> =
            project.members_of(pool).iter().filter(|&member| member != name).cloned().collect();
        let waiting = open_mail(&snapshot)?.iter().filter(|hop| hop.to == pool.as_str() && hop.state.is_open()).count();
        ensure!(
            !members.is_empty() || waiting == 0,
            "{name} is the last member of {pool}, which has mail waiting; add a member, or `move` that mail"
        );
        setup.set_pool(pool, &members)?;
    }
    setup.check().with_context(|| format!("the settings still name {name}"))?;
    Ok((setup, snapshot.paused_roles().contains(&name)))
}

/// Every hop of the handoffs that are open anywhere.
fn open_mail(snapshot: &Snapshot) -> Result<Vec<Hop>> {
    find::in_folders(snapshot, &[Folder::New, Folder::InProcess])
}

fn check_open_mail(snapshot: &Snapshot, name: &RoleName, heir: Option<&RoleName>) -> Result<()> {
    let all = open_mail(snapshot)?;
    let own: Vec<&Hop> = all.iter().filter(|hop| hop.to == name.as_str() && hop.state.is_open()).collect();
    let Some(heir) = heir else {
        ensure!(own.is_empty(), "{name} has open mail ({}); say who gets it, with --to ROLE", own.len());
        return Ok(());
    };
    let is_theirs_too =
        |hop: &&Hop| hop.to == heir.as_str() && hop.state != hops::State::Moved && own.iter().any(|it| it.id == hop.id);
    if let Some(Hop { id, .. }) = all.iter().find(is_theirs_too) {
        bail!("{heir} has its own copy of {id}; name another with --to, or run `handoff-fs cancel {id} --role {name}`");
    }
    Ok(())
}

fn reassign(agent: &Agent, name: &RoleName, heir: &RoleName) -> Result<()> {
    loop {
        let ids = agent.control(Control::Reassign { to: heir.clone() })?;
        if ids.is_empty() {
            return Ok(());
        }
        let line = |id: &String| format!("MOVED: {} {name} to {heir}\n", printable(id));
        screen::print(&ids.iter().map(line).collect::<String>())?;
    }
}

/// Returns once the daemon, if there is one, has mounted and unmounted to suit the roles.
fn tell_daemon(checkout: &Checkout) -> Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(60);
    let Some(daemon) = instance::running(checkout)? else { return Ok(()) };
    let told = daemon::ask(checkout, daemon.pid, DaemonCall::Mount(MountSelection::Nothing), TIMEOUT);
    told.map(drop).context("the roles have been changed, but the daemon has not followed; run `handoff-fs mount`")
}

/// Moves a store from one directory to another. Returns false, and leaves it, if there is other mail in its way.
fn move_mailbox(from: &Path, to: &Path) -> Result<bool> {
    const COPY_TIME_LIMIT: Duration = Duration::from_secs(60 * 60);
    let (source, target) = (from.join(STORE_DIR), to.join(STORE_DIR));
    if has_mail(&target) {
        let (source, target) = (printable_path(source), printable_path(target));
        return screen::warn(&format!("the mail in {source} stays there, since {target} has other mail"))
            .map(|()| false);
    }
    let moved = || -> Result<()> {
        if_present(fs::remove_dir_all(&target))?;
        fs::create_dir_all(layout::parent(&target))?;
        let is_elsewhere = match if_present(fs::rename(&source, &target)) {
            Err(error) if error.kind() == std::io::ErrorKind::CrossesDevices => true,
            renamed => renamed.map(|_| false)?,
        };
        if is_elsewhere {
            run_with_timeout(Command::new("cp").args(["-Rp", "--"]).args([&source, &target]), COPY_TIME_LIMIT)?;
            rustix::fs::sync();
            // On macOS only this makes the drive empty its cache.
            fs::File::open(&target)?.sync_all()?;
            fs::remove_dir_all(&source)?;
        }
        Ok([layout::parent(&target), to].iter().try_for_each(|dir| fs::File::open(dir)?.sync_all())?)
    };
    moved().map(|()| true).with_context(|| format!("cannot move {} to {}", source.display(), target.display()))
}

/// What cannot be read may have mail in it.
fn has_mail(dir: &Path) -> bool {
    let is_or_has_mail = |entry: fs::DirEntry| {
        name::is_handoff(&entry.file_name())
            || entry.file_type().is_ok_and(|kind| kind.is_dir()) && has_mail(&entry.path())
    };
    fs::read_dir(dir)
        .map_or_else(|_| dir.exists(), |mut entries| entries.any(|entry| entry.map_or(true, is_or_has_mail)))
}

/// Only a worktree where `init` would have put it is removed. Any other is the person's own.
fn clear_worktree(checkout: &Checkout, Role { name, worktree, .. }: &Role) -> Result<()> {
    let place = printable_path(worktree);
    if *worktree != worktrees::place_of(checkout, name) || !worktrees::is_ours(checkout, worktree) {
        return screen::print(&format!("Its history is kept, and {place} is left as it is.\n"));
    }
    match worktrees::remove(checkout, worktree) {
        Ok(()) => screen::print("Its history and its branch are kept, and its worktree is gone.\n"),
        Err(error) => screen::warn(&format!("its history is kept, but {place} could not be removed: {error:#}")),
    }
}
