//! `connect`: putting our hooks where an agent program finds them in each worktree, and taking them away.

use std::collections::BTreeSet;
use std::fs::{self};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use super::exclude;
use crate::agents::hooks::settings_file;
use crate::agents::presence::Presence;
use crate::agents::{Place, Program, prompt};
use crate::cli::screen;
use crate::handoff::RoleName;
use crate::project::{Project, Role, git};
use crate::service::client::instance;
use crate::store::{if_present, layout};
use crate::sys::child::run_with_timeout;
use crate::sys::files::replace;
use crate::sys::text::printable_path;

pub fn connect(project: &Project, program: &Program, names: &[RoleName]) -> Result<()> {
    let (roles, own_path) = (chosen(project, names)?, prompt::own_path()?);
    let own_path = own_path.to_str().context("this program's own path is not UTF-8; move it")?;
    let homes: BTreeSet<&Path> = roles.iter().map(|role| home_of(project, program, role)).collect();
    // Every file is read first, so that one which cannot be leaves them all as they were.
    let edits = homes.iter().map(|home| Edit::of(home, program, Some(own_path))).collect::<Result<Vec<_>>>()?;
    exclude::add(&project.checkout, &exclusion(program).each_ref().map(String::as_str))?;
    for role in &roles {
        fs::create_dir_all(layout::parent(&role.worktree.join(program.settings_file)))?;
    }
    edits.iter().try_for_each(Edit::apply)?;
    let mut text = format!("Connected to {program}: {}\n", RoleName::join(roles.iter().map(|role| &role.name), ", "));
    for home in homes.iter().filter(|home| is_tracked(home, program.settings_file)) {
        let file = printable_path(home.join(program.settings_file));
        text += &screen::paragraph(
            "",
            &format!(
                "git tracks {file}, and shows it as changed. It has a path of this machine, so do not commit that."
            ),
        );
    }
    screen::print(&(text + &screen::paragraph("Still to do: ", program.to_approve)))
}

/// Connects a role that is being added to the programs that the others are connected to.
pub fn like_the_others(project: &Project, role: &Role) -> Result<()> {
    let own_path = prompt::own_path()?;
    for program in Program::all() {
        let is_connected = |other: &Role| {
            Edit::of(home_of(project, program, other), program, None)
                .is_ok_and(|removal| removal.before != removal.after)
        };
        if project.roles.iter().any(is_connected) {
            fs::create_dir_all(layout::parent(&role.worktree.join(program.settings_file)))?;
            Edit::of(home_of(project, program, role), program, own_path.to_str())?.apply()?;
        }
    }
    Ok(())
}

pub fn disconnect(project: &Project, program: &Program, names: &[RoleName]) -> Result<()> {
    let roles = chosen(project, names)?;
    let is_chosen = |role: &Role| roles.iter().any(|chosen| chosen.worktree == role.worktree);
    let has_dir = |role: &Role| layout::parent(&role.worktree.join(program.settings_file)).is_dir();
    let is_the_file_shared = program.place == Place::MainCheckout
        && project.roles.iter().any(|role| !is_chosen(role) && has_dir(role) && role.worktree != project.checkout.root);
    let homes: BTreeSet<&Path> =
        roles.iter().filter(|_| !is_the_file_shared).map(|role| home_of(project, program, role)).collect();
    let edits = homes.iter().map(|home| Edit::of(home, program, None)).collect::<Result<Vec<_>>>()?;
    edits.iter().try_for_each(Edit::apply)?;
    for role in &roles {
        let dirs = Path::new(program.settings_file).ancestors().skip(1).filter(|dir| !dir.as_os_str().is_empty());
        dirs.for_each(|dir| _ = fs::remove_dir(role.worktree.join(dir)));
        if Presence::of(&project.checkout, &role.name).is_some_and(|presence| presence.program == program.name) {
            Presence::forget(&project.checkout, &role.name)?;
        }
    }
    if !project.roles.iter().any(|role| home_of(project, program, role).join(program.settings_file).exists()) {
        exclude::remove(&project.checkout, &exclusion(program).each_ref().map(String::as_str))?;
    }
    instance::request_rescan(&project.checkout);
    screen::print(&format!(
        "Disconnected from {program}: {}\n",
        RoleName::join(roles.iter().map(|role| &role.name), ", ")
    ))
}

fn chosen<'a>(project: &'a Project, names: &[RoleName]) -> Result<Vec<&'a Role>> {
    let (present, missing): (Vec<&Role>, Vec<&Role>) =
        project.roles_named(names)?.into_iter().partition(|role| role.worktree.is_dir());
    if let Some(role) = missing.first().filter(|_| !names.is_empty()) {
        anyhow::bail!("the worktree of {} is missing; restore it with `git worktree add`", role.name);
    }
    Ok(present)
}

/// The checkout whose settings file the role's agent reads.
fn home_of<'a>(project: &'a Project, program: &Program, role: &'a Role) -> &'a Path {
    if program.place == Place::MainCheckout { &project.checkout.root } else { &role.worktree }
}

fn exclusion(program: &Program) -> [String; 2] {
    [format!("# handoff-fs connect {}", program.name), format!("/{}", program.settings_file)]
}

fn is_tracked(worktree: &Path, file: &str) -> bool {
    run_with_timeout(git(worktree).args(["ls-files", "--", file]), Duration::from_secs(10))
        .is_ok_and(|listed| !listed.is_empty())
}

struct Edit {
    /// Without links, so that a link stays one.
    file: PathBuf,
    before: Option<String>,
    /// `None` if there is to be no file.
    after: Option<String>,
}

impl Edit {
    fn of(home: &Path, program: &Program, own_path: Option<&str>) -> Result<Self> {
        let file = home.join(program.settings_file);
        let untouched = || format!("{} cannot be read as settings, so nothing was changed", file.display());
        let before = if_present(fs::read_to_string(&file)).with_context(untouched)?;
        let after = match (&before, own_path) {
            (None, None) => None,
            _ => Some(
                settings_file::edited(before.as_deref().unwrap_or("{}\n"), program, own_path)
                    .with_context(untouched)?,
            ),
        };
        let is_left_over = |after: &String| {
            before.as_ref() != Some(after) && settings_file::is_empty(after) && !is_tracked(home, program.settings_file)
        };
        let after = after.filter(|after| !is_left_over(after) || file.is_symlink());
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
