//! Moves mail on once the lines that it waits for have changed.
//!
//! No file records that this is due: it follows from the folders, as a notice does. So it can be cut short at any
//! step. The daemon does it after each change, and with no daemon each command does.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::Path;
use std::sync::Arc;

use super::{controls, defer, pools};
use crate::handoff::{Failure, Report, Results};
use crate::queue::lines::{Evaluation, FileFacts, FollowUp, Id, LineState, Lines, Node, Scope, Wait, read_facts};
use crate::queue::mailbox::graph::Ending;
use crate::queue::mailbox::journal::FileKey;
use crate::queue::mailbox::transition::{Cause, Mail, transition};
use crate::queue::mailbox::{CopyState, LockWait, Mailbox, Result, Swarm};
use crate::queue::send::notices;
use crate::store::{Folder, if_present};

/// The most steps to take with the graph locked, apart from unblocking. Sends may be waiting for it.
const MAX_STEPS: usize = 16;
/// The most files to unblock at once. They share their syncs.
const MAX_UNBLOCKED: usize = 256;

/// When `advance` has to be called again, if no mail changes before then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Again {
    Never,
    Now,
    /// Something raises no event: a killed `run`, or a file that is missing.
    Soon,
}

enum Action {
    Unblock(Results),
    Fail(Report),
    BlockAgain,
    MarkFollowedUp,
    /// Give a waiting notice or answer to the deferred task that it is for.
    Give,
}

struct Step {
    id: Id,
    /// The copy as it was when the step was chosen.
    copy: FileFacts,
    /// How many notices and answers the mail had by then.
    reply_count: usize,
    action: Action,
}

/// Takes the steps that are due. The daemon takes only a few in one call, and a command takes them all.
pub fn advance(swarm: &Swarm, scope: Scope) -> Result<Again> {
    if !swarm.policy.we_deliver() {
        return Ok(Again::Never);
    }
    let lines = &mut Lines::lock(swarm, scope);
    let mut postponed = HashSet::new();
    let mut first_error = None;
    lines.update()?;
    // False while the graph has only this process's changes since it was last brought up to date.
    let mut is_up_to_date = true;
    let again = loop {
        if !lines.is_steady {
            break Again::Now;
        }
        let failures = changed_failures(lines);
        if lines.cover_ancestors(failures) {
            lines.update()?;
            continue;
        }
        note_what_is_due(lines);
        let mut steps = choose_steps(lines)?;
        steps.retain(|step| !postponed.contains(&step.id));
        if steps.is_empty() && is_up_to_date && lines.due.is_empty() {
            let has_attempt_at_ended_mail = lines
                .attempted
                .iter()
                .filter_map(|id| lines.nodes.get(id))
                .any(|mail| mail.copies().all(|copy| copy.state != CopyState::Working));
            let may_change_silently = has_attempt_at_ended_mail || !lines.in_doubt.is_empty();
            break if may_change_silently && !lines.pending.is_empty() { Again::Soon } else { Again::Never };
        }
        // A command's steps may have crossed those of another, so it ends by looking at the folders once more.
        is_up_to_date = steps.is_empty() && lines.due.is_empty();
        for (worktree, steps) in by_mailbox(steps) {
            let ids: Vec<Id> = steps.iter().map(|step| step.id.clone()).collect();
            if let Some(Err(error)) = swarm.mailbox(&worktree).map(|mailbox| take_steps(lines, mailbox, steps)) {
                postponed.extend(ids);
                first_error.get_or_insert(error);
            }
        }
        // After an error the daemon goes on too, so that one stuck mailbox does not hold up the rest.
        if swarm.is_in_daemon() && first_error.is_none() {
            break Again::Now;
        }
        if is_up_to_date { lines.update()? } else { lines.update_own_changes()? }
    };
    lines.graph.due.extend(postponed);
    first_error.map_or(Ok(again), Err)
}

/// Takes the steps that the caller's own change has made due. Any that fail are taken later.
pub fn try_to_advance(swarm: &Swarm) {
    let again = advance(swarm, Scope::Waits).inspect_err(|error| log::debug!("blocked mail has to wait: {error}"));
    if !matches!(again, Ok(Again::Never)) {
        swarm.journal().signal.raise();
    }
}

/// As `advance`. With `lists_folders`, the daemon first lists the folders, to see changes whose events are still queued.
pub fn catch_up(swarm: &Swarm, lists_folders: bool) -> Result<Again> {
    if lists_folders && swarm.is_in_daemon() && swarm.policy.we_deliver() {
        Lines::lock(swarm, Scope::WaitsAndFailures).update_from_folders()?;
    }
    advance(swarm, Scope::WaitsAndFailures)
}

