//! Runs git commands and reads git's metadata files. All of handoff-fs's access to git is in this module.

#[cfg(feature = "relay")]
mod carried_submodules;
pub(super) mod commits;
pub mod creation;
pub mod exclude;
mod files;
mod includes;
mod landing;
pub mod leftovers;
pub mod locks;
pub mod parking;
pub mod refs;
#[cfg(feature = "relay")]
pub mod remote;
pub mod shared_files;
pub(super) mod status;
pub mod submodules;
pub mod task_branch;
pub(super) mod worktree;

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

pub use self::worktree::{Worktree, head_of};
use super::confinement::ConfineError;
use super::paths::real_path;
use crate::sys::child::{self, run_with_input, run_with_timeout};
use crate::sys::files::read_to_string;
use crate::sys::process::kill_on_parent_exit;
use crate::sys::text::printable_path;

/// The timeout for quick git queries, kept short because an agent or a user is waiting.
const QUERY_TIMEOUT: Duration = Duration::from_secs(4);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout for slow git commands, long enough to check out a very large repository.
const CHECKOUT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

type Result<T> = std::result::Result<T, child::Error>;

/// Why a worktree could not be read or changed.
#[derive(Debug, thiserror::Error)]
pub enum TreeError {
    #[error(transparent)]
    Git(#[from] child::Error),
    #[error(transparent)]
    Confine(#[from] ConfineError),
    #[error("{}: {cause}", printable_path(path))]
    File { path: PathBuf, cause: io::Error },
}

impl TreeError {
    fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::File { path: path.to_owned(), cause }
    }
}

pub type TreeResult<T> = std::result::Result<T, TreeError>;

/// Removes the variables that git sets for its hooks and aliases. They would lead `command` to the caller's repository,
/// or put the caller's date on its commits.
pub fn remove_git_variables(command: &mut Command) -> &mut Command {
    const NAMES: &str = "DIR WORK_TREE IMPLICIT_WORK_TREE COMMON_DIR INDEX_FILE OBJECT_DIRECTORY PREFIX NAMESPACE \
        ALTERNATE_OBJECT_DIRECTORIES QUARANTINE_PATH GRAFT_FILE SHALLOW_FILE REPLACE_REF_BASE NO_REPLACE_OBJECTS \
        CONFIG CONFIG_PARAMETERS LITERAL_PATHSPECS AUTHOR_DATE REFLOG_ACTION";
    NAMES.split(' ').fold(command, |command, name| command.env_remove(format!("GIT_{name}")))
}

/// Builds a git command to run in `worktree`.
pub fn git(worktree: &Path) -> Command {
    let mut command = Command::new("git");
    remove_git_variables(&mut command).current_dir(worktree).env("GIT_NO_LAZY_FETCH", "1");
    command
}

/// Disables password prompts, for a command that runs unattended.
pub fn without_prompts(command: &mut Command) -> &mut Command {
    command.env("GIT_TERMINAL_PROMPT", "0").env("SSH_ASKPASS_REQUIRE", "force").env("SSH_ASKPASS", "false")
}

impl Worktree {
    /// Builds a git command that works on this worktree, unattended. It runs no hooks, and commits as handoff-fs.
    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = git(&self.top);
        // Name the directories. If the `.git` file is deleted, git would otherwise find the person's checkout above.
        command.env("GIT_DIR", &self.git_dir).env("GIT_WORK_TREE", &self.top);
        // A partial clone has to fetch the files of the commit that it checks out.
        command.env_remove("GIT_NO_LAZY_FETCH");
        for person in ["AUTHOR", "COMMITTER"] {
            command
                .env(format!("GIT_{person}_NAME"), "handoff-fs")
                .env(format!("GIT_{person}_EMAIL"), "handoff-fs@localhost");
        }
        const SETTINGS: &str = "core.hooksPath=/dev/null core.fsmonitor=false core.safecrlf=false submodule.recurse=false \
            core.fsync=committed,reference gc.auto=0 maintenance.auto=false commit.gpgSign=false rerere.enabled=false";
        command.args(SETTINGS.split(' ').flat_map(|setting| ["-c", setting])).args(arguments);
        // If we are killed, git must not go on changing a worktree that the next `run` is cleaning.
        kill_on_parent_exit(without_prompts(&mut command));
        command
    }

