//! Reads and moves the branch of `land`.

use std::path::PathBuf;

use super::{Result, TreeResult, Worktree, locks, worktree};
use crate::sys::files;

impl Worktree {
    /// Returns the commit of `branch`, or `None` if there is no such branch.
    pub fn commit_of_branch(&self, branch: &str) -> Result<Option<String>> {
        Ok(self.branch_tip(branch)?.remove(&format!("refs/heads/{branch}")))
    }

    /// Returns the names of the branches that any worktree has checked out.
    pub fn checked_out_branches(&self) -> Result<Vec<String>> {
        self.git_dirs().filter_map(|git_dir| Self { git_dir, ..self.clone() }.branch().transpose()).collect()
    }

    /// Returns the git directory of each worktree of the repository.
    fn git_dirs(&self) -> impl Iterator<Item = PathBuf> {
        let linked = worktree::registered(&self.common_dir).into_iter();
        linked.map(|(name, _)| self.common_dir.join("worktrees").join(name)).chain([self.common_dir.clone()])
    }

    /// Whether any worktree has `branch` checked out, or will go back to it after a rebase or a bisection.
    pub fn is_in_use(&self, branch: &str) -> Result<bool> {
        const RETURN_POINTS: [&str; 3] = ["rebase-merge/head-name", "rebase-apply/head-name", "BISECT_START"];
        let names_branch = |file: PathBuf| {
            files::read_to_string(file).is_ok_and(|name| name.trim().trim_start_matches("refs/heads/") == branch)
        };
        let mut files = self.git_dirs().flat_map(|dir| RETURN_POINTS.map(|name| dir.join(name)));
        Ok(files.any(names_branch) || self.checked_out_branches()?.iter().any(|name| name == branch))
    }

    /// Moves `branch` from the commit `old` to `new`, durably. Returns false if it is not at `old` any more.
    pub fn move_branch(&self, branch: &str, old: Option<&str>, new: &str) -> TreeResult<bool> {
        locks::remove_stale(self)?;
        let name = format!("refs/heads/{branch}");
        match self.run(&["update-ref", "--no-deref", "-m", "handoff-fs: land", &name, new, old.unwrap_or_default()]) {
            Ok(_) => Ok(true),
            Err(_) if self.commit_of_branch(branch)?.as_deref() != old => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}
