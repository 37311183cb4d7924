//! The crash protocol of a send, which waits for the disk twice.
//!
//! 1. Stage the sender's file and each recipient's copy, and pledge the first. Sync them all, and `outbox/`, together.
//!    Most failures show here. **The pledge is the commit.**
//! 2. Rename each copy into its `inbox/new/` and the sender's file into `sent/`, and sync those together.
//!
//! A send with no pledge is renamed to `outbox/X` between the two, and leaves for `sent/` only after the second.
//! Recovery sends whatever it finds in `outbox/` in that way, skipping whoever holds the id.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::receipts;
use super::refuse::{check_unchanged, clear_earlier_failures, refuse};
use super::submission::{Origin, Receipt, Submission};
use crate::handoff::name::Ticket;
use crate::handoff::{Draft, Failure, Handoff, Report, RoleName, Sealed};
use crate::queue::follow::answers;
use crate::queue::mailbox::accept::{self, Pledge};
use crate::queue::mailbox::locks::Locks;
use crate::queue::mailbox::transition::{Cause, Mail, clear_way_for, transition};
use crate::queue::mailbox::{Error, Locked, Mailbox, RefusalCause, Result, Swarm, sequence};
use crate::store::{self, Folder, Overwrite, Staged, Store, layout, sync_together};
use crate::sys::text::{printable_path, quoted};

/// A text that has passed the rules.
pub(in crate::queue) enum Valid {
    Draft(Draft),
    Sealed(Sealed),
}

/// One recipient's part in a send.
struct Delivery<'a> {
    role: RoleName,
    mailbox: &'a Mailbox,
    /// Where its copy goes, or already is.
    path: PathBuf,
    /// `None` once the recipient holds the copy.
    staged: Option<Staged<'a>>,
}

struct Send<'a> {
    /// This comes before `locks`, so that staged copies are removed while the locks are still held.
    deliveries: Vec<Delivery<'a>>,
    /// A sentence for each recipient that cannot be given its copy.
    lacking: Vec<String>,
    locks: Locks<'a>,
    submission: &'a Submission<'a>,
    sealed: &'a Sealed,
    name: &'a OsStr,
}

pub(in crate::queue) fn deliver(
    swarm: &Swarm,
    home: &Mailbox,
    submission: &Submission,
    valid: Valid,
) -> Result<Receipt> {
    let stops_at_commit = submission.leave_to_daemon || !swarm.policy.we_deliver();
    let recipients: Vec<RoleName> = match &valid {
        _ if stops_at_commit => Vec::new(),
        Valid::Draft(draft) => draft.recipients().to_vec(),
        Valid::Sealed(sealed) => sealed.to.clone(),
    };
    let mailboxes = recipients.iter().filter_map(|role| Some(swarm.address_of(role)?.as_ref()));
    // The board's helper numbers every role's sends in the main checkout, and ours must not repeat its ids.
    let counter = swarm.mailbox(&swarm.project.checkout.root).filter(|_| swarm.policy.has_board).map(AsRef::as_ref);
    let mut locks = Locks::take(home, mailboxes.chain(counter), submission.lock_wait)?;
    check_unchanged(&locks.home, submission)?;

    let (sealed, has_new_id) = match valid {
        Valid::Draft(draft) => {
            let ticket = match counter.map(|main| locks.of(main)) {
                Some(Ok(main)) => issue_ticket(swarm, main)?,
                _ => issue_ticket(swarm, &mut locks.home)?,
            };
            (draft.seal(ticket, submission.created_at.unwrap_or_else(|| swarm.clock.now())), true)
        }
        Valid::Sealed(sealed) => (sealed, false),
    };
    let (name, text) = (sealed.file_name(None), sealed.handoff.render());
    let (deliveries, lacking) = (Vec::new(), Vec::new());
    let mut send = Send { deliveries, lacking, locks, submission, sealed: &sealed, name: OsStr::new(&name) };
    if !has_new_id {
        send.admit_given_id()?;
    }
    let own_copy = home.store.stage(&text)?;
    for role in recipients {
        match swarm.address_of(&role) {
            Some(mailbox) => send.prepare(role, mailbox, has_new_id)?,
            None => send.lacking.push(format!("{role} lacks it: there is no such role any more")),
        }
    }
    let pending = Folder::Outbox.join(&name);
    let is_a_repeat = !has_new_id && (home.store.exists(&pending)? || home.store.exists(&Folder::Sent.join(&name))?);
    let may_pledge = submission.origin == Origin::Written && !stops_at_commit && !is_a_repeat;
    let pledge =
        (may_pledge && send.is_worth_committing()).then(|| Pledge::make(&own_copy, send.name, &text)).flatten();
    let synced = send.sync_staged(&own_copy, pledge.is_some());
    if synced.is_err() || !send.is_worth_committing() {
        pledge.map(|pledge| pledge.withdraw(&home.store)).transpose()?;
        return Err(synced.map_or_else(Error::from, |()| send.refuse_as_unreachable(&text)));
    }

    let noted = receipts::note(&send.locks.home, submission, send.name);
    // After the commit, the writer must not be told to try again.
    let receipt = match pledge {
        Some(pledge) => send.finish_pledged(own_copy, pledge, pending),
        None => {
            noted?;
            if submission.leave_to_daemon && swarm.policy.we_deliver() {
                home.store.write(&layout::accepted_path(&text), b"")?;
            }
            accept::by_rename(&home.store, own_copy, submission.origin.file(), &pending)?;
            if stops_at_commit { Receipt { path: pending, lacking: None } } else { send.finish(pending) }
        }
    };
    clear_earlier_failures(&send.locks.home, submission, &receipt);
    Ok(receipt)
}

