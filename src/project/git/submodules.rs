//! Fills a worktree's submodules. They are cloned from the main checkout's, which needs no network and no login.

use std::path::{Component, Path, PathBuf};

use super::leftovers::leads_through_link;
use super::{TreeResult, Worktree, output_of, refs};
use crate::project::checkout::Checkout;

/// Marks the commit that a submodule was filled with, so that it does not count as new work.
const FILLED_REF: &str = "refs/remotes/handoff-fs/filled";

struct Submodule {
    name: String,
    path: PathBuf,
}

fn list(tree: &Worktree) -> Vec<Submodule> {
    if !tree.top.join(".gitmodules").is_file() {
        return Vec::new();
    }
    let is_below = |path: &str| Path::new(path).components().all(|part| matches!(part, Component::Normal(_)));
    let parse = |entry: &str| {
        let (key, path) = entry.split_once('\n')?;
        let name = key.strip_prefix("submodule.")?.strip_suffix(".path")?;
        (is_below(name) && is_below(path)).then(|| Submodule { name: name.to_owned(), path: path.into() })
    };
    // A `.gitmodules` that git cannot read names no submodule, and must not keep the worktree from being saved.
    let entries = tree.run(&["config", "--null", "--file=.gitmodules", "--get-regexp", r"\.path$"]).unwrap_or_default();
    entries.split('\0').filter_map(parse).collect()
}

/// Returns the submodules of `tree` that are checked out, each with the ending for the names of its refs.
pub(super) fn filled(tree: &Worktree) -> Vec<(String, Worktree)> {
    let open = |Submodule { name, path }| {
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

/// Checks out the commits that `tree` records for its submodules, and for theirs. Their changes must have been saved.
pub fn fill(checkout: &Checkout, tree: &Worktree) -> TreeResult<()> {
    fill_from(checkout, tree, &checkout.git_dir)
}

/// `original` is the git directory of the main checkout's counterpart of `tree`.
fn fill_from(checkout: &Checkout, tree: &Worktree, original: &Path) -> TreeResult<()> {
    for Submodule { name, path } in list(tree) {
        let mut staged = tree.command(&["--literal-pathspecs", "ls-files", "--stage", "--"]);
        let entry = output_of(staged.arg(&path), b"")?;
        let Some(commit) = entry.strip_prefix("160000 ").and_then(|rest| rest.split(' ').next()) else { continue };
        let source = original.join("modules").join(&name);
        let open = || Worktree::at(&tree.top.join(&path));
        let is_current =
            open().is_some_and(|it| it.head().as_deref() == Some(commit) && it.git_dir.join("index").exists());
        if !is_current && update(tree, &name, &path, &source).is_err() {
            // A commit that an attempt made in another worktree's submodule is kept in the project's own repository.
            if let Some(submodule) = open() {
                let _not_there = submodule.fetch(&checkout.git_dir, [commit.to_owned()]);
            }
            update(tree, &name, &path, &source)?;
        }
        let Some(submodule) = open() else { continue };
        submodule.run(&["update-ref", FILLED_REF, "HEAD"])?;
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
    command.args(["submodule", "--quiet", "update", "--checkout", "--force"]);
    command.args((!source.is_dir()).then_some("--init")).arg("--").arg(path);
    Ok(output_of(&mut command, b"").map(drop)?)
}
