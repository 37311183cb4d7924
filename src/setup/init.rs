//! `init`: roles and worktrees for a repository that has no SwarmForge.

use std::fs;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::{connect, exclude, worktrees};
use crate::agents::Program;
use crate::cli::screen;
use crate::handoff::RoleName;
use crate::project::{self, Checkout, Project, ReceiveMode, Setup};
use crate::queue::{self, LockWait, Swarm};
use crate::store::{if_present, is_covered};
use crate::sys::text::{printable_path, quoted};

const SETTINGS: &str = include_str!("init-settings.toml");
const MAX_MEMBERS: u32 = 200;

/// `ROLE`, `ROLE:batch`, or a pool of such roles: `NAME:3` or `NAME:3:batch`.
#[derive(Clone, Debug)]
pub struct NewRole {
    pub name: RoleName,
    pub mode: ReceiveMode,
    /// This is empty unless it is a pool.
    pub members: Vec<RoleName>,
}

impl FromStr for NewRole {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        let (name, rest) = word.split_once(':').unwrap_or((word, ""));
        let (count, mode) = match rest.split_once(':').unwrap_or((rest, "")) {
            (count, mode) if count.starts_with(|first: char| first.is_ascii_digit() || first == '-') => {
                let size = count.parse().ok().filter(|size| (1..=MAX_MEMBERS).contains(size));
                (size.ok_or(format!("a pool has 1 to {MAX_MEMBERS} members, not {}", quoted(count)))?, mode)
            }
            _ => (0, rest),
        };
        let members = (1..=count).map(|number| format!("{name}-{number}").parse()).collect::<Result<_, _>>()?;
        Ok(Self { name: name.parse()?, mode: mode.parse()?, members })
    }
}

struct Planned {
    name: RoleName,
    mode: ReceiveMode,
    worktree: PathBuf,
}

pub fn run(checkout: &Checkout, wanted: &[NewRole], agent: Option<&Program>) -> Result<()> {
    let planned = plan(checkout, wanted);
    let row = |role: &Planned| worktrees::row(checkout, &role.name, role.mode, &role.worktree);
    let table = planned.iter().map(row).collect::<Result<String>>()?;
    check(checkout, wanted, &planned, &table)?;
    let mut setup = Setup::read(checkout)?;
    let had_settings = setup.has_settings();
    setup.set_table(&table);
    agent.filter(|_| !had_settings).into_iter().for_each(|program| setup.set_settings(settings_for(program)));
    for pool in wanted.iter().filter(|role| !role.members.is_empty()) {
        setup.set_pool(&pool.name, &pool.members)?;
    }
    setup.check()?;

    exclude::add(checkout, &exclude::SWARM)?;
    planned.iter().try_for_each(|role| worktrees::make(checkout, &role.name, &role.worktree))?;
    write(checkout, &setup)?;
    let project = Project::load_and_prepare(checkout.clone())?;
    make_mailboxes(&project)?;

    let width = planned.iter().map(|role| role.name.as_str().len()).max().unwrap_or(0);
    let mut text: String =
        planned.iter().map(|role| format!("{:width$}  {}\n", role.name, printable_path(&role.worktree))).collect();
    for (pool, members) in &project.settings.pools {
        text += &screen::paragraph("", &format!("Mail to {pool} goes to one of: {}", RoleName::join(members, ", ")));
    }
    let Some((program, first)) = agent.zip(wanted.first()) else {
        return screen::print(&format!("{text}Next: handoff-fs mount\n"));
    };
    let file = printable_path(checkout.settings_file());
    let about_settings = match had_settings {
        true => format!("{file} is there already, and is left as it is; `run` needs a command in it."),
        false => format!("`handoff-fs run` will let the agents {}. The command is in {file}.", program.headless_allows),
    };
    screen::print(&(text + &screen::paragraph("", &about_settings)))?;
    connect::connect(&project, program, &[])?;
    let send = format!("handoff-fs --as human send --to {} -m 'what is wanted'", first.name);
    screen::print(&format!("Next:\n  handoff-fs mount\n  {send}\n  handoff-fs run\n"))
}

/// The first role gets the main checkout, unless it is a member of a pool.
fn plan(checkout: &Checkout, wanted: &[NewRole]) -> Vec<Planned> {
    let mut planned = Vec::new();
    for NewRole { name, mode, members } in wanted {
        let apart = |name: &RoleName| Planned {
            name: name.clone(),
            mode: *mode,
            worktree: worktrees::place_of(checkout, name),
        };
        match members.is_empty() {
            true if planned.is_empty() => planned.push(Planned { worktree: checkout.root.clone(), ..apart(name) }),
            true => planned.push(apart(name)),
            false => planned.extend(members.iter().map(apart)),
        }
    }
    planned
}

/// Everything that could fail, before anything is changed.
fn check(checkout: &Checkout, wanted: &[NewRole], planned: &[Planned], table: &str) -> Result<()> {
    if let Err(error @ (project::Error::Relocated(_) | project::Error::OtherOwner { .. })) =
        Project::without_settings(checkout.clone())
    {
        return Err(error.into());
    }
    if if_present(fs::read(checkout.roles_file()))?.is_some_and(|existing| existing != table.as_bytes()) {
        bail!("{} has other roles already; use `handoff-fs role`, or remove it first", checkout.roles_file().display());
    }
    let names: Vec<&RoleName> =
        wanted.iter().flat_map(|role| std::iter::once(&role.name).chain(&role.members)).collect();
    for (index, name) in names.iter().enumerate() {
        ensure!(!names.iter().take(index).any(|earlier| earlier == name), "the role {name} is given twice");
    }
    planned.iter().try_for_each(|role| worktrees::check(checkout, &role.name, &role.worktree))
}

/// Settings that the project did not have are kept out of `git status`.
pub(super) fn write(checkout: &Checkout, setup: &Setup) -> Result<()> {
    if setup.has_settings() && !Setup::read(checkout)?.has_settings() {
        exclude::add(checkout, &["/swarmforge/handoff-fs.toml"])?;
    }
    Ok(setup.write()?)
}

pub(super) fn make_mailboxes(project: &Project) -> Result<()> {
    for mailbox in Swarm::for_command(project.clone(), Arc::default()).mailboxes().filter(|one| one.worktree.exists()) {
        // Locking a store makes its directories. One that is locked already has them.
        if let Err(queue::Error::Disk(error)) = mailbox.lock(LockWait::Brief)
            && !is_covered(&error)
        {
            return Err(error).with_context(|| format!("cannot make {}", mailbox.path().display()));
        }
    }
    Ok(())
}

/// The settings of a swarm that has no SwarmForge.
fn settings_for(program: &Program) -> String {
    let command = toml::Value::from(program.headless_command.to_vec()).to_string();
    let allows = screen::wrapped("# ", &format!("This lets the agents {}.", program.headless_allows), 100)
        .replace("\n  ", "\n# ");
    SETTINGS.replace("@COMMAND@", &command).replace("# @ALLOWS@\n", &allows)
}
