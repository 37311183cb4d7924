//! Moves a worktree on to a task's branch and off it again.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::refs::Refs;
use super::worktree::read_ref_file;
use super::{Result, TreeError, TreeResult, Worktree, locks, output_of, submodules};
use crate::handoff::CommitRef;
use crate::project::paths::STORE_DIR;
use crate::sys::files::remove_any;

const SPARSE_PATTERNS: &str = "info/sparse-checkout";

/// Whether a change of the worktree has left files that git neither tracks nor ignores.
#[must_use]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Leftovers {
    None,
    Some,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Merge {
    #[default]
    Done,
    /// These files have conflicts.
    Conflicts(Vec<PathBuf>),
    Unrelated,
}

/// What a worktree has checked out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    /// `None` if `HEAD` is detached.
    pub branch: Option<String>,
    pub commit: String,
}

impl Worktree {
    /// Returns the commit that the branch of `head` has now, or else the one that it had.
    pub fn current_commit_of(&self, head: &Head) -> Result<String> {
        let tip = head.branch.as_deref().map(|branch| self.branch_tip(branch)).transpose()?;
        Ok(tip.and_then(|tip| tip.into_values().next()).unwrap_or_else(|| head.commit.clone()))
    }

    /// Returns the name of the branch that is checked out, or `None` if `HEAD` is detached.
    pub fn branch(&self) -> Result<Option<String>> {
        if let Some(head) = read_ref_file(&self.common_dir, &self.git_dir.join("HEAD")) {
            return Ok(head.strip_prefix("ref: refs/heads/").map(str::to_owned));
        }
        match self.run(&["symbolic-ref", "--quiet", "HEAD"]) {
            Err(error) if error.is_silent_failure() => Ok(None),
            name => Ok(name?.strip_prefix("refs/heads/").map(str::to_owned)),
        }
    }

    /// Whether a checkout of each of `commits` would write into the mailbox, since it tracks files there.
    pub fn track_the_mailbox(&self, commits: &[String]) -> Result<Vec<bool>> {
        let names = |commit: &String| [STORE_DIR, ".swarmforge", ".swarmforge/"].map(|path| format!("{commit}:{path}"));
        let found = self.find_objects(commits.iter().flat_map(names))?;
        // With a slash, only a directory is found. A file in its place would replace the mailbox too.
        Ok(found.chunks(3).map(|found| matches!(found, [Some(_), _, _] | [_, Some(_), None])).collect())
    }

    /// Checks out `commit` on `branch`. Files that do not differ keep their times. The tree must have been saved.
    pub fn start_branch(&self, branch: &str, commit: &str) -> TreeResult<Leftovers> {
        locks::remove_for_ref(self, &format!("refs/heads/{branch}"))?;
        self.switch_to(commit, &["--no-track", "-B", branch, commit])
    }

    /// Merges `commit`, or changes nothing if git cannot do that by itself.
    pub fn try_merge(&self, commit: &str) -> Result<Merge> {
        // git's own message would name the task's branch, which is deleted soon.
        let message = format!("Merge commit '{commit}'");
        let Err(error) = self.run(&["merge", "--quiet", "--ff", "--no-verify-signatures", "-m", &message, commit])
        else {
            return Ok(Merge::Done);
        };
        if self.unfinished_operation().is_some() {
            let files = self.conflicts()?;
            self.run(&["merge", "--abort"])?;
            // A git that was killed also leaves an unfinished merge.
            return if files.is_empty() { Err(error) } else { Ok(Merge::Conflicts(files)) };
        }
        // git refuses to merge unrelated histories, for which it finds no merge base.
        if self.run(&["merge-base", "HEAD", commit]).is_err_and(|error| error.is_silent_failure()) {
            Ok(Merge::Unrelated)
        } else {
            Err(error)
        }
    }

    pub(super) fn conflicts(&self) -> Result<Vec<PathBuf>> {
        self.run_on_paths(&["diff", "--name-only", "--diff-filter=U", "-z"], &[])
    }

    /// Whether `commit` is `HEAD` or one of its ancestors.
    pub fn contains(&self, commit: &str) -> Result<bool> {
        self.is_ancestor(commit, "HEAD")
    }

