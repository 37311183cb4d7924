//! Decides which paths a confined role may use. The same limits hold for its agent, and for the git that handoff-fs
//! runs in its worktree, since git runs filters and merge drivers that the agent can change.

mod places;

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use super::checkout::Checkout;
use super::git::TreeResult;
use super::git::shared_files::{self, PACKED_REFS};
use super::paths::STORE_DIR;
use super::roles::Role;
use super::{Project, RunSettings, run_record};
use crate::handoff::RoleName;
use crate::programs::Program;

use crate::sys::child;
use crate::sys::confine::{self, Right, Ruleset};
use crate::sys::files::make_dir;
use crate::sys::text::printable_path;

const GO_WITHOUT: &str = "set `confine = false` under [run] to go without";

/// Why a role cannot be confined.
#[derive(Debug, thiserror::Error)]
pub enum ConfineError {
    #[error("{0}; {GO_WITHOUT}")]
    Unsupported(#[from] confine::Unsupported),
    #[error(
        "it cannot be confined in the main checkout; give it a worktree with `handoff-fs role add {0}`, or {GO_WITHOUT}"
    )]
    InMainCheckout(RoleName),
    #[error("it cannot be confined in a worktree that it shares; give each role its own, or {GO_WITHOUT}")]
    SharedWorktree,
    #[error(
        "run.writable has {}, which would let it change the settings and other roles' mail; name less, or {GO_WITHOUT}",
        printable_path(.0)
    )]
    OpensProject(PathBuf),
    #[error("it cannot be confined: {0}")]
    Kernel(#[from] io::Error),
}

/// All that decides a role's confinement. Making one reads no file.
#[derive(Clone, Debug)]
pub struct Confinement {
    checkout: Checkout,
    worktree: PathBuf,
    /// The directories that hold the other roles' worktrees, or their mail.
    others: Vec<PathBuf>,
    program: Option<&'static Program>,
    writable: Vec<PathBuf>,
    readable: Vec<PathBuf>,
}

impl Confinement {
    /// Returns `None` if the settings do not confine the role.
    pub fn of(project: &Project, role: &Role, settings: &RunSettings) -> Result<Option<Self>, ConfineError> {
        let root = &project.checkout.root;
        if !settings.is_confined {
            return Ok(None);
        }
        confine::check_support()?;
        if root.starts_with(&role.worktree) {
            return Err(ConfineError::InMainCheckout(role.name.clone()));
        }
        // Hiding the usual directory of worktrees as a whole takes one rule, however many roles there are.
        let mut others = vec![project.checkout.worktrees_dir()];
        for other in project.roles.iter().filter(|other| other.name != role.name) {
            if other.worktree.starts_with(&role.worktree) {
                return Err(ConfineError::SharedWorktree);
            } else if root.starts_with(&other.worktree) {
                others.push(other.worktree.join(STORE_DIR));
            } else if !other.worktree.starts_with(&others[0]) {
                others.push(other.worktree.clone());
            }
        }
        let expand = |paths: &[PathBuf]| paths.iter().map(|path| places::expand(root, path)).collect();
        Ok(Some(Self {
            checkout: project.checkout.clone(),
            worktree: role.worktree.clone(),
            others,
            program: settings.program(),
            writable: expand(&settings.writable),
            readable: expand(&settings.readable),
        }))
    }

    /// Returns the confinement that the settings give `role`, if `run` could start it so.
    pub fn from_settings(project: &Project, role: &Role) -> Option<Self> {
        Self::of(project, role, &project.run_settings(role, &[])).ok()?
    }

    /// Does as `from_settings`, for the role in `worktree`.
    pub fn in_worktree(project: &Project, worktree: &Path) -> Option<Self> {
        Self::from_settings(
            project,
            &project.servable().map(|it| it.at_work(&project.checkout)).find(|role| role.worktree == worktree)?,
        )
    }

    /// Fails if `run.writable` would undo the confinement.
    pub fn check(&self) -> Result<(), ConfineError> {
        let opens_project = |path: &&PathBuf| path.canonicalize().is_ok_and(|path| self.has_project(&path));
        self.writable.iter().find(opens_project).map_or(Ok(()), |path| Err(ConfineError::OpensProject(path.clone())))
    }

