//! Implements `connect` and `disconnect`, which add and remove handoff-fs's hooks in an agent program's settings.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::settings_file::{self, Hooks};
use crate::agents::presence::Presence;
use crate::agents::prompt;
use crate::handoff::RoleName;
use crate::programs::{Program, SettingsLocation};
use crate::project::git::{self, exclude};
use crate::project::{Project, Role};
use crate::service::client::instance;
use crate::store::{if_present, layout};
use crate::sys::files::{self, replace};

pub struct Connected<'a> {
    pub roles: Vec<&'a Role>,
    /// The roles that have no hooks, since git tracks their settings file.
    pub left_out: Vec<&'a Role>,
}

/// Adds our hooks for the named roles, or for all roles if `names` is empty.
///
/// A file that git tracks is never changed: an agent would commit the change, and later merges would conflict with it.
pub fn connect<'a>(project: &'a Project, program: &Program, names: &[RoleName]) -> Result<Connected<'a>> {
    let is_tracked = |role: &&Role| git::is_tracked(&settings_path(project, program, role));
    let (left_out, roles): (Vec<&Role>, Vec<&Role>) = selected_roles(project, names)?.into_iter().partition(is_tracked);
    let edits = edits_for(project, program, &roles, Hooks::Added)?;
    if !roles.is_empty() {
        exclude::add(&project.checkout, &exclude_lines(program))?;
    }
    for role in &roles {
        fs::create_dir_all(layout::parent(&role.worktree.join(program.settings_file)))?;
    }
    edits.iter().try_for_each(HooksEdit::apply)?;
    Ok(Connected { roles, left_out })
}

/// Adds or removes our hooks in the settings that the program reads in every project. Returns that file.
pub fn edit_user_settings(program: &Program, hooks: Hooks) -> Result<PathBuf> {
    let moved = program.headless.state_variable.and_then(env::var_os).map(PathBuf::from);
    let dir = moved.or_else(|| Some(env::home_dir()?.join(program.headless.state_dir))).context("HOME is not set")?;
    let file = dir.join(program.user_settings_file);
    ensure!(hooks == Hooks::Removed || !git::is_tracked(&file), "git tracks {}, so it is left alone", file.display());
    HooksEdit::of(&file, program, hooks)?.apply()?;
    Ok(file)
}

/// Installs hooks for a new role, for each agent program that an existing role has hooks for.
pub fn connect_new_role(project: &Project, role: &Role) -> Result<()> {
    for program in Program::all() {
        let has_hooks = |other| {
            let removal = HooksEdit::of(&settings_path(project, program, other), program, Hooks::Removed);
            removal.is_ok_and(|edit| edit.before != edit.after)
        };
        let file = settings_path(project, program, role);
        if project.roles.iter().any(has_hooks) && !git::is_tracked(&file) {
            fs::create_dir_all(layout::parent(&role.worktree.join(program.settings_file)))?;
            HooksEdit::of(&file, program, Hooks::Added)?.apply()?;
        }
    }
    Ok(())
}

/// Removes our hooks for the named roles, or for all roles if `names` is empty. Returns the roles.
pub fn disconnect<'a>(project: &'a Project, program: &Program, names: &[RoleName]) -> Result<Vec<&'a Role>> {
    let roles = selected_roles(project, names)?;
    let is_selected = |role: &Role| roles.iter().any(|selected| selected.worktree == role.worktree);
    let has_dir = |role: &Role| layout::parent(&role.worktree.join(program.settings_file)).is_dir();
    let stays_connected = |role: &Role| !is_selected(role) && has_dir(role) && role.worktree != project.checkout.root;
    let is_file_still_needed =
        program.settings_location == SettingsLocation::MainCheckout && project.roles.iter().any(stays_connected);
    if !is_file_still_needed {
        edits_for(project, program, &roles, Hooks::Removed)?.iter().try_for_each(HooksEdit::apply)?;
    }
    for role in &roles {
        let dirs = Path::new(program.settings_file).ancestors().skip(1).filter(|dir| !dir.as_os_str().is_empty());
        let roots = [&role.worktree, settings_root(project, program, role)];
        dirs.for_each(|dir| roots.iter().for_each(|root| _ = fs::remove_dir(root.join(dir))));
        if Presence::of(&project.checkout, &role.name).is_some_and(|presence| presence.program == program.name) {
            Presence::forget(&project.checkout, &role.name)?;
        }
    }
    let is_hidden = |file: PathBuf| file.exists() && !git::is_tracked(&file);
    if !project.roles.iter().any(|role| is_hidden(settings_path(project, program, role))) {
        exclude::remove(&project.checkout, &exclude_lines(program))?;
    }
    instance::request_rescan(&project.checkout);
    Ok(roles)
}

