//! Implements `role add` and `role remove`, which also work while the swarm is running.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};

use super::init::{self, NewRole};
use crate::agents::Presence;
use crate::agents::hooks::connect;
use crate::handoff::{RoleName, name};
use crate::inspect::history::find;
use crate::inspect::{Hop, Snapshot};
use crate::project::git::{self, TreeError, creation, exclude};
use crate::project::run_record::{current_attempt, is_served_by_run};
use crate::project::{
    Checkout, Confinement, Project, ReceiveMode, Role, RoleChange, RoleKind, STORE_DIR, SetupEdit, changed_files,
};
use crate::queue::{CopyState, LockWait, Swarm};
use crate::service::client::{daemon, instance};
use crate::service::{Agent, Control, DaemonCall, MountSelection};
use crate::store::Folder;
use crate::swarmforge::Policy;
use crate::sys::Clock;
use crate::sys::files::{move_durably, remove_any};
use crate::sys::text::{printable_path, quoted};

/// A progress event from adding or removing a role. Each is reported at once, as later steps may fail or be slow.
pub enum RoleEvent<'a> {
    /// The handoffs with these ids were reassigned to this role or pool.
    Reassigned(&'a [String], &'a RoleName),
    Removed,
    /// The mail store at the first path was not moved, because the destination (the second path) already has mail.
    MailLeftBehind(&'a Path, &'a Path),
    /// The role's worktree was kept, because handoff-fs did not create it.
    WorktreeKept(&'a Path),
    /// The path, if any, is where the repositories of its submodules are kept.
    WorktreeRemoved(Option<PathBuf>),
    WorktreeNotRemoved(&'a Path, TreeError),
}

/// Reports progress. It returns no error, so that a failure to print cannot stop a change half way.
type OnEvent<'a> = &'a dyn Fn(RoleEvent);

/// Adds a role with a worktree of its own, and returns the changed project. A role in the main checkout moves to one.
pub fn add(checkout: &Checkout, new: &NewRole, pool: Option<&RoleName>, on_event: OnEvent) -> Result<Project> {
    let _changing = checkout.lock_roles()?;
    let project = &Project::load_and_prepare(checkout.clone())?;
    let NewRole { name, mode, members } = new;
    Policy::of(&project.settings).require_own_delivery()?;
    ensure!(members.is_empty(), "add one role at a time, as in `handoff-fs role add {name}-1 --pool {name}`");
    let existing = project.role(name).ok();
    if let Some(in_main) = existing.filter(|it| it.worktree == checkout.root) {
        ensure!(pool.is_none(), "{name} exists, so this only gives it a worktree; leave out --pool");
        return move_out_of_main(project, in_main);
    }
    let role = Role::new(name, RoleKind::Agent, checkout.default_worktree(name), *mode);
    let mut edit = SetupEdit::read(checkout)?;
    if let Some(begun) = existing.filter(|_| checkout.unfinished_change(name) == Some(RoleChange::Add)) {
        edit.replace_role_row(name, &begun.to_row(checkout)?);
    } else {
        check_name_is_free(project, name)?;
        edit.add_role_row(&role.to_row(checkout)?);
    }
    if let Some(pool) = pool {
        edit.set_pool(pool, &[project.members_of(pool), std::slice::from_ref(name)].concat())?;
    }
    let planned = edit.check().context("nothing was changed, since the result would be wrong")?;
    init::check_can_make_worktree(checkout, &role)?;

    exclude::add(checkout, exclude::SWARM_DIRS)?;
    init::make_worktree(&planned, &role)?;
    // Install the hooks before saving the role, since its agent may start as soon as the role exists.
    connect::connect_new_role(project, &role)?;
    let former = project.other_mailboxes.iter().find(|other| other.name == *name).map(|other| &other.worktree);
    if former.is_some_and(|place| *place != role.worktree) {
        remove_store_without_mail(&role.worktree)?;
    }
    checkout.begin_addition(name)?;
    if let Some(place) = former.filter(|&place| *place != role.worktree) {
        move_mailbox(project, place, &role.worktree, on_event)?;
    }
    let changed = init::apply(checkout, &edit)?;
    refresh_mounts(checkout)?;
    if !has_mail(&checkout.mailbox_dir(name)) {
        remove_any(&checkout.mailbox_dir(name))?;
    }
    // Resume the role, in case an earlier `role remove` left its mailbox paused.
    Agent::of_role(&changed, changed.role(name)?).control(Control::Resume)?;
    checkout.end_change(name)?;
    Ok(changed)
}

fn check_name_is_free(project: &Project, name: &RoleName) -> Result<()> {
    let is_taken =
        |other: &Role| other.name.eq_ignore_case(name) && !matches!(other.kind, RoleKind::Former | RoleKind::Elsewhere);
    ensure!(
        !name.is_reserved_address() && !project.everyone().any(is_taken),
        "the name {name} is taken; choose another"
    );
    if project.is_elsewhere(name.as_str()) {
        let is_open = |hop: &Hop| is_open_for(hop, name) && hop.has_arrived;
        let is_busy = open_mail(&Snapshot::new(project.clone())?)?.iter().any(is_open);
        ensure!(!is_busy, "{name} has open mail on another machine, which would be done twice; end that first");
    }
    Ok(())
}

/// Gives a role that lives in the main checkout a worktree, and moves its mailbox there. It can be repeated.
fn move_out_of_main(project: &Project, old: &Role) -> Result<Project> {
    let checkout = &project.checkout;
    let name = &old.name;
    let role = Role { worktree: checkout.default_worktree(name), ..old.clone() };
    ensure!(
        project.roles_in(&old.worktree).count() == 1,
        "{name} shares its mailbox with another role; `role remove` it, and then add it again"
    );
    ensure!(current_attempt(checkout, name).is_none(), "`run` is working on a task of {name}; let that end first");
    let mut edit = SetupEdit::read(checkout)?;
    edit.replace_role_row(name, &role.to_row(checkout)?);
    let planned = edit.check()?;
    init::check_can_make_worktree(checkout, &role)?;
    exclude::add(checkout, exclude::SWARM_DIRS)?;
    init::make_worktree(&planned, &role)?;
    connect::connect_new_role(project, &role)?;

    ask_daemon(checkout, DaemonCall::Unmount(vec![name.clone()]))?;
    let source = old.worktree.join(STORE_DIR);
    let target = role.worktree.join(STORE_DIR);
    let swarm = Swarm::for_command(project.clone(), Arc::default());
    let mailbox = swarm.mailbox(&old.worktree).context("the role has no mailbox")?;
    let lock = mailbox.lock(LockWait::LastTry)?;
    ensure!(
        !(has_mail(&source) && has_mail(&target)),
        "{} has mail too; move it into {}, and try again",
        target.display(),
        source.display()
    );
    remove_store_without_mail(&role.worktree)?;
    checkout.begin_addition(name)?;
    if !target.exists() {
        move_store(&source, &target)?;
    }
    if let Err(error) = edit.write() {
        if !has_mail(&source) {
            move_store(&target, &source)?;
        }
        return Err(error.into());
    }
    drop(lock);
    let refreshed = refresh_mounts(checkout);
    // A sender that had not read the new roles yet has made the old mailbox again.
    for entry in fs::read_dir(source.join(Folder::New.path())).into_iter().flatten() {
        let entry = entry?;
        move_durably(&entry.path(), &target.join(Folder::New.path()).join(entry.file_name()))?;
    }
    refreshed?;
    Presence::forget(checkout, name)?;
    let changed = init::apply(checkout, &edit)?;
    checkout.end_change(name)?;
    Ok(changed)
}

/// Removes a role and its worktree, and keeps its history. Its open mail is reassigned to `heir`. It can be repeated.
pub fn remove(checkout: &Checkout, name: &RoleName, heir: Option<&RoleName>, on_event: OnEvent) -> Result<()> {
    let _changing = checkout.lock_roles()?;
    let project = &Project::load_and_prepare(checkout.clone())?;
    if let Some(former) = project.everyone().find(|role| role.name == *name && role.kind == RoleKind::Former) {
        heir.map(|heir| project.recipient(heir)).transpose()?;
        // An addition that was cut short may have moved the mail into a worktree.
        if former.worktree != checkout.mailbox_dir(name) {
            begin_removal(checkout, former)?;
        }
    } else {
        take_out_of_roles(project, project.role(name)?, heir, on_event)?;
    }
    refresh_mounts(checkout)?;
    Presence::forget(checkout, name)?;
    on_event(RoleEvent::Removed);

    let mut emptied_worktree = None;
    if let Some(RoleChange::Remove { worktree }) = checkout.unfinished_change(name) {
        wait_for_run(checkout, name);
        let project = &Project::load_and_prepare(checkout.clone())?;
        let is_unused = project.roles.iter().all(|role| role.worktree != worktree) && worktree.exists();
        let is_ours = checkout.other_project_at(&worktree).is_none();
        if is_unused && is_ours && move_mailbox(project, &worktree, &checkout.mailbox_dir(name), on_event)? {
            emptied_worktree = Some(worktree);
        }
        refresh_mounts(checkout)?;
    }
    let changed = Project::load_and_prepare(checkout.clone())?;
    if let (Some(heir), Ok(former)) = (heir, changed.mailbox_owner(name)) {
        // Reassign again, to catch mail that arrived while the role was being removed.
        reassign(&Agent::of_role(&changed, former), heir, on_event)?;
    }
    if let Some(worktree) = emptied_worktree {
        remove_worktree(project, &Role::new(name, RoleKind::Agent, worktree, ReceiveMode::Task), on_event);
    }
    Ok(checkout.end_change(name)?)
}

fn remove_worktree(project: &Project, role: &Role, on_event: OnEvent) {
    let checkout = &project.checkout;
    // Keep a worktree that is not at the default path or not in this repository, since the user created it.
    if role.worktree != checkout.default_worktree(&role.name) || !checkout.has_worktree(&role.worktree) {
        return on_event(RoleEvent::WorktreeKept(&role.worktree));
    }
    on_event(match creation::remove(checkout, role, Confinement::from_settings(project, role).as_ref()) {
        Ok(kept) => RoleEvent::WorktreeRemoved(kept),
        Err(error) => RoleEvent::WorktreeNotRemoved(&role.worktree, error),
    });
}

/// Empties the role's inbox, and makes it a former role whose mail is still in its worktree.
fn take_out_of_roles(project: &Project, role: &Role, heir: Option<&RoleName>, on_event: OnEvent) -> Result<()> {
    let (checkout, name) = (&project.checkout, &role.name);
    let (edit, was_paused) = plan_removal(project, role, heir)?;
    let agent = Agent::of_role(project, role);
    if role.worktree.exists() {
        // Pause the role first, so that it claims nothing while its unfinished mail is checked or reassigned.
        agent.control(Control::Pause { reason: None })?;
        let emptied = match heir {
            Some(heir) => reassign(&agent, heir, on_event),
            None => check_open_mail(&Snapshot::new(project.clone())?, name, None),
        };
        if emptied.is_err() && !was_paused {
            let _ = agent.control(Control::Resume);
        }
        emptied?;
    }
    if has_unshared_worktree(project, role) {
        begin_removal(checkout, role)?;
    }
    Ok(edit.write()?)
}

fn begin_removal(checkout: &Checkout, role: &Role) -> io::Result<()> {
    remove_store_without_mail(&checkout.mailbox_dir(&role.name))?;
    checkout.begin_removal(&role.name, &role.worktree)
}

/// Gives a `run` that serves the role time to end its attempt, keep the work and let go of the worktree.
fn wait_for_run(checkout: &Checkout, name: &RoleName) {
    const TIMEOUT: Duration = Duration::from_secs(60);
    let clock = Clock::system();
    let start = clock.instant();
    while is_served_by_run(checkout, name) && clock.since(start) < TIMEOUT {
        clock.back_off(start, Duration::from_millis(20));
    }
}

fn has_unshared_worktree(project: &Project, role: &Role) -> bool {
    role.worktree.exists() && project.roles_in(&role.worktree).count() == 1
}

/// Checks that the role can be removed, changing nothing. Returns the config edit, and whether the role is paused.
fn plan_removal<'a>(project: &'a Project, role: &Role, heir: Option<&RoleName>) -> Result<(SetupEdit<'a>, bool)> {
    let name = &role.name;
    let snapshot = Snapshot::new(project.clone())?;
    snapshot.swarm.policy.require_own_delivery()?;
    ensure!(project.roles.len() > 1, "{name} is the last role; add another first");
    if let Some(heir) = heir {
        project.recipient(heir)?;
        let is_gone_too = heir == name || project.members_of(heir) == std::slice::from_ref(name);
        ensure!(!is_gone_too, "{heir} would be gone too; name another with --to");
    }
    let is_hidden =
        snapshot.mailboxes.iter().any(|(mailbox, access)| mailbox.worktree == role.worktree && access.hides_mail());
    ensure!(!(role.worktree.exists() && is_hidden), "the mail of {name} cannot be read; run `handoff-fs doctor`");
    check_open_mail(&snapshot, name, heir)?;
    if has_unshared_worktree(project, role) && Checkout::is_worktree(&role.worktree) {
        check_committed(project, &role.worktree)?;
    }
    let mut edit = SetupEdit::read(&project.checkout)?;
    edit.remove_role_row(name);
    for pool in project.pools_of(name) {
        let mut members = project.members_of(pool).to_vec();
        members.retain(|member| member != name);
        let has_mail = open_mail(&snapshot)?.iter().any(|hop| is_open_for(hop, pool));
        ensure!(
            !members.is_empty() || !has_mail,
            "{name} is the last member of {pool}, which has mail waiting; add a member, or `move` that mail"
        );
        edit.set_pool(pool, &members)?;
    }
    edit.check().with_context(|| format!("the settings still name {name}"))?;
    Ok((edit, snapshot.paused_roles().contains(&name)))
}

