//! Sends everything that goes to one address on another machine: mail, polls about that mail, and status updates.
//!
//! One async task sends all of these in order, so that a "completed" status never overtakes an earlier answer.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::convert::Infallible;
use std::io;
use std::mem::take;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::{Instant, timeout_at};

use super::envelope::{Envelope, MAX_HANDOFFS_PER_CALL};
use super::pushes::Pusher;
use super::session::{JobQueue, RETRY_DELAY, Session};
use super::watcher::MailWatcher;
use super::{Result, claims};
use crate::handoff::{Handoff, RemoteState, RemoteStatus, RoleName, name};
use crate::queue::{CopyId, Mailbox, Swarm};
use crate::service::relaying::{RelayCall, RelayResponse};
use crate::store::{Folder, layout};

/// How often the relay rescans a mailbox to resend and poll, in case inotify or the server lost something.
const REVIEW_INTERVAL: Duration = Duration::from_secs(30);
/// The time between mailbox rescans is at least this much for each open handoff, so that rescans stay cheap overall.
const INTERVAL_PER_HANDOFF: Duration = Duration::from_millis(20);
/// The least time between two looks at the lines that are open.
const LOOK_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct OutgoingTask {
    queue: Arc<JobQueue>,
    session: Arc<Session>,
    address: RoleName,
    mailbox: Arc<Mailbox>,
    to_send: BTreeSet<PathBuf>,
    /// The senders whose next handoff cannot be sent yet, as during a git push. Their later mail waits behind it.
    blocked: BTreeSet<String>,
    /// Status updates still to be sent. A final status waits until the mail that its recipient sent has gone out.
    statuses: Vec<RemoteStatus>,
    /// The received handoffs that have ended, and whose lines here are still open.
    open_lines: BTreeSet<CopyId>,
    /// When to look at those again. The end of a line raises no event on the handoff that began it.
    next_look: Instant,
    /// The hashes of the files in `completed/` whose lines have ended well, so that each is read once.
    ended_well: HashSet<u64>,
    pusher: Arc<Pusher>,
}

impl OutgoingTask {
    pub fn new(session: Arc<Session>, address: RoleName, queue: Arc<JobQueue>) -> io::Result<Self> {
        let swarm = Swarm::for_command(session.project.clone(), Arc::default());
        let mailbox = swarm.mailbox_of(&address).ok_or(io::ErrorKind::NotFound)?.clone();
        Ok(Self {
            pusher: Arc::new(Pusher::new(session.clone(), address.clone())),
            queue,
            session,
            address,
            mailbox,
            to_send: BTreeSet::new(),
            blocked: BTreeSet::new(),
            statuses: Vec::new(),
            open_lines: BTreeSet::new(),
            next_look: Instant::now(),
            ended_well: HashSet::new(),
        })
    }

    pub async fn run(mut self, watcher: Arc<MailWatcher>) -> Result<Infallible> {
        // Queue all waiting mail again, since the server may have lost what an earlier session sent.
        self.to_send = block_in_place(|| self.list(Folder::New)).into_iter().map(|(path, _)| path).collect();
        self.publish(&Envelope::Hello { addresses: self.session.addresses.clone() }).await?;
        let mut next_review = Instant::now();
        loop {
            self.look_up_statuses();
            // Read pending file events now, so that mail sent before a status was looked up is published before it.
            watcher.handle_events()?;
            let mut arrivals = take(&mut self.queue.jobs.lock().arrivals);
            let has_mail_ended = take(&mut self.queue.jobs.lock().has_mail_ended);
            let is_review_wanted = take(&mut self.queue.jobs.lock().is_review_due);
            let is_unsent = |path: &Path| self.read_headers(path).is_some_and(|headers| headers.relayed_at().is_none());
            block_in_place(|| arrivals.retain(|path| is_unsent(path)));
            self.to_send.extend(arrivals);
            self.send_queued_mail().await?;
            self.send_statuses().await?;
            let is_review_due = is_review_wanted || next_review <= Instant::now();
            if is_review_due {
                let polled = self.resend_and_poll().await?;
                next_review = Instant::now() + REVIEW_INTERVAL.max(INTERVAL_PER_HANDOFF * polled);
            }
            if is_review_due || has_mail_ended {
                self.pusher.clone().start_cleanup(self.mailbox.clone());
            }
            let next_try = if self.blocked.is_empty() { next_review } else { Instant::now() + RETRY_DELAY };
            let next_try = if self.open_lines.is_empty() { next_try } else { next_try.min(self.next_look) };
            let _ = timeout_at(next_try, self.queue.added.notified()).await;
        }
    }

