//! Finding out, after a send, whether the worktree had work that the commit lacks.
//!
//! `git status` walks the worktree, which no call on a mount may wait for. So it runs on a thread of its own.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::status::{LeftOut, left_out_of};
use crate::sys::Clock;

/// A burst of sends must not keep git running all the time.
const REST: Duration = Duration::from_millis(250);
/// A reader is kept waiting for the answer for only so long.
const WORTH_WAITING: Duration = Duration::from_millis(750);

#[derive(Default)]
struct State {
    /// The last commit that was sent and when, until it has been checked.
    unchecked: Option<(String, Instant)>,
    found: Option<LeftOut>,
    has_thread: bool,
}

pub struct CommitCheck {
    worktree: PathBuf,
    clock: Clock,
    state: Mutex<State>,
}

impl CommitCheck {
    pub fn new(worktree: &Path, clock: Clock) -> Arc<Self> {
        Arc::new(Self { worktree: worktree.to_owned(), clock, state: Mutex::default() })
    }

    pub fn start(self: &Arc<Self>, commit: &str) {
        let mut state = self.state.lock();
        (state.unchecked, state.found) = (Some((commit.to_owned(), self.clock.instant())), None);
        if !state.has_thread {
            let check = self.clone();
            state.has_thread = thread::Builder::new().name("git-status".to_owned()).spawn(move || check.run()).is_ok();
        }
    }

    fn run(&self) {
        loop {
            let mut state = self.state.lock();
            let Some(sent) = state.unchecked.clone() else { return state.has_thread = false };
            drop(state);
            let found = left_out_of(&self.worktree, &sent.0);
            let mut state = self.state.lock();
            if state.unchecked.take_if(|latest| *latest == sent).is_some() {
                state.found = found;
            }
            drop(state);
            self.clock.sleep(REST);
        }
    }

    pub fn is_about_to_answer(&self) -> bool {
        self.state.lock().unchecked.as_ref().is_some_and(|&(_, sent)| self.clock.since(sent) < WORTH_WAITING)
    }

    /// What the last commit that was sent lacked.
    pub fn found(&self) -> Option<LeftOut> {
        self.state.lock().found.clone()
    }
}
