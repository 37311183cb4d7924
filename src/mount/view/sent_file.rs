//! `sent/status` and `sent/wait`.

use super::waiters::Waiters;
use super::{Backing, CallContext, Result};
use crate::handoff::WorkerName;
use crate::service::request::{Caller, MailFilter};
use crate::service::{Inquiry, Service, print};

#[derive(Clone, Debug)]
pub(super) struct SentFile {
    is_a_wait: bool,
    /// What follows the first `@` of its name.
    suffix: Option<String>,
    /// What that stood for at first. A later send must not change what `last` means to a waiter.
    pinned: Option<Vec<String>>,
}

impl SentFile {
    pub fn named(name: &str) -> Option<Self> {
        let (verb, suffix) =
            name.split_once('@').map_or((name, None), |(verb, suffix)| (verb, Some(suffix.to_owned())));
        matches!(verb, "status" | "wait").then_some(Self { is_a_wait: verb == "wait", suffix, pinned: None })
    }

    /// Fails if the name stands for no mail, and waits if it is to.
    pub fn open(&mut self, backing: &Backing, waiters: &mut Waiters, blocks: bool, context: CallContext) -> Result<()> {
        let waits = self.is_a_wait && blocks;
        let opened = self.inquire(backing, |inquiry| match waits {
            true if inquiry.must_wait()? => Err(waiters.block_sender(inquiry, context)),
            true => context.check_heard().map(|()| String::new()),
            false => Ok(String::new()),
        });
        opened.map(drop)
    }

    /// What a read would give, changing nothing.
    pub fn preview(&mut self, backing: &Backing) -> Result<String> {
        let is_a_wait = self.is_a_wait;
        self.inquire(backing, |inquiry| Ok(print::outcomes(&inquiry.peek(is_a_wait)?)))
    }

    pub fn read(
        &mut self,
        backing: &Backing,
        waiters: &mut Waiters,
        blocks: bool,
        context: CallContext,
    ) -> Result<String> {
        let waits = self.is_a_wait && blocks;
        self.inquire(backing, |inquiry| {
            let outcomes = match waits {
                true => inquiry.end_wait(context.lock_wait)?.ok_or_else(|| waiters.block_sender(inquiry, context))?,
                false => inquiry.show(context.lock_wait)?,
            };
            Ok(print::outcomes(&outcomes))
        })
    }

    /// The suffix is a selection. A role may come before it in a shared worktree, and a worker after it.
    fn meaning(&self, service: Service) -> (Caller, MailFilter) {
        let (local, mut parts) =
            (service.mailbox.roles(), Vec::from_iter(self.suffix.iter().flat_map(|all| all.split('@'))));
        let role = parts.first().and_then(|&first| local.role(first)).filter(|_| local.is_shared());
        parts.drain(..usize::from(role.is_some()));
        let worker: Option<WorkerName> = parts.last().filter(|_| parts.len() > 1).and_then(|last| last.parse().ok());
        parts.truncate(parts.len() - usize::from(worker.is_some()));
        let name = parts.join("@");
        let filter = MailFilter::of(Some(name.as_str()).filter(|name| !name.is_empty()));
        (Caller { role: role.map(|role| role.name.clone()), worker, dir: None }, filter)
    }

    fn inquire(&mut self, backing: &Backing, act: impl FnOnce(&Inquiry) -> Result<String>) -> Result<String> {
        backing.serve(|service| {
            let (caller, filter) = self.meaning(service);
            let roles = match Inquiry::senders(service, &caller, &filter, self.is_a_wait) {
                Ok(roles) => roles,
                Err(error) => {
                    return Ok(print::role_required(&error, "put your role first, as in sent/wait@ROLE@last"));
                }
            };
            let inquiry =
                Inquiry::new(service, roles, caller.worker, &self.pinned.clone().map_or(filter, MailFilter::Ids))?;
            self.pinned.clone_from(&inquiry.ids);
            act(&inquiry)
        })
    }
}
