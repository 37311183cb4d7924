//! Sending the notes that `notify` asks for.
//!
//! Nothing records that one is owed. It is owed for as long as mail has ended and its notice is not among the sends.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::deliver::{Valid, deliver};
use super::submission::{Origin, Submission};
use crate::handoff::{End, Notify, RoleName, Sealed, header, name};
use crate::queue::mailbox::{Error, LockWait, Mailbox, Result, Swarm, failed};
use crate::store::{Folder, if_present, layout};
use crate::sys::text::printable_path;

/// Sends the notice about the mail at `path`, if it has ended, asks for one, and has had none.
pub(in crate::queue) fn send(
    swarm: &Swarm,
    mailbox: &Mailbox,
    path: &Path,
    leave_to_daemon: bool,
    lock_wait: LockWait,
) -> Result<()> {
    let Some(notice) = owed_about(swarm, mailbox, path)? else { return Ok(()) };
    let name = notice.file_name(None);
    // While the sender's worktree is missing, each try would only leave a failure behind.
    for sender in notice.to.iter().filter_map(|role| swarm.mailbox_of(role)) {
        if sender.locate().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) && !sender.worktree.exists() {
            return Err(Error::Vanished(sender.worktree.clone()));
        }
    }
    // Whoever ended it may have died before its sync, and the notice must not outlast the end that it tells of.
    let mut dirs = path.ancestors().skip(1).take_while(|&dir| dir != Path::new(layout::INBOX) && dir != Path::new(""));
    dirs.try_for_each(|dir| mailbox.store.sync(dir))?;
    let undelivered = Folder::Failed.join(&name);
    let (text, origin) = match mailbox.store.read(&undelivered)? {
        Some(text) => (text, Origin::Retry(&undelivered)),
        None => (notice.handoff.render(), Origin::Written),
    };
    let submission = Submission { leave_to_daemon, ..Submission::new(OsStr::new(&name), &text, origin, lock_wait) };
    let lacking = deliver(swarm, mailbox, &submission, Valid::Sealed(notice))?.lacking;
    lacking.map_or(Ok(()), |report| Err(io::Error::other(report.summary()).into()))
}

pub(in crate::queue) fn owed_about(swarm: &Swarm, mailbox: &Mailbox, path: &Path) -> io::Result<Option<Sealed>> {
    let Some(notice) = notice_about(swarm, mailbox, path)? else { return Ok(None) };
    for folder in [Folder::Outbox, Folder::Sent] {
        if mailbox.store.exists(&folder.join(notice.file_name(None)))? {
            return Ok(None);
        }
    }
    Ok(Some(notice))
}

fn notice_about(swarm: &Swarm, mailbox: &Mailbox, path: &Path) -> io::Result<Option<Sealed>> {
    let Some(copy) = mailbox.read_headers(path)?.filter(|_| swarm.policy.we_deliver()) else { return Ok(None) };
    let (roles, notify) = (mailbox.roles(), swarm.project.settings.kinds.notify_of(&copy));
    // A sender elsewhere gets its notice from its own machine, when that hears of the end.
    let is_here = |sender: &RoleName| swarm.address_of(sender).is_some_and(|mailbox| !mailbox.is_elsewhere());
    let sender = copy.sender().parse::<RoleName>().ok().filter(is_here);
    let Some((holder, sender)) = roles.owner(&copy).zip(sender).filter(|_| notify != Notify::None) else {
        return Ok(None);
    };
    let notice = |end: End| Sealed::notice(&copy, holder, &sender, &end, swarm.clock.now());
    if path.starts_with(Folder::Failed.path()) {
        let work = failed::work_at(&mailbox.store, path)?;
        return Ok(work.map(|work| notice(End::Failed(&work.report.reason()))));
    }
    let is_owed = notify == Notify::Ended && path.starts_with(Folder::Completed.path());
    Ok(is_owed.then(|| notice(End::Done(copy.get(header::RESULT)))))
}

