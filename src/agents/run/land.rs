//! Serves `land`. Its attempt merges a commit with the branch, runs the check as its command, and moves the branch.
//!
//! The branch moves in one step, and only from the commit that was merged. It is also the only record that a handoff
//! has landed, so a kill between the move and the `done` loses nothing and repeats nothing.

use std::process::ExitStatus;

use anyhow::{Context, Result, ensure};

use super::command::{TaskState, task_state};
use super::decision::{CommandEnd, TRY_LATER, describe};
use super::role::RoleRunner;
use super::settle::last_lines;
use super::workspace::{Place, Prepared};
use crate::handoff::header;
use crate::project::git::Worktree;
use crate::project::git::task_branch::Merge;
use crate::project::{Checkout, LandSettings, Project, RoleKind};
use crate::service::Work;
use crate::sys::text::{format_duration, printable_path, short_list};

/// How much of a failed check's output its sender is given.
const OUTPUT_LINES: usize = 30;
const OUTPUT_CHARS: usize = 3000;
const MAX_FILES_NAMED: usize = 20;

/// Returns the settings of `land`, if that is the role which `runner` serves.
pub(super) fn settings_of<'a>(runner: &RoleRunner, project: &'a Project) -> Option<&'a LandSettings> {
    project.settings.land.as_ref().filter(|_| runner.role.kind == RoleKind::Land)
}

pub(super) fn check_branch_is_free(checkout: &Checkout, LandSettings { branch, .. }: &LandSettings) -> Result<()> {
    ensure!(
        !checkout.repository().is_in_use(branch)?,
        "the branch {branch} is checked out, so it is not moved; switch away from it, or use `git switch --detach`"
    );
    Ok(())
}

/// A commit that has been merged with the branch, or could not be.
pub(super) struct Landing<'a> {
    settings: &'a LandSettings,
    tree: Worktree,
    /// The branch's commit, or `None` before the first landing.
    old: Option<String>,
    /// Read before the check runs, since that may move `HEAD`.
    merged: String,
    merge: Merge,
}

impl<'a> Landing<'a> {
    pub fn new(settings: &'a LandSettings, Place { tree, start, .. }: Place, prepared: Prepared) -> Result<Self> {
        let merged = tree.head().context("it has no commit")?;
        Ok(Self { settings, tree, old: start.land_tip, merged, merge: prepared.last_failed_merge })
    }

    /// Returns how the check would end, if there is no need to run it.
    pub fn without_check(&self) -> Option<CommandEnd> {
        let is_needed = self.merge == Merge::Done && !self.has_landed() && self.settings.check.is_some();
        (!is_needed).then(|| CommandEnd::Exited(ExitStatus::default()))
    }

    fn has_landed(&self) -> bool {
        self.old.as_ref() == Some(&self.merged)
    }

    /// Moves the branch if the check has passed, and returns how the attempt ends. `output` is the end of the check's.
    pub fn conclude(
        self,
        runner: &mut RoleRunner,
        work: &Work,
        check: CommandEnd,
        output: &[u8],
    ) -> Result<CommandEnd> {
        let branch = &self.settings.branch;
        let failed = |how: String| {
            let output = last_lines(output, OUTPUT_LINES, OUTPUT_CHARS);
            let merged = if self.old.is_some() { format!(", once it was merged with {branch}") } else { String::new() };
            CommandEnd::NotLanded(format!(
                "the check {how}{merged}{}{output}",
                if output.is_empty() { "" } else { ": " }
            ))
        };
        Ok(match (&self.merge, check) {
            (Merge::Conflicts(files), _) => {
                let names = short_list(files, MAX_FILES_NAMED, |file| printable_path(file));
                CommandEnd::NotLanded(format!("it conflicts with {branch} in {names}"))
            }
            (Merge::Unrelated, _) => CommandEnd::NotLanded(format!("it has no history in common with {branch}")),
            (_, CommandEnd::Exited(_)) if self.has_landed() => CommandEnd::Landed(self.merged),
            (_, CommandEnd::Exited(status)) if status.success() => self.move_branch(runner, work)?,
            (_, CommandEnd::Exited(status)) if status.code() != Some(TRY_LATER) && !runner.is_disk_full() => {
                failed(format!("failed with {}", describe(status)))
            }
            (_, CommandEnd::TimedOut(limit)) => failed(format!("timed out at {}", format_duration(limit))),
            (_, other) => other,
        })
    }

    fn move_branch(self, runner: &mut RoleRunner, work: &Work) -> Result<CommandEnd> {
        let context = runner.context;
        if runner.persevere(|runner| Ok(task_state(runner, work)?))? != TaskState::InProcess {
            return Ok(CommandEnd::Cancelled);
        }
        let project = runner.persevere(|_| Ok(context.project()?))?;
        let is_same = |now: &LandSettings| (&now.branch, &now.check) == (&self.settings.branch, &self.settings.check);
        if !project.settings.land.as_ref().is_some_and(is_same) {
            return Ok(CommandEnd::Outdated);
        }
        // The check may have checked the branch out itself.
        if self.tree.branch()?.as_ref() == Some(&self.settings.branch) {
            runner.with_git(|_| Ok(self.tree.detach_at(&self.merged)?))?;
        }
        check_branch_is_free(context.checkout, self.settings)?;
        runner.record.owes_then |= self.settings.then.is_some();
        runner.save_record()?;
        let move_branch =
            |_: &mut RoleRunner| Ok(self.tree.move_branch(&self.settings.branch, self.old.as_deref(), &self.merged)?);
        Ok(match runner.with_git(move_branch) {
            Ok(true) => CommandEnd::Landed(self.merged),
            Ok(false) => CommandEnd::Outdated,
            // This counts an attempt, so that the task ends even if git never allows the move.
            Err(error) => CommandEnd::NotStarted(format!("cannot move {}: {error:#}", self.settings.branch)),
        })
    }
}

/// Returns the branch's commit if it has that of `work`, whose attempt was killed.
pub(super) fn find_landed(checkout: &Checkout, settings: &LandSettings, work: &Work) -> Result<Option<String>> {
    let repository = checkout.repository();
    let named: Vec<&str> = work.messages().iter().filter_map(|message| message.header(header::COMMIT)).collect();
    let commit = repository.find_commits(&named)?.pop().flatten();
    let Some((commit, tip)) = commit.zip(repository.commit_of_branch(&settings.branch)?) else { return Ok(None) };
    Ok(repository.is_ancestor(&commit, &tip)?.then_some(tip))
}
