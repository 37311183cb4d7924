//! Looks up what has become of the mail that a role has sent, either at once or after waiting for it to finish.

use std::io;

use super::request::Caller;
use super::{Error, MailFilter, Outcomes, Service, Urgent};
use crate::handoff::{RoleName, Ticket, WorkerName};
use crate::project::attempt_logs;
use crate::queue::follow::lookup::Precision;
use crate::queue::follow::waits::{self, WaitRecord};
use crate::queue::follow::{answers, urgent};
use crate::queue::mailbox::heartbeat;
use crate::queue::{self, Heartbeat, Item, LockWait, Reader, Senders, UnsentState, UrgentFilter, WaitGuard};

pub struct Inquiry<'a> {
    pub service: Service<'a>,
    roles: Vec<RoleName>,
    worker: Option<WorkerName>,
    /// The ids of the sent mail to look up, or `None` for all of it.
    pub ids: Option<Vec<String>>,
}

impl<'a> Inquiry<'a> {
    /// Returns the roles whose sent mail to look up. In a shared worktree, some filters need the caller's role.
    pub fn senders(service: Service, caller: &Caller, filter: &MailFilter, wait: bool) -> Result<Vec<RoleName>, Error> {
        let needs_role = *filter == MailFilter::Last || wait && *filter == MailFilter::All;
        match service.reader(caller) {
            Ok(reader) => Ok(vec![reader.role]),
            Err(error) if needs_role => Err(error),
            Err(_) => Ok(service.mailbox.roles().names.clone()),
        }
    }

    pub fn new(
        service: Service<'a>,
        mut roles: Vec<RoleName>,
        worker: Option<WorkerName>,
        filter: &MailFilter,
    ) -> queue::Result<Self> {
        let senders = Senders { swarm: service.swarm, home: service.mailbox, roles: &roles };
        let ids = match filter {
            MailFilter::All => None,
            MailFilter::Last => Some(vec![senders.last_id()?]),
            MailFilter::Named(name) => Some(senders.resolve_ids(name, Precision::AnyPart)?),
            MailFilter::Ids(ids) => Some(ids.clone()),
        };
        if roles.len() > 1
            && let Some(ids) = &ids
            && !ids.is_empty()
        {
            roles.retain(|role| ids.iter().any(|id| Ticket::from_id(id).is_none_or(|(_, from)| from == role.as_str())));
        }
        let worker = worker.filter(|worker| service.mailbox.roles().role(worker.as_str()).is_none());
        Ok(Self { service, roles, worker, ids })
    }

    fn mail(&self) -> Senders<'_> {
        Senders { swarm: self.service.swarm, home: self.service.mailbox, roles: &self.roles }
    }

    fn readers(&self) -> impl Iterator<Item = Reader> {
        self.roles.iter().map(|role| Reader { role: role.clone(), worker: self.worker.clone() })
    }

    /// Returns the outcomes without marking anything as shown. `is_a_wait` adds the urgent mail that would end a wait.
    pub fn peek(&self, is_a_wait: bool) -> io::Result<Outcomes> {
        let (mut outcomes, _) = self.read_outcomes()?;
        if is_a_wait && outcomes.open() > 0 {
            outcomes.urgent = self.service.describe_urgent(self.unshown_urgent()?);
        }
        Ok(outcomes)
    }

    /// Returns the outcomes, and moves the answers that are notes to `completed/`, since the caller will now see them.
    pub fn show(&self, lock_wait: LockWait) -> queue::Result<Outcomes> {
        let (outcomes, replies) = self.read_outcomes()?;
        answers::complete_shown_notes(self.service.mailbox, &replies, lock_wait)?;
        Ok(outcomes)
    }

    /// Cheaply checks whether a wait must continue, and records a heartbeat. False does not prove that it can end.
    fn must_wait(&self) -> io::Result<bool> {
        for reader in self.readers() {
            let source = if self.worker.is_some() { Heartbeat::Reader(&reader) } else { Heartbeat::Wait(&reader.role) };
            heartbeat::record(self.service.mailbox, source);
        }
        Ok(self.mail().has_known_open_copy(self.ids.as_deref())? && self.unshown_urgent()?.is_empty())
    }

    /// Whether `end_wait` would end the wait now. This changes nothing.
    pub fn can_end_wait(&self) -> io::Result<bool> {
        Ok(!self.must_wait()?
            && (self.mail().outcomes(self.ids.as_deref())?.iter().all(|outcome| !outcome.state.is_open())
                || !self.unshown_urgent()?.is_empty()))
    }

    /// Returns the outcomes as `show` does if all the mail has finished or urgent mail has arrived; otherwise `None`.
    pub fn end_wait(&self, lock_wait: LockWait) -> queue::Result<Option<Outcomes>> {
        if self.must_wait()? {
            return Ok(None);
        }
        let (mut outcomes, replies) = self.read_outcomes()?;
        let mut unshown_urgent =
            if outcomes.open() > 0 { self.unshown_urgent()? } else { urgent::UrgentItems::default() };
        if outcomes.open() > 0 && unshown_urgent.is_empty() {
            return Ok(None);
        }
        answers::complete_shown_notes(self.service.mailbox, &replies, lock_wait)?;
        urgent::mark_shown(self.service.mailbox, &unshown_urgent, lock_wait)?;
        unshown_urgent.mail.retain(|item| !replies.contains(item));
        outcomes.urgent = self.service.describe_urgent(unshown_urgent);
        Ok(Some(outcomes))
    }

    /// Registers the wait so that `status` can see it. Returns `None` if that fails, which does not stop the wait.
    pub fn begin_wait(&self) -> Option<WaitGuard> {
        let wait = WaitRecord { reader: self.readers().next()?, ids: self.ids.clone() };
        waits::register(self.service.swarm.mailbox(&self.service.mailbox.worktree)?, &wait).ok()
    }

    fn unshown_urgent(&self) -> io::Result<urgent::UrgentItems> {
        let mut all = urgent::UrgentItems::default();
        for reader in self.readers() {
            let own = urgent::list(self.service.mailbox, &reader, UrgentFilter::Unshown)?;
            all.cancelled.extend(own.cancelled);
            all.mail.extend(own.mail);
        }
        Ok(all)
    }

    /// Reads the outcomes. Also returns the stored answers, so that the caller can mark them as shown.
    fn read_outcomes(&self) -> io::Result<(Outcomes, Vec<Item>)> {
        let outcomes = self.mail().outcomes(self.ids.as_deref())?;
        let replies = self.ids.as_deref().map(|ids| self.mail().load_answers(ids)).transpose()?.unwrap_or_default();
        let as_shown =
            |item: &Item| self.service.message(Item { path: answers::path_after_showing(item), ..item.clone() });
        // Also list refused drafts: they have no id and so no outcome, but their writer may think they were sent.
        let unsent = self.service.unsent_drafts_matching(|entry| entry.state == UnsentState::NeedsWriter)?;
        let checkout = &self.service.swarm.project.checkout;
        let logs = self.ids.iter().flatten().flat_map(|id| attempt_logs::log_files(checkout, id));
        let outputs = logs.map(|(_, path)| path).collect();
        let replies_shown = replies.iter().map(as_shown).collect();
        Ok((Outcomes { outcomes, replies: replies_shown, urgent: Urgent::default(), outputs, unsent }, replies))
    }
}
