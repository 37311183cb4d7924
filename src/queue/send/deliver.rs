//! Delivering a send so that a crash neither loses nor repeats it. This takes two rounds of fsyncs:
//!
//! 1. Stage the sender's file and each recipient's copy. Pledge the sender's file by hard-linking it into
//!    `outbox/`. Sync all the files and `outbox/` together. Most errors show here. **The pledge accepts the send.**
//! 2. Rename each copy into its `inbox/new/` and the sender's file into `sent/`, and sync those folders together.
//!
//! A send with no pledge is renamed to `outbox/X` between the two rounds, and leaves for `sent/` only after the second.
//! Recovery sends whatever it finds in `outbox/` in that way, skipping each recipient that already holds the id.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::receipts::{self, check_unchanged, clear_earlier_failures, refuse};
use super::{Origin, Receipt, Submission};
use crate::handoff::{Draft, Failure, Report, RoleName, Sealed, Ticket};
use crate::queue::follow::answers;
use crate::queue::mailbox::accept::{self, Pledge};
use crate::queue::mailbox::transition::{Cause, move_file, quarantine_if_damaged};
use crate::queue::mailbox::{Locked, Locks, Mailbox, RefusalCause, Result, Swarm, sequence};
use crate::store::{self, Folder, Overwrite, Staged, Store, layout, sync_together};
use crate::sys::text::{printable_path, quoted};

/// A draft or a finished handoff that has passed validation, and is ready to deliver.
pub(super) enum ValidText {
    Draft(Draft),
    Sealed(Sealed),
}

/// The delivery of a send to one recipient: its mailbox, and the copy to put there.
struct Delivery<'a> {
    role: RoleName,
    mailbox: &'a Mailbox,
    /// Where the recipient's copy goes, or already is.
    path: PathBuf,
    /// The temporary file to rename to `path`, or `None` once the recipient has its copy.
    staged: Option<Staged<'a>>,
}

/// A send that is under way, with its locks.
struct ActiveSend<'a> {
    /// One delivery for each recipient. Declared before `locks`, so that temporary files are removed under the locks.
    deliveries: Vec<Delivery<'a>>,
    /// An error message for each recipient that cannot be given its copy.
    undelivered: Vec<String>,
    locks: Locks<'a>,
    swarm: &'a Swarm,
    submission: &'a Submission<'a>,
    sealed: &'a Sealed,
    name: &'a OsStr,
}

pub(super) fn deliver(swarm: &Swarm, home: &Mailbox, submission: &Submission, valid: ValidText) -> Result<Receipt> {
    // If a daemon (ours or SwarmForge's) will deliver the send, this process only has to put it in the outbox.
    let only_accept = submission.leave_to_daemon || !swarm.policy.we_deliver();
    let recipients: Vec<RoleName> = match &valid {
        _ if only_accept => Vec::new(),
        ValidText::Draft(draft) => draft.recipients().to_vec(),
        ValidText::Sealed(sealed) => sealed.to.clone(),
    };
    let mailboxes = recipients.iter().filter_map(|role| Some(swarm.receiving_mailbox_of(role)?.as_ref()));
    // With SwarmForge's board, number sends from the main checkout's counter, as its script does, to keep ids unique.
    let counter = if swarm.policy.has_board { swarm.mailbox(&swarm.project.checkout.root) } else { None };
    let mut locks = Locks::take(home, mailboxes.chain(counter.map(AsRef::as_ref)), submission.lock_wait)?;
    check_unchanged(&locks.home, submission)?;

    // Give the send its id, or check the id that it came with.
    let has_new_id = matches!(valid, ValidText::Draft(_));
    let sealed = &match valid {
        ValidText::Draft(draft) => {
            let ticket = match counter.map(|main| locks.of(main)) {
                Some(Ok(main)) => issue_ticket(swarm, main)?,
                _ => issue_ticket(swarm, &mut locks.home)?,
            };
            draft.seal(ticket, submission.created_at.unwrap_or_else(|| swarm.clock.now()))
        }
        ValidText::Sealed(sealed) => sealed,
    };
    let name = &OsString::from(sealed.file_name(None));
    let mut send =
        ActiveSend { deliveries: Vec::new(), undelivered: Vec::new(), locks, swarm, submission, sealed, name };
    if !has_new_id {
        send.reject_reused_id()?;
    }

    // First round of syncs: write every copy to a temporary file, link the sender's into the outbox, and sync them all.
    let text = sealed.handoff.render();
    let own_copy = home.store.stage(&text)?;
    for role in recipients {
        match swarm.receiving_mailbox_of(&role) {
            Some(mailbox) => send.stage_recipient_copy(role, mailbox, has_new_id)?,
            None => send.undelivered.push(Report::undelivered_line(role, "there is no such role any more")),
        }
    }
    let pending = Folder::Outbox.join(name);
    let is_repeat = !has_new_id && (home.store.exists(&pending)? || home.store.exists(&Folder::Sent.join(name))?);
    let may_pledge = submission.origin == Origin::Written && !only_accept && !is_repeat && send.should_accept_send();
    let pledge = if may_pledge { Pledge::make(&own_copy, name, &text) } else { None };
    let synced = send.sync_staged(&own_copy, pledge.is_some());
    if synced.is_err() || !send.should_accept_send() {
        if let Some(pledge) = pledge {
            pledge.withdraw(&home.store)?;
        }
        synced?;
        return send.refuse_as_unreachable(&text);
    }

    // Second round: rename the files into place, and sync. An accepted send must not fail, or its writer would resend.
    let recorded = receipts::record_stored_name(&send.locks.home, submission, name);
    let receipt = if let Some(pledge) = pledge {
        send.deliver_pledged_send(own_copy, pledge, pending)
    } else {
        recorded?;
        if submission.leave_to_daemon && swarm.policy.we_deliver() {
            home.store.write(&layout::accepted_path(&text), b"")?;
        }
        accept::by_rename(&home.store, own_copy, submission.origin.file(), &pending)?;
        if only_accept { Receipt { path: pending, partial_failure: None } } else { send.finish_from_outbox(pending) }
    };
    clear_earlier_failures(&send.locks.home, submission, &receipt);
    if !only_accept && let Some(commit) = swarm.project.settings.kinds.start_of(&sealed.handoff) {
        swarm.commits_to_keep.lock().push((sealed.handoff.id().to_owned(), commit.to_owned()));
    }
    Ok(receipt)
}

