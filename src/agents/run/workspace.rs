//! What `run` does to a role's worktree: it gives each attempt a branch, keeps its work, and gives the worktree back.
//!
//! Whatever is removed from the worktree is under a ref first, and the role's record is written before each step that
//! depends on it. So `leave_branch` can take over after a kill at any point.

use std::mem;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use jiff::Timestamp;

use super::RunEvent;
use super::role::RoleRunner;
use super::start::Start;
use crate::handoff::Progress;
use crate::project::git::leftovers::{self, Destination, Saved};
use crate::project::git::refs::Refs;
use crate::project::git::task_branch::{Head, Leftovers, Merge};
use crate::project::git::{Worktree, creation, exclude, locks, parking, refs, submodules};
use crate::project::name_some;
use crate::project::run_record::{Stage, TaskBranch};
use crate::sys::text::printable_path;

/// A worktree that has been taken over, and the commits that its next attempt starts from.
pub(super) struct Place {
    pub tree: Worktree,
    pub ignored: Vec<PathBuf>,
    pub start: Start,
}

/// What an agent has to be told of its worktree.
#[derive(Default)]
pub(super) struct Prepared {
    /// The commits that could not be merged without a conflict.
    pub unmerged: Vec<String>,
    pub last_failed_merge: Merge,
    /// The awaited commits that this repository lacks.
    pub missing: Vec<String>,
    /// The refs with work of the last attempt that is not back in place, each perhaps with the reason.
    pub not_restored: Vec<String>,
}

/// Notes what the worktree has checked out, and keeps and removes whatever someone else has left in it.
/// Returns the paths that git ignores there.
pub(super) fn take_over(runner: &mut RoleRunner, tree: &Worktree) -> Result<Vec<PathBuf>> {
    exclude::add(runner.context.checkout, exclude::SWARM_DIRS)?;
    locks::remove_stale(tree)?;
    let branch = || Ok::<_, anyhow::Error>(tree.branch()?.filter(|branch| !refs::is_task_branch(branch)));
    let mut own_branch = branch()?;
    let saved =
        save_found(runner, tree, if own_branch.is_some() { tree.head() } else { runner.record.left_at.clone() })?;
    // Undoing a rebase puts `HEAD` back on its branch.
    if !saved.refs.is_empty() {
        own_branch = branch()?;
    }
    if own_branch.is_some() || runner.record.own_head.is_none() {
        runner.record.own_head = tree.head().map(|commit| Head { branch: own_branch, commit });
    }
    clean(runner, tree, &saved)?;
    Ok(saved.status.ignored)
}

fn clean(runner: &RoleRunner, tree: &Worktree, saved: &Saved) -> Result<()> {
    runner.uncleaned_files.replace(saved.files.clone());
    saved.clean(tree)?;
    runner.uncleaned_files.take();
    Ok(())
}

fn save_found(runner: &RoleRunner, tree: &Worktree, known_commit: Option<String>) -> Result<Saved> {
    let known = &Vec::from_iter(known_commit.into_iter().chain(runner.uncleaned_files.borrow().clone()));
    let names = [refs::found_ref(&runner.role.name, Timestamp::now())];
    let saved = Destination { checkout: runner.context.checkout, names: &names, known }.save(tree)?;
    if !saved.refs.is_empty() {
        runner.emit(RunEvent::Found(&saved));
    }
    Ok(saved)
}

