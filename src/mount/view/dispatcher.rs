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

use super::error::Later;
use super::open_files::OpenFiles;
use super::tree::Tree;
use super::waiters::Waiters;
use super::writing::should_retry;
use super::{Backing, CallContext, Error, RequestId, Result};
use crate::queue::LockWait;
use crate::sys::Thread;

/// How often a call is tried that waits for a lock.
const SOON: Duration = Duration::from_millis(20);

/// All the state of one mount.
pub struct View {
    pub tree: Tree,
    pub files: OpenFiles,
}

impl View {
    fn new(backing: Backing) -> Self {
        Self {
            files: OpenFiles::new(Waiters::new(backing.queue.clone(), backing.mailbox.clone())),
            tree: Tree::new(backing),
        }
    }

    /// Runs a call. A panic fails only that call.
    fn run<T>(&mut self, call: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        catch_unwind(AssertUnwindSafe(|| call(self))).unwrap_or(Err(Error::Panicked))
    }
}

/// Returns a function that records why a call was refused, since its caller gets only an errno.
fn refusal_recorder(backing: &Backing) -> impl Fn(&Error) + use<> {
    let mailbox = backing.mailbox.clone();
    move |error| {
        if error.is_refusal() {
            mailbox.record_refusal(error.to_string());
        }
    }
}

/// Tries a call, or fails it if the view has closed. Returns what the call waits for, or `None` once it has its reply.
type Retry = Box<dyn FnMut(Option<&mut View>, CallContext) -> Option<Later> + Send>;

struct Parked {
    retry: Retry,
    thread: Thread,
    is_interrupted: bool,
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
    /// `None` if there is no second thread. Otherwise, the time at which it next wakes by itself, if any.
    second_thread: Option<Option<Instant>>,
}

impl DispatcherState {
    /// Ends the waiters' turns whose time is up. Returns when the next one ends.
    fn expire_turns(&mut self) -> Option<Instant> {
        self.view.as_mut()?.files.waiters.expire_turns()
    }
}

#[derive(Clone)]
pub struct Dispatcher {
    state: Arc<Mutex<DispatcherState>>,
    backing: Backing,
}

impl Dispatcher {
    pub fn new(backing: Backing) -> Self {
        let view = Some(View::new(backing.clone()));
        let state = DispatcherState { view, parked: BTreeMap::new(), second_thread: None };
        Self { state: Arc::new(Mutex::new(state)), backing }
    }

    pub fn backing(&self) -> &Backing {
        &self.backing
    }

    /// Makes a call that never waits.
    pub fn at_once<T>(&self, call: impl FnOnce(&mut View) -> Result<T>, answer: impl FnOnce(Result<T>)) {
        let state = &mut *self.state.lock();
        answer(
            state
                .view
                .as_mut()
                .map_or(Err(Error::Closed), |view| view.run(call))
                .inspect_err(refusal_recorder(&self.backing)),
        );
    }

    /// Retries a call until it has a result. `answer` is called once, perhaps later and on another thread.
    pub fn serve<T>(
        &self,
        (request, thread): (RequestId, Thread),
        mut call: impl FnMut(&mut View, CallContext) -> Result<T> + Send + 'static,
        answer: impl FnOnce(Result<T>) + Send + 'static,
    ) {
        let mut answer = Some(answer);
        let record_refusal = refusal_recorder(&self.backing);
        let retry: Retry = Box::new(move |view, context| {
            match view.map_or(Err(Error::Closed), |view| view.run(|view| call(view, context))) {
                Err(Error::Later(later)) => return Some(later),
                Err(error) if should_retry(&error, context.lock_wait) => return Some(Later::Soon),
                result => answer.take().map(|answer| answer(result.inspect_err(&record_refusal))),
            };
            None
        });
        let state = &mut *self.state.lock();
        let parked = Parked { retry, thread, is_interrupted: false, lock_wait_since: None, due: Due::default() };
        self.try_call(state, request, parked);
        self.schedule_turn_expiry(state);
    }

    /// Tells a parked call that its process has been signalled.
    pub fn interrupt(&self, request: RequestId) {
        let state = &mut *self.state.lock();
        if let Some(parked) = state.parked.remove(&request) {
            self.try_call(state, request, Parked { is_interrupted: true, ..parked });
            self.schedule_turn_expiry(state);
        }
    }

    /// Closes the view: parked calls fail, and the text of open drafts goes to `failed/`.
    pub fn close(&self) {
        let state = &mut *self.state.lock();
        if let Some(mut view) = state.view.take() {
            view.files.drafts.abandon_all(&view.tree);
        }
        for (request, parked) in std::mem::take(&mut state.parked) {
            self.try_call(state, request, parked);
        }
    }

    fn try_call(&self, state: &mut DispatcherState, request: RequestId, mut parked: Parked) {
        let clock = self.backing.clock();
        let version = self.backing.mailbox.version();
        let swarm_version = self.backing.queue.swarm().version();
        let lock_wait = LockWait::after(parked.lock_wait_since.map_or(Duration::ZERO, |since| clock.since(since)));
        let context = CallContext { request, thread: parked.thread, lock_wait, is_interrupted: parked.is_interrupted };
        let now = clock.instant();
        let Some(later) = (parked.retry)(state.view.as_mut(), context) else {
            if let Some(view) = &mut state.view {
                view.files.waiters.end_wait(request);
            }
            return;
        };
        let after = |timeout: Option<Duration>| Due {
            time: timeout.map(|timeout| clock.instant() + timeout),
            ..Due::default()
        };
        parked.due = match later {
            Later::Soon => after(Some(SOON)),
            Later::Mail(timeout) => Due { version: Some(version), ..after(timeout) },
            Later::Swarm(timeout) => Due { swarm_version: Some(swarm_version), ..after(timeout) },
        };
        parked.lock_wait_since = if later == Later::Soon { parked.lock_wait_since.or(Some(now)) } else { None };
        if parked.due.swarm_version.is_some() {
            self.backing.queue.changes().add_follower(&self.backing.mailbox.changes);
        }
        self.wake_second_thread_by(state, parked.due.time);

        state.parked.insert(request, parked);
    }

    /// Makes sure that the second thread wakes when the next waiter's turn ends.
    fn schedule_turn_expiry(&self, state: &mut DispatcherState) {
        if let Some(due) = state.expire_turns() {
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

    /// The second thread. It ends when it has nothing left to wait for.
    /// A delivery cannot release waiters itself: two mounts that send to each other would deadlock.
    fn serve_parked(&self) {
        let changes = &self.backing.mailbox.changes;
        let clock = self.backing.clock();
        loop {
            let seen = changes.count();
            let version = self.backing.mailbox.version();
            let now = clock.instant();
            let swarm_version = self.backing.queue.swarm().version();
            let is_due = |Parked { due, .. }: &Parked| {
                due.time.is_some_and(|time| time <= now)
                    || due.version.is_some_and(|seen| seen != version)
                    || due.swarm_version.is_some_and(|seen| seen != swarm_version)
            };
            let due: Vec<RequestId> = self
                .state
                .lock()
                .parked
                .iter()
                .filter(|(_, parked)| is_due(parked))
                .map(|(&request, _)| request)
                .collect();
            // The lock is taken for each, so that new calls get in between.
            for request in due {
                let state = &mut *self.state.lock();
                if let Some(parked) = state.parked.remove(&request) {
                    self.try_call(state, request, parked);
                }
            }
            let mut state = self.state.lock();
            if !state.parked.values().any(|parked| parked.due.swarm_version.is_some()) {
                self.backing.queue.changes().remove_follower(changes);
            }
            let timer = state.expire_turns();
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
