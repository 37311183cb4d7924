//! All that goes to one address elsewhere: mail, questions about that mail, and the standings of its own.
//!
//! One task sends them all, so that the end of a task never overtakes an answer that was sent before it.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::io;
use std::mem::take;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::block_in_place;
use tokio::time::{Instant, timeout_at};

use super::claims;
use super::envelope::{Envelope, MAX_AT_ONCE};
use super::error::Result;
use super::pushes::{Pushed, Pushes};
use super::server::Published;
use super::session::{RETRY_GAP, Session};
use crate::handoff::{Failure, Handoff, RemoteState, RemoteStatus, RoleName, header, name};
use crate::queue::{CopyId, Mailbox, Swarm};
use crate::service::relaying::{RelayCall, RelayResponse};
use crate::store::{Folder, layout};

/// What no event has told of is found after so long.
const REVIEW_GAP: Duration = Duration::from_secs(30);
/// With thousands of handoffs open, reviews must not take much of the time.
const GAP_FOR_EACH: Duration = Duration::from_millis(20);

/// What the other tasks have found for a lane to do.
#[derive(Default)]
pub(super) struct Todo {
    /// Paths in `inbox/new/` of the address's mailbox here.
    pub arrivals: BTreeSet<PathBuf>,
    /// Mail from the address, whose standing it should hear.
    pub to_report: BTreeSet<CopyId>,
    pub has_mail_ended: bool,
    pub is_review_due: bool,
}

#[derive(Default)]
pub(super) struct Chores {
    todo: Mutex<Todo>,
    added: Notify,
}

impl Chores {
    pub fn add<T>(&self, add: impl FnOnce(&mut Todo) -> T) {
        add(&mut self.todo.lock());
        self.added.notify_one();
    }
}

/// A path that sorts in sending order.
#[derive(PartialEq, Eq)]
struct InOrder(PathBuf);

impl Ord for InOrder {
    fn cmp(&self, other: &Self) -> Ordering {
        let [own, others] = [self, other].map(|Self(path)| (name::without_priority(layout::file_name(path)), path));
        own.cmp(&others)
    }
}

impl PartialOrd for InOrder {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

pub(super) struct Lane {
    session: Arc<Session>,
    address: RoleName,
    mailbox: Arc<Mailbox>,
    to_offer: BTreeSet<InOrder>,
    /// The senders whose mail cannot go for now.
    held_up: BTreeSet<String>,
    /// The ends that wait for that mail.
    untold: Vec<RemoteStatus>,
    pushes: Pushes,
}

impl Lane {
    pub fn new(session: Arc<Session>, address: RoleName) -> io::Result<Self> {
        let swarm = Swarm::for_command(session.project.clone(), Arc::default());
        let mailbox = swarm.mailbox_of(&address).ok_or(io::ErrorKind::NotFound)?.clone();
        let (to_offer, held_up, untold) = Default::default();
        let pushes = Pushes::new(session.clone(), address.clone(), mailbox.clone());
        Ok(Self { session, address, mailbox, to_offer, held_up, untold, pushes })
    }

    pub async fn run(mut self) -> Result<Infallible> {
        let session = self.session.clone();
        let chores = session.chores.get(&self.address).ok_or(io::Error::from(io::ErrorKind::NotFound))?;
        // The server may have lost any of what was offered before.
        self.to_offer = self.list(Folder::New).into_iter().map(InOrder).collect();
        self.publish(&Envelope::Hello { addresses: session.addresses.clone() }).await?;
        let mut next_review = Instant::now();
        loop {
            self.look_up_standings(chores);
            // Any mail that was sent before those were looked up, or during a listing, is now heard of.
            session.lookout.take_events(&session)?;
            let (arrivals, mut has_mail_ended, is_review_due) = {
                let todo = &mut *chores.todo.lock();
                (take(&mut todo.arrivals), take(&mut todo.has_mail_ended), take(&mut todo.is_review_due))
            };
            let new =
                block_in_place(|| arrivals.into_iter().filter(|path| self.has_yet_to_leave(path)).collect::<Vec<_>>());
            self.to_offer.extend(new.into_iter().map(InOrder));
            self.offer_all().await?;
            self.tell_standings().await?;
            if is_review_due || next_review <= Instant::now() {
                let asked_about = self.review(chores).await?;
                (next_review, has_mail_ended) = (Instant::now() + REVIEW_GAP.max(GAP_FOR_EACH * asked_about), true);
            }
            if has_mail_ended {
                self.pushes.withdraw_ended();
            }
            let next_try = if self.held_up.is_empty() { next_review } else { Instant::now() + RETRY_GAP };
            let _is_time = timeout_at(next_try, chores.added.notified()).await;
        }
    }

