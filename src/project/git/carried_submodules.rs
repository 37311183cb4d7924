//! Lets the unpublished commits of submodules travel to another machine with the commit that records them.
//!
//! They are never pushed to a submodule's own remote, which may be public. They become further parents of a wrapper
//! commit, so one ref carries them all.

use std::io;
use std::path::{Component, Path, PathBuf};

use super::{TreeError, TreeResult, Worktree};
use crate::project::paths::dir_entries;
use crate::sys::files;

/// The file that lists the commits at which the history of a shallow clone ends.
const SHALLOW: &str = "shallow";

/// The commit that a tree records for a submodule.
struct Link {
    /// Where the submodule's repository is, from a worktree's git directory.
    dir: PathBuf,
    commit: String,
}

/// Returns the submodules of `commit`. `above` is the `Link::dir` of the submodule that `commit` belongs to, if any.
fn links_of(home: &Worktree, commit: &str, above: &Path) -> TreeResult<Vec<Link>> {
    // Most commits have no such file.
    let entries =
        home.run(&["config", "--null", &format!("--blob={commit}:.gitmodules"), "--list"]).unwrap_or_default();
    let mut links = Vec::new();
    for (key, path) in entries.split('\0').filter_map(|entry| entry.split_once('\n')) {
        let name = key.strip_prefix("submodule.").and_then(|rest| rest.strip_suffix(".path"));
        let is_below = |path: &str| Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
        let Some(name) = name.filter(|name| is_below(name) && is_below(path) && !path.is_empty()) else { continue };
        let entry = home.run(&["--literal-pathspecs", "ls-tree", commit, "--", path])?;
        if let Some((commit, _path)) = entry.strip_prefix("160000 commit ").and_then(|rest| rest.split_once('\t')) {
            links.push(Link { dir: above.join("modules").join(name), commit: commit.to_owned() });
        }
    }
    Ok(links)
}

fn repository_at(home: &Worktree, git_dir: PathBuf) -> Option<Worktree> {
    git_dir.join("HEAD").is_file().then(|| Worktree { top: home.top.clone(), common_dir: git_dir.clone(), git_dir })
}

/// Whether a git command that only reads succeeds, and prints nothing. Nothing is fetched for it.
fn finds_nothing(repository: &Worktree, arguments: &[&str]) -> bool {
    let mut command = repository.command(arguments);
    super::output_of(command.env("GIT_NO_LAZY_FETCH", "1"), b"").is_ok_and(|found| found.is_empty())
}

fn has(repository: &Worktree, commit: &str) -> bool {
    finds_nothing(repository, &["cat-file", "-e", commit])
}

fn is_published(clone: &Worktree, commit: &str) -> bool {
    let unpublished = ["rev-list", "--max-count=1", commit, "--not", "--exclude=handoff-fs/*", "--remotes", "--tags"];
    // A shallow clone gets the recorded commit by its id, so no ref leads to that.
    let was_fetched = files::read_to_string(clone.git_dir.join(SHALLOW)).is_ok_and(|ends| ends.contains(commit));
    was_fetched || finds_nothing(clone, &unpublished)
}

/// Whether this machine has the commit of each submodule of `commit`.
pub(super) fn has_all(home: &Worktree, commit: &str) -> bool {
    let is_here = |Link { dir, commit }: &Link| {
        has(home, commit) || repository_at(home, home.git_dir.join(dir)).is_some_and(|clone| has(&clone, commit))
    };
    links_of(home, commit, Path::new("")).is_ok_and(|links| links.iter().all(is_here))
}

/// Returns the commit to push for `commit`: itself, or a wrapper if it needs commits that only this machine has.
pub(super) fn wrap(home: &Worktree, commit: &str) -> TreeResult<String> {
    let mut parents = vec![commit.to_owned()];
    let mut links = links_of(home, commit, Path::new(""))?;
    while let Some(Link { dir, commit }) = links.pop() {
        let git_dirs = dir_entries(&home.git_dir.join("worktrees")).map(|entry| entry.path());
        let git_dirs = [home.git_dir.clone()].into_iter().chain(git_dirs);
        let clones: Vec<Worktree> = git_dirs.filter_map(|git_dir| repository_at(home, git_dir.join(&dir))).collect();
        // The other clones are made from the first, so only that one knows what its real remote has.
        if clones.first().is_some_and(|clone| is_published(clone, &commit)) {
            continue;
        }
        match clones.iter().find(|clone| has(clone, &commit)) {
            Some(clone) if clone.git_dir.join(SHALLOW).exists() => {
                let cause =
                    io::Error::other("it is a shallow clone; push that commit, or run `git fetch --unshallow` there");
                return Err(TreeError::at(&clone.git_dir)(cause));
            }
            Some(clone) => home.fetch(&clone.git_dir, [commit.clone()])?,
            // `run` keeps the submodule commits of its tasks in the project's own repository.
            None if has(home, &commit) => {}
            None => continue,
        }
        links.extend(links_of(home, &commit, &dir)?);
        parents.push(commit);
    }
    if parents.len() == 1 {
        return Ok(commit.to_owned());
    }
    let tree = format!("{commit}^{{tree}}");
    let mut arguments = vec!["commit-tree", &tree, "-m", "Carry the commits of submodules"];
    arguments.extend(parents.iter().flat_map(|parent| ["-p", parent]));
    Ok(home.run(&arguments)?.trim().to_owned())
}

/// Keeps the submodule commits that have come with `commit` where `git submodule update` and `run` look for them.
pub(super) fn unwrap(home: &Worktree, commit: &str) -> TreeResult<()> {
    let mut links = links_of(home, commit, Path::new(""))?;
    while let Some(Link { dir, commit }) = links.pop() {
        if has(home, &commit) {
            // Only the main checkout's clone is written to. An agent can change the configuration of the others.
            let keeper = repository_at(home, home.git_dir.join(&dir)).unwrap_or_else(|| home.clone());
            keeper.fetch(&home.git_dir, [format!("+{commit}:refs/handoff-fs/relayed/{commit}")])?;
            links.extend(links_of(home, &commit, &dir)?);
        }
    }
    Ok(())
}
