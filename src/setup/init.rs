//! Implements `handoff-fs init`, which creates roles and worktrees in a repository that has no SwarmForge.

use std::collections::BTreeSet;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::prompts;
use crate::handoff::RoleName;
use crate::programs::Program;
use crate::project::git::{self, creation, exclude};
use crate::project::{self, Checkout, Confinement, Project, ReceiveMode, Role, RoleKind, SetupEdit};
use crate::queue::{self, LockWait, Swarm};
use crate::store::{if_present, is_covered_by_mount};
use crate::sys::files;
use crate::sys::text::quoted;

const MAX_MEMBERS: u32 = 200;

/// A role or pool to create, parsed from `ROLE`, `ROLE:batch`, `POOL:3` or `POOL:3:batch`.
#[derive(Clone, Debug)]
pub struct NewRole {
    pub name: RoleName,
    pub mode: ReceiveMode,
    /// A pool's members. Empty for a single role.
    pub members: Vec<RoleName>,
}

impl FromStr for NewRole {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        let (name, rest) = word.split_once(':').unwrap_or((word, ""));
        let (count, mode) = match rest.split_once(':').unwrap_or((rest, "")) {
            (count, mode) if count.starts_with(|first: char| first.is_ascii_digit() || first == '-') => {
                let size = count.parse().ok().filter(|size| (1..=MAX_MEMBERS).contains(size));
                (size.ok_or(format!("a pool has 1 to {MAX_MEMBERS} members, not {}", quoted(count)))?, mode)
            }
            _ => (0, rest),
        };
        let members = (1..=count).map(|number| format!("{name}-{number}").parse()).collect::<Result<_, _>>()?;
        Ok(Self { name: name.parse()?, mode: mode.parse()?, members })
    }
}

pub struct Initialized {
    pub project: Project,
    /// The roles, with their paths as written in `roles.tsv`.
    pub roles: Vec<Role>,
    pub had_settings: bool,
}

/// Makes the roles, their worktrees and their mailboxes.
///
/// With an `agent`, the main checkout is left to the person, each role gets a prompt, and a project that has no settings
/// gets those for `run`. `land_check` is a shell command.
pub fn run(
    checkout: &Checkout,
    wanted: &[NewRole],
    agent: Option<&Program>,
    land_check: Option<&str>,
) -> Result<Initialized> {
    let roles = plan(checkout, wanted, agent.is_none());
    let roles_text = roles.iter().map(|role| role.to_row(checkout)).collect::<Result<String, _>>()?;
    check(checkout, wanted, &roles_text)?;
    roles.iter().try_for_each(|role| check_can_make_worktree(checkout, role))?;
    // The lock is a file, so it is taken only now. Another `init` may have had it meanwhile.
    let _changing = checkout.lock_roles()?;
    check(checkout, wanted, &roles_text)?;
    let mut edit = SetupEdit::read(checkout)?;
    let had_settings = edit.settings_text.is_some();
    edit.roles_text = roles_text;
    if !had_settings && let Some(program) = agent {
        edit.settings_text = Some(include_str!("init-settings.toml").replace("@AGENT@", program.name));
        if wanted.iter().any(|role| role.name.eq_ignore_case(&RoleName::land())) {
            edit.remove_land()?;
        }
    }
    if let Some(check) = land_check {
        ensure!(!check.trim().is_empty(), "--check needs a command, such as 'cargo test'");
        edit.set_check(check)?;
    }
    for pool in wanted.iter().filter(|role| !role.members.is_empty()) {
        edit.set_pool(&pool.name, &pool.members)?;
    }
    let planned = edit.check()?;

    exclude::add(checkout, exclude::SWARM_DIRS)?;
    roles.iter().try_for_each(|role| make_worktree(&planned, role))?;
    if agent.is_some() {
        for (name, text) in prompts::for_roles(wanted, planned.land().is_some()) {
            checkout.add_prompt(name, &text).with_context(|| format!("cannot write the prompt of {name}"))?;
        }
    }
    Ok(Initialized { project: apply(checkout, &edit)?, roles, had_settings })
}

