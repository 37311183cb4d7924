//! Git's links between a worktree and its repository.
//!
//! They are read here, since starting git would double the time of `next`.

use std::fs;
use std::path::{Path, PathBuf};

use crate::project::paths::{outside_mailbox, real_path, same_file};
use crate::project::state;

/// A directory whose `.git` works.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Worktree {
    pub top: PathBuf,
    /// Where git keeps this worktree's `HEAD` and index.
    pub git_dir: PathBuf,
    /// Where git keeps what all the worktrees share.
    pub common_dir: PathBuf,
}

impl Worktree {
    pub fn at(top: &Path) -> Option<Self> {
        let git_dir = link_of(top).unwrap_or_else(|| top.join(".git"));
        git_dir.join("HEAD").symlink_metadata().ok()?;
        let git_dir = git_dir.canonicalize().ok()?;
        let common_dir = match fs::read_to_string(git_dir.join("commondir")) {
            Ok(common) => git_dir.join(common.trim()).canonicalize().ok()?,
            Err(_) => git_dir.clone(),
        };
        Some(Self { top: top.to_owned(), git_dir, common_dir })
    }

    /// The worktrees that `dir` is in, the nearest first.
    pub fn around(dir: &Path) -> impl Iterator<Item = Self> {
        outside_mailbox(dir).ancestors().filter_map(Self::at)
    }

    /// The name that git knows it by. The main checkout has none.
    pub fn name(&self) -> Option<&Path> {
        self.git_dir.file_name().map(Path::new).filter(|_| self.git_dir != self.common_dir)
    }

    /// Where git believes this worktree to be, if that is somewhere else.
    pub fn expected_at(&self) -> Option<PathBuf> {
        let checkout_around = || self.top.ancestors().find(|dir| dir.join(".git") == self.git_dir).map(Path::to_owned);
        let expected = match self.name() {
            Some(_) => registered_top(&self.git_dir)?,
            None if self.top.join(".git").is_dir() => return None,
            None => {
                configured_top(&self.git_dir).or_else(|| state::last_root(&self.git_dir)).or_else(checkout_around)?
            }
        };
        (!same_file(&expected, &self.top)).then_some(expected)
    }

    /// The other, existing worktree whose `HEAD` and index this one's `.git` leads to.
    pub fn true_owner(&self) -> Option<PathBuf> {
        self.expected_at().filter(|other| Self::at(other).is_some_and(|other| other.git_dir == self.git_dir))
    }
}

/// Where the `.git` file in `top` points, whether or not anything is there.
pub fn link_of(top: &Path) -> Option<PathBuf> {
    // A `.git` directory must not even be opened: closing it again would drop the daemon's lock on it.
    let file = Some(top.join(".git")).filter(|file| file.is_file())?;
    let link = fs::read_to_string(file).ok()?;
    Some(top.join(link.strip_prefix("gitdir:")?.trim()))
}

/// The name of the linked worktree that `top` is or was.
pub fn linked_name(top: &Path) -> Option<PathBuf> {
    let link = link_of(top)?;
    link.file_name().map(PathBuf::from).filter(|_| link.parent().is_some_and(|dir| dir.ends_with("worktrees")))
}

/// Where the linked worktree with this git directory was made.
pub fn registered_top(git_dir: &Path) -> Option<PathBuf> {
    let dot_git = fs::read_to_string(git_dir.join("gitdir")).ok()?;
    Some(real_path(git_dir.join(dot_git.trim()).parent()?))
}

/// The name and place of each linked worktree that a repository knows of.
pub fn registered(common_dir: &Path) -> Vec<(PathBuf, PathBuf)> {
    let entries = fs::read_dir(common_dir.join("worktrees")).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into(), registered_top(&entry.path())?))).collect()
}

/// The main checkout that the repository's configuration names, as that of a submodule does.
pub fn configured_top(common_dir: &Path) -> Option<PathBuf> {
    common_dir.join(setting(common_dir, "[core]", "worktree")?).canonicalize().ok()
}

/// What `HEAD` stands for, if that is in a file of its own, as it is after each commit.
pub fn loose_head(git_dir: &Path, common_dir: &Path) -> Option<String> {
    let head = fs::read_to_string(git_dir.join("HEAD")).ok()?;
    let id = match head.trim().strip_prefix("ref: refs/heads/") {
        Some(branch) => fs::read_to_string(common_dir.join("refs/heads").join(branch)).ok()?,
        None => head,
    };
    Some(id.trim().to_owned())
}

pub fn is_bare(common_dir: &Path) -> bool {
    setting(common_dir, "[core]", "bare").is_some_and(|value| matches!(value.as_str(), "true" | "yes" | "on" | "1"))
}

/// A value from the repository's configuration, in the form that git itself writes.
pub fn setting(common_dir: &Path, section: &str, key: &str) -> Option<String> {
    let mut found = None;
    for file in ["config", "config.worktree"] {
        let mut in_section = false;
        for line in fs::read_to_string(common_dir.join(file)).unwrap_or_default().lines().map(str::trim) {
            if line.starts_with('[') {
                in_section = line.eq_ignore_ascii_case(section);
            } else if let Some((name, value)) = line.split_once('=')
                && in_section
                && name.trim().eq_ignore_ascii_case(key)
            {
                found = Some(value.trim().trim_matches('"').to_owned());
            }
        }
    }
    found
}