fn changed_failures(lines: &Lines) -> Vec<Id> {
    let has_failure = |id: &&Id| lines.nodes.get(*id).is_some_and(|it| it.copies().any(FileFacts::needs_follow_up));
    lines.changed.iter().filter(|id| lines.pending.contains(*id)).filter(has_failure).cloned().collect()
}

/// Turns the mail that has changed into the mail that may have to move because of that.
fn note_what_is_due(lines: &mut Lines) {
    let changed = std::mem::take(&mut lines.graph.changed);
    if lines.pending.is_empty() {
        return lines.graph.endings.clear();
    }
    let mut evaluation = lines.evaluate();
    let doubtful: HashSet<&Id> = lines.with_ancestors(lines.in_doubt.keys()).iter().map(|node| &node.id).collect();
    let mut due = Vec::new();
    let mut endings = Vec::new();
    for node in lines.with_ancestors(&changed) {
        if lines.pending.contains(&node.id) || !node.mail.replies_to.is_empty() {
            due.push(node.id.clone());
        }
        if changed.contains(&node.id) && node.copies().any(|copy| copy.state == CopyState::Deferred) {
            due.extend(node.replies.iter().cloned());
        }
        // Many may wait for one line, so they are looked at only when it has ended or opened again.
        if !node.waiters.is_empty() {
            let ending = match evaluation.state(node) {
                _ if doubtful.contains(&node.id) => Ending::Unknown,
                LineState::Open => Ending::NotYet,
                LineState::EndedWell => Ending::Good,
                LineState::EndedBadly(_) => Ending::Bad,
            };
            if lines.endings.get(&node.id) != Some(&ending) {
                due.extend(node.waiters.iter().filter(|_| ending != Ending::Unknown).cloned());
                endings.push((node.id.clone(), ending));
            }
        }
        // What a task sends after it has come back follows up the failures anywhere below it.
        if node.copies().any(|copy| !copy.restarts.is_empty()) && !evaluation.state(node).is_open() {
            due.extend(lines.with_descendants(&node.children).iter().map(|below| below.id.clone()));
        }
    }
    lines.graph.due.extend(due);
    lines.graph.endings.extend(endings);
}

/// Makes sure that no crash can undo the end of the mail that a step is taken for.
fn sync_ends(lines: &mut Lines) -> io::Result<()> {
    while let Some(FileKey(worktree, dir)) = lines.graph.unsynced.pop_first() {
        if let Some(mailbox) = lines.swarm.mailbox(&worktree) {
            if_present(mailbox.store.sync(&dir))?;
        }
    }
    Ok(())
}

/// Takes mail off the list of what is due, oldest first, until there are enough steps.
fn choose_steps(lines: &mut Lines) -> io::Result<Vec<Step>> {
    let mut due = std::mem::take(&mut lines.graph.due);
    let mut evaluation = lines.evaluate();
    let mut steps: Vec<Step> = Vec::new();
    let mut unblocked = 0;
    let mut result = Ok(());
    while result.is_ok() && unblocked < MAX_UNBLOCKED && steps.len() - unblocked < MAX_STEPS {
        let Some(id) = due.pop_first() else { break };
        let Some(mail) = lines.nodes.get(&id) else { continue };
        result = mail.copies().try_for_each(|copy| {
            let action = action_for(lines, &mut evaluation, mail, copy)?;
            unblocked += usize::from(matches!(action, Some(Action::Unblock(_))));
            steps.extend(action.map(|action| Step {
                id: id.clone(),
                copy: copy.clone(),
                reply_count: mail.replies.len(),
                action,
            }));
            Ok(())
        });
    }
    lines.graph.due = due;
    if !steps.is_empty() {
        result = result.and_then(|()| sync_ends(lines));
    }
    // Start afresh after an error, since what was due is forgotten.
    result.inspect_err(|_| lines.swarm.journal().mark_incomplete()).map(|()| steps)
}

