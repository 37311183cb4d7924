//! One lane's calls on the git remote. They run in the background, since a remote can take minutes to answer.

use std::collections::BTreeMap;
use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::oneshot::{Receiver, channel};
use tokio::task::spawn_blocking;

use super::commits::{Failure, Ref};
use super::envelope::MAX_AT_ONCE;
use super::session::{RETRY_GAP, Session};
use crate::handoff::{Handoff, RoleName};
use crate::queue::Mailbox;
use crate::store::Folder;

const MAX_REST: Duration = Duration::from_secs(60);

pub(super) enum Pushed {
    Yes,
    NotYet,
    /// With the reason.
    Never(String),
}

/// Where the push of one handoff's commit has got to.
enum Push {
    Running(Receiver<(Result<(), Failure>, Duration)>),
    RestingUntil(Instant),
}

pub(super) struct Pushes {
    remote: Arc<Remote>,
    /// By sender, with the id of the handoff. A sender's later mail waits, so it never has two.
    under_way: BTreeMap<String, (String, Push)>,
}

struct Remote {
    session: Arc<Session>,
    address: RoleName,
    mailbox: Arc<Mailbox>,
    /// Held for each call, so that a ref is never deleted while mail that was retried is pushing it.
    turn: Mutex<()>,
    is_withdrawal_queued: AtomicBool,
}

impl Pushes {
    pub fn new(session: Arc<Session>, address: RoleName, mailbox: Arc<Mailbox>) -> Self {
        let remote = Remote { session, address, mailbox, turn: Mutex::default(), is_withdrawal_queued: false.into() };
        Self { remote: Arc::new(remote), under_way: BTreeMap::new() }
    }

    /// Starts the push, or tells how it has gone. The lane is woken when one ends.
    pub fn push(&mut self, mail: &Handoff, commit: &str) -> Pushed {
        let earlier = self.under_way.remove(mail.sender()).filter(|(id, _)| id == mail.id());
        let push = match earlier.map(|(_, push)| push) {
            Some(Push::Running(mut result)) => match result.try_recv() {
                Err(TryRecvError::Empty) => Push::Running(result),
                Ok((Ok(()), _)) => return Pushed::Yes,
                Ok((Err(failure @ Failure::NoSuchCommit { .. }), _)) => return Pushed::Never(failure.to_string()),
                // A slow `pre-push` hook that fails must not run all the time.
                Ok((Err(Failure::Git(_)), took)) => {
                    Push::RestingUntil(Instant::now() + (took * 4).clamp(RETRY_GAP, MAX_REST))
                }
                Err(TryRecvError::Closed) => Push::RestingUntil(Instant::now() + MAX_REST),
            },
            Some(Push::RestingUntil(time)) if Instant::now() < time => Push::RestingUntil(time),
            _ => {
                let (remote, (done, result)) = (self.remote.clone(), channel());
                let (id, commit) = (mail.id().to_owned(), commit.to_owned());
                spawn_blocking(move || {
                    let _lane_may_have_moved_on = done.send(remote.push(&id, &commit));
                    remote.session.add_chore(&remote.address, |_| ());
                });
                Push::Running(result)
            }
        };
        self.under_way.insert(mail.sender().to_owned(), (mail.id().to_owned(), push));
        Pushed::NotYet
    }

    /// No mail is waiting for a push any more.
    pub fn forget(&mut self) {
        self.under_way.clear();
        self.remote.session.troubles.clear(&self.remote.subject());
    }

    /// Deletes the refs of mail that is no longer open. What fails is left for the next call.
    pub fn withdraw_ended(&self) {
        let remote = self.remote.clone();
        let has_refs = !remote.session.commits.refs_of(&remote.address).is_empty();
        if has_refs && !remote.is_withdrawal_queued.swap(true, Ordering::Relaxed) {
            spawn_blocking(move || {
                if let Err(error) = remote.withdraw_ended() {
                    log::warn!("the refs of ended work for {} are deleted later: {error}", remote.address);
                }
            });
        }
    }
}

impl Remote {
    fn subject(&self) -> String {
        format!("pushing for {}", self.address)
    }

    /// Also says how long it took.
    fn push(&self, id: &str, commit: &str) -> (Result<(), Failure>, Duration) {
        let (_turn, start, Session { commits, troubles, .. }) = (self.turn.lock(), Instant::now(), &*self.session);
        let pushed = commits.push(commit, &commits.ref_of(&self.address, id));
        match &pushed {
            Err(Failure::Git(error)) => {
                troubles.set(&self.subject(), format!("cannot push a commit for {}: {error}", self.address))
            }
            _ => troubles.clear(&self.subject()),
        }
        (pushed, start.elapsed())
    }

    fn withdraw_ended(&self) -> Result<(), Box<dyn Error>> {
        let (_turn, commits) = (self.turn.lock(), &self.session.commits);
        self.is_withdrawal_queued.store(false, Ordering::Relaxed);
        let mut refs = commits.refs_of(&self.address);
        for folder in [Folder::New, Folder::InProcess] {
            for path in self.mailbox.handoffs_in(folder)? {
                self.mailbox.copy_at(&path)?.map(|copy| refs.remove(&commits.ref_of(&self.address, &copy.id)));
            }
        }
        let ended: Vec<Ref> = refs.into_iter().collect();
        Ok(ended.chunks(MAX_AT_ONCE).try_for_each(|some| commits.withdraw(some))?)
    }
}