/// Returns the delivery history of every handoff that is open in any mailbox.
pub(super) fn open_mail(snapshot: &Snapshot) -> Result<Vec<Hop>> {
    find::in_folders(snapshot, &Folder::OPEN)
}

fn is_open_for(hop: &Hop, name: &RoleName) -> bool {
    hop.to == name.as_str() && hop.state.is_open()
}

/// Fails if the role has unfinished mail and no `heir` to take it, or `heir` already has a copy of some of it.
fn check_open_mail(snapshot: &Snapshot, name: &RoleName, heir: Option<&RoleName>) -> Result<()> {
    let all = open_mail(snapshot)?;
    let own: Vec<&Hop> = all.iter().filter(|hop| is_open_for(hop, name)).collect();
    let Some(heir) = heir else {
        ensure!(own.is_empty(), "{name} has open mail ({}); say who gets it, with --to ROLE", own.len());
        return Ok(());
    };
    let is_own = |hop: &Hop| own.iter().any(|ours| ours.id == hop.id);
    let is_heirs_copy = |hop: &&Hop| hop.to == heir.as_str() && hop.state != CopyState::Moved && is_own(hop);
    if let Some(Hop { id, .. }) = all.iter().find(is_heirs_copy) {
        bail!("{heir} has its own copy of {id}; name another with --to, or run `handoff-fs cancel {id} --role {name}`");
    }
    Ok(())
}

