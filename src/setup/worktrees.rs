//! Making and removing the git worktrees of roles.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::handoff::RoleName;
use crate::project::{Checkout, GIT_TIME_LIMIT, ReceiveMode, changed_files, git};
use crate::sys::child::run_with_timeout;
use crate::sys::text::{printable_path, quoted};

pub fn place_of(checkout: &Checkout, role: &RoleName) -> PathBuf {
    checkout.root.join(".worktrees").join(role.as_str())
}

pub fn branch_of(role: &RoleName) -> String {
    format!("swarmforge-{role}")
}

/// A role's line in `roles.tsv`.
pub fn row(checkout: &Checkout, name: &RoleName, mode: ReceiveMode, worktree: &Path) -> Result<String> {
    let path = worktree.to_str().filter(|path| !path.contains(['\t', '\n', '\r']) && path.trim() == *path);
    let path =
        path.context("the project's path has a tab, a line break or bytes that are not UTF-8; move the project")?;
    let worktree_name = if worktree == checkout.root { "master" } else { name.as_str() };
    Ok(format!("{name}\t{worktree_name}\t{path}\tswarmforge-{name}\t{name}\tnone\t{}\n", mode.as_str()))
}

/// Fails if `make` would.
pub fn check(checkout: &Checkout, role: &RoleName, worktree: &Path) -> Result<()> {
    if worktree.exists() {
        ensure!(
            is_ours(checkout, worktree),
            "{} is in the way, and is no worktree of this repository; move it",
            worktree.display()
        );
        return Ok(());
    }
    run_git(&checkout.root, &["rev-parse", "--verify", "HEAD"])
        .context("a worktree needs a commit to start from; commit first")?;
    run_git(&checkout.root, &["check-ref-format", "--branch", &branch_of(role)])
        .map(drop)
        .with_context(|| format!("git cannot name a branch after the role {role}; choose another name"))
}

pub fn is_ours(checkout: &Checkout, worktree: &Path) -> bool {
    Checkout::of_worktree(worktree).is_some_and(|found| found.git_dir == checkout.git_dir)
}

/// One that is there already is taken as it is.
pub fn make(checkout: &Checkout, role: &RoleName, worktree: &Path) -> Result<()> {
    if worktree.exists() {
        return Ok(());
    }
    let (branch, path) = (branch_of(role), worktree.to_string_lossy());
    // An earlier swarm's branch may have work on it, so it is taken as it is.
    let arguments: &[&str] = match run_git(&checkout.root, &["rev-parse", "--verify", &format!("refs/heads/{branch}")])
    {
        Ok(_) => &["worktree", "add", "--quiet", "--", &path, &branch],
        Err(_) => &["worktree", "add", "--quiet", "-b", &branch, "--", &path],
    };
    run_git(&checkout.root, arguments).map(drop).with_context(|| format!("cannot make the worktree of {role}"))
}

/// Fails if the worktree has work that is on no branch.
pub fn check_committed(worktree: &Path) -> Result<()> {
    let place = printable_path(worktree);
    let changed =
        changed_files(worktree).with_context(|| format!("cannot tell whether {place} has uncommitted work"))?;
    let named: Vec<String> = changed.iter().take(3).map(|file| quoted(file)).collect();
    ensure!(changed.is_empty(), "{place} has uncommitted work, such as {}; commit or delete it", named.join(", "));
    let is_on_a_branch = run_git(worktree, &["symbolic-ref", "--quiet", "HEAD"]).is_ok()
        || !run_git(worktree, &["for-each-ref", "--count=1", "--contains", "HEAD"])?.is_empty();
    ensure!(is_on_a_branch, "{place} has commits that are on no branch; run `git branch NAME` there");
    Ok(())
}

/// Git refuses if there is uncommitted work, and keeps the branch.
pub fn remove(checkout: &Checkout, worktree: &Path) -> Result<()> {
    run_git(&checkout.root, &["worktree", "remove", "--", &worktree.to_string_lossy()]).map(drop)
}

fn run_git(dir: &Path, arguments: &[&str]) -> Result<String> {
    Ok(run_with_timeout(git(dir).args(arguments), GIT_TIME_LIMIT)?)
}