/// Gives each role a worktree path. With `uses_main`, the first gets the main checkout, unless it is in a pool.
fn plan(checkout: &Checkout, wanted: &[NewRole], uses_main: bool) -> Vec<Role> {
    let mut roles = Vec::new();
    for NewRole { name, mode, members } in wanted {
        let is_main = uses_main && roles.is_empty() && members.is_empty();
        for name in if members.is_empty() { std::slice::from_ref(name) } else { members } {
            let worktree = if is_main { checkout.root.clone() } else { checkout.default_worktree(name) };
            roles.push(Role::new(name, RoleKind::Agent, worktree, *mode));
        }
    }
    roles
}

/// Fails if the project has moved, is another user's or has other roles, or if a name is given twice.
fn check(checkout: &Checkout, wanted: &[NewRole], roles_text: &str) -> Result<()> {
    let loaded = Project::load_ignoring_settings(checkout.clone());
    if let Err(error @ (project::Error::Relocated(_) | project::Error::OtherOwner { .. })) = loaded {
        return Err(error.into());
    }
    if if_present(files::read(checkout.roles_file()))?.is_some_and(|existing| existing != roles_text.as_bytes()) {
        bail!("{} has other roles already; use `handoff-fs role`, or remove it first", checkout.roles_file().display());
    }
    let mut seen = BTreeSet::new();
    for name in wanted.iter().flat_map(|role| std::iter::once(&role.name).chain(&role.members)) {
        ensure!(seen.insert(name), "the role {name} is given twice");
    }
    Ok(())
}

/// Writes the set-up files, makes the mailboxes, and returns the changed project.
pub(super) fn apply(checkout: &Checkout, edit: &SetupEdit) -> Result<Project> {
    // If this edit creates the settings file, hide that file from `git status`.
    if edit.settings_text.is_some() && SetupEdit::read(checkout)?.settings_text.is_none() {
        exclude::add(checkout, exclude::SETTINGS_FILE)?;
    }
    edit.write()?;
    let project = Project::load_and_prepare(checkout.clone())?;
    let swarm = Swarm::for_command(project.clone(), Arc::default());
    for mailbox in swarm.mailboxes().filter(|mailbox| mailbox.worktree.exists()) {
        // Take the mailbox's lock, because that creates its directories. A mailbox locked by others already has them.
        if let Err(queue::Error::Disk(error)) = mailbox.lock(LockWait::Brief)
            && !is_covered_by_mount(&error)
        {
            return Err(error).with_context(|| format!("cannot make {}", mailbox.path().display()));
        }
    }
    Ok(project)
}

/// Checks that the role's worktree already belongs to this repository, or that git can create it.
pub(super) fn check_can_make_worktree(checkout: &Checkout, role: &Role) -> Result<()> {
    if role.worktree.exists() {
        let is_ours = checkout.has_worktree(&role.worktree) || creation::was_begun(checkout, &role.worktree);
        ensure!(is_ours, "{} is in the way, and is no worktree of this repository; move it", role.worktree.display());
        return Ok(());
    }
    git::resolve_revision(&checkout.root, "HEAD").context("a worktree needs a commit to start from; commit first")?;
    git::check_branch_name(&checkout.root, &creation::branch_of(&role.name))
        .with_context(|| format!("git cannot name a branch after the role {}; choose another name", role.name))
}

/// Makes the role's worktree, unless it is there and whole.
pub(super) fn make_worktree(project: &Project, role: &Role) -> Result<()> {
    let checkout = &project.checkout;
    if !creation::is_broken(checkout, role) {
        return Ok(());
    }
    // Confine git, since it may run a script that an agent has left in the worktree or on its branch.
    // A new worktree on a new branch needs no confinement: it has only the person's files.
    let is_new = creation::is_new(checkout, role)?;
    let confinement = if is_new { None } else { Confinement::from_settings(project, role) };
    let tree = creation::make(checkout, role, confinement.as_ref())
        .with_context(|| format!("cannot make the worktree of {}", role.name))?;
    // A submodule may be out of reach for now. That is no reason to refuse the role, and `run` says why at each task.
    let _ = Confinement::around_git(confinement.as_ref(), || creation::furnish(checkout, &tree));
    Ok(())
}
