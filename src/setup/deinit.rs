//! Implements `handoff-fs deinit`, which removes the swarm from a repository. It can be repeated if it is cut short.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;

use super::roles::{check_committed, open_mail};
use crate::agents::hooks::connect;
use crate::handoff::RoleName;
use crate::inspect::Snapshot;
use crate::programs::Program;
use crate::project::git::{self, Worktree, creation, exclude};
use crate::project::run_record::is_served_by_run;
use crate::project::{Checkout, Confinement, Project, Role, RoleKind, STORE_DIR, prompts};
use crate::service::client::{daemon, instance};
use crate::store::layout;
use crate::swarmforge::Policy;
use crate::sys::ProcessLock;
use crate::sys::files::{move_durably, remove_any};
use crate::sys::text::quoted;

/// What is left of a swarm.
pub struct Remains {
    pub mail_dir: PathBuf,
    /// The roles' branches that have commits of their own.
    pub branches: Vec<String>,
    /// How many refs under `refs/handoff-fs/` stay.
    pub refs: usize,
}

pub fn run(checkout: &Checkout) -> Result<Remains> {
    let _changing = checkout.lock_roles()?;
    let project = &Project::load(checkout.clone())?;
    check(project)?;
    daemon::stop(checkout)?;
    // Check again, since a daemon that stops sends what is left in the outboxes.
    check(project)?;
    for program in Program::all() {
        connect::disconnect(project, program, &[])?;
    }
    let mail_dir = checkout.git_dir.join(Timestamp::now().strftime("handoff-fs-mail-%Y%m%dT%H%M%SZ").to_string());
    fs::create_dir_all(&mail_dir)?;
    for role in project.everyone() {
        move_if_present(&role.worktree.join(STORE_DIR), &mail_dir.join("mailboxes").join(role.name.as_str()))?;
    }
    for role in &roles_with_worktree(project) {
        let is_deleted = !role.worktree.exists() && creation::was_begun(checkout, &role.worktree);
        if worktree_made_by_us(checkout, role).is_some()
            || is_deleted && role.worktree == checkout.default_worktree(&role.name)
        {
            creation::remove(checkout, role, Confinement::in_worktree(project, &role.worktree).as_ref()).with_context(
                || format!("the mail is in {}, but the worktree of {} stays", mail_dir.display(), role.name),
            )?;
        } else {
            remove_if_empty(&role.worktree.join(".swarmforge"));
        }
    }
    checkout.restore_git_files()?;
    let (branches, refs) = delete_merged_refs(project)?;
    remove_prompts(project, &mail_dir)?;
    remove_setup(checkout, &mail_dir)?;
    Ok(Remains { mail_dir, branches, refs })
}

fn check(project: &Project) -> Result<()> {
    let checkout = &project.checkout;
    let is_swarmforges = Policy::of(&project.settings).has_board || checkout.scripts_dir().is_dir();
    ensure!(!is_swarmforges, "SwarmForge has made this swarm; use `handoff-fs uninstall` and `unmount` instead");
    if let Some(role) = project.servable().find(|role| is_served_by_run(checkout, &role.name)) {
        bail!("`handoff-fs run` is serving {}; stop it first, with `handoff-fs down`", role.name);
    }
    ensure!(
        !ProcessLock::is_held(&checkout.relay_lock()),
        "`handoff-fs relay` is running; stop it first, with `handoff-fs down`"
    );
    let snapshot = Snapshot::new(project.clone())?;
    let is_hidden = snapshot.mailboxes.iter().any(|(mailbox, access)| mailbox.worktree.exists() && access.hides_mail());
    ensure!(!is_hidden, "a mailbox cannot be read; run `handoff-fs doctor`");
    let mut open = open_mail(&snapshot)?;
    open.retain(|hop| hop.state.is_open());
    if let Some(hop) = open.first() {
        let count = open.len();
        let subject = quoted(&hop.subject);
        bail!("mail is open ({count}), such as {subject} for {}; let it end, or run `handoff-fs cancel --all`", hop.to);
    }
    for tree in roles_with_worktree(project).iter().filter_map(|role| worktree_made_by_us(checkout, role)) {
        check_committed(project, &tree.top)?;
        if let Some(obstacle) =
            creation::obstacle_to_removal(&tree, Confinement::in_worktree(project, &tree.top).as_ref())?
        {
            bail!("{} cannot be removed: {obstacle}", tree.top.display());
        }
    }
    Ok(())
}

