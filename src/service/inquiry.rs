//! A sender's question about the outcomes of its mail, answered at once or after a wait.

use std::io;

use super::request::Caller;
use super::{Error, MailFilter, Outcomes, Service, Urgent};
use crate::handoff::{RoleName, Ticket, WorkerName};
use crate::project::attempt_logs;
use crate::queue::follow::waits::{self, WaitRecord};
use crate::queue::follow::{answers, urgent};
use crate::queue::mailbox::heartbeat;
use crate::queue::{self, Heartbeat, Item, LockWait, Reader, Senders, UnsentState, UrgentFilter, WaitGuard};

pub struct Inquiry<'a> {
    pub service: Service<'a>,
    roles: Vec<RoleName>,
    worker: Option<WorkerName>,
    /// `None` stands for all the mail.
    pub ids: Option<Vec<String>>,
}

impl<'a> Inquiry<'a> {
    /// The roles whose mail is meant. Where roles share a worktree, some filters need the caller to name its role.
    pub fn senders(
        service: Service,
        caller: &Caller,
        filter: &MailFilter,
        waits: bool,
    ) -> Result<Vec<RoleName>, Error> {
        let needs_role = *filter == MailFilter::Last || waits && *filter == MailFilter::All;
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
            MailFilter::Named(name) => Some(senders.resolve_ids(name)?),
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

    /// Returns what `show` would, or a wait that ended now. This changes nothing.
    pub fn peek(&self, is_a_wait: bool) -> io::Result<Outcomes> {
        let (mut outcomes, _) = self.read_outcomes()?;
        if is_a_wait && outcomes.open() > 0 {
            outcomes.urgent = self.service.describe_urgent(self.unshown_urgent()?);
        }
        Ok(outcomes)
    }

    /// Returns the outcomes, and completes the answers that are notes, since the caller is about to see them.
    pub fn show(&self, lock_wait: LockWait) -> queue::Result<Outcomes> {
        let (outcomes, replies) = self.read_outcomes()?;
        answers::complete_shown(self.service.mailbox, &replies, lock_wait)?;
        Ok(outcomes)
    }

    /// A cheap check that a wait has to go on. False does not prove that it can end. This records a heartbeat.
    pub fn must_wait(&self) -> io::Result<bool> {
        for reader in self.readers() {
            let source = if self.worker.is_some() { Heartbeat::Reader(&reader) } else { Heartbeat::Wait(&reader.role) };
            heartbeat::record(self.service.mailbox, source);
        }
        Ok(!self.mail().known_open_copies(self.ids.as_deref())?.is_empty() && self.unshown_urgent()?.is_empty())
    }

    /// Whether `end_wait` would end the wait now. This changes nothing.
    pub(super) fn can_end_wait(&self) -> io::Result<bool> {
        Ok(!self.must_wait()?
            && (self.mail().outcomes(self.ids.as_deref())?.iter().all(|outcome| !outcome.state.is_open())
                || !self.unshown_urgent()?.is_empty()))
    }

    /// Like `show`, if nothing is open or urgent mail has come.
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
        answers::complete_shown(self.service.mailbox, &replies, lock_wait)?;
        urgent::mark_shown(self.service.mailbox, &unshown_urgent, lock_wait)?;
        unshown_urgent.mail.retain(|item| !replies.contains(item));
        outcomes.urgent = self.service.describe_urgent(unshown_urgent);
        Ok(Some(outcomes))
    }

    /// Registers the wait for `status`. The wait goes on even if that fails.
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

    /// Returns the outcomes, and the answers as they are stored now.
    fn read_outcomes(&self) -> io::Result<(Outcomes, Vec<Item>)> {
        let outcomes = self.mail().outcomes(self.ids.as_deref())?;
        let replies = self.ids.as_deref().map(|ids| self.mail().load_answers(ids)).transpose()?.unwrap_or_default();
        let as_shown =
            |item: &Item| self.service.message(Item { path: answers::path_after_showing(item), ..item.clone() });
        // A refused draft has no id and so no outcome, but its writer may believe that it was the last send.
        let unsent = self.service.unsent_where(|entry| entry.state == UnsentState::NeedsWriter)?;
        let checkout = &self.service.swarm.project.checkout;
        let logs = self.ids.iter().flatten().flat_map(|id| attempt_logs::log_files(checkout, id));
        let outputs = logs.map(|(_, path)| path).collect();
        let replies_shown = replies.iter().map(as_shown).collect();
        Ok((Outcomes { outcomes, replies: replies_shown, urgent: Urgent::default(), outputs, unsent }, replies))
    }
}
