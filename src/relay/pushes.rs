//! Pushes the git commits that mail to another machine names. Pushes run in the background, as they can take minutes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot::error::TryRecvError;
use tokio::sync::oneshot::{Receiver, channel};
use tokio::task::spawn_blocking;

use super::envelope::MAX_HANDOFFS_PER_CALL;
use super::session::{RETRY_DELAY, Session};
use crate::handoff::{Handoff, RoleName};
use crate::project::remote::{Error, RefName};
use crate::queue::Mailbox;
use crate::store::Folder;

/// The longest wait before a failed push is retried.
const MAX_PUSH_RETRY_DELAY: Duration = Duration::from_secs(60);

enum PushState {
    /// The push is running. The channel delivers its result and how long it took.
    Running(Receiver<(Result<(), Error>, Duration)>),
    RetryAt(Instant),
}

pub(super) struct Pusher {
    session: Arc<Session>,
    address: RoleName,
    /// Each sender's current git push, with the id of the handoff that needs it. A sender pushes one at a time.
    by_sender: Mutex<BTreeMap<String, (String, PushState)>>,
    /// Held during each git command, so that a ref is never deleted while retried mail is pushing it.
    git_lock: Mutex<()>,
    is_cleanup_queued: AtomicBool,
}

impl Pusher {
    pub fn new(session: Arc<Session>, address: RoleName) -> Self {
        Self {
            session,
            address,
            by_sender: Mutex::default(),
            git_lock: Mutex::new(()),
            is_cleanup_queued: false.into(),
        }
    }

    /// Starts pushing the commit of `mail`, or polls the push already started. A finished push wakes the outgoing task.
    /// Fails, with the reason, only if the push can never succeed.
    pub fn push(self: &Arc<Self>, mail: &Handoff, commit: &str) -> Poll<Result<(), String>> {
        let mut by_sender = self.by_sender.lock();
        let earlier = by_sender.remove(mail.sender()).filter(|(id, _)| id == mail.id());
        let push = match earlier.map(|(_, push)| push) {
            Some(PushState::Running(mut result)) => match result.try_recv() {
                Err(TryRecvError::Empty) => PushState::Running(result),
                Err(TryRecvError::Closed) => PushState::RetryAt(Instant::now() + MAX_PUSH_RETRY_DELAY),
                Ok((Ok(()), _)) => return Poll::Ready(Ok(())),
                // Wait longer after a slower failed push, so that a slow, failing `pre-push` hook does not run nonstop.
                Ok((Err(Error::Git(_)), took)) => {
                    PushState::RetryAt(Instant::now() + (took * 4).clamp(RETRY_DELAY, MAX_PUSH_RETRY_DELAY))
                }
                Ok((Err(permanent), _)) => return Poll::Ready(Err(permanent.to_string())),
            },
            Some(PushState::RetryAt(time)) if Instant::now() < time => PushState::RetryAt(time),
            _ => self.clone().start_push(mail.id().to_owned(), commit.to_owned()),
        };
        by_sender.insert(mail.sender().to_owned(), (mail.id().to_owned(), push));
        Poll::Pending
    }

    fn start_push(self: Arc<Self>, id: String, commit: String) -> PushState {
        let (done, result) = channel();
        spawn_blocking(move || {
            let _guard = self.git_lock.lock();
            let start = Instant::now();
            let pushed = self.session.git.push(&commit, &self.session.git.ref_for(&self.address, &id));
            self.session.report_transfer(&self.address, "push", &pushed);
            // Ignore a closed channel: the outgoing task may no longer want this push's result.
            let _ = done.send((pushed, start.elapsed()));
            self.session.add_job(&self.address, |_| ());
        });
        PushState::Running(result)
    }

    /// Forgets all git pushes and clears any reported push failure. Call this when no mail is waiting for a push.
    pub fn reset(&self) {
        self.by_sender.lock().clear();
        self.session.report_transfer(&self.address, "push", &Ok(()));
    }

    /// Starts deleting, in the background, the git refs of finished mail. Any that fail are left for the next call.
    pub fn start_cleanup(self: Arc<Self>, mailbox: Arc<Mailbox>) {
        let has_refs = !self.session.git.refs_for(&self.address).is_empty();
        if has_refs && !self.is_cleanup_queued.swap(true, Ordering::Relaxed) {
            spawn_blocking(move || {
                if let Err(error) = self.delete_ended_refs(&mailbox) {
                    log::warn!("the refs of ended work for {} are deleted later: {error}", self.address);
                }
            });
        }
    }

    fn delete_ended_refs(&self, mailbox: &Mailbox) -> Result<(), Box<dyn std::error::Error>> {
        let _guard = self.git_lock.lock();
        let git = &self.session.git;
        self.is_cleanup_queued.store(false, Ordering::Relaxed);
        let mut refs = git.refs_for(&self.address);
        for folder in [Folder::New, Folder::InProcess] {
            for path in mailbox.handoffs_in(folder)? {
                if let Some(copy) = mailbox.copy_at(&path)? {
                    refs.remove(&git.ref_for(&self.address, &copy.id));
                }
            }
        }
        let ended: Vec<RefName> = refs.into_iter().collect();
        Ok(ended.chunks(MAX_HANDOFFS_PER_CALL).try_for_each(|chunk| git.delete_everywhere(chunk))?)
    }
}