/// Includes `land`, even if the settings no longer have it.
fn roles_with_worktree(project: &Project) -> Vec<Role> {
    let land = project.other_mailboxes.iter().find(|role| role.name == RoleName::land() && role.kind != RoleKind::Pool);
    let land = land.map(|land| Role { kind: RoleKind::Land, ..land.clone() }.at_work(&project.checkout));
    project.roles.iter().cloned().chain(land).collect()
}

fn worktree_made_by_us(checkout: &Checkout, role: &Role) -> Option<Worktree> {
    checkout.linked_worktree(&role.worktree).filter(|tree| tree.top == checkout.default_worktree(&role.name))
}

/// Deletes the branches and refs of ours whose commits another branch has. Returns the branches and refs that stay.
fn delete_merged_refs(project: &Project) -> Result<(Vec<String>, usize)> {
    let repository = project.checkout.repository();
    let in_use = repository.checked_out_branches()?;
    let own: BTreeSet<String> = project.everyone().map(|role| creation::branch_of(&role.name)).collect();
    let own: Vec<String> = own.into_iter().filter(|branch| !in_use.contains(branch)).collect();
    let mut branches = repository.task_branches()?;
    branches.retain(|name, _| !in_use.iter().any(|branch| name.strip_prefix("refs/heads/") == Some(branch)));
    own.iter().try_for_each(|branch| repository.branch_tip(branch).map(|tip| branches.extend(tip)))?;
    let merged = repository.refs_on_a_branch(branches.clone(), &own)?;
    repository.delete_refs(&merged)?;
    branches.retain(|name, _| !merged.contains_key(name));

    let kept = repository.all_kept_refs()?;
    let merged = repository.refs_on_a_branch(kept.clone(), &[])?;
    repository.delete_refs(&merged)?;
    let names = branches.keys().filter_map(|name| name.strip_prefix("refs/heads/")).map(str::to_owned);
    Ok((names.collect(), kept.len() - merged.len()))
}

/// Moves the prompts that `init` has written, since the person may have edited them.
fn remove_prompts(project: &Project, mail_dir: &Path) -> Result<()> {
    let checkout = &project.checkout;
    let added = checkout.names_with_added_prompt();
    for name in added.iter().filter(|name| !git::is_tracked(&checkout.root.join(prompts::path_of(name)))) {
        let file = checkout.root.join(prompts::path_of(name));
        move_if_present(&file, &mail_dir.join("roles").join(layout::file_name(&file)))?;
        remove_if_empty(layout::parent(&file));
    }
    let mut names = added.iter().chain(project.everyone().map(|role| &role.name));
    Ok(names.try_for_each(|name| checkout.stop_hiding_prompt(name))?)
}

/// Removes the settings, the roles and the state directory. What a person may have written or may want is moved.
fn remove_setup(checkout: &Checkout, mail_dir: &Path) -> Result<()> {
    let settings = checkout.settings_file();
    if !git::is_tracked(&settings) {
        move_if_present(&settings, &mail_dir.join(layout::file_name(&settings)))?;
    }
    for dir in checkout.state_worth_keeping() {
        move_if_present(&dir, &mail_dir.join(layout::file_name(&dir)))?;
    }
    instance::remove_pid_lock(checkout)?;
    exclude::remove_copied_files(checkout)?;
    exclude::remove(checkout, exclude::SETTINGS_FILE)?;
    // The roles go last: until then, this is a project in which `deinit` can be run again.
    for path in [checkout.daemon_dir(), checkout.state_dir(), checkout.roles_file()] {
        remove_any(&path).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    remove_if_empty(layout::parent(&settings));
    for line in exclude::SWARM_DIRS.split_inclusive('\n') {
        if remove_if_empty(&checkout.root.join(line.trim_end())) {
            exclude::remove(checkout, line)?;
        }
    }
    Ok(())
}

fn move_if_present(source: &Path, target: &Path) -> Result<()> {
    if source.symlink_metadata().is_err() {
        return Ok(());
    }
    move_durably(source, target).with_context(|| format!("cannot move {} to {}", source.display(), target.display()))
}

/// Returns whether the directory is gone.
fn remove_if_empty(dir: &Path) -> bool {
    fs::remove_dir(dir).is_ok() || !dir.exists()
}