fn action_for<'a>(
    lines: &Lines,
    evaluation: &mut Evaluation<'a>,
    mail: &'a Node,
    copy: &'a FileFacts,
) -> io::Result<Option<Action>> {
    Ok(match copy.state {
        // The task was stamped with its results, but a crash came before it was moved.
        CopyState::Blocked if copy.resumed_at.is_some() => Some(Action::Unblock(Results::default())),
        CopyState::Blocked | CopyState::Deferred => match evaluation.wait_of(mail, copy) {
            Wait::Over => Some(Action::Unblock(evaluation.results_for(mail, copy)?)),
            Wait::InVain(awaited, failure) => Some(Action::Fail(evaluation.report_of_wait_in_vain(awaited, failure)?)),
            Wait::Continues => circle_of_waits(evaluation, mail, copy).map(Action::Fail),
        },
        CopyState::Failed if copy.needs_follow_up() && lines.pending.contains(&mail.id) => {
            if evaluation.follow_up(mail, copy) == FollowUp::Done {
                Some(Action::MarkFollowedUp)
            } else {
                // A line that lacks a file counts as open, but that is no reason to take its waiters back.
                let can_wait = copy.failure == Some(Failure::NotStarted)
                    && !matches!(evaluation.wait_of(mail, copy), Wait::InVain(..))
                    && !lines.with_descendants(&mail.mail.after).iter().any(|it| lines.in_doubt.contains_key(&it.id));
                can_wait.then_some(Action::BlockAgain)
            }
        }
        CopyState::Waiting => {
            let mut tasks = mail.mail.replies_to.iter().filter_map(|id| lines.nodes.get(id)).flat_map(Node::copies);
            let is_for_deferred = tasks.any(|task| task.state == CopyState::Deferred);
            (is_for_deferred && mail.mail.after.is_empty()).then_some(Action::Give)
        }
        _ => None,
    })
}

/// A draft that would wait for itself is refused. This catches two that were sent at the same moment, or with ids.
fn circle_of_waits(evaluation: &Evaluation, mail: &Node, copy: &FileFacts) -> Option<Report> {
    let is_circle = copy.state == CopyState::Blocked
        && (mail.mail.after.contains(&mail.id)
            || evaluation.wait_for_itself(&mail.mail.parents, &mail.mail.after).is_some());
    is_circle.then(|| Report::new(Failure::GivenUp, vec!["by its `after`, it would wait for itself".to_owned()]))
}

fn by_mailbox(steps: Vec<Step>) -> BTreeMap<Arc<Path>, Vec<Step>> {
    let mut groups: BTreeMap<_, Vec<Step>> = BTreeMap::new();
    steps.into_iter().for_each(|step| groups.entry(step.copy.worktree.clone()).or_default().push(step));
    groups
}

/// Takes the steps of one mailbox under one lock, so that a batch comes back whole.
fn take_steps(lines: &mut Lines, mailbox: &Mailbox, steps: Vec<Step>) -> Result<()> {
    let swarm = lines.swarm;
    let mut locked = mailbox.lock(if swarm.is_in_daemon() { LockWait::Brief } else { LockWait::LastTry })?;
    // An answer that has come since the steps were chosen was given to its deferred task, which has to show it.
    if steps.iter().any(|step| step.copy.state == CopyState::Deferred) {
        lines.update()?;
    }
    let has_new_reply = |step: &Step| lines.nodes.get(&step.id).is_some_and(|it| it.replies.len() != step.reply_count);
    if steps.iter().any(has_new_reply) {
        lines.graph.due.extend(steps.into_iter().map(|step| step.id));
        return Ok(());
    }
    let mut unblocked = Vec::new();
    let mut results = BTreeMap::new();
    let mut failed = Vec::new();
    for Step { id, copy, action, .. } in steps {
        // Another process may have taken this step, or a control may have changed the mail.
        if read_facts(swarm, mailbox, &copy.path)?.is_none_or(|(_, _, now)| now != copy) {
            locked.index().refresh_external(&copy.path)?;
            continue;
        }
        let mail = Mail::File(&copy.path);
        match action {
            Action::Unblock(its_results) => {
                results.insert((id.to_string(), copy.role), its_results);
                unblocked.push(copy.path);
            }
            Action::Fail(report) => {
                failed.push(transition(&mut locked, mail, Folder::Failed.path(), &Cause::Failed(report))?)
            }
            Action::BlockAgain => {
                let cause = Cause::Retried { at: mailbox.clock().now(), by_agent: false };
                transition(&mut locked, mail, Folder::Blocked.path(), &cause)?;
            }
            Action::MarkFollowedUp => _ = controls::replace_report(&mut locked, &copy.path, Report::followed_up)?,
            Action::Give => defer::give_if_awaited(Some(swarm), &mut locked, &copy.path)?,
        }
    }
    if !unblocked.is_empty() {
        transition(&mut locked, Mail::Files(&unblocked), Folder::New.path(), &Cause::Unblocked(results))?;
    }
    drop(locked);
    notices::try_to_send(swarm, mailbox, &failed, false);
    pools::try_return_to_pool(swarm, mailbox);
    Ok(())
}