    async fn publish(&self, envelope: &Envelope) -> Result<bool> {
        self.session.server.publish(&self.address, envelope).await
    }

    /// Logs a read error and returns an empty result. A later review finds the mail that was missed.
    fn unwrap_or_log<T: Default>(&self, read: io::Result<T>) -> T {
        read.inspect_err(|error| log::warn!("cannot read the mail for {}: {error}", self.address)).unwrap_or_default()
    }

    /// Returns the path and the inode of each handoff in `folder`.
    fn list(&self, folder: Folder) -> Vec<(PathBuf, u64)> {
        self.unwrap_or_log(self.mailbox.locate().and_then(|()| self.mailbox.handoffs_with_inodes_in(folder)))
    }

    fn read_headers(&self, path: &Path) -> Option<Handoff> {
        self.unwrap_or_log(self.mailbox.store.read_headers(path))
    }

    async fn send_queued_mail(&mut self) -> Result<()> {
        self.blocked.clear();
        for path in in_sending_order(take(&mut self.to_send)) {
            let sender = name::sender_in(layout::file_name(&path)).unwrap_or_default().to_owned();
            if self.blocked.contains(&sender) || !self.send_one(&path).await? {
                self.blocked.insert(sender);
                self.to_send.insert(path);
            }
        }
        if self.blocked.is_empty() {
            self.pusher.reset();
        }
        Ok(())
    }

    /// Publishes one handoff, or gives up on it. Returns false if it has to be retried.
    async fn send_one(&mut self, path: &Path) -> Result<bool> {
        let Ok(headers) = self.mailbox.store.read_headers(path) else { return Ok(false) };
        let Some(headers) = headers.filter(|headers| headers.remote_status_at().is_none()) else { return Ok(true) };
        let sender = headers.sender();
        let is_first_try = headers.relayed_at().is_none();
        let give_up = |left_at, reason: String| {
            let call = RelayCall::GiveUp { id: headers.id().to_owned(), left_at, reason };
            self.session.call(&self.address, call).is_some()
        };
        if is_first_try && !self.session.addresses.iter().any(|address| address.as_str() == sender) {
            return Ok(give_up(None, format!("other machines do not know {sender}; add it to `roles` under [relay]")));
        }
        if is_first_try && let Some(commit) = self.session.commit_to_transfer(&headers, &self.address) {
            match self.pusher.push(&headers, commit) {
                Poll::Ready(Ok(())) => {}
                Poll::Pending => return Ok(false),
                Poll::Ready(Err(reason)) => return Ok(give_up(None, reason)),
            }
        }
        match self.session.call(&self.address, RelayCall::Depart(path.to_owned())) {
            Some(RelayResponse::Departed(true)) => {}
            response => return Ok(response.is_some()),
        }
        let Ok(text) = self.mailbox.store.read(path) else { return Ok(false) };
        let Some(text) = text else { return Ok(true) };
        if let Err(problem) = Handoff::parse(&text) {
            return Ok(give_up(self.read_headers(path).and_then(|headers| headers.relayed_at()), problem));
        }
        self.publish(&Envelope::Mail { text }).await.map(|_| true)
    }

    /// Looks up the state of received mail to report to its senders, a few at a time so that sending is not delayed.
    fn look_up_statuses(&mut self) {
        let start = Instant::now();
        let mut jobs = self.queue.jobs.lock();
        let wanted: BTreeSet<CopyId> =
            std::iter::from_fn(|| jobs.to_report.pop_first()).take(MAX_HANDOFFS_PER_CALL).collect();
        if !jobs.to_report.is_empty() {
            self.queue.added.notify_one();
        }
        drop(jobs);
        let is_look_due = self.next_look <= start;
        let mut ids: BTreeMap<RoleName, Vec<String>> = BTreeMap::new();
        let open = self.open_lines.iter().filter(|copy| is_look_due && !wanted.contains(copy));
        wanted.iter().chain(open).for_each(|copy| ids.entry(copy.role.clone()).or_default().push(copy.id.clone()));
        for (role, ids) in
            ids.iter().flat_map(|(role, ids)| ids.chunks(MAX_HANDOFFS_PER_CALL).map(move |ids| (role, ids)))
        {
            for status in self.session.statuses(role, ids.to_vec()) {
                let copy = CopyId { id: status.id.clone(), role: role.clone() };
                let is_news = wanted.contains(&copy) || !status.line.is_open;
                _ = if status.line.is_open { self.open_lines.insert(copy) } else { self.open_lines.remove(&copy) };
                if is_news {
                    self.statuses.retain(|old| (&old.id, &old.address) != (&status.id, &status.address));
                    self.statuses.push(status);
                }
            }
        }
        if is_look_due {
            // With no daemon a look reads the folders, so leave ten times as long as it took.
            self.next_look = Instant::now() + LOOK_INTERVAL.max(start.elapsed() * 10);
        }
    }

