//! The crash protocol of a send.
//!
//! 1. Stage the sender's file and each recipient's copy, and sync them all. Most failures show here.
//! 2. Rename the sender's file to `outbox/X` and sync `outbox/`. **This is the commit.**
//! 3. Rename each copy into its `inbox/new/`, and sync those.
//! 4. Rename X into `sent/`, and sync that.
//!
//! Recovery sends whatever it finds in `outbox/` the same way, skipping whoever holds the id.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::error::{Error, RefusalCause, Result};
use super::locks::Locks;
use super::mailbox::{Locked, Mailbox};
use super::refuse::{check_unchanged, refuse};
use super::submission::{Origin, Receipt, Submission};
use super::swarm::Swarm;
use super::transition::{Cause, Mail, clear_way_for, transition};
use super::{answers, failed, receipts, sequence};
use crate::handoff::name::Ticket;
use crate::handoff::text::{printable_path, quoted};
use crate::handoff::{Draft, Failure, Handoff, Report, RoleName, Sealed};
use crate::store::{self, Folder, Overwrite, Staged, Store, layout, sync_together};

/// A text that has passed the rules.
pub(super) enum Valid {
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

pub(super) fn deliver(swarm: &Swarm, home: &Mailbox, submission: &Submission, valid: Valid) -> Result<Receipt> {
    let stops_at_commit = submission.hand_over || !swarm.policy.delivers;
    let recipients: Vec<RoleName> = match &valid {
        _ if stops_at_commit => Vec::new(),
        Valid::Draft(draft) => draft.recipients().to_vec(),
        Valid::Sealed(sealed) => sealed.to.clone(),
    };
    let mailboxes = recipients.iter().filter_map(|role| Some(swarm.address_of(role)?.as_ref()));
    // The board's helper numbers every role's sends in the main checkout, and ours must not repeat its ids.
    let counter = swarm.mailbox(&swarm.project.checkout.root).filter(|_| swarm.policy.has_board).map(AsRef::as_ref);
    let mut locks = Locks::take(home, mailboxes.chain(counter), submission.patience)?;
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
    send.sync_staged(&own_copy)?;
    send.check_someone_gains(&text)?;

    let pending = Folder::Outbox.join(&name);
    receipts::note(&send.locks.home, submission, send.name)?;
    if submission.hand_over && swarm.policy.delivers {
        home.store.write(&layout::accepted_path(&text), b"")?;
    }
    commit(&home.store, own_copy, submission.origin.file(), &pending)?;
    // From here on the writer must not be told to try again.
    let receipt = if stops_at_commit { Receipt { path: pending, lacking: None } } else { send.finish(pending) };
    clear_earlier_failures(&send.locks.home, submission, &receipt);
    Ok(receipt)
}

/// If the sender's own count has been cleaned away, the other mailboxes tell which ids it has used.
fn issue_ticket(swarm: &Swarm, home: &mut Locked) -> io::Result<Ticket> {
    if home.sequence().is_lost()? {
        let mut is_any_hidden = false;
        for mailbox in swarm.mailboxes() {
            match mailbox.reach().and_then(|()| sequence::highest_in(&mailbox.store, &Folder::RECEIVED, &home.roles)) {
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

    fn sync_staged(&mut self, own_copy: &Staged) -> io::Result<()> {
        let copies = self.deliveries.iter().flat_map(|delivery| &delivery.staged);
        let targets: Vec<_> = std::iter::once(own_copy).chain(copies).map(Staged::sync_target).collect();
        let mut results = sync_together(&targets).into_iter();
        results.next().transpose()?;
        for delivery in std::mem::take(&mut self.deliveries) {
            match delivery.staged.as_ref().and_then(|_| results.next()) {
                Some(Err(error)) => self.do_without(&delivery.role, delivery.mailbox, error)?,
                _ => self.deliveries.push(delivery),
            }
        }
        Ok(())
    }

    /// Refuses a send that some recipients lack and that would reach none of them.
    fn check_someone_gains(&mut self, text: &[u8]) -> Result<()> {
        let origin = self.submission.origin;
        let someone_gains = self.deliveries.iter().any(|delivery| delivery.staged.is_some());
        let someone_holds = !self.deliveries.is_empty();
        if self.lacking.is_empty() || someone_gains || someone_holds && !matches!(origin, Origin::Retry(_)) {
            return Ok(());
        }
        let failure = if someone_holds { Failure::PartlyDelivered } else { Failure::Undelivered };
        let refused = match origin {
            // It is filed in its sealed form, so that a retry has the same id.
            Origin::Written | Origin::Renamed(_) => {
                Submission { name: self.name, text, origin: Origin::Written, ..*self.submission }
            }
            Origin::Retry(_) | Origin::Outbox(_) | Origin::Recovery(_) => *self.submission,
        };
        let report = Report::new(failure, std::mem::take(&mut self.lacking));
        Err(refuse(&mut self.locks.home, &refused, report, RefusalCause::Unreachable))
    }

    /// Steps 3 and 4. Whatever fails now is the recipients' loss to record, or is left for recovery.
    fn finish(&mut self, pending: PathBuf) -> Receipt {
        self.place_copies();
        // The recipients can get on with it, and with other senders' mail, during the last sync.
        self.locks.release_others();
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
        let path = filed.unwrap_or_else(|error| {
            log::warn!("{} stays in the outbox for now: {error}", printable_path(self.name));
            pending
        });
        Receipt { path, lacking }
    }

    fn place_copies(&mut self) {
        let mut holders = Vec::new();
        for Delivery { role, mailbox, path, staged } in std::mem::take(&mut self.deliveries) {
            let placed = match (staged, self.locks.of(mailbox)) {
                (Some(copy), Ok(locked)) => place(locked, copy, &path),
                _ => Ok(()),
            };
            match placed {
                Ok(()) => holders.push((role, mailbox, path)),
                Err(error) => self.lacking.push(cannot_write(&role, mailbox, &error)),
            }
        }
        // This includes those who held it already, since a killed sender may have left their copy unsynced.
        let dirs: Vec<_> = holders.iter().map(|(_, mailbox, path)| (&*mailbox.store, layout::parent(path))).collect();
        for ((role, mailbox, _), result) in holders.iter().zip(sync_together(&dirs)) {
            self.lacking.extend(result.err().map(|error| cannot_write(role, mailbox, &error)));
        }
    }
}

fn stage_copy<'a>(handoff: &Handoff, role: &RoleName, mailbox: &'a Mailbox) -> io::Result<Staged<'a>> {
    let (mut copy, settings) = (handoff.copy_for(role, mailbox.clock().now()), &mailbox.roles().settings);
    copy.ask_for_notice(settings.tasks.notify);
    mailbox.expect_notice_for(&copy)?;
    mailbox.store.stage(&copy.render())
}

pub(super) fn place(locked: &mut Locked, copy: Staged, path: &Path) -> Result<()> {
    clear_way_for(locked, path)?;
    copy.place(path, Overwrite::No)?;
    // The copy is there whether or not the index can take it in. If not, the index is read afresh.
    let _dropped = locked.index().notice(path);
    Ok(())
}

fn cannot_write(role: &RoleName, mailbox: &Mailbox, error: &dyn Display) -> String {
    format!("{role} lacks it: cannot write to {}: {error}", printable_path(mailbox.path()))
}

/// Puts a synced file at `pending` in the outbox for good, or else leaves no send behind.
pub(super) fn commit(store: &Store, file: Staged, source: Option<&Path>, pending: &Path) -> io::Result<()> {
    let was_pending = store.exists(pending)?;
    // Replace the draft with its sealed form before renaming it. If both existed after a
    // crash, recovery would send the message twice.
    file.place(source.unwrap_or(pending), Overwrite::Yes)?;
    if let Some(source) = source.filter(|&source| source != pending) {
        store.rename(source, pending, Overwrite::Yes)?;
    }
    let Err(error) = store.sync(Folder::Outbox.path()) else { return Ok(()) };
    if !was_pending {
        let withdrawn = match source {
            Some(source) => store.rename(pending, source, Overwrite::No),
            None => store.remove_file(pending),
        };
        // A send that cannot be withdrawn will be delivered, so its writer must not hear that it failed.
        if withdrawn.is_err() {
            return Ok(());
        }
        store.sync(Folder::Outbox.path())?;
    }
    Err(error)
}

/// Removes from `failed/` what this send has made good: the same text under the same name, and the
/// `.error` of a file that has been taken out of there.
pub(super) fn clear_earlier_failures(home: &Locked, submission: &Submission, receipt: &Receipt) {
    let mut earlier: Vec<PathBuf> =
        [submission.name, layout::file_name(&receipt.path)].map(|name| Folder::Failed.join(name)).into();
    if let Origin::Retry(path) = submission.origin {
        earlier.push(path.to_owned());
    }
    for path in earlier.into_iter().filter(|path| *path != receipt.path) {
        let clear = || -> io::Result<()> {
            let Some(report) = home.store.report_on(&path)? else { return Ok(()) };
            if report.failure.is_of_a_send() && home.store.read(&path)?.is_some_and(|text| text == submission.text) {
                home.store.remove_file(&path)?;
            }
            failed::drop_error_if_orphaned(home.store, &path)
        };
        if let Err(error) = clear() {
            log::warn!("cannot remove the earlier failure {}: {error}", printable_path(&path));
        }
    }
}