/// Prepares the edits of all the roles' files before any is written, so that one unreadable file leaves all unchanged.
fn edits_for(project: &Project, program: &Program, roles: &[&Role], hooks: Hooks) -> Result<Vec<HooksEdit>> {
    let files: BTreeSet<PathBuf> = roles.iter().map(|role| settings_path(project, program, role)).collect();
    files.iter().map(|file| HooksEdit::of(file, program, hooks)).collect()
}

/// Returns the named roles whose worktrees exist. A missing worktree is an error only if names were given.
fn selected_roles<'a>(project: &'a Project, names: &[RoleName]) -> Result<Vec<&'a Role>> {
    let mut roles = project.roles_named(names)?;
    for missing in roles.extract_if(.., |role| !role.worktree.is_dir()) {
        ensure!(names.is_empty(), "the worktree of {} is missing; restore it with `git worktree add`", missing.name);
    }
    Ok(roles)
}

/// The checkout whose settings file the role's agent reads.
fn settings_root<'a>(project: &'a Project, program: &Program, role: &'a Role) -> &'a Path {
    if program.settings_location == SettingsLocation::MainCheckout { &project.checkout.root } else { &role.worktree }
}

fn settings_path(project: &Project, program: &Program, role: &Role) -> PathBuf {
    settings_root(project, program, role).join(program.settings_file)
}

fn exclude_lines(program: &Program) -> String {
    format!("# handoff-fs connect {}\n/{}\n", program.name, program.settings_file)
}

/// A change to an agent program's settings file.
struct HooksEdit {
    /// The settings file's path with symlinks resolved, so that writing it does not replace a link.
    file: PathBuf,
    before: Option<String>,
    /// The file's new contents, or `None` if the file should not exist.
    after: Option<String>,
}

impl HooksEdit {
    fn of(file: &Path, program: &Program, hooks: Hooks) -> Result<Self> {
        let own_path = prompt::current_executable()?;
        let own_path = own_path.to_str().context("this program's own path is not UTF-8; move it")?;
        let cannot_read = || format!("{} cannot be read as settings, so nothing was changed", file.display());
        let before = if_present(files::read_to_string(file)).with_context(cannot_read)?;
        let mut after = None;
        if before.is_some() || hooks == Hooks::Added {
            let old = before.as_deref().unwrap_or("{}\n");
            let new = settings_file::with_hooks(old, program, own_path, hooks).with_context(cannot_read)?;
            // Delete a settings file that removing the hooks has emptied, unless git tracks it or it is a symlink.
            let is_emptied = before.as_ref() != Some(&new) && settings_file::is_empty(&new);
            if !is_emptied || git::is_tracked(file) || file.is_symlink() {
                after = Some(new);
            }
        }
        Ok(Self { file: file.canonicalize().unwrap_or(file.to_owned()), before, after })
    }

    fn apply(&self) -> Result<()> {
        let applied = match &self.after {
            after if *after == self.before => Ok(()),
            Some(text) => {
                fs::create_dir_all(layout::parent(&self.file)).and_then(|()| replace(&self.file, text.as_bytes()))
            }
            None => fs::remove_file(&self.file),
        };
        applied.with_context(|| format!("cannot write {}", self.file.display()))
    }
}