/// If the sender's own count has been cleaned away, the other mailboxes tell which ids it has used.
fn issue_ticket(swarm: &Swarm, home: &mut Locked) -> io::Result<Ticket> {
    if home.sequence().is_lost()? {
        let mut is_any_hidden = false;
        for mailbox in swarm.mailboxes() {
            match mailbox.locate().and_then(|()| sequence::highest_in(&mailbox.store, &Folder::RECEIVED, &home.roles)) {
                Ok(ticket) => home.sequence().raise(ticket)?,
                Err(error) => is_any_hidden |= store::is_covered(&error),
            }
        }
        // An id has its second in it, so one from a new second cannot repeat any that we could not see.
        if is_any_hidden {
            let into_second = Duration::from_nanos(swarm.clock.now().subsec_nanosecond().unsigned_abs().into());
            swarm.clock.sleep(Duration::from_secs(1).saturating_sub(into_second));
        }
    }
    home.sequence().issue()
}

impl<'a> Send<'a> {
    /// Checks an id that we did not just issue against the sender's own record, and counts its number as used.
    fn admit_given_id(&mut self) -> Result<()> {
        let (handoff, own_file) = (&self.sealed.handoff, self.submission.origin.file());
        let home = &mut self.locks.home;
        let folders = [Folder::Outbox, Folder::Sent];
        let earlier = home.index().find(handoff.id(), &folders, self.name, |path, _| Some(path) != own_file)?;
        if let Some(earlier) = earlier.filter(|earlier| !handoff.is_repeat_of(&earlier.handoff)) {
            let other = home.mailbox.path().join(earlier.path);
            return Err(self.conflict(&other));
        }
        if let Some((ticket, sender)) = Ticket::from_id(handoff.id())
            && sender == self.sealed.from.as_str()
            && ticket.is_to_be_followed()
        {
            home.sequence().raise(ticket)?;
        }
        Ok(())
    }

    fn conflict(&mut self, other: &Path) -> Error {
        let problem = format!(
            "line 1: id {} already belongs to {}, whose headers or body differ; send this as a draft, without an id",
            quoted(self.sealed.handoff.id()),
            printable_path(other)
        );
        refuse(
            &mut self.locks.home,
            self.submission,
            Report::new(Failure::Invalid, vec![problem]),
            RefusalCause::Invalid,
        )
    }