/// For whoever has just ended the mail at `paths`. What fails now is left for `Owed` or `catch_up`.
pub fn try_to_send(swarm: &Swarm, mailbox: &Mailbox, paths: &[PathBuf], leave_to_daemon: bool) {
    for path in paths {
        if let Err(error) = send(swarm, mailbox, path, leave_to_daemon, LockWait::Brief) {
            log::debug!("the notice about {} has to wait: {error}", printable_path(path));
        }
    }
}

/// With no daemon, each command sends the notices that a crash or a plain `mv` has left owing.
pub fn catch_up(swarm: &Swarm, mailbox: &Mailbox) -> io::Result<()> {
    const MAX_COMPLETED: usize = 100;
    mailbox.locate()?;
    let most = if has_been_asked(mailbox)? { MAX_COMPLETED } else { 0 };
    try_to_send(swarm, mailbox, &ended(mailbox, most)?, false);
    Ok(())
}

/// Whether any mail that we have delivered here has asked to hear of its completion.
fn has_been_asked(mailbox: &Mailbox) -> io::Result<bool> {
    mailbox.store.exists(Path::new(layout::ASKED_FOR_NOTICES))
}

/// All the mail in `failed/`, and the latest in `completed/`.
fn ended(mailbox: &Mailbox, most_completed: usize) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    let keep_latest = |paths: &mut Vec<PathBuf>| {
        let order = |path: &PathBuf| name::without_priority(layout::file_name(path)).to_vec();
        paths.sort_by_cached_key(|path| std::cmp::Reverse(order(path)));
        paths.truncate(most_completed);
    };
    if most_completed > 0 {
        mailbox.store.walk(Folder::Completed, |dir, entry| {
            paths.extend(name::is_handoff(&entry.name).then(|| dir.join(&entry.name)));
            if paths.len() / 2 > most_completed {
                keep_latest(&mut paths);
            }
            Ok(())
        })?;
        keep_latest(&mut paths);
    }
    Ok([paths, mailbox.handoffs_in(Folder::Failed)?].concat())
}

/// The daemon's list of mail that has ended and may be owed a notice, with the time to see to each.
#[derive(Default)]
pub struct Owed(HashMap<(PathBuf, PathBuf), Instant>);

impl Owed {
    /// Sends what is due. Returns when to look again, if nothing changes before then.
    pub fn look(&mut self, swarm: &Swarm) -> Option<Instant> {
        const RETRY: Duration = Duration::from_secs(5);
        let (now, mut look_again) = (swarm.clock.instant(), None);
        for mailbox in swarm.mailboxes().filter(|_| swarm.policy.we_deliver()) {
            if if_present(self.gather(swarm, mailbox, now)).is_err() {
                look_again = Some(now + RETRY);
            }
        }
        self.0.retain(|(worktree, path), due| {
            let Some(mailbox) = swarm.mailbox(worktree) else { return false };
            if *due > now {
                return true;
            }
            *due = now + RETRY;
            send(swarm, mailbox, path, false, LockWait::Brief).is_err()
        });
        self.0.values().copied().chain(look_again).min()
    }

    fn gather(&mut self, swarm: &Swarm, mailbox: &Mailbox, now: Instant) -> io::Result<()> {
        /// Mail that another tool delivered has left no mark of what it asks for.
        const MAX_UNMARKED: usize = 1000;
        /// After `mv` to `failed/`, the reader may yet add its reason to the `.error`.
        const TIME_FOR_A_REASON: Duration = Duration::from_secs(1);
        let changed = mailbox.index()?.take_ended();
        let mut add = || -> io::Result<()> {
            let paths = match changed.clone() {
                Some(paths) => paths.into_iter().collect(),
                None => ended(mailbox, if has_been_asked(mailbox)? { usize::MAX } else { MAX_UNMARKED })?,
            };
            for path in paths {
                if notice_about(swarm, mailbox, &path)?.is_some() {
                    let due = if path.starts_with(Folder::Failed.path()) { now + TIME_FOR_A_REASON } else { now };
                    self.0.entry((mailbox.worktree.clone(), path)).or_insert(due);
                }
            }
            Ok(())
        };
        // The next look then searches again.
        add().inspect_err(|_| mailbox.invalidate_quietly())
    }
}