    /// Runs git in this worktree, and returns its output without the last line break.
    fn run(&self, arguments: &[&str]) -> Result<String> {
        output_of(&mut self.command(arguments), b"")
    }

    /// Runs a git command that reads and prints paths, each ended by a NUL.
    fn run_on_paths(&self, arguments: &[&str], paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
        let listing = match run_with_input(&mut self.command(arguments), &nul_separated(paths), CHECKOUT_TIMEOUT) {
            Err(error) if error.is_silent_failure() => Vec::new(),
            listing => listing?,
        };
        Ok(split_paths(&listing))
    }
}

fn output_of(command: &mut Command, input: &[u8]) -> Result<String> {
    Ok(String::from_utf8_lossy(&run_with_input(command, input, CHECKOUT_TIMEOUT)?).trim_end().to_owned())
}

fn split_paths(listing: &[u8]) -> Vec<PathBuf> {
    listing
        .split(|&byte| byte == 0)
        .filter(|path| !path.is_empty())
        .map(|path| OsStr::from_bytes(path).into())
        .collect()
}

fn nul_separated(paths: &[PathBuf]) -> Vec<u8> {
    paths.iter().flat_map(|path| path.as_os_str().as_bytes().iter().chain(&[0])).copied().collect()
}

fn run(dir: &Path, arguments: &[&str], timeout: Duration) -> Result<String> {
    run_with_timeout(git(dir).args(arguments), timeout)
}

/// Returns the full id of the commit that `revision` names in `worktree`.
pub fn resolve_revision(worktree: &Path, revision: &str) -> Result<String> {
    let arguments = ["rev-parse", "--verify", "--end-of-options", &format!("{revision}^{{commit}}")];
    Ok(run(worktree, &arguments, LOOKUP_TIMEOUT)?.trim().to_owned())
}

/// Whether git has a name and an e-mail address to commit with.
pub fn has_identity(worktree: &Path) -> bool {
    run(worktree, &["var", "GIT_AUTHOR_IDENT"], LOOKUP_TIMEOUT).is_ok()
}

pub fn check_branch_name(worktree: &Path, name: &str) -> Result<()> {
    run(worktree, &["check-ref-format", "--branch", name], CHECKOUT_TIMEOUT).map(drop)
}

pub fn is_head_on_a_branch(worktree: &Path) -> Result<bool> {
    Ok(run(worktree, &["symbolic-ref", "--quiet", "HEAD"], CHECKOUT_TIMEOUT).is_ok()
        || !run(worktree, &["for-each-ref", "--count=1", "--contains", "HEAD"], CHECKOUT_TIMEOUT)?.is_empty())
}

/// Whether any repository tracks `file`, or the file that it is a link to.
pub fn is_tracked(file: &Path) -> bool {
    is_listed(file) || file.canonicalize().is_ok_and(|real| real != file && is_listed(&real))
}

fn is_listed(file: &Path) -> bool {
    // The file's own directory may have been deleted.
    let Some(dir) = file.ancestors().skip(1).find(|dir| dir.is_dir()) else { return false };
    // An agent may have made a repository in that directory, so nothing in its configuration may be run.
    let mut command = git(dir);
    command.args(["-c", "core.fsmonitor=false", "--literal-pathspecs", "ls-files", "--"]);
    let listed = run_with_timeout(command.arg(file.strip_prefix(dir).unwrap_or(file)), LOOKUP_TIMEOUT);
    listed.is_ok_and(|listed| !listed.is_empty())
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
        if !read_to_string(&file).ok()?.to_ascii_lowercase().contains(name) {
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
