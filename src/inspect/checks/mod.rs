//! What needs a person's attention: the `!` lines of `status`, which are also what `alert.command` is run for.
//!
//! All of it is read from the stores, so a line stays until its cause is gone. Nothing here takes a lock.

mod agents;
pub mod audit;
pub mod board;
mod deadlock;
mod loops;
pub mod orphans;
pub mod relay;

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::handoff::{Failure, Handoff, RoleName, header};
use crate::project::{Checkout, RoleKind};
use crate::queue::mailbox::failed::FailedWork;
use crate::queue::work::elsewhere;
use crate::queue::{Assignment, Mailbox, Swarm, Unsent};
use crate::store::Folder;
use crate::sys::text::{format_duration, printable, printable_path, quoted, truncated};

/// Work this old, with mail behind it, may be a forgotten `done` or a dead worker.
const OLD_WORK: Duration = Duration::from_secs(15 * 60);

#[derive(Clone, Debug)]
pub struct Concern {
    /// `None` if it is about the whole swarm.
    pub role: Option<RoleName>,
    pub topic: Topic,
    /// The same for as long as the cause is, though `text` may change.
    pub key: String,
    pub text: String,
    /// The same for concerns that differ only in which handoff they are about.
    pub gist: String,
}

/// There can be many concerns of each of these but `Other`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    Unsent,
    FailedWork,
    MailForHuman,
    Other,
}

impl Concern {
    /// One whose text does not change.
    pub fn new(role: Option<&RoleName>, text: String) -> Self {
        Self::keyed(role, Topic::Other, &text.clone(), text)
    }

    fn keyed(role: Option<&RoleName>, topic: Topic, key: &str, text: String) -> Self {
        Self {
            role: role.cloned(),
            topic,
            key: format!("{topic:?} {} {key}", role.map_or("", RoleName::as_str)),
            gist: key.to_owned(),
            text,
        }
    }

    /// As `status` prints it.
    pub fn line(&self) -> String {
        printable(&self.role.as_ref().map_or(self.text.clone(), |role| format!("{role}: {}", self.text)))
    }
}

/// The concerns of the roles of a mailbox that has been reached. Within a topic, the most pressing come first.
pub fn of_mailbox(
    swarm: &Swarm,
    mailbox: &Mailbox,
    work: &[Assignment],
    unsent: &[Unsent],
) -> io::Result<Vec<Concern>> {
    let (roles, mut concerns) = (mailbox.roles(), Vec::new());
    for role in &roles.names {
        match mailbox.kind() {
            RoleKind::Agent => {
                concerns.extend([stuck_work(mailbox, role, work)?, agents::find(swarm, mailbox, role)?].concat())
            }
            RoleKind::Human => concerns.extend(mail_for_human(mailbox, mailbox.handoffs_in(Folder::New)?)?),
            RoleKind::Elsewhere => concerns.extend(relay::backlog(&swarm.project, mailbox, role)?),
            RoleKind::Pool | RoleKind::Former => {}
        }
    }
    concerns.extend(board::approvals(swarm, mailbox)?);
    // A draft does not always say which role of a worktree wrote it.
    concerns.extend(unsent.iter().rev().map(|Unsent { path, reason, .. }| {
        let text = format!("{} was not sent: {reason}", path.display());
        Concern::keyed(roles.names.first(), Topic::Unsent, &text.clone(), text)
    }));
    let mut failures = Vec::new();
    for path in mailbox.handoffs_in(Folder::Failed)? {
        failures.extend(mailbox.failed_work_at(&path)?.filter(|work| work.report.failure != Failure::Cancelled));
    }
    failures.sort_by_key(|work| std::cmp::Reverse(work.since));
    concerns.extend(failures.iter().map(|work| failed_work(mailbox, work)));
    Ok(concerns)
}

/// The concerns that take more than one mailbox to see. What cannot be read is reported with its mailbox.
pub fn of_swarm(swarm: &Swarm, readable: &[&Mailbox]) -> Vec<Concern> {
    let orphans = orphans::find(&swarm.project, readable).into_iter().map(|(problem, cure)| {
        // The counts at its end change as mail comes.
        let key = problem.rsplit_once(": ").map_or(problem.as_str(), |(start, _)| start);
        Concern::keyed(None, Topic::Other, key, format!("{problem}; {cure}"))
    });
    let (loops, deadlock) = (loops::find(swarm, readable), deadlock::find(swarm, readable));
    let of_board = board::faults(swarm, readable)
        .into_iter()
        .map(|(problem, cure)| Concern::new(None, format!("{problem}; {cure}")));
    let of_relay = relay::faults(&swarm.project).into_iter().map(|fault| Concern::new(None, fault));
    of_relay
        .chain(orphans)
        .chain(of_board)
        .chain(loops.unwrap_or_default())
        .chain(deadlock.unwrap_or_default())
        .collect()
}

