//! `init`: roles and worktrees for a repository that has no SwarmForge.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::{connect, exclude, screen};
use crate::agents::Program;
use crate::handoff::RoleName;
use crate::handoff::text::printable_path;
use crate::project::{self, Checkout, Project, ReceiveMode, git};
use crate::queue::{self, Patience, Swarm};
use crate::store::{if_present, is_covered, layout};
use crate::sys::child::output_within;

const SETTINGS: &str = include_str!("init-settings.toml");
const EXCLUDED: [&str; 2] = [".swarmforge/", ".worktrees/"];
/// Enough to check out a very large repository.
const GIT_TIME_LIMIT: Duration = Duration::from_secs(30 * 60);

#[derive(Clone, Debug)]
pub struct NewRole {
    name: RoleName,
    mode: ReceiveMode,
}

impl FromStr for NewRole {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        let (name, mode) = word.split_once(':').unwrap_or((word, ""));
        Ok(Self { name: name.parse()?, mode: mode.parse()? })
    }
}

pub fn run(checkout: &Checkout, roles: &[NewRole], agent: Option<&Program>) -> Result<()> {
    let root = &checkout.root;
    let worktree = |index: usize, role: &NewRole| {
        if index == 0 { root.clone() } else { root.join(".worktrees").join(role.name.as_str()) }
    };
    let planned: Vec<(&NewRole, PathBuf)> =
        roles.iter().enumerate().map(|(index, role)| (role, worktree(index, role))).collect();
    let table = roles_table(root, &planned)?;
    check(checkout, &planned, &table)?;

    exclude::add(checkout, &EXCLUDED)?;
    for (role, worktree) in planned.iter().filter(|(_, worktree)| !worktree.exists()) {
        add_worktree(root, &role.name, worktree)?;
    }
    fs::create_dir_all(root.join(".swarmforge"))?;
    fs::write(checkout.roles_file(), table)?;
    for mailbox in Swarm::for_command(Project::load(checkout.clone())?, Arc::default()).mailboxes() {
        // Locking a store makes its directories. One that is locked already has them.
        if let Err(queue::Error::Disk(error)) = mailbox.lock(Patience::Brief)
            && !is_covered(&error)
        {
            return Err(error).with_context(|| format!("cannot make {}", mailbox.path().display()));
        }
    }
    let width = roles.iter().map(|role| role.name.as_str().len()).max().unwrap_or(0);
    let lines: String = planned
        .iter()
        .map(|(role, worktree)| format!("{:width$}  {}\n", role.name, printable_path(worktree)))
        .collect();
    let Some((program, first)) = agent.zip(roles.first()) else {
        return screen::print(&format!("{lines}Next: handoff-fs mount\n"));
    };
    screen::print(&(lines + &screen::paragraph("", &write_settings(checkout, program)?)))?;
    connect::connect(&Project::load(checkout.clone())?, program, &[])?;
    let send = format!("handoff-fs --as human send --to {} -m 'what is wanted'", first.name);
    screen::print(&format!("Next:\n  handoff-fs mount\n  {send}\n  handoff-fs run\n"))
}

fn roles_table(root: &Path, planned: &[(&NewRole, PathBuf)]) -> Result<String> {
    let row = |(NewRole { name, mode }, worktree): &(&NewRole, PathBuf)| {
        let path = worktree.to_str().filter(|path| !path.contains(['\t', '\n', '\r']) && path.trim() == *path);
        let path =
            path.context("the project's path has a tab, a line break or bytes that are not UTF-8; move the project")?;
        let worktree_name = if worktree == root { "master" } else { name.as_str() };
        Ok(format!("{name}\t{worktree_name}\t{path}\tswarmforge-{name}\t{name}\tnone\t{}\n", mode.as_str()))
    };
    planned.iter().map(row).collect()
}

/// Everything that could fail, before anything is changed.
fn check(checkout: &Checkout, planned: &[(&NewRole, PathBuf)], table: &str) -> Result<()> {
    if let Err(error @ (project::Error::Relocated(_) | project::Error::OtherOwner { .. })) =
        Project::without_settings(checkout.clone())
    {
        return Err(error.into());
    }
    if if_present(fs::read(checkout.roles_file()))?.is_some_and(|existing| existing != table.as_bytes()) {
        bail!("{} has other roles already; edit it, or remove it first", checkout.roles_file().display());
    }
    for (index, (role, worktree)) in planned.iter().enumerate() {
        ensure!(
            planned.iter().take(index).all(|(earlier, _)| earlier.name != role.name),
            "the role {} is given twice",
            role.name
        );
        if worktree.exists() {
            let is_worktree = Checkout::of_worktree(worktree).is_some_and(|found| found.git_dir == checkout.git_dir);
            ensure!(
                is_worktree,
                "{} is in the way, and is no worktree of this repository; move it",
                worktree.display()
            );
        } else {
            run_git(&checkout.root, &["rev-parse", "--verify", "HEAD"])
                .context("a worktree needs a commit to start from; commit first")?;
            run_git(&checkout.root, &["check-ref-format", "--branch", &branch(&role.name)]).with_context(|| {
                format!("git cannot name a branch after the role {}; choose another name", role.name)
            })?;
        }
    }
    Ok(())
}

fn branch(role: &RoleName) -> String {
    format!("swarmforge-{role}")
}

fn run_git(root: &Path, arguments: &[&str]) -> Result<String> {
    output_within(git(root).args(arguments), GIT_TIME_LIMIT).map_err(Into::into)
}

fn add_worktree(root: &Path, role: &RoleName, worktree: &Path) -> Result<()> {
    let (branch, path) = (branch(role), worktree.to_string_lossy());
    // An earlier swarm's branch may have work on it, so it is taken as it is.
    let arguments: &[&str] = match run_git(root, &["rev-parse", "--verify", &format!("refs/heads/{branch}")]) {
        Ok(_) => &["worktree", "add", "--quiet", "--", &path, &branch],
        Err(_) => &["worktree", "add", "--quiet", "-b", &branch, "--", &path],
    };
    run_git(root, arguments).map(drop).with_context(|| format!("cannot make the worktree of {role}"))
}

/// The settings of a swarm that has no SwarmForge. Settings that are there already are left alone.
fn write_settings(checkout: &Checkout, program: &Program) -> Result<String> {
    let file = checkout.settings_file();
    if file.exists() {
        return Ok(format!(
            "{} is there already, and is left as it is; `run` needs a command in it.",
            printable_path(&file)
        ));
    }
    let command = toml::Value::from(program.headless_command.to_vec()).to_string();
    let allows: String = screen::wrapped("# ", &format!("This lets the agents {}.", program.headless_allows), 100)
        .replace("\n  ", "\n# ");
    exclude::add(checkout, &["/swarmforge/handoff-fs.toml"])?;
    fs::create_dir_all(layout::parent(&file))?;
    let text = SETTINGS.replace("@COMMAND@", &command).replace("# @ALLOWS@\n", &allows);
    fs::write(&file, text).with_context(|| format!("cannot write {}", file.display()))?;
    Ok(format!(
        "`handoff-fs run` will let the agents {}. The command is in {}.",
        program.headless_allows,
        printable_path(&file)
    ))
}