/// Puts the worktree on the task's branch, with the commits of `start` merged and the last attempt's files in place.
pub(super) fn prepare(
    runner: &RoleRunner,
    Place { tree, ignored, start }: &Place,
    branch: &TaskBranch,
) -> Result<Prepared> {
    let checkout = runner.context.checkout;
    let mut prepared = Prepared {
        not_restored: start.not_resumed.clone(),
        missing: start.missing_commits.clone(),
        ..Prepared::default()
    };

    parking::make_way_for(tree, ignored, &start.commits)?;
    // Go straight to where fast-forwards would lead. A checkout on the way would rewrite files only to put them back.
    let mut commits = start.commits.as_slice();
    while let [first, second, ..] = commits
        && tree.is_ancestor(first, second)?
    {
        commits = &commits[1..];
    }
    let leftovers = tree.start_branch(&branch.name, commits.first().unwrap_or(&branch.start))?;
    for commit in commits.iter().skip(1) {
        let merge = tree.try_merge(commit)?;
        if merge != Merge::Done {
            prepared.unmerged.push(commit.clone());
            prepared.last_failed_merge = merge;
        }
    }
    for commit in &start.left_to_agent {
        if !tree.contains(commit)? && !prepared.unmerged.contains(commit) {
            prepared.unmerged.push(commit.clone());
        }
    }
    let furnished = creation::furnish(checkout, tree);
    tidy(runner, tree, ignored, leftovers)?;
    furnished?;
    // The items of a batch have a name each for the same files.
    let mut restored = Vec::new();
    for name in &start.resumed {
        let files = format!("{name}{}", leftovers::UNCOMMITTED);
        let commit = start.earlier_refs.get(&files);
        if commit.is_some() && restored.contains(&commit) {
            continue;
        }
        restored.push(commit);
        match leftovers::restore(checkout, tree, name, &start.earlier_refs) {
            Err(error) if runner.is_disk_full() => return Err(error.into()),
            Err(_) => prepared.not_restored.push(files),
            Ok(conflicts) if conflicts.is_empty() => {}
            Ok(conflicts) => {
                let paths: Vec<String> = conflicts.iter().map(printable_path).collect();
                prepared
                    .not_restored
                    .push(format!("{files}: your changes to {} conflict with what is merged", paths.join(", ")));
            }
        }
        let unfinished = format!("{name}{}", leftovers::UNFINISHED);
        prepared.not_restored.extend(start.earlier_refs.contains_key(&unfinished).then_some(unfinished));
    }
    // A `.gitignore` that has come back may ignore what was parked.
    if !start.resumed.is_empty() {
        let _ = parking::update(tree, &[])?;
    }
    Ok(prepared)
}

/// Takes out of the worktree what its new commit neither tracks nor ignores, so that it goes out with no task.
fn tidy(runner: &RoleRunner, tree: &Worktree, were_ignored: &[PathBuf], of_checkout: Leftovers) -> Result<()> {
    if [parking::update(tree, were_ignored)?, of_checkout].contains(&Leftovers::Some) {
        clean(runner, tree, &save_found(runner, tree, tree.head())?)?;
    }
    Ok(())
}

/// Keeps the attempt's work, cleans the worktree and deletes the task's branch. Returns where the work stopped.
///
/// `HEAD` stays detached at that commit, so that the next checkout rewrites only the files that differ.
pub(super) fn leave_branch(runner: &mut RoleRunner) -> Result<Progress> {
    let checkout = runner.context.checkout;
    let Some((stage, branch)) = runner.record.attempt.as_ref().and_then(|it| Some((it.stage, it.branch.clone()?)))
    else {
        return Ok(Progress {
            commit: Worktree::at(&runner.role.worktree).and_then(|tree| tree.head()),
            ..Progress::default()
        });
    };
    let holds_attempt = matches!(stage, Stage::Running | Stage::Over);
    let found = [refs::found_ref(&runner.role.name, Timestamp::now())];
    let mut known = Vec::from_iter((!(holds_attempt && branch.is_resumed)).then(|| branch.start.clone()));
    if !holds_attempt {
        known.extend(runner.record.left_at.clone().into_iter().chain(runner.uncleaned_files.borrow().clone()));
    }
    let destination = Destination { checkout, names: if holds_attempt { &branch.refs } else { &found }, known: &known };

    // If the worktree is gone, the branch is all that is left of the work.
    let tree = checkout.linked_worktree(&runner.role.worktree);
    let mut saved = Saved::default();
    if let Some(tree) = &tree {
        locks::remove_stale(tree)?;
        if tree.head().is_none() {
            tree.detach_at(&branch.start)?;
        }
        saved = destination.save(tree)?;
    }
    let repository = checkout.repository();
    let tip = repository.branch_tip(&branch.name)?;
    let head = tree.as_ref().and_then(Worktree::head);
    for commit in tip.values().filter(|&commit| Some(commit) != head.as_ref() && *commit != branch.start) {
        destination.keep(&repository, if head.is_some() { "-branch" } else { "" }, commit, &mut saved)?;
    }
    match holds_attempt {
        true if !saved.set_aside.is_empty() => runner.emit(RunEvent::SetAside(&saved)),
        false if !saved.refs.is_empty() => runner.emit(RunEvent::Found(&saved)),
        _ => {}
    }

    runner.record.left_at.clone_from(&head);
    if holds_attempt && !saved.is_clean() {
        runner.set_stage(Stage::Saved)?;
    }
    if let Some((tree, head)) = tree.as_ref().zip(head.as_ref()) {
        tree.detach_at(head)?;
        clean(runner, tree, &saved)?;
        if tree.is_sparse() && !branch.was_sparse {
            tree.end_sparse_checkout()?;
        }
        if !saved.is_clean() {
            tidy(runner, tree, &saved.status.ignored, Leftovers::None)?;
        }
    }
    runner.record.undeleted_branches.extend(tip.clone());
    delete_branches(runner);
    Ok(Progress {
        commit: head.or(tip.into_values().next()),
        uncommitted: name_some(&saved.status.changes),
        ..Progress::default()
    })
}

