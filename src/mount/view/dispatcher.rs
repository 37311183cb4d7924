//! Running calls on a view one at a time, without letting one that has to wait hold up the others.
//!
//! A call that has to wait changes nothing. It is parked, and a second thread retries it when it may succeed.
//! The reply is sent while the view is still locked, so that no unmount comes between a change and its reply.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::tree::Tree;
use super::{Backing, CallContext, Error, RequestId, Result, RetryWhen, View};
use crate::queue::LockWait;

/// The time between the tries of a call that waits for a lock.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Runs a call, or fails it if the view has closed. A panic fails only that call.
fn run<T>(view: Option<&mut View>, lock_wait: LockWait, act: impl FnOnce(&mut View) -> Result<T>) -> Result<T> {
    let view = view.ok_or(Error::Closed)?;
    catch_unwind(AssertUnwindSafe(|| act(view))).unwrap_or(Err(Error::Panicked)).inspect_err(|error| {
        // The caller gets only an errno, so keep the reason for `status`.
        if error.is_refusal() && !error.should_retry(lock_wait) {
            view.tree.backing.mailbox.record_refusal(error.to_string());
        }
    })
}

/// Tries a call. Returns when to try it again, or `None` once it has its reply.
type TryCall = Box<dyn FnMut(Option<&mut View>, CallContext) -> Option<RetryWhen> + Send>;

struct Parked {
    try_call: TryCall,
    call: CallContext,
    /// When the call began to wait for locks.
    lock_wait_since: Option<Instant>,
    due: Due,
}

/// When to retry a parked call: as soon as any one of these holds.
#[derive(Clone, Copy, Default)]
struct Due {
    time: Option<Instant>,
    /// The mailbox's version is no longer this.
    version: Option<u64>,
    /// The swarm's version is no longer this.
    swarm_version: Option<u64>,
}

struct DispatcherState {
    /// `None` once the mount has ended.
    view: Option<View>,
    /// The call that has waited longest comes first.
    parked: BTreeMap<RequestId, Parked>,
    /// `None` if there is no second thread. Otherwise, the time at which that thread next wakes by itself, if any.
    second_thread: Option<Option<Instant>>,
}

#[derive(Clone)]
pub struct Dispatcher {
    state: Arc<Mutex<DispatcherState>>,
    pub backing: Backing,
}

impl Dispatcher {
    pub fn new(backing: Backing) -> Self {
        let view = Some(View::new(Tree::new(backing.clone())));
        let state = DispatcherState { view, parked: BTreeMap::new(), second_thread: None };
        Self { state: Arc::new(Mutex::new(state)), backing }
    }

    /// Makes a call that never waits.
    pub fn at_once<T>(&self, act: impl FnOnce(&mut View) -> Result<T>, respond: impl FnOnce(Result<T>)) {
        let state = &mut *self.state.lock();
        respond(run(state.view.as_mut(), LockWait::LastTry, act));
    }

    /// Retries `act` until it has a result. `respond` is called once, perhaps later and on another thread.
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
        self.try_or_park(state, Parked { try_call, call, lock_wait_since: None, due: Due::default() });
        self.schedule_turn_expiry(state);
    }

    /// Tells a parked call that its process has been signalled.
    pub fn interrupt(&self, request: RequestId) {
        let state = &mut *self.state.lock();
        if let Some(parked) = state.parked.remove(&request) {
            self.try_or_park(state, Parked { call: CallContext { is_interrupted: true, ..parked.call }, ..parked });
            self.schedule_turn_expiry(state);
        }
    }

    /// Closes the view: parked calls fail, and the text of open drafts goes to `failed/`.
    pub fn close(&self) {
        let state = &mut *self.state.lock();
        if let Some(mut view) = state.view.take() {
            view.writers.abandon_all(&view.tree);
        }
        for parked in std::mem::take(&mut state.parked).into_values() {
            self.try_or_park(state, parked);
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
        let (timeout, due) = match when {
            RetryWhen::Soon => (Some(POLL_INTERVAL), Due::default()),
            RetryWhen::MailboxChanges(timeout) => (timeout, Due { version: Some(version), ..Due::default() }),
            RetryWhen::SwarmChanges(timeout) => (timeout, Due { swarm_version: Some(swarm_version), ..Due::default() }),
        };
        parked.due = Due { time: timeout.map(|timeout| clock.instant() + timeout), ..due };
        parked.lock_wait_since = if when == RetryWhen::Soon { parked.lock_wait_since.or(Some(now)) } else { None };
        if parked.due.swarm_version.is_some() {
            self.backing.queue.changes().add_follower(&self.backing.mailbox.changes);
        }
        self.wake_second_thread_by(state, parked.due.time);
        state.parked.insert(parked.call.request, parked);
    }

    /// Ends the waiters' turns whose time is up. Returns when the next turn ends.
    fn expire_turns(&self, state: &mut DispatcherState) -> Option<Instant> {
        state.view.as_mut()?.waiters.expire_turns(self.backing.clock().instant())
    }

    /// Makes sure that the second thread wakes when the next waiter's turn ends.
    fn schedule_turn_expiry(&self, state: &mut DispatcherState) {
        if let Some(due) = self.expire_turns(state) {
            self.wake_second_thread_by(state, Some(due));
        }
    }

    /// Makes sure that there is a second thread, and that it does not sleep past `time`.
    fn wake_second_thread_by(&self, state: &mut DispatcherState, time: Option<Instant>) {
        if let Some(wakes) = &mut state.second_thread {
            if time.is_some_and(|time| wakes.is_none_or(|wakes| wakes > time)) {
                *wakes = time;
                self.backing.mailbox.changes.raise();
            }
            return;
        }
        state.second_thread = Some(time);
        let dispatcher = self.clone();
        if let Err(error) = thread::Builder::new().name("parked".to_owned()).spawn(move || dispatcher.serve_parked()) {
            log::error!("waiting calls stay unanswered until the next one comes: {error}");
            state.second_thread = None;
        }
    }

    /// Retries parked calls on the second thread, until nothing is left to wait for.
    /// A delivery cannot release waiters itself: two mounts that send to each other would deadlock.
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
            // Take the lock for each call, so that new calls get in between.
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
            let timer = self.expire_turns(&mut state);
            let wakes = state.parked.values().filter_map(|parked| parked.due.time).chain(timer).min();
            state.second_thread = (wakes.is_some() || !state.parked.is_empty()).then_some(wakes);
            if state.second_thread.is_none() {
                return;
            }
            drop(state);
            changes.wait(seen, wakes.map(|time| time.saturating_duration_since(clock.instant())));
        }
    }
}
