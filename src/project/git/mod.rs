//! Runs git commands and reads git's metadata files. All of handoff-fs's access to git is in this module.

pub(super) mod commits;
#[cfg(feature = "relay")]
pub mod remote;
pub(super) mod status;
pub(super) mod worktree;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use super::paths::real_path;
use crate::sys::child::{self, run_with_timeout};

/// The timeout for quick git queries, kept short because an agent or a user is waiting.
const QUERY_TIMEOUT: Duration = Duration::from_secs(4);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout for slow git commands, long enough to check out a very large repository.
const CHECKOUT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

type Result<T> = std::result::Result<T, child::Error>;

/// Builds a git command to run in `worktree`, without inherited variables such as `GIT_DIR` that would redirect it.
pub fn git(worktree: &Path) -> Command {
    let mut command = Command::new("git");
    for variable in ["GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY"] {
        command.env_remove(variable);
    }
    command.current_dir(worktree).env("GIT_NO_LAZY_FETCH", "1").env_remove("GIT_LITERAL_PATHSPECS");
    command
}

fn run(dir: &Path, arguments: &[&str], timeout: Duration) -> Result<String> {
    run_with_timeout(git(dir).args(arguments), timeout)
}

/// Returns the full id of the commit that `revision` names in `worktree`.
pub fn resolve_revision(worktree: &Path, revision: &str) -> Result<String> {
    let arguments = ["rev-parse", "--verify", "--end-of-options", &format!("{revision}^{{commit}}")];
    Ok(run(worktree, &arguments, LOOKUP_TIMEOUT)?.trim().to_owned())
}

pub fn check_branch_name(worktree: &Path, name: &str) -> Result<()> {
    run(worktree, &["check-ref-format", "--branch", name], CHECKOUT_TIMEOUT).map(drop)
}

pub fn is_head_on_a_branch(worktree: &Path) -> Result<bool> {
    Ok(run(worktree, &["symbolic-ref", "--quiet", "HEAD"], CHECKOUT_TIMEOUT).is_ok()
        || !run(worktree, &["for-each-ref", "--count=1", "--contains", "HEAD"], CHECKOUT_TIMEOUT)?.is_empty())
}

pub fn is_tracked(worktree: &Path, file: &str) -> bool {
    run(worktree, &["ls-files", "--", file], LOOKUP_TIMEOUT).is_ok_and(|listed| !listed.is_empty())
}

/// Adds a worktree on `branch`, creating the branch if needed. An existing one is not reset, as it may hold work.
pub fn add_worktree(root: &Path, worktree: &Path, branch: &str) -> Result<()> {
    let path = worktree.to_string_lossy();
    let arguments: &[&str] = match resolve_revision(root, &format!("refs/heads/{branch}")) {
        Ok(_) => &["worktree", "add", "--quiet", "--", &path, branch],
        Err(_) => &["worktree", "add", "--quiet", "-b", branch, "--", &path],
    };
    run(root, arguments, CHECKOUT_TIMEOUT).map(drop)
}

/// Removes a worktree and keeps its branch. Git refuses if there is uncommitted work.
pub fn remove_worktree(root: &Path, worktree: &Path) -> Result<()> {
    run(root, &["worktree", "remove", "--", &worktree.to_string_lossy()], CHECKOUT_TIMEOUT).map(drop)
}

/// Fills `worktree` with the files in the index of `git_dir`.
pub(super) fn check_out_index(git_dir: &Path, worktree: &Path) -> Result<()> {
    let mut command = git(worktree);
    command.env("GIT_DIR", git_dir).env("GIT_WORK_TREE", worktree);
    run_with_timeout(command.args(["checkout-index", "--all", "--index", "--quiet"]), CHECKOUT_TIMEOUT).map(drop)
}

/// Returns the value of `key` in the repository's own configuration. `options` go to `git config`.
pub(super) fn config(common_dir: &Path, key: &str, options: &[&str]) -> Option<String> {
    let name = key.rsplit('.').next()?;
    ["config.worktree", "config"].iter().find_map(|file| {
        let file = common_dir.join(file);
        // Skip the slow `git config` call if the file does not even contain the key's name.
        if !fs::read_to_string(&file).ok()?.to_ascii_lowercase().contains(name) {
            return None;
        }
        let mut command = git(Path::new("/"));
        command.args(["config", "--null", "--file"]).arg(file).args(options).args(["--get", key]);
        Some(run_with_timeout(&mut command, QUERY_TIMEOUT).ok()?.strip_suffix('\0')?.to_owned())
    })
}

pub(super) fn is_bare(common_dir: &Path) -> bool {
    config(common_dir, "core.bare", &["--type=bool"]).is_some_and(|value| value == "true")
}

/// Whether the user's `safe.directory` setting trusts `root`, whoever owns it.
pub(super) fn is_safe_directory(root: &Path) -> bool {
    let arguments = ["config", "--null", "--show-scope", "--type=path", "--get-all", "safe.directory"];
    run(Path::new("/"), &arguments, QUERY_TIMEOUT).is_ok_and(|listing| is_listed_as_safe(&listing, root))
}

/// Returns whether `listing`, the `git config --show-scope` output for `safe.directory`, trusts `root`.
fn is_listed_as_safe(listing: &str, root: &Path) -> bool {
    let mut fields = listing.split('\0');
    let mut is_safe = false;
    while let (Some(scope), Some(value)) = (fields.next(), fields.next()) {
        // Ignore values from the repository's own config, so that a repository cannot declare itself safe.
        if !matches!(scope, "system" | "global" | "command") {
            continue;
        }
        is_safe = match (value, value.strip_suffix("/*")) {
            ("", _) => false,
            ("*" | "/*", _) => true,
            _ if !value.starts_with('/') => is_safe,
            (_, Some(above)) => is_safe || root.starts_with(real_path(Path::new(above))),
            (dir, None) => is_safe || root == real_path(Path::new(dir)),
        };
    }
    is_safe
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn safe_directories_are_read_as_git_reads_them() {
        for (listing, is_safe) in [
            ("global|/no/such|", true),
            ("system|*|", true),
            ("command|/no/*|global|/other|", true),
            ("global|/no|", false),
            ("global|/n/*|", false),
            ("local|*|", false),
            ("system|*|global||", false),
        ] {
            assert_eq!(is_listed_as_safe(&listing.replace('|', "\0"), Path::new("/no/such")), is_safe, "{listing}");
        }
    }
}
