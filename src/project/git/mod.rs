//! Every call of git, and the few of its files that are read directly.

pub mod commits;
#[cfg(feature = "relay")]
pub mod remote;
pub mod status;
pub mod worktree;

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use crate::sys::child::{self, run_with_timeout};

/// A git command about `worktree`, whichever repository our own caller was working in.
pub fn git(worktree: &Path) -> Command {
    let mut command = Command::new("git");
    for variable in ["GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY"] {
        command.env_remove(variable);
    }
    command.current_dir(worktree).env("GIT_NO_LAZY_FETCH", "1").env_remove("GIT_LITERAL_PATHSPECS");
    command
}

/// Returns the full id of the commit that `revision` names in `worktree`.
pub fn resolve_revision(worktree: &Path, revision: &str) -> Result<String, child::Error> {
    let arguments = ["rev-parse", "--verify", "--end-of-options", &format!("{revision}^{{commit}}")];
    Ok(run_with_timeout(git(worktree).args(arguments), Duration::from_secs(10))?.trim().to_owned())
}
