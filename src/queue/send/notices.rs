//! Sending notices: the notes that tell a sender that its mail is done or has failed, if its `notify` header asks.
//!
//! No file records that a notice is due. One is due while the mail has ended and its notice is not among the sends.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::deliver::{ValidText, deliver};
use super::{Origin, Submission};
use crate::handoff::{Failure, Handoff, RoleName, Sealed, header, name};
use crate::project::RoleKind;
use crate::project::git::head_of;
use crate::project::run_record::{Stage, current_attempt};
use crate::queue::follow::state::notice_of;
use crate::queue::mailbox::{Error, LockWait, Mailbox, Result, Swarm, failed};
use crate::store::{Folder, if_present, layout};
use crate::sys::text::printable_path;

/// Sends the notice about the mail at `path`, if that mail has ended, asks for a notice, and has had none.
pub fn send(swarm: &Swarm, mailbox: &Mailbox, path: &Path, leave_to_daemon: bool, lock_wait: LockWait) -> Result<()> {
    let Some(notice) = due_notice(swarm, mailbox, path)? else { return Ok(()) };
    let name = notice.file_name(None);
    // Stop early if the original sender's worktree is missing: each try would only leave a file in `failed/`.
    for sender in notice.to.iter().filter_map(|role| swarm.mailbox_of(role)) {
        if sender.locate().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) && !sender.worktree.exists() {
            return Err(Error::Vanished(sender.worktree.clone()));
        }
    }
    // Sync the mail's folders first, so that a crash cannot undo the completion or failure that the notice reports.
    layout::dirs_holding(path).try_for_each(|dir| mailbox.store.sync(dir))?;
    let undelivered = Folder::Failed.join(&name);
    let (text, origin) = match mailbox.store.read(&undelivered)? {
        Some(text) => (text, Origin::Retry(&undelivered)),
        None => (notice.handoff.render(), Origin::Written),
    };
    let submission = Submission { leave_to_daemon, ..Submission::new(OsStr::new(&name), &text, origin, lock_wait) };
    let lacking = deliver(swarm, mailbox, &submission, ValidText::Sealed(notice))?.partial_failure;
    lacking.map_or(Ok(()), |report| Err(io::Error::other(report.summary()).into()))
}

pub(in crate::queue) fn due_notice(swarm: &Swarm, mailbox: &Mailbox, path: &Path) -> io::Result<Option<Sealed>> {
    let Some(notice) = notice_about(swarm, mailbox, path)? else { return Ok(None) };
    for folder in [Folder::Outbox, Folder::Sent] {
        if mailbox.store.exists(&folder.join(notice.file_name(None)))? {
            return Ok(None);
        }
    }
    Ok(Some(notice))
}

fn notice_about(swarm: &Swarm, mailbox: &Mailbox, path: &Path) -> io::Result<Option<Sealed>> {
    let Some(copy) = mailbox.store.read_headers(path)? else { return Ok(None) };
    let failure =
        if path.starts_with(Folder::Failed.path()) { failed::read_failed_work(&mailbox.store, path)? } else { None };
    if failure.is_none() && !path.starts_with(Folder::Completed.path()) {
        return Ok(None);
    }
    let report = failure.map(|work| work.report);
    let Some(notice) = notice_of(swarm, mailbox, &copy, report.as_ref()) else { return Ok(None) };
    let settings = &swarm.project.settings;
    let has_failed_to_land =
        mailbox.kind() == RoleKind::Land && report.is_some_and(|it| it.failure == Failure::GivenUp);
    let (base, advice) = match settings.land.as_ref().filter(|_| has_failed_to_land) {
        // What `land` has merged is no place to go on from.
        Some(land) => (settings.kinds.start_of(&copy).map(str::to_owned), advice_after_landing(swarm, &land.branch)),
        None => (commit_at_end(swarm, mailbox, &notice.holder, &copy), String::new()),
    };
    Ok(Some(notice.seal(&settings.kinds, base.as_deref(), &advice, swarm.clock.now())))
}

fn advice_after_landing(swarm: &Swarm, branch: &str) -> String {
    let advice = "Put that right, and send the new commit to land.";
    match swarm.project.checkout.may_have_branch(branch) {
        true => format!("{advice} Merge the branch first:\ngit merge --no-edit {branch}\n"),
        false => format!("{advice}\n"),
    }
}

/// Returns the commit at which the work on `copy` stopped or, if it never started, the one that it was to start from.
fn commit_at_end(swarm: &Swarm, mailbox: &Mailbox, holder: &RoleName, copy: &Handoff) -> Option<String> {
    // Work that was cancelled, or ended by `mv`, gets its stamp only once its attempt is over.
    let head_of_attempt = || {
        let attempt = current_attempt(&swarm.project.checkout, holder)?;
        let has_begun = attempt.stage != Stage::Preparing && attempt.mail.iter().any(|id| id == copy.id());
        if has_begun { head_of(&mailbox.worktree) } else { None }
    };
    let start = || swarm.project.settings.kinds.start_of(copy).map(str::to_owned);
    copy.get(header::RESULT_COMMIT).map(str::to_owned).or_else(head_of_attempt).or_else(start)
}