    async fn send_statuses(&mut self) -> Result<()> {
        let has_ended = |status: &RemoteStatus| !matches!(status.progress, RemoteState::Waiting | RemoteState::Working);
        let is_ready = |status: &mut RemoteStatus| !has_ended(status) || !self.blocked.contains(status.holder.as_str());
        let ready: Vec<RemoteStatus> = self.statuses.extract_if(.., is_ready).collect();
        let git = &self.session.git;
        for status in ready.iter().filter(|status| has_ended(status)) {
            block_in_place(|| git.delete_locally(&git.ref_for(&status.address, &status.id)));
        }
        for chunk in ready.chunks(MAX_HANDOFFS_PER_CALL) {
            self.publish(&Envelope::Statuses(chunk.to_vec())).await?;
        }
        Ok(())
    }

    /// Resends unconfirmed mail and polls open mail, to make up for lost messages. Returns how many handoffs it polled.
    async fn resend_and_poll(&mut self) -> Result<u32> {
        let mut unconfirmed = BTreeSet::new();
        let mut open: BTreeMap<RoleName, Vec<String>> = BTreeMap::new();
        let known_to_be_over = take(&mut self.ended_well);
        for folder in [Folder::New, Folder::InProcess, Folder::Failed, Folder::Completed] {
            block_in_place(|| {
                for (path, inode) in self.list(folder) {
                    // A new stamp changes the inode.
                    let hash = name::fingerprint([path.as_os_str().as_encoded_bytes(), &inode.to_le_bytes()].concat());
                    if known_to_be_over.contains(&hash) {
                        self.ended_well.insert(hash);
                        continue;
                    }
                    let Some(headers) = self.read_headers(&path) else { continue };
                    let line = headers.remote_line();
                    match (headers.relayed_at(), headers.remote_status_at(), headers.sender().parse()) {
                        _ if folder == Folder::Completed && !line.is_open && line.failure.is_none() => {
                            self.ended_well.insert(hash);
                        }
                        (_, Some(_), Ok(sender)) if line.is_open || !self.is_dealt_with(folder, &path) => {
                            open.entry(sender).or_default().push(headers.id().to_owned())
                        }
                        (Some(_), None, _) if folder == Folder::New => _ = unconfirmed.insert(path),
                        (None, ..) if folder == Folder::New => {
                            self.session.add_job(&self.address, |jobs| jobs.arrivals.insert(path))
                        }
                        _ => {}
                    }
                }
            });
        }
        let address = &self.address;
        let is_unclaimed = !unconfirmed.is_empty() && !claims::is_claimed(&self.session.server, address).await?;
        let problem = format!("finds no machine that has {address}; start its relay, or take it out of `roles`");
        self.session.problems.set(&format!("the claim to {address}"), is_unclaimed.then_some(problem));
        // Resend unconfirmed mail, oldest first. Stop at one that the server still has: it then has the later ones too.
        for path in in_sending_order(unconfirmed) {
            let Some(text) = self.unwrap_or_log(self.mailbox.store.read(&path)) else { continue };
            let was_lost = self.publish(&Envelope::Mail { text }).await?;
            if !was_lost {
                break;
            }
        }
        let count = open.values().map(Vec::len).sum::<usize>();
        for (sender, mut ids) in open {
            // Sort the ids so that a repeated poll is identical and is deduplicated while the other machine is offline.
            ids.sort_unstable();
            for chunk in ids.chunks(MAX_HANDOFFS_PER_CALL) {
                self.publish(&Envelope::Ask { sender: sender.clone(), ids: chunk.to_vec(), after: 0 }).await?;
            }
        }
        Ok(u32::try_from(count).unwrap_or(u32::MAX))
    }

    fn is_dealt_with(&self, folder: Folder, path: &Path) -> bool {
        let report = || self.unwrap_or_log(self.mailbox.store.read_report(path));
        folder == Folder::Failed && report().is_some_and(|report| report.failure.is_dealt_with())
    }
}

fn in_sending_order(paths: BTreeSet<PathBuf>) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(paths);
    paths.sort_by_cached_key(|path| name::without_priority(layout::file_name(path)).to_vec());
    paths
}