/// Issues the time and number for a new id. If the counter file is lost, first rebuilds it from the mail received.
fn issue_ticket(swarm: &Swarm, home: &mut Locked) -> io::Result<Ticket> {
    if home.is_sequence_lost()? {
        let mut is_any_hidden = false;
        for mailbox in swarm.mailboxes() {
            let scan = |()| sequence::max_ticket_in(&mailbox.store, &Folder::RECEIVED, &home.roles);
            match mailbox.locate().and_then(scan) {
                Ok(ticket) => home.raise_sequence(ticket)?,
                Err(error) => is_any_hidden |= store::is_covered_by_mount(&error),
            }
        }
        // If a mount hid a mailbox from the scan, sleep until the next second, whose ids cannot be in use yet.
        if is_any_hidden {
            let into_second = Duration::from_nanos(swarm.clock.now().subsec_nanosecond().unsigned_abs().into());
            swarm.clock.sleep(Duration::from_secs(1).saturating_sub(into_second));
        }
    }
    home.issue_ticket()
}

impl<'a> ActiveSend<'a> {
    /// Refuses a send whose own id belongs to a different earlier send. Otherwise marks the id's number as used.
    fn reject_reused_id(&mut self) -> Result<()> {
        let handoff = &self.sealed.handoff;
        let own_file = self.submission.origin.file();
        let home = &mut self.locks.home;
        let folders = [Folder::Outbox, Folder::Sent];
        let earlier = home.index().find(handoff.id(), &folders, self.name, |path, _| Some(path) != own_file)?;
        if let Some(earlier) = earlier.filter(|earlier| !handoff.is_repeat_of(&earlier.handoff)) {
            let other = home.mailbox.path().join(earlier.path);
            return self.refuse_as_conflict(&other);
        }
        if let Some((ticket, sender)) = Ticket::from_id(handoff.id())
            && sender == self.sealed.from.as_str()
            && ticket.continues_sequence()
        {
            home.raise_sequence(ticket)?;
        }
        Ok(())
    }

    fn refuse_as_conflict(&mut self, other: &Path) -> Result<()> {
        let id = quoted(self.sealed.handoff.id());
        let cure = "send this as a draft, without an id";
        let owner = printable_path(other);
        let problem = format!("line 1: id {id} already belongs to {owner}, whose headers or body differ; {cure}");
        let report = Report::new(Failure::Invalid, vec![problem]);
        refuse(&mut self.locks.home, self.submission, report, RefusalCause::Invalid)
    }