    /// Whether `commit` is `tip` or one of its ancestors.
    pub fn is_ancestor(&self, commit: &str, tip: &str) -> Result<bool> {
        Ok(self.run(&["rev-list", "--max-count=1", commit, "--not", tip, "--"])?.is_empty())
    }

    /// Detaches `HEAD` at `commit`, without touching the files or the index.
    pub fn detach_at(&self, commit: &str) -> Result<()> {
        self.run(&["update-ref", "--no-deref", "HEAD", commit]).map(drop)
    }

    /// Returns the ref and the commit of `branch`, or nothing if there is no such branch.
    pub fn branch_tip(&self, branch: &str) -> Result<Refs> {
        let name = format!("refs/heads/{branch}");
        match read_ref_file(&self.common_dir, &self.common_dir.join(&name)).filter(|text| CommitRef::is_id(text)) {
            Some(commit) => Ok(Refs::from([(name, commit)])),
            None => self.list_refs(&[name]),
        }
    }

    /// Checks out `head` again. Its branch is made anew if it was deleted while no worktree had it.
    pub fn check_out(&self, head: &Head) -> TreeResult<Leftovers> {
        let commit = &self.current_commit_of(head)?;
        match &head.branch {
            Some(name) if self.branch_tip(name)?.is_empty() => self.switch_to(commit, &["-b", name, commit]),
            Some(name) => self.switch_to(commit, &["--no-guess", name]),
            None => self.switch_to(commit, &["--detach", commit]),
        }
    }

    /// Runs `git checkout` with `arguments`, which lead to `commit`.
    fn switch_to(&self, commit: &str, arguments: &[&str]) -> TreeResult<Leftovers> {
        let index = self.index_entries_unlike(commit)?;
        // If an agent has added files of the mailbox to the index, git would delete them.
        let mail: Vec<PathBuf> =
            index.iter().map(|entry| &entry.path).filter(|path| path.starts_with(STORE_DIR)).cloned().collect();
        if !mail.is_empty() {
            self.run_on_paths(&["update-index", "--force-remove", "-z", "--stdin"], &mail)?;
        }
        let submodules = submodules::filled(self);
        self.run(&[&["checkout", "--quiet", "--force"], arguments, &["--"]].concat())?;

        // git leaves the directory of a repository that the new commit lacks.
        let mut leftovers = Leftovers::None;
        let repositories = index.iter().filter(|entry| entry.is_repository).map(|entry| self.top.join(&entry.path));
        for top in repositories.filter(|top| top.join(".git").exists() && self.tracks_nothing_in(top)) {
            // The work in a submodule has been saved, and its repository stays in the worktree's git directory.
            if submodules.iter().any(|(_, it)| it.top == top && it.git_dir.starts_with(&self.git_dir)) {
                remove_any(&top).map_err(TreeError::at(&top))?;
            } else {
                leftovers = Leftovers::Some;
            }
        }
        Ok(leftovers)
    }

    fn tracks_nothing_in(&self, dir: &Path) -> bool {
        let mut list = self.command(&["--literal-pathspecs", "ls-files", "--"]);
        output_of(list.arg(dir), b"").is_ok_and(|files| files.is_empty())
    }

    pub fn is_sparse(&self) -> bool {
        self.git_dir.join(SPARSE_PATTERNS).exists()
    }

    pub fn end_sparse_checkout(&self) -> TreeResult<()> {
        self.run(&["sparse-checkout", "disable"])?;
        let patterns = self.git_dir.join(SPARSE_PATTERNS);
        remove_any(&patterns).map_err(TreeError::at(&patterns))
    }

    /// Lists the entries of the index that `commit` lacks, or has in another version.
    fn index_entries_unlike(&self, commit: &str) -> Result<Vec<IndexEntry>> {
        let diff = ["diff-index", "--cached", "-z", "--ignore-submodules=none", commit, "--"];
        let fields = self.run_on_paths(&diff, &[])?;
        // Each entry is `:MODE-IN-COMMIT MODE-IN-INDEX …`, and then its path.
        let parse = |entry: &[PathBuf]| {
            let mode = entry.first()?.to_str()?.split(' ').nth(1).filter(|&mode| mode != "000000")?;
            Some(IndexEntry { path: entry.get(1)?.clone(), is_repository: mode == "160000" })
        };
        Ok(fields.chunks(2).filter_map(parse).collect())
    }
}

struct IndexEntry {
    path: PathBuf,
    is_repository: bool,
}