fn reassign(agent: &Agent, heir: &RoleName, on_event: OnEvent) -> Result<()> {
    loop {
        let ids = agent.control(Control::Reassign { to: heir.clone() })?;
        if ids.is_empty() {
            return Ok(());
        }
        on_event(RoleEvent::Reassigned(&ids, heir));
    }
}

/// Asks the daemon, if it is running, to update its mounts after a role change, and waits for it to finish.
fn refresh_mounts(checkout: &Checkout) -> Result<()> {
    let told = ask_daemon(checkout, DaemonCall::Mount(MountSelection::Nothing));
    told.context("the roles have been changed, but the daemon has not followed; run `handoff-fs mount`")
}

fn ask_daemon(checkout: &Checkout, call: DaemonCall) -> Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(60);
    let Some(daemon) = instance::running(checkout)? else { return Ok(()) };
    Ok(daemon::ask(checkout, daemon.pid, call, TIMEOUT).map(drop)?)
}

/// Moves the mail store from directory `from` to `to`. Returns false, and moves nothing, if both have mail.
fn move_mailbox(project: &Project, from: &Path, to: &Path, on_event: OnEvent) -> Result<bool> {
    let source = from.join(STORE_DIR);
    let target = to.join(STORE_DIR);
    // An earlier try may have moved it, and the daemon may then have made an empty one in its place.
    if target.exists() && !has_mail(&source) {
        return Ok(true);
    }
    if has_mail(&target) {
        on_event(RoleEvent::MailLeftBehind(&source, &target));
        return Ok(false);
    }
    let swarm = Swarm::for_command(project.clone(), Arc::default());
    let _lock = swarm.mailbox(from).map(|mailbox| mailbox.lock(LockWait::LastTry)).transpose()?;
    move_store(&source, &target)
        .with_context(|| format!("cannot move {} to {}", source.display(), target.display()))?;
    Ok(true)
}