    /// Writes the copy for `role` to a temporary file in its mailbox, unless the role already has this handoff.
    fn stage_recipient_copy(&mut self, role: RoleName, mailbox: &'a Mailbox, has_new_id: bool) -> Result<()> {
        let handoff = &self.sealed.handoff;
        let name = self.sealed.file_name(mailbox.roles().is_shared().then_some(&role));
        let is_home = mailbox.worktree == self.locks.home.mailbox.worktree;
        let own_file = if is_home { self.submission.origin.file() } else { None };
        let locked = match self.locks.of(mailbox) {
            Ok(locked) => locked,
            Err(error) => {
                self.undelivered.push(write_failure_line(&role, mailbox, error));
                return Ok(());
            }
        };
        let held = if has_new_id {
            Ok(None)
        } else {
            locked.index().load_copy(handoff.id(), &role, OsStr::new(&name), own_file)
        };
        let prepared = match held {
            Ok(Some(held)) if handoff.is_repeat_of(&held.handoff) => Ok((held.path, None)),
            Ok(Some(held)) => return self.refuse_as_conflict(&mailbox.path().join(held.path)),
            Ok(None) => {
                let mut copy = handoff.copy_for(&role, mailbox.clock().now());
                copy.apply_default_notify(mailbox.roles().settings.tasks.notify);
                let folder = locked.folder_for_arrival(self.swarm, &mut copy);
                folder.and_then(|folder| Ok((folder.join(name), Some(mailbox.stage_copy(&copy)?))))
            }
            Err(error) => Err(error),
        };
        match prepared {
            Ok((path, staged)) => self.deliveries.push(Delivery { role, mailbox, path, staged }),
            Err(error) => self.skip_recipient(&role, mailbox, error)?,
        }
        Ok(())
    }

    /// Records that `role` could not be given its copy, so that the send goes on without it. Fails the whole send if
    /// the sender's own disk is full, since there would be no room to record who lacks a copy.
    fn skip_recipient(&mut self, role: &RoleName, mailbox: &Mailbox, error: io::Error) -> io::Result<()> {
        let device = |store: &Store| store.stat(Path::new("")).ok().flatten().map(|stat| stat.device);
        let is_full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
        if is_full && device(&mailbox.store) == device(self.locks.home.store) {
            return Err(error);
        }
        self.undelivered.push(write_failure_line(role, mailbox, &error));
        Ok(())
    }

    fn sync_staged(&mut self, own_copy: &Staged, is_pledged: bool) -> io::Result<()> {
        let mut targets = vec![own_copy.sync_target()];
        if is_pledged {
            targets.push((self.locks.home.store, Folder::Outbox.path()));
        }
        let own = targets.len();
        targets.extend(self.deliveries.iter().flat_map(|delivery| &delivery.staged).map(Staged::sync_target));
        let mut results = sync_together(&targets).into_iter();
        results.by_ref().take(own).collect::<io::Result<()>>()?;
        for delivery in std::mem::take(&mut self.deliveries) {
            match delivery.staged.as_ref().and_then(|_| results.next()) {
                Some(Err(error)) => self.skip_recipient(&delivery.role, delivery.mailbox, error)?,
                _ => self.deliveries.push(delivery),
            }
        }
        Ok(())
    }

    /// Whether to accept the send. It is refused if some recipients failed and it would reach nobody.
    fn should_accept_send(&self) -> bool {
        let someone_gains = self.deliveries.iter().any(|delivery| delivery.staged.is_some());
        let is_retry = matches!(self.submission.origin, Origin::Retry(_));
        self.undelivered.is_empty() || someone_gains || !self.deliveries.is_empty() && !is_retry
    }

    fn refuse_as_unreachable(&mut self, text: &[u8]) -> Result<Receipt> {
        let failure = if self.deliveries.is_empty() { Failure::Undelivered } else { Failure::PartlyDelivered };
        let mut refused = *self.submission;
        if matches!(refused.origin, Origin::Written | Origin::Renamed(_)) {
            // Save the text with its new id in `failed/`, rather than the draft, so that a retry keeps that id.
            refused = Submission { name: self.name, text, origin: Origin::Written, ..refused };
        }
        let report = Report::new(failure, std::mem::take(&mut self.undelivered));
        refuse(&mut self.locks.home, &refused, report, RefusalCause::Unreachable)
    }

