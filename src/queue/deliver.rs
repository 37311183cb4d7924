//! The crash protocol of a send.
//!
//! 1. Stage the sender's file and each recipient's copy, and sync them all. Most failures show here.
//! 2. Rename the sender's file to `outbox/X` and sync `outbox/`. **This is the commit.**
//! 3. Rename each copy into its `inbox/new/`, and sync those.
//! 4. Rename X into `sent/`, and sync that.
//!
//! Recovery sends whatever it finds in `outbox/` the same way, skipping whoever holds the id.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rustix::io::Errno;

use super::failed::Evidence;
use super::mailbox::Locked;
use super::{Mailbox, Receipt, SendError, Submission, Swarm};
use crate::handoff::name::Ticket;
use crate::handoff::text::{printable_path, quoted};
use crate::handoff::{Draft, Failure, Report, RoleName, Sealed};
use crate::store::{Folder, Overwrite, Staged, Store, layout, sync_together};

pub(super) enum Letter {
    Draft(Draft),
    Sealed(Sealed),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    AllTheWay,
    /// Stop after the commit.
    OutboxOnly,
}

/// One recipient's part in a send.
struct Leg<'a> {
    role: RoleName,
    mailbox: &'a Mailbox,
    /// Where its copy goes, or already is.
    path: PathBuf,
    state: LegState<'a>,
}

enum LegState<'a> {
    Staged(Staged<'a>),
    Holds,
    Unreachable(io::Error),
}

impl Leg<'_> {
    fn problem(&self) -> Option<String> {
        let LegState::Unreachable(error) = &self.state else { return None };
        Some(format!("{} lacks it: cannot write to {}: {error}", self.role, printable_path(self.mailbox.path())))
    }
}

/// The sender's mailbox and the recipients', locked. A recipient's may be out of reach.
struct Locks<'a> {
    home: Locked<'a>,
    others: BTreeMap<&'a Path, io::Result<Locked<'a>>>,
}

impl<'a> Locks<'a> {
    fn take(home: &'a Mailbox, recipients: &[(RoleName, &'a Mailbox)]) -> io::Result<Self> {
        let all = recipients.iter().map(|&(_, mailbox)| mailbox).chain([home]);
        let in_order: BTreeMap<&Path, &Mailbox> = all.map(|mailbox| (mailbox.worktree.as_path(), mailbox)).collect();
        let mut others: BTreeMap<_, _> =
            in_order.into_iter().map(|(worktree, mailbox)| (worktree, mailbox.lock())).collect();
        Ok(Self { home: others.remove(home.worktree.as_path()).ok_or(Errno::NOENT)??, others })
    }

    fn of(&mut self, mailbox: &Mailbox) -> io::Result<&mut Locked<'a>> {
        match self.others.get_mut(mailbox.worktree.as_path()) {
            None => Ok(&mut self.home),
            Some(Ok(locked)) => Ok(locked),
            Some(Err(error)) => Err(error
                .raw_os_error()
                .map_or_else(|| io::Error::other(error.to_string()), io::Error::from_raw_os_error)),
        }
    }
}

impl Swarm {
    pub(super) fn deliver(
        &self,
        home: &Mailbox,
        submission: &Submission,
        letter: Letter,
        route: Route,
    ) -> Result<Receipt, SendError> {
        let to = match (&letter, route) {
            (_, Route::OutboxOnly) => &[],
            (Letter::Draft(draft), _) => draft.recipients(),
            (Letter::Sealed(sealed), _) => sealed.to.as_slice(),
        };
        let recipients: Vec<_> = to.iter().filter_map(|role| Some((role.clone(), &**self.mailbox_of(role)?))).collect();
        let mut locks = Locks::take(home, &recipients)?;
        locks.home.check_source(submission)?;

        let now = Timestamp::now();
        let (sealed, is_fresh) = match letter {
            Letter::Draft(draft) => (draft.seal(locks.home.issue_ticket(now)?, now), true),
            Letter::Sealed(sealed) => (sealed, false),
        };
        let name = sealed.file_name(None);
        let mut send = Send { locks, submission, sealed: &sealed, name: OsStr::new(&name), legs: Vec::new() };
        if !is_fresh {
            send.admit_foreign_id()?;
        }
        let text = sealed.handoff.render();
        let own_copy = home.store.stage(&text)?;
        for (role, mailbox) in recipients {
            send.add_leg(role, mailbox, is_fresh, now)?;
        }
        send.sync_staged(&own_copy)?;
        send.check_worth_committing(&text)?;

        let pending = Folder::Outbox.join(&name);
        send.locks.home.remember_id(sealed.handoff.id());
        send.locks.home.commit(own_copy, submission.source, &pending)?;
        // From here on the writer must not be told to try again.
        if route == Route::OutboxOnly {
            send.locks.home.note_success(submission, &pending);
            return Ok(Receipt { path: pending, lacking: None });
        }
        send.place_copies();
        // The recipients can get on with it, and with other senders' mail, during the last sync.
        send.locks.others.clear();
        Ok(send.file_own_copy(&pending).unwrap_or_else(|error| {
            log::warn!("{} stays in the outbox for now: {error}", printable_path(&name));
            Receipt { path: pending, lacking: send.lacking(Failure::PartlyDelivered) }
        }))
    }
}