    /// Stages a recipient's copy, unless it holds one already.
    fn prepare(&mut self, role: RoleName, mailbox: &'a Mailbox, has_new_id: bool) -> Result<()> {
        let handoff = &self.sealed.handoff;
        let name = self.sealed.file_name(mailbox.roles().is_shared().then_some(&role));
        let own_file = self.submission.origin.file().filter(|_| mailbox.worktree == self.locks.home.mailbox.worktree);
        let held = match self.locks.of(mailbox) {
            Ok(_) if has_new_id => Ok(None),
            Ok(locked) => locked.index().held(handoff.id(), &role, OsStr::new(&name), own_file),
            Err(error) => {
                self.lacking.push(cannot_write(&role, mailbox, error));
                return Ok(());
            }
        };
        let prepared = match held {
            Ok(Some(held)) if !handoff.is_repeat_of(&held.handoff) => {
                return Err(self.conflict(&mailbox.path().join(held.path)));
            }
            Ok(Some(held)) => Ok((held.path, None)),
            Ok(None) => {
                let staged = stage_copy(handoff, &role, mailbox);
                staged.map(|staged| (Folder::New.join(name), Some(staged)))
            }
            Err(error) => Err(error),
        };
        match prepared {
            Ok((path, staged)) => self.deliveries.push(Delivery { role, mailbox, path, staged }),
            Err(error) => self.do_without(&role, mailbox, error)?,
        }
        Ok(())
    }

    /// Before the commit, a recipient that fails is left out. If it is the sender's own disk that is full, the
    /// send stops instead, since there would be no room to record who lacks it.
    fn do_without(&mut self, role: &RoleName, mailbox: &Mailbox, error: io::Error) -> io::Result<()> {
        let device = |store: &Store| store.stat(Path::new("")).ok().flatten().map(|stat| stat.device);
        let is_full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
        if is_full && device(&mailbox.store) == device(self.locks.home.store) {
            return Err(error);
        }
        self.lacking.push(cannot_write(role, mailbox, &error));
        Ok(())
    }

    fn sync_staged(&mut self, own_copy: &Staged, is_pledged: bool) -> io::Result<()> {
        let mut targets = vec![own_copy.sync_target()];
        targets.extend(is_pledged.then_some((self.locks.home.store, Folder::Outbox.path())));
        let own = targets.len();
        targets.extend(self.deliveries.iter().flat_map(|delivery| &delivery.staged).map(Staged::sync_target));
        let mut results = sync_together(&targets).into_iter();
        results.by_ref().take(own).collect::<io::Result<()>>()?;
        for delivery in std::mem::take(&mut self.deliveries) {
            match delivery.staged.as_ref().and_then(|_| results.next()) {
                Some(Err(error)) => self.do_without(&delivery.role, delivery.mailbox, error)?,
                _ => self.deliveries.push(delivery),
            }
        }
        Ok(())
    }

    /// It is not if some recipients lack it, and it would reach none of them.
    fn is_worth_committing(&self) -> bool {
        let someone_gains = self.deliveries.iter().any(|delivery| delivery.staged.is_some());
        let someone_holds = !self.deliveries.is_empty();
        self.lacking.is_empty() || someone_gains || someone_holds && !matches!(self.submission.origin, Origin::Retry(_))
    }

    fn refuse_as_unreachable(&mut self, text: &[u8]) -> Error {
        let origin = self.submission.origin;
        let failure = if self.deliveries.is_empty() { Failure::Undelivered } else { Failure::PartlyDelivered };
        let refused = match origin {
            // It is filed in its sealed form, so that a retry has the same id.
            Origin::Written | Origin::Renamed(_) => {
                Submission { name: self.name, text, origin: Origin::Written, ..*self.submission }
            }
            Origin::Retry(_) | Origin::Outbox(_) | Origin::Recovery(_) => *self.submission,
        };
        let report = Report::new(failure, std::mem::take(&mut self.lacking));
        refuse(&mut self.locks.home, &refused, report, RefusalCause::Unreachable)
    }

    /// Step 2. Whatever fails now is the recipients' loss to record, or is left for recovery.
    fn finish_pledged(&mut self, own_copy: Staged, pledge: Pledge, pending: PathBuf) -> Receipt {
        let (holders, sent) = (self.place_copies(), Folder::Sent.join(self.name));
        let is_placed = self.lacking.is_empty()
            && own_copy.place(&sent, Overwrite::No).and_then(|()| self.locks.home.index().refresh(&sent)).is_ok();
        let is_filed = self.sync_copies(&holders, is_placed) && is_placed && self.lacking.is_empty();
        let home = &mut self.locks.home;
        if is_filed && answers::complete_question(home, self.sealed).is_ok() {
            let _or_the_next_lock_does = pledge.discharge(home.store);
            return Receipt { path: sent, lacking: None };
        }
        match pledge.redeem(home) {
            Ok(()) => self.file(pending),
            Err(error) => self.leave_for_recovery(pending, &error),
        }
    }

