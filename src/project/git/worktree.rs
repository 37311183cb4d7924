//! Git's links between a worktree and its repository.
//!
//! The links are read from their files, since starting git would double the time of `next`.

use std::path::{Path, PathBuf};

use crate::handoff::CommitRef;
use crate::project::paths::{dir_entries, last_root, outside_mailbox, real_path, same_file};
use crate::sys::child::run_with_timeout;
use crate::sys::files;

/// A git worktree: a directory with a valid `.git` file or directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Worktree {
    /// The worktree's top-level directory.
    pub top: PathBuf,
    /// Where git keeps this worktree's `HEAD` and index.
    pub git_dir: PathBuf,
    /// The git directory that all worktrees of the repository share, with its objects and refs.
    pub common_dir: PathBuf,
}

impl Worktree {
    pub fn at(top: &Path) -> Option<Self> {
        let git_dir = gitdir_link(top).unwrap_or_else(|| top.join(".git"));
        git_dir.join("HEAD").symlink_metadata().ok()?;
        let git_dir = git_dir.canonicalize().ok()?;
        let common_dir = match files::read_to_string(git_dir.join("commondir")) {
            Ok(common) => git_dir.join(common.trim()).canonicalize().ok()?,
            Err(_) => git_dir.clone(),
        };
        Some(Self { top: top.to_owned(), git_dir, common_dir })
    }

    /// Returns the worktrees that contain `dir`, innermost first.
    pub fn enclosing(dir: &Path) -> impl Iterator<Item = Self> {
        outside_mailbox(dir).ancestors().filter_map(Self::at)
    }

    /// Returns git's name for a linked worktree. The main checkout has none.
    pub fn name(&self) -> Option<&Path> {
        if self.git_dir == self.common_dir { None } else { self.git_dir.file_name().map(Path::new) }
    }

    /// Returns the full id of `HEAD`, or `None` before the first commit.
    pub fn head(&self) -> Option<String> {
        let ask_git = || {
            let mut command = self.command(&["rev-parse", "--verify", "--quiet", "HEAD"]);
            Some(run_with_timeout(&mut command, super::QUERY_TIMEOUT).ok()?.trim().to_owned())
        };
        // A `git worktree add` that was killed leaves a `HEAD` of zeros.
        let is_commit = |id: &String| CommitRef::parse(id).is_some() && id.bytes().any(|digit| digit != b'0');
        read_unpacked_head(&self.git_dir, &self.common_dir).or_else(ask_git).filter(is_commit)
    }

    /// Returns this worktree's recorded path if it differs from the current one, as after a move or a copy.
    pub fn moved_from(&self) -> Option<PathBuf> {
        let checkout_around = || self.top.ancestors().find(|dir| dir.join(".git") == self.git_dir).map(Path::to_owned);
        let expected = match self.name() {
            Some(_) => registered_worktree_path(&self.git_dir)?,
            None if self.top.join(".git").is_dir() => return None,
            // Compare with the saved checkout path first, which spares a submodule a `git config` call each time.
            None => match last_root(&self.git_dir) {
                Some(last) if same_file(&last, &self.top) => return None,
                last => core_worktree_path(&self.git_dir).or(last).or_else(checkout_around)?,
            },
        };
        (!same_file(&expected, &self.top)).then_some(expected)
    }

    /// Returns the original worktree's path if this one is a copy that still shares its git directory.
    pub fn copied_from(&self) -> Option<PathBuf> {
        self.moved_from().filter(|other| Self::at(other).is_some_and(|other| other.git_dir == self.git_dir))
    }
}

/// Returns the path that the `.git` file in `top` points to. That path may not exist.
pub fn gitdir_link(top: &Path) -> Option<PathBuf> {
    // Open `.git` only if it is a file: opening and closing a `.git` directory would drop the daemon's lock on it.
    let file = Some(top.join(".git")).filter(|file| file.is_file())?;
    let link = files::read_to_string(file).ok()?;
    Some(top.join(link.strip_prefix("gitdir:")?.trim()))
}

/// Returns git's name for the linked worktree at `top`, read from its `.git` file even if the link is broken.
pub fn linked_name(top: &Path) -> Option<PathBuf> {
    let link = gitdir_link(top)?;
    if link.parent()?.ends_with("worktrees") { link.file_name().map(PathBuf::from) } else { None }
}

/// Returns the worktree path that git has recorded in `git_dir/gitdir`.
fn registered_worktree_path(git_dir: &Path) -> Option<PathBuf> {
    let dot_git = files::read_to_string(git_dir.join("gitdir")).ok()?;
    Some(real_path(git_dir.join(dot_git.trim()).parent()?))
}

/// The name and path of each linked worktree that a repository knows of.
pub fn registered(common_dir: &Path) -> Vec<(PathBuf, PathBuf)> {
    let entries = dir_entries(&common_dir.join("worktrees"));
    entries.filter_map(|entry| Some((entry.file_name().into(), registered_worktree_path(&entry.path())?))).collect()
}

/// Returns the main checkout's path from `core.worktree`, which git sets for submodules.
pub fn core_worktree_path(common_dir: &Path) -> Option<PathBuf> {
    common_dir.join(super::config(common_dir, "core.worktree", &[])?).canonicalize().ok()
}

/// Reads a ref from its file, which saves starting git. A packed ref has none, nor has any in the reftable format.
pub(super) fn read_ref_file(common_dir: &Path, file: &Path) -> Option<String> {
    if file.is_symlink() || common_dir.join("reftable").exists() {
        return None;
    }
    Some(files::read_to_string(file).ok()?.trim().to_owned())
}

/// Returns the commit id of `HEAD`, if `read_ref_file` can find it.
pub fn read_unpacked_head(git_dir: &Path, common_dir: &Path) -> Option<String> {
    let head = read_ref_file(common_dir, &git_dir.join("HEAD"))?;
    match head.strip_prefix("ref: refs/heads/") {
        Some(branch) => read_ref_file(common_dir, &common_dir.join("refs/heads").join(branch)),
        None => Some(head),
    }
}

/// Returns the full id of the commit that the worktree at `top` is on. git is started only if the ref is packed.
pub fn head_of(top: &Path) -> Option<String> {
    Worktree::at(top)?.head()
}