/// Deletes the branches of ended attempts. A failure is no reason to stop, and is tried again after the next attempt.
fn delete_branches(runner: &mut RoleRunner) {
    let repository = runner.context.checkout.repository();
    for (name, commit) in mem::take(&mut runner.record.undeleted_branches) {
        let branch = Refs::from([(name.clone(), commit)]);
        let Err(error) = repository.delete_refs(&branch) else { continue };
        runner.emit(RunEvent::Warning(anyhow!("{name} stays for now: {error}")));
        // A branch that someone has moved meanwhile is theirs.
        if repository.list_refs(&[name]).ok().is_none_or(|now| now == branch) {
            runner.record.undeleted_branches.extend(branch);
        }
    }
}

/// Keeps the commits that `done` or `fail` named, if the agent has moved `HEAD` since then.
pub(super) fn keep_results(runner: &mut RoleRunner, results: &[String]) -> Result<()> {
    let checkout = runner.context.checkout;
    let Some(branch) = runner.record.attempt.as_ref().and_then(|attempt| attempt.branch.clone()) else {
        return Ok(());
    };
    let Some(result) = results.iter().find(|&commit| Some(commit) != runner.record.left_at.as_ref()) else {
        return Ok(());
    };
    runner.with_git(|_| {
        let repository = checkout.repository();
        let Some(commit) = repository.find_commits(&[result])?.pop().flatten() else { return Ok(()) };
        let destination = Destination { checkout, names: &branch.refs, known: &[] };
        Ok(destination.keep(&repository, "-result", &commit, &mut Saved::default())?)
    })
}

/// Puts the worktree back on what it had checked out before `run` took it over.
pub(super) fn give_back(runner: &mut RoleRunner) -> Result<()> {
    let context = runner.context;
    if runner.record.attempt.is_none() && runner.record.own_head.is_none() {
        return Ok(());
    }
    runner.with_git(|runner| {
        // An attempt is left in the record only if its role was removed, or its work could not be kept.
        if runner.record.attempt.is_some() {
            leave_branch(runner)?;
            runner.set_stage(Stage::Saved)?;
        }
        if runner.record.own_head.is_none() {
            return Ok(());
        }
        // If the person has checked out a branch meanwhile, the worktree is theirs again already.
        if let Some(tree) = context.checkout.linked_worktree(&runner.role.worktree)
            && tree.branch()?.is_none_or(|branch| refs::is_task_branch(&branch))
        {
            let ignored = take_over(runner, &tree)?;
            if let Some(own) = &runner.record.own_head {
                parking::make_way_for(&tree, &ignored, &[tree.current_commit_of(own)?])?;
                tidy(runner, &tree, &ignored, tree.check_out(own)?)?;
            }
            // The worktree is back on its branch even if a submodule is out of reach.
            let _ = submodules::fill(context.checkout, &tree);
        }
        delete_branches(runner);
        runner.record.own_head = None;
        runner.record.left_at = None;
        runner.save_record()
    })
}