    /// The same for a send that is at `pending` in the outbox.
    fn finish(&mut self, pending: PathBuf) -> Receipt {
        let holders = self.place_copies();
        self.sync_copies(&holders, false);
        self.file(pending)
    }

    /// Takes a send from the outbox to `sent/`, or to `failed/` if someone lacks it.
    fn file(&mut self, pending: PathBuf) -> Receipt {
        let lacking = (!self.lacking.is_empty()).then(|| Report::new(Failure::PartlyDelivered, self.lacking.clone()));
        let (folder, cause) = match &lacking {
            Some(report) => (Folder::Failed, Cause::Failed(report.clone())),
            None => (Folder::Sent, Cause::Delivered),
        };
        // While the send is in the outbox, recovery repeats this step too.
        let answered =
            if lacking.is_none() { answers::complete_question(&mut self.locks.home, self.sealed) } else { Ok(()) };
        let filed =
            answered.and_then(|()| transition(&mut self.locks.home, Mail::File(&pending), folder.path(), &cause));
        match filed {
            Ok(path) => Receipt { path, lacking },
            Err(error) => Receipt { lacking, ..self.leave_for_recovery(pending, &error) },
        }
    }

    fn leave_for_recovery(&self, pending: PathBuf, error: &dyn Display) -> Receipt {
        log::warn!("{} stays in the outbox for now: {error}", printable_path(self.name));
        self.locks.home.mailbox.request_recovery();
        Receipt { path: pending, lacking: None }
    }

    /// Returns the deliveries of those who now hold their copy.
    fn place_copies(&mut self) -> Vec<Delivery<'a>> {
        let mut holders = Vec::new();
        for Delivery { role, mailbox, path, staged } in std::mem::take(&mut self.deliveries) {
            let placed = match (staged, self.locks.of(mailbox)) {
                (Some(copy), Ok(locked)) => place(locked, copy, &path),
                _ => Ok(()),
            };
            match placed {
                Ok(()) => holders.push(Delivery { role, mailbox, path, staged: None }),
                Err(error) => self.lacking.push(cannot_write(&role, mailbox, &error)),
            }
        }
        holders
    }

    /// Syncs `sent/` with them if it is asked to. Returns false if that has failed.
    fn sync_copies(&mut self, holders: &[Delivery], with_sent: bool) -> bool {
        // This includes those who held it already, since a killed sender may have left their copy unsynced.
        let mut dirs: Vec<_> =
            holders.iter().map(|holder| (&*holder.mailbox.store, layout::parent(&holder.path))).collect();
        dirs.extend(with_sent.then_some((self.locks.home.store, Folder::Sent.path())));
        let mut results = sync_together(&dirs).into_iter();
        for (Delivery { role, mailbox, .. }, result) in holders.iter().zip(results.by_ref()) {
            self.lacking.extend(result.err().map(|error| cannot_write(role, mailbox, &error)));
        }
        // The recipients can get on with it, and with other senders' mail.
        self.locks.release_others();
        results.all(|of_sent| of_sent.is_ok())
    }
}

fn stage_copy<'a>(handoff: &Handoff, role: &RoleName, mailbox: &'a Mailbox) -> io::Result<Staged<'a>> {
    let (mut copy, settings) = (handoff.copy_for(role, mailbox.clock().now()), &mailbox.roles().settings);
    copy.ask_for_notice(settings.tasks.notify);
    mailbox.expect_notice_for(&copy)?;
    mailbox.store.stage(&copy.render())
}

pub(in crate::queue) fn place(locked: &mut Locked, copy: Staged, path: &Path) -> Result<()> {
    clear_way_for(locked, path)?;
    copy.place(path, Overwrite::No)?;
    // The copy is there whether or not the index can take it in. If not, the index is read afresh.
    let _dropped = locked.index().refresh(path);
    Ok(())
}

fn cannot_write(role: &RoleName, mailbox: &Mailbox, error: &dyn Display) -> String {
    format!("{role} lacks it: cannot write to {}: {error}", printable_path(mailbox.path()))
}