struct Send<'a> {
    /// Before `locks`, so that staged copies are removed while the locks are held.
    legs: Vec<Leg<'a>>,
    locks: Locks<'a>,
    submission: &'a Submission<'a>,
    sealed: &'a Sealed,
    name: &'a OsStr,
}

impl<'a> Send<'a> {
    /// Checks an id that we did not just issue against the sender's own record, and counts its number as used.
    fn admit_foreign_id(&mut self) -> Result<(), SendError> {
        let (id, source) = (self.sealed.handoff.id(), self.submission.source);
        let earlier =
            self.locks.home.find(id, &[Folder::Outbox, Folder::Sent], self.name, |path, _| Some(path) != source)?;
        if let Some(earlier) = earlier.filter(|earlier| earlier.handoff.body() != self.sealed.handoff.body()) {
            return Err(self.conflict(&self.locks.home.mailbox.path().join(earlier.path)));
        }
        if let Some((ticket, _)) = Ticket::from_id(id).filter(|(_, sender)| *sender == self.sealed.from.as_str()) {
            self.locks.home.raise_sequence(ticket)?;
        }
        Ok(())
    }

    fn conflict(&mut self, other: &Path) -> SendError {
        let problem = format!(
            "line 1: id {} already belongs to {}, whose body differs; send this as a draft, without an id",
            quoted(self.sealed.handoff.id()),
            printable_path(other)
        );
        self.locks.home.refuse(self.submission, Report::new(Failure::Invalid, vec![problem]), Errno::BADMSG)
    }

    fn add_leg(
        &mut self,
        role: RoleName,
        mailbox: &'a Mailbox,
        is_fresh: bool,
        now: Timestamp,
    ) -> Result<(), SendError> {
        let handoff = &self.sealed.handoff;
        let name = self.sealed.file_name(mailbox.residents().is_shared().then_some(&role));
        let source = self.submission.source.filter(|_| mailbox.worktree == self.locks.home.mailbox.worktree);
        let held = self.locks.of(mailbox).and_then(|locked| {
            if is_fresh { Ok(None) } else { locked.held(handoff.id(), &role, OsStr::new(&name), source) }
        });
        let mut path = Folder::New.join(name);
        let state = match held {
            Ok(Some(held)) if held.handoff.body() != handoff.body() => {
                return Err(self.conflict(&mailbox.path().join(held.path)));
            }
            Ok(Some(held)) => {
                path = held.path;
                LegState::Holds
            }
            Ok(None) => mailbox
                .store
                .stage(&handoff.copy_for(&role, now).render())
                .map_or_else(LegState::Unreachable, LegState::Staged),
            Err(error) => LegState::Unreachable(error),
        };
        self.legs.push(Leg { role, mailbox, path, state });
        Ok(())
    }

    fn sync_staged(&mut self, own_copy: &Staged) -> io::Result<()> {
        let copies = self.legs.iter().filter_map(|leg| match &leg.state {
            LegState::Staged(copy) => Some(copy.sync_target()),
            _ => None,
        });
        let targets: Vec<_> = std::iter::once(own_copy.sync_target()).chain(copies).collect();
        let mut results = sync_together(&targets).into_iter();
        results.next().transpose()?;
        for (leg, result) in self.legs.iter_mut().filter(|leg| matches!(leg.state, LegState::Staged(_))).zip(results) {
            if let Err(error) = result {
                leg.state = LegState::Unreachable(error);
            }
        }
        Ok(())
    }

    /// Refuses a send that would reach nobody new, or that the sender's own full disk would cut short.
    fn check_worth_committing(&mut self, text: &[u8]) -> Result<(), SendError> {
        let device = |store: &Store| store.stat(Path::new("")).ok().flatten().map(|stat| stat.device);
        for leg in &self.legs {
            if let LegState::Unreachable(error) = &leg.state
                && let Some(errno @ (Errno::NOSPC | Errno::DQUOT)) = Errno::from_io_error(error)
                && device(&leg.mailbox.store) == device(self.locks.home.store)
            {
                return Err(io::Error::from(errno).into());
            }
        }
        let has = |wanted: fn(&LegState) -> bool| self.legs.iter().any(|leg| wanted(&leg.state));
        let anyone_holds = has(|state| matches!(state, LegState::Holds));
        let retried = self.submission.source_in(Folder::Failed);
        if has(|state| matches!(state, LegState::Staged(_))) || anyone_holds && retried.is_none() {
            return Ok(());
        }
        let Some(report) = self.lacking(if anyone_holds { Failure::PartlyDelivered } else { Failure::Undelivered })
        else {
            return Ok(());
        };
        // Filed under its sealed name, unless the text is in the store already.
        let sealed = Submission::new(self.name, text);
        let refused = if retried.or(self.submission.queued_source()).is_some() { self.submission } else { &sealed };
        Err(self.locks.home.refuse(refused, report, Errno::HOSTUNREACH))
    }

