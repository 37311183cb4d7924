//! Moves a worktree on to a task's branch and off it again.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::refs::Refs;
use super::{Result, TreeError, TreeResult, Worktree, locks, output_of, submodules};
use crate::store::layout::STORE_DIR;
use crate::sys::files::remove_any;

/// What a worktree has checked out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Head {
    Branch(String),
    Detached(String),
}

impl Head {
    /// Returns the revision as git takes it, which cannot be mistaken for an option or a tag.
    pub fn revision(&self) -> String {
        match self {
            Self::Branch(name) => format!("refs/heads/{name}"),
            Self::Detached(commit) => commit.clone(),
        }
    }
}

impl Worktree {
    /// Returns the name of the branch that is checked out, or `None` if `HEAD` is detached.
    pub fn branch(&self) -> Result<Option<String>> {
        match self.run(&["symbolic-ref", "--quiet", "HEAD"]) {
            Err(error) if error.is_silent_failure() => Ok(None),
            name => Ok(name?.strip_prefix("refs/heads/").map(str::to_owned)),
        }
    }

    /// Whether a checkout of each of `commits` would write into the mailbox, since it tracks files there.
    pub fn track_the_mailbox(&self, commits: &[String]) -> Result<Vec<bool>> {
        let found = self.find_objects(commits.iter().map(|commit| format!("{commit}:{STORE_DIR}")))?;
        Ok(found.iter().map(Option::is_some).collect())
    }

    /// Checks out `commit` on `branch`. Files that do not differ keep their times. The tree must have been saved.
    pub fn start_branch(&self, branch: &str, commit: &str) -> TreeResult<()> {
        locks::remove_for_ref(self, &format!("refs/heads/{branch}"))?;
        self.check_out_with(&["--no-track", "-B", branch, commit])
    }

    /// Merges `commit`. Returns false, and changes nothing, if git cannot do that by itself.
    pub fn try_merge(&self, commit: &str) -> Result<bool> {
        let Err(error) = self.run(&["merge", "--quiet", "--ff", "--no-edit", "--no-verify-signatures", commit]) else {
            return Ok(true);
        };
        if self.unfinished_operation().is_some() {
            return self.run(&["merge", "--abort"]).map(|_| false);
        }
        // git refuses to merge unrelated histories, for which it finds no merge base.
        if self.run(&["merge-base", "HEAD", commit]).is_err_and(|error| error.is_silent_failure()) {
            Ok(false)
        } else {
            Err(error)
        }
    }

    /// Detaches `HEAD` at `commit`, without touching the files or the index.
    pub fn detach_at(&self, commit: &str) -> Result<()> {
        self.run(&["update-ref", "--no-deref", "HEAD", commit]).map(drop)
    }

    /// Returns the ref and the commit of `branch`, or nothing if there is no such branch.
    pub fn branch_tip(&self, branch: &str) -> Result<Refs> {
        self.list_refs(&[format!("refs/heads/{branch}")])
    }

    pub fn check_out(&self, head: &Head) -> TreeResult<()> {
        match head {
            Head::Branch(name) => self.check_out_with(&["--no-guess", name]),
            Head::Detached(commit) => self.check_out_with(&["--detach", commit]),
        }
    }

    fn check_out_with(&self, arguments: &[&str]) -> TreeResult<()> {
        // If an agent has added files of the mailbox to the index, git would delete them.
        let mail = self.run_on_paths(&["ls-files", "-z", "--", STORE_DIR], &[])?;
        if !mail.is_empty() {
            self.run_on_paths(&["update-index", "--force-remove", "-z", "--stdin"], &mail)?;
        }
        let submodules = submodules::filled(self);
        self.run(&[&["checkout", "--quiet", "--force"], arguments, &["--"]].concat())?;
        // git leaves the files of a submodule that the new commit lacks. Its repository stays, and its work is saved.
        let remaining = submodules::filled(self);
        let dropped = submodules.iter().filter(|it| !remaining.contains(it) && it.1.git_dir.starts_with(&self.git_dir));
        for (_, Worktree { top, .. }) in dropped.filter(|(_, it)| self.tracks_nothing_in(&it.top)) {
            remove_any(top).map_err(TreeError::at(top))?;
        }
        Ok(())
    }

    fn tracks_nothing_in(&self, dir: &Path) -> bool {
        output_of(self.command(&["--literal-pathspecs", "ls-files", "--"]).arg(dir), b"")
            .is_ok_and(|files| files.is_empty())
    }
}