pub fn mail_for_human(mailbox: &Mailbox, mut paths: Vec<PathBuf>) -> io::Result<Vec<Concern>> {
    paths.sort_unstable();
    let concern = |headers: Handoff| {
        let words = headers.get(header::MESSAGE).unwrap_or(headers.subject());
        let text = format!("mail from {}: \"{words}\"; read it with `handoff-fs --as human next`", headers.sender());
        Concern::keyed(mailbox.roles().names.first(), Topic::MailForHuman, headers.id(), text)
    };
    paths.iter().filter_map(|path| mailbox.read_headers(path).map(|headers| headers.map(concern)).transpose()).collect()
}

fn stuck_work(mailbox: &Mailbox, role: &RoleName, all: &[Assignment]) -> io::Result<Vec<Concern>> {
    let work: Vec<&Assignment> = all.iter().filter(|work| work.reader.role == *role).collect();
    let (now, mut concerns) = (mailbox.clock().now(), Vec::new());
    // With a time limit, old work is that of a reader who is known to be alive.
    let is_timed = mailbox.roles().settings.tasks.stale_after.is_some() && mailbox.roles().policy.we_deliver();
    for one in &work {
        let (path, age) =
            (one.path.display(), one.age(now).filter(|&age| age >= OLD_WORK && !is_timed).map(format_duration));
        let text = match (&one.reader.worker, age) {
            _ if work.iter().filter(|other| other.reader == one.reader).count() > 1 => {
                format!("{path} is one of several in process, which blocks `next`; run `handoff-fs doctor`")
            }
            (Some(worker), Some(age)) => {
                format!("worker {worker} has had {path} for {age}; if it is dead, move that to inbox/new/")
            }
            (None, Some(age)) if mailbox.index()?.waiting_count(role)? > 0 => {
                format!(
                    "mail is blocked behind work claimed {age} ago; if that is finished, move it to inbox/completed/"
                )
            }
            _ => continue,
        };
        concerns.push(Concern::keyed(Some(role), Topic::Other, &path.to_string(), text));
    }
    Ok(concerns)
}

fn failed_work(mailbox: &Mailbox, FailedWork { path, headers, report, .. }: &FailedWork) -> Concern {
    const MAX_OF_A_REASON: usize = 300;
    let (roles, reason) = (mailbox.roles(), truncated(&report.reason(), MAX_OF_A_REASON));
    let Some(headers) = headers.as_ref().filter(|_| report.failure != Failure::Damaged) else {
        let text = format!("{reason}; repair or delete {}", printable_path(path));
        return Concern::keyed(roles.names.first(), Topic::FailedWork, &printable_path(path), text);
    };
    let role = roles.owner(headers);
    let only_this = role.filter(|_| headers.recipients().count() > 1).map(|role| format!(" --role {role}"));
    let gist = format!("{} from {} failed: {reason}", quoted(headers.subject()), headers.sender());
    let retry = if elsewhere::has_left(mailbox, headers) { "`retry` on its machine," } else { "`retry`" };
    let text = format!("{gist}; {retry} or `cancel` {}{}", headers.id(), only_this.unwrap_or_default());
    let attempt = [header::DEQUEUED_AT, header::RETRIED_AT].map(|name| headers.get(name).unwrap_or_default());
    Concern {
        gist,
        ..Concern::keyed(role, Topic::FailedWork, &format!("{} {}", headers.id(), attempt.join(" ")), text)
    }
}

/// A mount stops `git worktree remove` half way, and what is left goes on taking mail. This gives the cure too.
pub fn worktree_problem(mailbox: &Mailbox) -> Option<(String, &'static str)> {
    let cure = "remove the role from .swarmforge/roles.tsv; or run `handoff-fs unmount --role ROLE`, move the \
                directory aside, and restore it with `git worktree add`";
    let worktree: &Path = &mailbox.worktree;
    (mailbox.has_agents() && worktree.exists() && !Checkout::is_worktree(worktree))
        .then(|| (format!("{} is not a git worktree, but still takes mail", worktree.display()), cure))
}

/// What is wrong with a mailbox's worktree, and the cure.
pub fn of_worktree(mailbox: &Mailbox) -> Option<String> {
    if mailbox.has_agents() && !mailbox.worktree.exists() {
        return Some("its worktree is missing, so it gets no mail".to_owned());
    }
    worktree_problem(mailbox).map(|(problem, cure)| format!("{problem}; {cure}"))
}

pub fn unreadable(error: &io::Error) -> String {
    format!("its mailbox cannot be read: {error}")
}