/// Sends the notices for mail that was just completed or failed. Any that fail are retried later.
pub fn try_to_send(swarm: &Swarm, mailbox: &Mailbox, paths: &[PathBuf], leave_to_daemon: bool) {
    for path in paths {
        if let Err(error) = send(swarm, mailbox, path, leave_to_daemon, LockWait::Brief) {
            log::debug!("the notice about {} has to wait: {error}", printable_path(path));
        }
    }
}

/// Sends the notices that a crash or an unmounted `mv` has left unsent. With no daemon, each command does this.
pub fn send_missed_notices(swarm: &Swarm, mailbox: &Mailbox) -> io::Result<()> {
    const MAX_COMPLETED: usize = 100;
    mailbox.locate()?;
    let limit = if has_notice_marker(mailbox)? { MAX_COMPLETED } else { 0 };
    try_to_send(swarm, mailbox, &ended_mail(mailbox, limit)?, false);
    Ok(())
}

/// Whether any mail delivered here has ever asked for a notice of its completion.
fn has_notice_marker(mailbox: &Mailbox) -> io::Result<bool> {
    mailbox.store.exists(Path::new(layout::NOTIFY_ENDED_MARKER))
}

/// The paths of all the mail in `failed/`, and of the latest in `completed/`.
fn ended_mail(mailbox: &Mailbox, max_completed: usize) -> io::Result<Vec<PathBuf>> {
    let mut latest = BTreeSet::new();
    if max_completed > 0 {
        mailbox.store.walk(Folder::Completed, |dir, entry| {
            if name::is_handoff(&entry.name) {
                latest.insert((name::without_priority(&entry.name).to_vec(), dir.join(&entry.name)));
            }
            if latest.len() > max_completed {
                latest.pop_first();
            }
            Ok(())
        })?;
    }
    Ok(latest.into_iter().rev().map(|(_, path)| path).chain(mailbox.handoffs_in(Folder::Failed)?).collect())
}

/// The daemon's schedule of notices to send: when to try each one, keyed by the worktree and path of its mail.
#[derive(Default)]
pub struct PendingNotices(HashMap<(PathBuf, PathBuf), Instant>);

impl PendingNotices {
    /// Sends the notices that are due. Returns when to call again, if nothing changes before then.
    pub fn poll(&mut self, swarm: &Swarm) -> Option<Instant> {
        const RETRY_DELAY: Duration = Duration::from_secs(5);
        let now = swarm.clock.instant();
        let mut retry_at = None;
        for mailbox in swarm.mailboxes() {
            // On an error, drop the mailbox's cache, so that the next poll rescans all its completed and failed mail.
            let invalidate = |_: &io::Error| mailbox.cache.lock().invalidate();
            let mut add = || self.add_ended_mail(swarm, mailbox, now).inspect_err(invalidate);
            if swarm.policy.we_deliver() && if_present(add()).is_err() {
                retry_at = Some(now + RETRY_DELAY);
            }
        }
        self.0.retain(|(worktree, path), due| {
            let Some(mailbox) = swarm.mailbox(worktree) else { return false };
            if *due > now {
                return true;
            }
            *due = now + RETRY_DELAY;
            send(swarm, mailbox, path, false, LockWait::Brief).is_err()
        });
        self.0.values().copied().chain(retry_at).min()
    }

    fn add_ended_mail(&mut self, swarm: &Swarm, mailbox: &Mailbox, now: Instant) -> io::Result<()> {
        /// How many completed handoffs to check for unsent notices with no marker file, which other tools do not write.
        const MAX_UNMARKED_SCAN: usize = 1000;
        /// How long to delay a failure notice, so that a reader who ran `mv` to `failed/` can write its reason first.
        const REASON_GRACE_PERIOD: Duration = Duration::from_secs(1);
        let changed = mailbox.index()?.take_ended_paths();
        let paths = match changed {
            Some(paths) => paths.into_iter().collect(),
            None => ended_mail(mailbox, if has_notice_marker(mailbox)? { usize::MAX } else { MAX_UNMARKED_SCAN })?,
        };
        for path in paths {
            if notice_about(swarm, mailbox, &path)?.is_some() {
                let due = if path.starts_with(Folder::Failed.path()) { now + REASON_GRACE_PERIOD } else { now };
                self.0.entry((mailbox.worktree.clone(), path)).or_insert(due);
            }
        }
        Ok(())
    }
}
