//! Stamps a draft with the mail that it is sent for (its parent), and with its sender's commit (its base).

use std::collections::HashSet;
use std::io;

use crate::handoff::{Draft, Handoff, RoleName, WorkerName, header};
use crate::project::git::Worktree;
use crate::project::run_record::running_attempt;
use crate::queue::follow::lookup;
use crate::queue::mailbox::index::MAX_RECENT_SENDS;
use crate::queue::mailbox::{Assignment, Item, Mailbox, Swarm};
use crate::store::{Folder, if_present};

/// Who sends a draft, and what in the draft shows which of their tasks it is for.
#[derive(Clone, Copy)]
pub(super) struct Sender<'a> {
    pub role: &'a RoleName,
    pub worker: Option<&'a WorkerName>,
    pub question: Option<&'a str>,
    pub task: Option<&'a str>,
}

pub(super) fn stamp(swarm: &Swarm, home: &Mailbox, worker: Option<&WorkerName>, draft: &mut Draft) -> io::Result<()> {
    let sender = Sender { role: draft.sender(), worker, question: draft.question(), task: draft.task() };
    let (parents, worktree) = of(swarm, home, sender)?;
    let base = worktree.and_then(|worktree| worktree.head());
    draft.mark_parents_and_base(&swarm.project.settings.kinds, &parents, base.as_deref());
    Ok(())
}

/// Returns the ids of a draft's parents, and the worktree whose `HEAD` is its base, if it has one.
pub(super) fn of(swarm: &Swarm, home: &Mailbox, sender: Sender) -> io::Result<(Vec<String>, Option<Worktree>)> {
    let project = &swarm.project;
    Ok(if !swarm.policy.we_deliver() {
        (Vec::new(), None)
    } else if project.is_human(sender.role) {
        (Vec::from_iter(sender.question.map(str::to_owned)), Some(project.checkout.repository()))
    } else if sender.worker.is_none()
        && let Some(attempt) = running_attempt(&project.checkout, sender.role)
    {
        (attempt.mail, Worktree::at(&home.worktree))
    } else {
        let work = if_present(work_of_sender(home, sender))?.flatten();
        (work.iter().flat_map(|work| &work.items).map(|item| item.handoff.id().to_owned()).collect(), None)
    })
}

/// Returns the work that the draft's writer has in process. A draft does not say which worker wrote it, so where
/// several are busy, this is the one task that the draft answers or names, or else the role's own.
fn work_of_sender(home: &Mailbox, Sender { role, worker, question, task }: Sender) -> io::Result<Option<Assignment>> {
    let mut index = home.index()?;
    if !index.is_working(role)? {
        return Ok(None);
    }
    let mut all = index.role_work(role, worker.map(WorkerName::as_str))?;
    let has = |work: &Assignment, matches: &dyn Fn(&Handoff) -> bool| {
        work.items.iter().any(|Item { handoff, .. }| matches(handoff))
    };
    let tests: [&dyn Fn(&Assignment) -> bool; 4] = [
        &|_| true,
        &|work| has(work, &|mail| Some(mail.id()) == question),
        &|work| has(work, &|mail| task.is_some() && mail.get(header::TASK) == task),
        &|work| work.reader.worker.is_none(),
    ];
    let decisive = tests.into_iter().find(|test| all.iter().filter(|work| test(work)).count() == 1);
    Ok(decisive.and_then(|test| all.iter().position(test)).map(|at| all.swap_remove(at)))
}

/// Returns the headers of what `role` has sent for any of the mail `parents`, oldest first. Notices are left out.
pub fn sent_for(home: &Mailbox, role: &RoleName, parents: &[String]) -> io::Result<Vec<Handoff>> {
    let kinds = &home.roles().settings.kinds;
    let latest = home.index()?.recent_sends(role, MAX_RECENT_SENDS)?;
    let ids: HashSet<&str> = latest.iter().map(|send| send.id.as_str()).collect();
    let mut files = lookup::list_files(&[home], &[Folder::Sent])?;
    files.retain(|file| file.name().is_some_and(|name| ids.contains(name.id)));
    // A send that a daemon has yet to deliver, or that reached only some recipients, has been sent too.
    files.extend(lookup::list_files(&[home], &[Folder::Outbox, Folder::Failed])?);
    let mut sent = lookup::read_all_headers(&files.iter().collect::<Vec<_>>(), |_, headers| {
        let is_own =
            headers.sender() == role.as_str() && headers.get(header::RECIPIENT).is_none() && !headers.is_notice();
        let is_child = kinds.parents_of(&headers).iter().any(|parent| parents.iter().any(|wanted| wanted == parent));
        (is_own && is_child).then_some(headers)
    })?;
    sent.sort_by_key(|headers| headers.time(header::CREATED_AT));
    Ok(sent)
}
