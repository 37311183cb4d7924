//! Runs a mount's filesystem calls one at a time, without letting a blocked call hold up the others.
//!
//! A call that has to wait changes nothing. It is parked (set aside), and a background thread retries it later.
//! The reply is sent while the view is still locked, so that no unmount comes between a change and its reply.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::tree::Tree;
use super::{Backing, CallContext, Error, HandleId, PollId, RequestId, Result, RetryWhen, View};
use crate::queue::LockWait;

/// How often a blocked filesystem call is retried while it polls for something, such as a lock.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Runs one filesystem call, or fails it if the mount has ended. A panic fails only that call.
fn run<T>(view: Option<&mut View>, lock_wait: LockWait, act: impl FnOnce(&mut View) -> Result<T>) -> Result<T> {
    let view = view.ok_or(Error::Closed)?;
    catch_unwind(AssertUnwindSafe(|| act(view))).unwrap_or(Err(Error::Panicked)).inspect_err(|error| {
        // Record why the call was refused, so that `status` can show it: the caller itself gets only an errno.
        if error.is_refusal() && !error.should_retry(lock_wait) {
            view.tree.backing.mailbox.record_refusal(error.to_string());
        }
    })
}

/// A closure that attempts one filesystem call. It returns when to retry, or `None` once it has sent the reply.
type TryCall = Box<dyn FnMut(Option<&mut View>, CallContext) -> Option<RetryWhen> + Send>;

struct Parked {
    try_call: TryCall,
    call: CallContext,
    /// The time at which this call first found a lock taken, from which its lock timeout is measured.
    lock_wait_since: Option<Instant>,
    due: Trigger,
}

/// The conditions for retrying a blocked filesystem call. Any one of them is enough.
#[derive(Clone, Copy, Default)]
struct Trigger {
    time: Option<Instant>,
    /// Retry the call once the mailbox's change counter differs from this value.
    version: Option<u64>,
    /// Retry the call once the swarm's change counter differs from this value.
    swarm_version: Option<u64>,
}

struct DispatcherState {
    /// The state of the mounted filesystem, or `None` once the mount has ended.
    view: Option<View>,
    /// The blocked calls that wait to be retried, oldest first.
    parked: BTreeMap<RequestId, Parked>,
    /// When the retry thread next wakes: `None` if it is not running, `Some(None)` if it sleeps with no timeout.
    retry_thread: Option<Option<Instant>>,
}

#[derive(Clone)]
pub struct Dispatcher {
    state: Arc<Mutex<DispatcherState>>,
    pub backing: Backing,
}

impl Dispatcher {
    pub fn new(backing: Backing) -> Self {
        let view = Some(View::new(Tree::new(backing.clone())));
        let state = DispatcherState { view, parked: BTreeMap::new(), retry_thread: None };
        Self { state: Arc::new(Mutex::new(state)), backing }
    }

    /// Runs a filesystem call once, with no retry, and passes its result to `respond`.
    pub fn run_once<T>(&self, act: impl FnOnce(&mut View) -> Result<T>, respond: impl FnOnce(Result<T>)) {
        let state = &mut *self.state.lock();
        respond(run(state.view.as_mut(), LockWait::LastTry, act));
    }

    /// Runs a filesystem call, and retries it while it has to wait. `respond` gets the result, maybe on another thread.
    pub fn serve<T>(
        &self,
        call: CallContext,
        respond: impl FnOnce(Result<T>) + Send + 'static,
        mut act: impl FnMut(&mut View, CallContext) -> Result<T> + Send + 'static,
    ) {
        let mut respond = Some(respond);
        let try_call: TryCall = Box::new(move |view, call| match run(view, call.lock_wait, |view| act(view, call)) {
            Err(Error::MustWait(when)) => Some(when),
            Err(error) if error.should_retry(call.lock_wait) => Some(RetryWhen::Soon),
            result => {
                respond.take()?(result);
                None
            }
        });
        let state = &mut *self.state.lock();
        self.try_or_park(state, Parked { try_call, call, lock_wait_since: None, due: Trigger::default() });
        self.schedule_reservation_expiry(state);
    }

    /// Answers a poll at once with whether the file is readable. If it is not, `wake` is called once it is.
    pub fn poll(
        &self,
        call: CallContext,
        (handle, poll): (HandleId, PollId),
        respond: impl FnOnce(bool),
        wake: impl FnOnce() + Send + 'static,
    ) {
        // The end of the wait and the answer each set this flag, and so learn which of them came first.
        let has_come = Arc::new(AtomicBool::new(false));
        let was_answered = has_come.clone();
        let end = move |result: Result<()>| {
            // `WouldBlock` means that an earlier poll of the file is waiting already, and will do the waking.
            if !matches!(result, Err(Error::WouldBlock)) && was_answered.swap(true, SeqCst) {
                wake();
            }
        };
        self.serve(call, end, move |view, call| view.await_readable(handle, poll, call));
        respond(has_come.swap(true, SeqCst));
    }

    /// Retries a blocked call, marked as interrupted, because its process has received a signal.
    pub fn interrupt(&self, request: RequestId) {
        let state = &mut *self.state.lock();
        if let Some(parked) = state.parked.remove(&request) {
            self.try_or_park(state, Parked { call: CallContext { is_interrupted: true, ..parked.call }, ..parked });
            self.schedule_reservation_expiry(state);
        }
    }