    async fn publish(&self, envelope: &Envelope) -> Result<Published> {
        self.session.server.publish(&self.address, envelope).await
    }

    /// What cannot be read now is found by a later review.
    fn or_trouble<T: Default>(&self, read: io::Result<T>) -> T {
        read.inspect_err(|error| log::warn!("cannot read the mail for {}: {error}", self.address)).unwrap_or_default()
    }

    fn list(&self, folder: Folder) -> Vec<PathBuf> {
        self.or_trouble(block_in_place(|| self.mailbox.locate().and_then(|()| self.mailbox.handoffs_in(folder))))
    }

    fn read_headers(&self, path: &Path) -> Option<Handoff> {
        self.or_trouble(self.mailbox.read_headers(path))
    }

    fn has_yet_to_leave(&self, path: &Path) -> bool {
        self.read_headers(path).is_some_and(|head| head.left_at().is_none())
    }

    async fn offer_all(&mut self) -> Result<()> {
        self.held_up.clear();
        for mail in take(&mut self.to_offer) {
            let sender = name::sender_in(layout::file_name(&mail.0)).unwrap_or_default().to_owned();
            if self.held_up.contains(&sender) || !self.offer(&mail.0).await? {
                self.held_up.insert(sender);
                self.to_offer.insert(mail);
            }
        }
        if self.held_up.is_empty() {
            self.pushes.forget();
        }
        Ok(())
    }

    /// Returns false if it has to be tried again.
    async fn offer(&mut self, path: &Path) -> Result<bool> {
        let Ok(head) = self.mailbox.read_headers(path) else { return Ok(false) };
        let Some(head) = head.filter(|head| head.heard_at().is_none()) else { return Ok(true) };
        let (sender, is_first_offer) = (head.sender(), head.left_at().is_none());
        let give_up = |left_at, reason: String| {
            self.session.call(&self.address, RelayCall::GiveUp { id: head.id().to_owned(), left_at, reason }).is_some()
        };
        if is_first_offer && !self.session.addresses.iter().any(|address| address.as_str() == sender) {
            return Ok(give_up(None, format!("other machines do not know {sender}; add it to `roles` under [relay]")));
        }
        match head.get(header::COMMIT).filter(|_| is_first_offer).map(|commit| self.pushes.push(&head, commit)) {
            Some(Pushed::NotYet) => return Ok(false),
            Some(Pushed::Never(reason)) => return Ok(give_up(None, reason)),
            Some(Pushed::Yes) | None => {}
        }
        match self.session.call(&self.address, RelayCall::Depart(path.to_owned())) {
            Some(RelayResponse::Departed(true)) => {}
            answer => return Ok(answer.is_some()),
        }
        let Ok(text) = self.mailbox.read(path) else { return Ok(false) };
        let Some(text) = text else { return Ok(true) };
        if let Err(problem) = Handoff::parse(&text) {
            return Ok(give_up(self.read_headers(path).and_then(|head| head.left_at()), problem));
        }
        self.publish(&Envelope::Mail { text }).await.map(|_| true)
    }

