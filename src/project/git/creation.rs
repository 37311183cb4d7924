//! Makes and removes the worktrees of roles. One that is half made, or was deleted in whole or in part, is made again.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use jiff::Timestamp;

use super::status::OUTSIDE_SWARM;
use super::{CHECKOUT_TIMEOUT, TreeError, TreeResult, Worktree, includes, locks, refs, submodules, worktree};
use crate::handoff::RoleName;
use crate::project::checkout::Checkout;
use crate::project::confinement::Confinement;
use crate::project::paths::dir_entries;
use crate::project::roles::Role;
use crate::sys::child::run_with_timeout;
use crate::sys::files::{self, move_durably, remove_any, replace};
use crate::sys::text::quoted;

/// What git writes to a worktree's `locked` file until its files are all there.
const INITIALIZING: &str = "initializing";

/// The branch that `init` and `role add` give a role.
pub fn branch_of(role: &RoleName) -> String {
    format!("swarmforge-{role}")
}

/// Whether the role is meant to have a linked worktree, and that is missing or not whole.
pub fn is_broken(checkout: &Checkout, role: &Role) -> bool {
    let top = &role.worktree;
    match Worktree::at(top) {
        Some(tree) => {
            tree.common_dir == checkout.git_dir && tree.name().is_some() && is_half_made(&tree)
                || is_link_cut_short(checkout, top)
        }
        None => *top == checkout.default_worktree(&role.name) || registration(checkout, top).is_some(),
    }
}

/// Whether the directory `top` is what is left of a worktree of this repository, or has no file at all.
pub fn was_begun(checkout: &Checkout, top: &Path) -> bool {
    registration(checkout, top).is_some() || top.is_dir() && dir_entries(top).next().is_none()
}

/// Whether the role has never had a worktree or a branch, or nothing is left of them.
pub fn is_new(checkout: &Checkout, role: &Role) -> TreeResult<bool> {
    let has_worktree = role.worktree.exists() || registration(checkout, &role.worktree).is_some();
    Ok(!has_worktree && checkout.repository().branch_tip(&branch_of(&role.name))?.is_empty())
}

fn is_half_made(tree: &Worktree) -> bool {
    is_marked_as_initializing(tree) || !tree.git_dir.join("index").exists()
}

fn is_marked_as_initializing(tree: &Worktree) -> bool {
    files::read_to_string(tree.git_dir.join("locked")).is_ok_and(|reason| reason.trim() == INITIALIZING)
}

/// Whether git was killed before it recorded which repository the worktree at `top` belongs to.
fn is_link_cut_short(checkout: &Checkout, top: &Path) -> bool {
    let is_ours = |git_dir: &Path| git_dir.starts_with(checkout.git_dir.join("worktrees"));
    worktree::gitdir_link(top).is_some_and(|git_dir| is_ours(&git_dir) && !git_dir.join("commondir").exists())
}

/// Returns the git directory that the repository keeps for a worktree at `top`.
fn registration(checkout: &Checkout, top: &Path) -> Option<PathBuf> {
    let (name, _) = worktree::registered(&checkout.git_dir).into_iter().find(|(_, path)| path == top)?;
    Some(checkout.git_dir.join("worktrees").join(name))
}

/// Makes the role's worktree, or what it lacks. No file that is there is changed, and no branch is reset.
pub fn make(checkout: &Checkout, role: &Role, confinement: Option<&Confinement>) -> TreeResult<Worktree> {
    let top = &role.worktree;
    let branch = branch_of(&role.name);
    let repository = checkout.repository();
    locks::remove_for_ref(&repository, &format!("refs/heads/{branch}"))?;
    let registered =
        registration(checkout, top).filter(|dir| dir.join("HEAD").exists() && dir.join("commondir").exists());
    let git_dir = registered.map_or_else(|| register(checkout, role, &branch), Ok)?;
    let write = |file: &Path, parts: &[&[u8]]| replace(file, &parts.concat()).map_err(TreeError::at(file));
    // Mark the worktree as half made until the end, unless the person has locked it.
    let lock = git_dir.join("locked");
    if !lock.exists() {
        write(&lock, &[INITIALIZING.as_bytes()])?;
    }
    fs::create_dir_all(top).map_err(TreeError::at(top))?;
    write(&git_dir.join("gitdir"), &[top.as_os_str().as_bytes(), b"/.git\n"])?;
    write(&top.join(".git"), &[b"gitdir: ", git_dir.as_os_str().as_bytes(), b"\n"])?;

    let tree = Worktree { top: top.clone(), git_dir, common_dir: checkout.git_dir.clone() };
    locks::remove_stale(&tree)?;
    if tree.head().is_none() {
        create_branch(&repository, &branch)?;
        tree.run(&["symbolic-ref", "HEAD", &format!("refs/heads/{branch}")])?;
    }
    Confinement::around_git(confinement, || fill_in_files(&tree))??;
    if is_marked_as_initializing(&tree) {
        fs::remove_file(&lock).map_err(TreeError::at(&lock))?;
    }
    Ok(tree)
}

