//! Fills a worktree's submodules. They are cloned from the main checkout's, which needs no network and no login.

use std::path::{Component, Path, PathBuf};

use super::files::leads_through_link;
use super::{TreeResult, Worktree, output_of, refs};
use crate::project::checkout::Checkout;
use crate::project::paths::dir_entries;

/// Marks a commit of a submodule that is kept elsewhere too, so that it does not count as new work.
const KEPT_REF: &str = "refs/remotes/handoff-fs/kept";

struct Submodule {
    name: String,
    path: PathBuf,
    /// Whether `.gitmodules` says `update = none`.
    is_optional: bool,
}

fn list(tree: &Worktree) -> Vec<Submodule> {
    if !tree.top.join(".gitmodules").is_file() {
        return Vec::new();
    }
    let is_below = |path: &str| Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
    // A `.gitmodules` that git cannot read names no submodule, and must not keep the worktree from being saved.
    let entries = tree.run(&["config", "--null", "--file=.gitmodules", "--list"]).unwrap_or_default();
    let parse = |entry: &str| {
        let (key, path) = entry.split_once('\n')?;
        let name = key.strip_prefix("submodule.")?.strip_suffix(".path")?;
        let is_optional = entries.split('\0').any(|other| other == format!("submodule.{name}.update\nnone"));
        (is_below(name) && is_below(path)).then(|| Submodule { name: name.to_owned(), path: path.into(), is_optional })
    };
    entries.split('\0').filter_map(parse).collect()
}

/// Returns the submodules of `tree` that are checked out, each with the ending for the names of its refs.
pub(super) fn filled(tree: &Worktree) -> Vec<(String, Worktree)> {
    let open = |Submodule { name, path, .. }| {
        let is_inside = !leads_through_link(&tree.top, &path.join(".git"));
        Some((format!("-in-{}", refs::component(&name)), Worktree::at(&tree.top.join(path)).filter(|_| is_inside)?))
    };
    list(tree).into_iter().filter_map(open).collect()
}

/// Returns a submodule's `HEAD`, unless that has commits that were made in this worktree.
pub(super) fn published_head(submodule: &Worktree) -> TreeResult<Option<String>> {
    let Some(head) = submodule.head() else { return Ok(None) };
    Ok(submodule.run(&["rev-list", "--max-count=1", &head, "--not", "--remotes"])?.is_empty().then_some(head))
}

pub(super) fn mark_head_as_kept(submodule: &Worktree) -> TreeResult<()> {
    Ok(submodule.head().map_or(Ok(()), |head| submodule.run(&["update-ref", KEPT_REF, &head]).map(drop))?)
}

/// Whether a submodule's repository in or below `dir` has a commit, a branch or a stash that is nowhere else.
pub(super) fn have_own_work(tree: &Worktree, dir: &Path) -> bool {
    if !dir.join("HEAD").is_file() {
        return dir_entries(dir).any(|entry| have_own_work(tree, &entry.path()));
    }
    let repository = Worktree { top: tree.top.clone(), git_dir: dir.to_owned(), common_dir: dir.to_owned() };
    let own = repository.run(&[
        "rev-list",
        "--max-count=1",
        "HEAD",
        "--branches",
        "--glob=refs/stas[h]",
        "--not",
        "--remotes",
    ]);
    own.map_or(true, |commit| !commit.is_empty()) || have_own_work(tree, &dir.join("modules"))
}

/// Checks out the commits that `tree` records for its submodules, and for theirs. Their changes must have been saved.
pub fn fill(checkout: &Checkout, tree: &Worktree) -> TreeResult<()> {
    fill_from(checkout, tree, &checkout.git_dir)
}

/// `original` is the git directory of the main checkout's counterpart of `tree`.
fn fill_from(checkout: &Checkout, tree: &Worktree, original: &Path) -> TreeResult<()> {
    for Submodule { name, path, is_optional } in list(tree) {
        let source = original.join("modules").join(&name);
        if is_optional && !source.is_dir() {
            continue;
        }
        let mut staged = tree.command(&["--literal-pathspecs", "ls-files", "--stage", "--"]);
        let entry = output_of(staged.arg(&path), b"")?;
        let Some(commit) = entry.strip_prefix("160000 ").and_then(|rest| rest.split(' ').next()) else { continue };
        let open = || Worktree::at(&tree.top.join(&path));
        let is_current =
            open().is_some_and(|it| it.head().as_deref() == Some(commit) && it.git_dir.join("index").exists());
        if !is_current && update(tree, &name, &path, &source).is_err() {
            // The commit may be an attempt's, which the project's own repository keeps, or be new at the real URL.
            let url = super::config(&source, "remote.origin.url", &[]).map(PathBuf::from);
            if let Some(submodule) = open() {
                let mut places = [checkout.git_dir.clone()].into_iter().chain(url);
                let _found = places.any(|place| submodule.fetch(&place, [commit.to_owned()]).is_ok());
            }
            update(tree, &name, &path, &source)?;
        }
        let Some(submodule) = open() else { continue };
        mark_head_as_kept(&submodule)?;
        fill_from(checkout, &submodule, &source)?;
    }
    Ok(())
}

fn update(tree: &Worktree, name: &str, path: &Path, source: &Path) -> TreeResult<()> {
    let mut command = tree.command(&["--literal-pathspecs"]);
    // Settings are passed for this call only: `--init` would write to the configuration that the main checkout shares.
    let mut set = |key: &str, variable: &str, value: &Path| {
        command.arg(format!("--config-env={key}={variable}")).env(variable, value);
    };
    set(&format!("submodule.{name}.active"), "HANDOFF_FS_ACTIVE", Path::new("true"));
    if source.is_dir() {
        set(&format!("submodule.{name}.url"), "HANDOFF_FS_URL", source);
        set("protocol.file.allow", "HANDOFF_FS_ALLOW", Path::new("always"));
    }
    command.args(["submodule", "--quiet", "update", "--checkout", "--force", "--"]).arg(path);
    Ok(output_of(&mut command, b"").map(drop)?)
}