    /// Puts a pledged send's copies in place and syncs them. An error becomes a partial delivery, or awaits recovery.
    fn deliver_pledged_send(&mut self, own_copy: Staged, pledge: Pledge, pending: PathBuf) -> Receipt {
        self.place_copies();
        let sent = Folder::Sent.join(self.name);
        let is_placed = self.undelivered.is_empty()
            && own_copy.place(&sent, Overwrite::No).and_then(|()| self.locks.home.index().refresh(&sent)).is_ok();
        let is_durable = self.sync_copies(is_placed) && is_placed && self.undelivered.is_empty();
        let home = &mut self.locks.home;
        if is_durable && answers::complete_question(home, self.sealed).is_ok() {
            // Ignore an error in deleting the pledge: whoever locks the mailbox next cleans it up.
            let _ = pledge.discharge(home.store);
            return Receipt { path: sent, partial_failure: None };
        }
        match pledge.redeem(home) {
            Ok(()) => self.move_out_of_outbox(pending),
            Err(error) => Receipt { path: self.leave_for_recovery(pending, &error), partial_failure: None },
        }
    }

    /// Puts the recipients' copies in place and syncs them, then moves the send at `pending` out of the outbox.
    fn finish_from_outbox(&mut self, pending: PathBuf) -> Receipt {
        self.place_copies();
        self.sync_copies(false);
        self.move_out_of_outbox(pending)
    }

    /// Moves a send from the outbox to `sent/`, or to `failed/` if a recipient lacks it.
    fn move_out_of_outbox(&mut self, pending: PathBuf) -> Receipt {
        let home = &mut self.locks.home;
        let mut partial_failure = None;
        let moved = if self.undelivered.is_empty() {
            // First complete the note that this send answers: recovery retries that only for sends in the outbox.
            answers::complete_question(home, self.sealed).and_then(|()| move_file(home, &pending, &Cause::Delivered))
        } else {
            let report = partial_failure.insert(Report::new(Failure::PartlyDelivered, self.undelivered.clone()));
            move_file(home, &pending, &Cause::Failed(report.clone()))
        };
        Receipt { path: moved.unwrap_or_else(|error| self.leave_for_recovery(pending, &error)), partial_failure }
    }

    fn leave_for_recovery(&self, pending: PathBuf, error: &dyn Display) -> PathBuf {
        log::warn!("{} stays in the outbox for now: {error}", printable_path(self.name));
        self.locks.home.mailbox.request_recovery();
        pending
    }

    /// Renames each staged copy into place. Only the recipients who now hold their copy stay in `deliveries`.
    fn place_copies(&mut self) {
        for Delivery { role, mailbox, path, staged } in std::mem::take(&mut self.deliveries) {
            let placed = match (staged, self.locks.of(mailbox)) {
                (Some(copy), Ok(locked)) => place(locked, copy, &path),
                _ => Ok(()),
            };
            match placed {
                Ok(()) => self.deliveries.push(Delivery { role, mailbox, path, staged: None }),
                Err(error) => self.undelivered.push(write_failure_line(&role, mailbox, &error)),
            }
        }
    }

    /// Syncs each folder with a recipient's copy, and `sent/` if `with_sent`. Returns false if syncing `sent/` failed.
    fn sync_copies(&mut self, with_sent: bool) -> bool {
        // Include recipients that already had a copy, since a killed sender may have left that copy unsynced.
        let holders = self.deliveries.iter();
        let mut dirs: Vec<_> = holders.clone().map(|it| (&*it.mailbox.store, layout::parent(&it.path))).collect();
        if with_sent {
            dirs.push((self.locks.home.store, Folder::Sent.path()));
        }
        let mut results = sync_together(&dirs).into_iter();
        for (Delivery { role, mailbox, .. }, result) in holders.zip(results.by_ref()) {
            self.undelivered.extend(result.err().map(|error| write_failure_line(role, mailbox, &error)));
        }
        // Unlock the recipients now, so that they can claim this mail and receive more.
        self.locks.release_others();
        results.all(|of_sent| of_sent.is_ok())
    }
}

/// Renames a staged copy to `path` in the inbox. The caller syncs the folder.
fn place(locked: &mut Locked, copy: Staged, path: &Path) -> Result<()> {
    quarantine_if_damaged(locked, path)?;
    copy.place(path, Overwrite::No)?;
    // Ignore an error in refreshing the index: the copy is delivered, and the index will be rebuilt from the disk.
    let _ = locked.index().refresh(path);
    Ok(())
}

pub fn place_durably(locked: &mut Locked, copy: Staged, path: &Path) -> Result<()> {
    place(locked, copy, path)?;
    Ok(locked.store.sync(layout::parent(path))?)
}

fn write_failure_line(role: &RoleName, mailbox: &Mailbox, error: &dyn Display) -> String {
    Report::undelivered_line(role, format_args!("cannot write to {}: {error}", printable_path(mailbox.path())))
}
