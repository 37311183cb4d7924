//! Implements `connect` and `disconnect`, which add and remove handoff-fs's hooks in an agent program's settings.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::settings_file;
use crate::agents::presence::Presence;
use crate::agents::prompt;
use crate::handoff::RoleName;
use crate::programs::{Program, SettingsLocation};
use crate::project::git::{self, exclude};
use crate::project::{Project, Role};
use crate::service::client::instance;
use crate::store::{if_present, layout};
use crate::sys::files::replace;

pub struct Connected<'a> {
    pub roles: Vec<&'a Role>,
    /// The settings files that now contain handoff-fs's hooks and are tracked by git.
    pub tracked_files: Vec<PathBuf>,
}

/// Adds our hooks for the named roles, or for all roles if `names` is empty.
pub fn connect<'a>(project: &'a Project, program: &Program, names: &[RoleName]) -> Result<Connected<'a>> {
    let roles = selected_roles(project, names)?;
    let own_path = prompt::current_executable()?;
    let own_path = own_path.to_str().context("this program's own path is not UTF-8; move it")?;
    let roots: BTreeSet<&Path> = roles.iter().map(|role| settings_root(project, program, role)).collect();
    // Prepare all edits before writing any, so that one unreadable settings file leaves them all unchanged.
    let edits = roots.iter().map(|root| HooksEdit::of(root, program, Some(own_path))).collect::<Result<Vec<_>>>()?;
    exclude::add(&project.checkout, &exclude_lines(program))?;
    for role in &roles {
        fs::create_dir_all(layout::parent(&role.worktree.join(program.settings_file)))?;
    }
    edits.iter().try_for_each(HooksEdit::apply)?;
    let tracked = roots.iter().filter(|root| git::is_tracked(root, program.settings_file));
    Ok(Connected { roles, tracked_files: tracked.map(|root| root.join(program.settings_file)).collect() })
}

/// Installs hooks for a new role, for each agent program that an existing role has hooks for.
pub fn connect_new_role(project: &Project, role: &Role) -> Result<()> {
    let own_path = prompt::current_executable()?;
    for program in Program::all() {
        let has_hooks = |root| HooksEdit::of(root, program, None).is_ok_and(|edit| edit.before != edit.after);
        if project.roles.iter().any(|other| has_hooks(settings_root(project, program, other))) {
            fs::create_dir_all(layout::parent(&role.worktree.join(program.settings_file)))?;
            HooksEdit::of(settings_root(project, program, role), program, own_path.to_str())?.apply()?;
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
        let roots: BTreeSet<&Path> = roles.iter().map(|role| settings_root(project, program, role)).collect();
        let edits = roots.iter().map(|root| HooksEdit::of(root, program, None)).collect::<Result<Vec<_>>>()?;
        edits.iter().try_for_each(HooksEdit::apply)?;
    }
    for role in &roles {
        let dirs = Path::new(program.settings_file).ancestors().skip(1).filter(|dir| !dir.as_os_str().is_empty());
        let roots = [&role.worktree, settings_root(project, program, role)];
        dirs.for_each(|dir| roots.iter().for_each(|root| _ = fs::remove_dir(root.join(dir))));
        if Presence::of(&project.checkout, &role.name).is_some_and(|presence| presence.program == program.name) {
            Presence::forget(&project.checkout, &role.name)?;
        }
    }
    if !project.roles.iter().any(|role| settings_root(project, program, role).join(program.settings_file).exists()) {
        exclude::remove(&project.checkout, &exclude_lines(program))?;
    }
    instance::request_rescan(&project.checkout);
    Ok(roles)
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
    /// Prepares an edit that adds hooks running `own_path`, or removes handoff-fs's hooks if that is `None`.
    fn of(root: &Path, program: &Program, own_path: Option<&str>) -> Result<Self> {
        let file = root.join(program.settings_file);
        let cannot_read = || format!("{} cannot be read as settings, so nothing was changed", file.display());
        let before = if_present(fs::read_to_string(&file)).with_context(cannot_read)?;
        let mut after = None;
        if before.is_some() || own_path.is_some() {
            let old = before.as_deref().unwrap_or("{}\n");
            let new = settings_file::with_hooks(old, program, own_path).with_context(cannot_read)?;
            // Delete a settings file that removing the hooks has emptied, unless git tracks it or it is a symlink.
            let is_emptied = before.as_ref() != Some(&new) && settings_file::is_empty(&new);
            if !is_emptied || git::is_tracked(root, program.settings_file) || file.is_symlink() {
                after = Some(new);
            }
        }
        Ok(Self { file: file.canonicalize().unwrap_or(file), before, after })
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