fn fill_in_files(tree: &Worktree) -> TreeResult<()> {
    let has_index = tree.git_dir.join("index").exists();
    if !has_index && dir_entries(&tree.top).all(|entry| entry.file_name() == ".git") {
        return Ok(tree.run(&["read-tree", "--reset", "-u", "HEAD"]).map(drop)?);
    }
    if !has_index {
        tree.run(&["read-tree", "HEAD"])?;
    }
    // A checkout that was killed has written no index, and may have left its last file empty.
    let is_missing =
        |path: &PathBuf| tree.top.join(path).symlink_metadata().map_or(true, |file| !has_index && file.len() == 0);
    let mut paths = tree.run_on_paths(&["ls-files", "-z", "--modified"], &[])?;
    paths.retain(is_missing);
    Ok(tree.run_on_paths(&["checkout-index", "--index", "--force", "-z", "--stdin"], &paths).map(drop)?)
}

/// Copies the ignored files that `.worktreeinclude` names into `tree`, and fills its submodules.
pub fn furnish(checkout: &Checkout, tree: &Worktree) -> TreeResult<()> {
    includes::copy(checkout, tree)?;
    submodules::fill(checkout, tree)
}

fn create_branch(repository: &Worktree, branch: &str) -> TreeResult<()> {
    if repository.branch_tip(branch)?.is_empty() {
        repository.run(&["branch", "--no-track", "--", branch])?;
    }
    Ok(())
}

/// Has git make the directory that it keeps for a worktree, and returns that.
fn register(checkout: &Checkout, role: &Role, branch: &str) -> TreeResult<PathBuf> {
    // git adds a worktree only in an empty directory, and the role's may hold its mail. So add it elsewhere first.
    let staging = checkout.state_path("new-worktree").join(role.name.as_str());
    let leftovers = [&role.worktree, &staging].map(|top| registration(checkout, top));
    for dir in leftovers.iter().flatten().chain([&staging]) {
        remove_any(dir).map_err(TreeError::at(dir))?;
    }
    let repository = checkout.repository();
    create_branch(&repository, branch)?;
    let mut add = repository.command(&["worktree", "add", "--quiet", "--no-checkout", "--"]);
    super::output_of(add.arg(&staging).arg(branch), b"")?;
    let git_dir = Worktree::at(&staging).map(|tree| tree.git_dir).ok_or(io::ErrorKind::NotFound.into());
    git_dir.and_then(|git_dir| remove_any(&staging).map(|()| git_dir)).map_err(TreeError::at(&staging))
}

/// Returns why git would refuse to remove the worktree, if it would.
pub fn obstacle_to_removal(tree: &Worktree, confinement: Option<&Confinement>) -> TreeResult<Option<String>> {
    if tree.git_dir.join("locked").exists() {
        return Ok(Some("it is locked; run `git worktree unlock` on it".to_owned()));
    }
    let status = ["--no-optional-locks", "status", "--short", "--ignore-submodules=none", "--"];
    let changes = Confinement::around_git(confinement, || tree.run(&[&status[..], &OUTSIDE_SWARM].concat()))??;
    Ok(changes.lines().next().map(|line| format!("git shows {}; commit or delete that", quoted(line))))
}

/// Removes the role's worktree, and keeps its branch. It refuses if there is uncommitted work.
/// Returns where the repositories of its submodules are now, if they have work and so were kept.
pub fn remove(checkout: &Checkout, role: &Role, confinement: Option<&Confinement>) -> TreeResult<Option<PathBuf>> {
    let mut command = super::git(&checkout.root);
    command.args(["worktree", "remove"]);
    let mut kept = None;
    if let Some(tree) = Worktree::at(&role.worktree) {
        if let Some(obstacle) = obstacle_to_removal(&tree, confinement)? {
            return Err(TreeError::at(&tree.top)(io::Error::other(obstacle)));
        }
        let modules = tree.git_dir.join("modules");
        if Confinement::around_git(confinement, || submodules::have_own_work(&tree, &modules))? {
            let target =
                kept.insert(checkout.aside_dir(&refs::found_ref(&role.name, Timestamp::now())).join("modules"));
            move_durably(&modules, target).map_err(TreeError::at(&modules))?;
        }
        // Without force, git would run its own `git status` unconfined, and would refuse a worktree with submodules.
        command.arg("--force");
    }
    run_with_timeout(command.arg("--").arg(&role.worktree), CHECKOUT_TIMEOUT)?;
    Ok(kept)
}