    fn place_copies(&mut self) {
        for leg in &mut self.legs {
            let state = std::mem::replace(&mut leg.state, LegState::Holds);
            let LegState::Staged(copy) = state else {
                leg.state = state;
                continue;
            };
            let placed = self.locks.of(leg.mailbox).and_then(|locked| {
                locked.remember_id(self.sealed.handoff.id());
                locked.clear_way_for(&leg.path)?;
                copy.place(&leg.path, Overwrite::No)?;
                locked.remember_waiting(layout::file_name(&leg.path), &leg.role);
                Ok(())
            });
            if let Err(error) = placed {
                leg.state = LegState::Unreachable(error);
            }
        }
        // Also for those who held it already: a killed sender may have left their copy unsynced.
        let mut holders: Vec<_> = self.legs.iter_mut().filter(|leg| matches!(leg.state, LegState::Holds)).collect();
        let dirs: Vec<_> = holders.iter().map(|leg| (&leg.mailbox.store, layout::parent(&leg.path))).collect();
        let results = sync_together(&dirs);
        for (leg, result) in holders.iter_mut().zip(results) {
            if let Err(error) = result {
                leg.state = LegState::Unreachable(error);
            }
        }
    }

    fn lacking(&self, failure: Failure) -> Option<Report> {
        let problems: Vec<String> = self.legs.iter().filter_map(Leg::problem).collect();
        (!problems.is_empty()).then(|| Report::new(failure, problems))
    }

    fn file_own_copy(&mut self, pending: &Path) -> io::Result<Receipt> {
        let lacking = self.lacking(Failure::PartlyDelivered);
        let home = &mut self.locks.home;
        if let Some(report) = &lacking {
            home.drop_stale_error(self.submission, pending);
            let path = home.file_failure(self.name, Evidence::File(pending), report)?;
            return Ok(Receipt { path, lacking });
        }
        let path = Folder::Sent.join(self.name);
        let changed = match home.store.rename(pending, &path, Overwrite::No) {
            // A repeat. The first record stands.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                home.store.remove_file(pending).map(|()| Folder::Outbox)?
            }
            renamed => renamed.map(|()| Folder::Sent)?,
        };
        home.note_success(self.submission, &path);
        home.store.sync(changed.path())?;
        Ok(Receipt { path, lacking: None })
    }
}

impl Locked<'_> {
    /// Puts a synced file at `pending` in the outbox for good, or else leaves no send behind.
    pub(super) fn commit(&mut self, file: Staged, source: Option<&Path>, pending: &Path) -> io::Result<()> {
        let was_pending = self.store.exists(pending)?;
        // By way of the source: no crash leaves both a draft and its handoff, to be sent twice.
        file.place(source.unwrap_or(pending), Overwrite::Yes)?;
        if let Some(source) = source.filter(|&source| source != pending) {
            self.store.rename(source, pending, Overwrite::Yes)?;
        }
        let Err(error) = self.store.sync(Folder::Outbox.path()) else { return Ok(()) };
        if !was_pending {
            match source {
                Some(source) => self.store.rename(pending, source, Overwrite::No)?,
                None => self.store.remove_file(pending)?,
            }
            self.store.sync(Folder::Outbox.path())?;
        }
        Err(error)
    }

    /// The time of `sent/` is that of the last successful send: older failures are no longer news.
    pub(super) fn note_success(&mut self, submission: &Submission, own_copy: &Path) {
        self.state.unstored.clear();
        self.drop_stale_error(submission, own_copy);
        if let Err(error) = self.store.touch(Folder::Sent.path()) {
            log::warn!("cannot note the time of a send: {error}");
        }
    }

    /// Removes the `.error` of a file that has left `failed/`, by this retry or by a plain `mv`.
    fn drop_stale_error(&self, submission: &Submission, own_copy: &Path) {
        let retried = submission.source.map(|source| match submission.source_in(Folder::Failed) {
            Some(_) => source.to_owned(),
            None => Folder::Failed.join(submission.name),
        });
        for path in retried.into_iter().flat_map(|path| [path, Folder::Failed.join(layout::file_name(own_copy))]) {
            if let Err(error) = self.drop_error_if_orphaned(&path) {
                log::warn!("cannot remove the .error of {}: {error}", printable_path(&path));
            }
        }
    }
}