    /// Stops serving the mount: blocked calls fail, and the text of open drafts is saved in `failed/`.
    pub fn close(&self) {
        let state = &mut *self.state.lock();
        if let Some(mut view) = state.view.take() {
            view.handles.writers().for_each(|writer| writer.abandon(&mut view.tree, Error::Closed));
            self.backing.mirrors.remove_idle_files();
        }
        for parked in std::mem::take(&mut state.parked).into_values() {
            self.try_or_park(state, parked);
        }
    }

    /// Serves no call any more, and leaves them all to the next daemon. This process must exit next.
    /// An open draft would end in `failed/`, so its writer has until `deadline` to finish.
    pub fn freeze(&self, deadline: Instant) {
        let clock = self.backing.clock();
        loop {
            let state = self.state.lock();
            if state.view.as_ref().is_none_or(|view| view.handles.writers().count() == 0) || clock.instant() >= deadline
            {
                return std::mem::forget(state);
            }
            drop(state);
            clock.sleep(Duration::from_millis(1));
        }
    }

    fn try_or_park(&self, state: &mut DispatcherState, mut parked: Parked) {
        let clock = self.backing.clock();
        let version = self.backing.mailbox.version();
        let swarm_version = self.backing.queue.swarm().version();
        let lock_wait = LockWait::after(parked.lock_wait_since.map_or(Duration::ZERO, |since| clock.since(since)));
        let now = clock.instant();
        let Some(when) = (parked.try_call)(state.view.as_mut(), CallContext { lock_wait, ..parked.call }) else {
            if let Some(view) = &mut state.view {
                view.waiters.end_wait(parked.call.request);
            }
            return;
        };
        let (timeout, version, swarm_version) = match when {
            RetryWhen::Soon => (Some(POLL_INTERVAL), None, None),
            RetryWhen::MailboxChanges(timeout) => (timeout, Some(version), None),
            RetryWhen::SwarmChanges(timeout) => (timeout, None, Some(swarm_version)),
        };
        parked.due = Trigger { time: timeout.map(|timeout| clock.instant() + timeout), version, swarm_version };
        parked.lock_wait_since = if when == RetryWhen::Soon { parked.lock_wait_since.or(Some(now)) } else { None };
        if parked.due.swarm_version.is_some() {
            self.backing.queue.changes().add_follower(&self.backing.mailbox.changes);
        }
        self.wake_retry_thread_by(state, parked.due.time);
        state.parked.insert(parked.call.request, parked);
    }

    /// Drops the expired reservations that `inbox/wait` readers hold on tasks. Returns when the next one expires.
    fn expire_reservations(&self, state: &mut DispatcherState) -> Option<Instant> {
        state.view.as_mut()?.waiters.expire_reservations(self.backing.clock().instant())
    }

    /// Makes sure that the retry thread wakes when the next `inbox/wait` reader's reservation of a task expires.
    fn schedule_reservation_expiry(&self, state: &mut DispatcherState) {
        if let Some(due) = self.expire_reservations(state) {
            self.wake_retry_thread_by(state, Some(due));
        }
    }

    /// Starts the thread that retries blocked calls if it is not running, and makes it wake no later than `time`.
    fn wake_retry_thread_by(&self, state: &mut DispatcherState, time: Option<Instant>) {
        if let Some(wakes) = &mut state.retry_thread {
            if time.is_some_and(|time| wakes.is_none_or(|wakes| wakes > time)) {
                *wakes = time;
                self.backing.mailbox.changes.raise();
            }
            return;
        }
        state.retry_thread = Some(time);
        let dispatcher = self.clone();
        if let Err(error) = thread::Builder::new().name("parked".to_owned()).spawn(move || dispatcher.serve_parked()) {
            log::error!("waiting calls stay unanswered until the next one comes: {error}");
            state.retry_thread = None;
        }
    }

    /// Runs the retry thread, which retries blocked calls until nothing is left to wait for. The delivering thread
    /// cannot retry them itself, because two mounts that send to each other would deadlock.
    fn serve_parked(&self) {
        let changes = &self.backing.mailbox.changes;
        let clock = self.backing.clock();
        loop {
            let seen = changes.count();
            let version = self.backing.mailbox.version();
            let now = clock.instant();
            let swarm_version = self.backing.queue.swarm().version();
            let is_due = |Parked { due, .. }: &&Parked| {
                due.time.is_some_and(|time| time <= now)
                    || due.version.is_some_and(|seen| seen != version)
                    || due.swarm_version.is_some_and(|seen| seen != swarm_version)
            };
            let request_of = |parked: &Parked| parked.call.request;
            let due: Vec<_> = self.state.lock().parked.values().filter(is_due).map(request_of).collect();
            // Lock the state separately for each retry, so that new filesystem calls can run in between.
            for request in due {
                let state = &mut *self.state.lock();
                if let Some(parked) = state.parked.remove(&request) {
                    self.try_or_park(state, parked);
                }
            }
            let mut state = self.state.lock();
            if !state.parked.values().any(|parked| parked.due.swarm_version.is_some()) {
                self.backing.queue.changes().remove_follower(changes);
            }
            let timer = self.expire_reservations(&mut state);
            let wakes = state.parked.values().filter_map(|parked| parked.due.time).chain(timer).min();
            state.retry_thread = (wakes.is_some() || !state.parked.is_empty()).then_some(wakes);
            if state.retry_thread.is_none() {
                return;
            }
            drop(state);
            changes.wait(seen, wakes.map(|time| time.saturating_duration_since(clock.instant())));
        }
    }
}