    /// A few at a time, so that mail does not wait behind a long list.
    fn look_up_standings(&mut self, chores: &Chores) {
        let mut ids: BTreeMap<RoleName, Vec<String>> = BTreeMap::new();
        let mut todo = chores.todo.lock();
        for copy in std::iter::from_fn(|| todo.to_report.pop_first()).take(MAX_AT_ONCE) {
            ids.entry(copy.role).or_default().push(copy.id);
        }
        if !todo.to_report.is_empty() {
            chores.added.notify_one();
        }
        drop(todo);
        for (role, ids) in ids {
            if let Some(RelayResponse::Standings(found)) = self.session.call(&role, RelayCall::Standings(ids)) {
                self.untold.retain(|old| !found.iter().any(|new| (&new.id, &new.address) == (&old.id, &old.address)));
                self.untold.extend(found);
            }
        }
    }

    async fn tell_standings(&mut self) -> Result<()> {
        let has_ended =
            |standing: &RemoteStatus| !matches!(standing.progress, RemoteState::Waiting | RemoteState::Working);
        let has_to_wait =
            |standing: &RemoteStatus| has_ended(standing) && self.held_up.contains(standing.holder.as_str());
        let (untold, ready): (Vec<_>, Vec<_>) = take(&mut self.untold).into_iter().partition(has_to_wait);
        self.untold = untold;
        let commits = &self.session.commits;
        for standing in ready.iter().filter(|standing| has_ended(standing)) {
            block_in_place(|| commits.forget(&commits.ref_of(&standing.address, &standing.id)));
        }
        for some in ready.chunks(MAX_AT_ONCE) {
            self.publish(&Envelope::Standings(some.to_vec())).await?;
        }
        Ok(())
    }

    /// Makes up for whatever has been lost on the way, in either direction. Returns how many it asked about.
    async fn review(&self, chores: &Chores) -> Result<u32> {
        let (mut unconfirmed, mut open) = (BTreeSet::new(), BTreeMap::<RoleName, Vec<String>>::new());
        for folder in [Folder::New, Folder::InProcess, Folder::Failed] {
            let paths = self.list(folder);
            block_in_place(|| {
                for (head, path) in paths.into_iter().filter_map(|path| Some((self.read_headers(&path)?, path))) {
                    match (head.left_at(), head.heard_at(), head.sender().parse()) {
                        (_, Some(_), Ok(sender)) if !self.is_cancelled(folder, &path) => {
                            open.entry(sender).or_default().push(head.id().to_owned())
                        }
                        (Some(_), None, _) if folder == Folder::New => _ = unconfirmed.insert(InOrder(path)),
                        (None, ..) if folder == Folder::New => chores.add(|todo| todo.arrivals.insert(path)),
                        _ => {}
                    }
                }
            });
        }
        let (address, subject) = (&self.address, format!("the claim to {}", self.address));
        match unconfirmed.is_empty() || claims::is_claimed(&self.session.server, address).await? {
            true => self.session.troubles.clear(&subject),
            false => self.session.troubles.set(
                &subject,
                format!("finds no machine that has {address}; start its relay, or take it out of `roles`"),
            ),
        }
        // The stream gives out its messages in order. If it still has one, it has all that came after it.
        for InOrder(path) in unconfirmed {
            if let Some(text) = self.or_trouble(self.mailbox.read(&path))
                && self.publish(&Envelope::Mail { text }).await? == Published::AlreadyThere
            {
                break;
            }
        }
        let count = open.values().map(Vec::len).sum::<usize>();
        for (sender, mut ids) in open {
            // The same question has the same subject, so a machine that is away does not find them piled up.
            ids.sort_unstable();
            for some in ids.chunks(MAX_AT_ONCE) {
                self.publish(&Envelope::Ask { sender: sender.clone(), ids: some.to_vec() }).await?;
            }
        }
        Ok(u32::try_from(count).unwrap_or(u32::MAX))
    }

    fn is_cancelled(&self, folder: Folder, path: &Path) -> bool {
        let report = || self.or_trouble(self.mailbox.report_on(path));
        folder == Folder::Failed && report().is_some_and(|report| report.failure == Failure::Cancelled)
    }
}