    /// Returns the paths in `run.writable` that do not exist. The kernel cannot allow those.
    pub fn missing_paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.writable.iter().filter(|path| !path.exists())
    }

    /// Returns the directories in `run.writable` and `run.readable`.
    pub fn listed_dirs(&self) -> impl Iterator<Item = &PathBuf> {
        self.writable.iter().chain(&self.readable).filter(|path| path.is_dir())
    }

    pub fn lists_as_writable(&self, path: &Path) -> bool {
        self.writable.iter().any(|listed| path.starts_with(listed))
    }

    /// Returns the rules for an attempt's git. The daemon must not call this, since it lists git's directory.
    pub fn for_attempt(&self) -> Result<Ruleset, ConfineError> {
        self.ruleset(&self.checkout.dirs_of_other_mailboxes())
    }

    /// Adds what the attempt's commands need to the rules from `for_attempt`, which take milliseconds to make.
    pub fn for_command(&self, ruleset: Ruleset, temp_dir: Option<&Path>) -> Result<Ruleset, ConfineError> {
        let hidden = self.hidden_credentials();
        let holds_credentials = |path: &PathBuf| hidden.iter().any(|it| it != path && it.starts_with(path));
        let mut writable = existing(places::caches_and_state(self.program));
        // In a cache that holds credentials, only existing entries can be made readable. So make the usual ones now.
        if writable.iter().any(holds_credentials) {
            writable.extend(existing(places::tool_caches()));
        }
        writable.retain(|path| !self.has_project(path));
        writable.extend(temp_dir.map(Path::to_owned));

        let readable = writable.iter().filter(|path| !holds_credentials(path));
        let mut rules: Vec<_> = readable.map(|path| (path.clone(), Right::Read)).collect();
        rules.extend(writable.into_iter().map(|path| (path, Right::Write)));
        Ok(ruleset.allow(&rules)?)
    }

    /// Runs `work`, and confines each git that it starts, if there is a `confinement`.
    pub fn around_git<T>(confinement: Option<&Self>, work: impl FnOnce() -> T) -> Result<T, ConfineError> {
        Ok(child::confined(confinement.map(|it| it.ruleset(&[])).transpose()?, work))
    }

    fn ruleset(&self, more_hidden: &[PathBuf]) -> Result<Ruleset, ConfineError> {
        let mut writable = existing(places::DEVICES.map(PathBuf::from).into_iter().chain(self.writable.clone()));
        // A project may lie in `/dev/shm`.
        writable.retain(|path| !self.has_project(path));
        writable.extend(existing(self.paths_for_git()));
        let readable = existing(self.readable.clone());

        let mut hidden = self.hidden_credentials();
        hidden.extend(existing(self.others.iter().chain(more_hidden).cloned()));
        let has_nothing_hidden = |path: &&PathBuf| !hidden.iter().any(|hidden| hidden.starts_with(path));
        let listed = writable.iter().chain(&readable).filter(has_nothing_hidden).cloned();

        let mut rules: Vec<_> = listed.chain(confine::all_except(&hidden)).map(|path| (path, Right::Read)).collect();
        rules.extend(writable.into_iter().map(|path| (path, Right::Write)));
        rules.extend(places::LOOKUP_SOCKETS.map(|dir| (dir.into(), Right::Connect)));
        Ok(Ruleset::new(&rules)?)
    }

    /// Credentials stay hidden unless the settings name their own path. Naming a parent directory is not enough.
    fn hidden_credentials(&self) -> BTreeSet<PathBuf> {
        &existing(places::credentials()) - &existing(self.writable.iter().chain(&self.readable).cloned())
    }

    /// Returns the worktree, and what git has to write in order to commit, merge and rebase there.
    fn paths_for_git(&self) -> Vec<PathBuf> {
        let common_dir = &self.checkout.git_dir;
        // git makes this with the first entry of a reflog.
        let _ = make_dir(&common_dir.join("logs"));
        let mut paths = ["objects", "refs", "logs", "reftable", "lfs"].map(|name| common_dir.join(name)).to_vec();
        paths.extend([shared_files::dir_of(common_dir, PACKED_REFS), self.worktree.clone()]);
        // The agent can change its `.git` file, so follow that only to a place where git keeps a worktree's files.
        let own_dir = self.checkout.linked_worktree(&self.worktree).map(|tree| tree.git_dir);
        paths.extend(own_dir.filter(|dir| dir.parent() == Some(&common_dir.join("worktrees"))));
        paths
    }

    /// Whether the settings, git's configuration or another role's mail is at or beneath `path`.
    fn has_project(&self, path: &Path) -> bool {
        let own = [self.checkout.settings_file(), self.checkout.roles_file(), self.checkout.state_dir()];
        own.iter().chain(&self.others).any(|guarded| guarded.starts_with(path))
    }
}

impl Checkout {
    /// Undoes what confinement has changed in git's directory, unless a `run` may still need it.
    pub fn restore_git_files(&self) -> TreeResult<()> {
        if run_record::is_any_role_served(self) { Ok(()) } else { shared_files::unlink(&self.git_dir) }
    }
}

/// Returns those of `paths` that exist, with their links resolved.
fn existing(paths: impl IntoIterator<Item = PathBuf>) -> BTreeSet<PathBuf> {
    paths.into_iter().filter(|path| path.exists()).filter_map(|path| path.canonicalize().ok()).collect()
}