/// Clears the place to which a mailbox is to move. A store in that place shows that the move has been made.
fn remove_store_without_mail(dir: &Path) -> io::Result<()> {
    let store = dir.join(STORE_DIR);
    if has_mail(&store) { Ok(()) } else { remove_any(&store) }
}

/// Durably replaces `target` with `source`, copying if they are on different filesystems.
fn move_store(source: &Path, target: &Path) -> io::Result<()> {
    remove_any(target)?;
    if source.exists() { move_durably(source, target) } else { Ok(()) }
}

/// Whether there is a handoff anywhere below `dir`. An unreadable directory counts as having one.
fn has_mail(dir: &Path) -> bool {
    let Ok(mut entries) = fs::read_dir(dir) else { return dir.exists() };
    let holds_mail = |sub: &fs::DirEntry| sub.file_type().is_ok_and(|kind| kind.is_dir()) && has_mail(&sub.path());
    entries.any(|entry| entry.map_or(true, |entry| name::is_handoff(&entry.file_name()) || holds_mail(&entry)))
}

/// Fails if the worktree has uncommitted changes, or commits that are on no branch.
pub(super) fn check_committed(project: &Project, worktree: &Path) -> Result<()> {
    let path = printable_path(worktree);
    let changed = changed_files(worktree, Confinement::in_worktree(project, worktree).as_ref())
        .with_context(|| format!("cannot tell whether {path} has uncommitted work"))?;
    let named: Vec<String> = changed.iter().take(3).map(|change| quoted(&change.path.to_string_lossy())).collect();
    ensure!(changed.is_empty(), "{path} has uncommitted work, such as {}; commit or delete it", named.join(", "));
    let is_on_a_branch = git::is_head_on_a_branch(worktree)?;
    ensure!(is_on_a_branch, "{path} has commits that are on no branch; run `git branch NAME` there");
    Ok(())
}
