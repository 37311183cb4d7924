//! Per-role files that track an agent: the state its hooks last reported and its wake file.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, io};

use jiff::Timestamp;
use rustix::fs::{FlockOperation, flock};
use rustix::process::{Pid, RawPid};
use serde::{Deserialize, Serialize};

use crate::handoff::RoleName;
use crate::programs::{NativeWake, Program};
use crate::project::Checkout;
use crate::store::if_present;
use crate::sys::files::{ReplaceOptions, replace_with};
use crate::sys::process;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    Working,
    #[default]
    Idle,
    /// The agent is showing a dialog, and waits for the user to answer.
    Asking,
    Gone,
}

impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReportedPane {
    pub id: String,
    pub socket: Option<PathBuf>,
    /// When the hook reported the pane. Used to detect a restarted tmux server, which reuses pane ids.
    pub at: Timestamp,
}

/// What the hooks of a role's agent last reported.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Presence {
    pub program: String,
    pub session: Option<String>,
    pub activity: Activity,
    /// When the agent entered its current `activity`.
    pub since: Timestamp,
    /// The subagent that opened the last dialog, until it goes on.
    pub asking_subagent: Option<String>,
    pub pane: Option<ReportedPane>,
    /// Whether `handoff-fs run` started the agent for one task. Such an agent is not woken or shown in `status`.
    pub is_under_run: bool,
    /// Path hashes of the urgent mail and cancellations already shown to this session, to avoid repeats.
    pub given: Vec<u64>,
    /// A hash of the agent's pending work, and how many times the agent has tried to stop without finishing it.
    pub stops: Option<(u64, u32)>,
    /// The agent program's process.
    pub pid: Option<RawPid>,
    /// The role's other sessions, such as one in a second window, with the latest last.
    pub others: Vec<Self>,
}

impl Presence {
    /// How many times the stop hook sends an agent back to the same unfinished work before letting it stop.
    pub const MAX_REMINDERS: u32 = 3;

    /// Loads what hooks last reported of the role's interactive session. Returns `None` if there was none.
    pub fn of(checkout: &Checkout, role: &RoleName) -> Option<Self> {
        Self::read(&file(checkout, role, "json")).filter(|presence| !presence.is_under_run)
    }

    fn read(file: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(file).ok()?).ok()
    }

    /// Makes this the record of `session`. The session that it had is remembered, for as long as that is open.
    pub fn switch_to_session(&mut self, session: Option<String>) {
        const MAX_OTHERS: usize = 8;
        if self.session == session {
            return;
        }
        let mut others = std::mem::take(&mut self.others);
        let known = others.iter().position(|other| other.session == session).map(|index| others.remove(index));
        others.push(std::mem::replace(self, known.unwrap_or(Self { session, ..Self::default() })));
        others.retain(Self::is_open);
        self.others = others.split_off(others.len().saturating_sub(MAX_OTHERS));
    }

    /// If this session has ended and another is open, makes this the record of that one.
    pub fn return_to_open_session(&mut self) {
        if self.activity == Activity::Gone
            && let Some(open) = self.others.iter().rfind(|other| other.is_open())
        {
            self.switch_to_session(open.session.clone());
        }
    }

    /// A program that is killed reports no end, so its process is looked for too.
    fn is_open(&self) -> bool {
        self.activity != Activity::Gone && self.pid.and_then(Pid::from_raw).is_some_and(process::exists)
    }

    pub fn native_wake(&self) -> Option<NativeWake> {
        if self.activity == Activity::Gone { None } else { Program::named(&self.program).ok()?.native_wake }
    }

    /// Returns whether the agent can be woken by its program's built-in method, or in a pane that a hook reported.
    pub fn is_reachable(&self) -> bool {
        self.native_wake().is_some() || self.pane.is_some()
    }

    /// Returns a hash of the agent's pending work if the agent has ignored every reminder to finish it.
    pub fn ignored_work_hash(&self) -> Option<u64> {
        self.stops.filter(|&(_, count)| count > Self::MAX_REMINDERS).map(|(pending, _)| pending)
    }

    /// Applies `change` to the role's `Presence` in `dir` under a file lock, since hooks can run in parallel.
    pub fn update<T>(dir: &Path, role: &RoleName, change: impl FnOnce(&mut Self) -> T) -> io::Result<T> {
        let lock = File::open(dir)?;
        while flock(&lock, FlockOperation::NonBlockingLockExclusive) == Err(rustix::io::Errno::WOULDBLOCK) {
            std::thread::sleep(Duration::from_millis(1));
        }
        let file = dir.join(format!("{role}.json"));
        let before = Self::read(&file);
        let mut after = before.clone().unwrap_or_default();
        let result = change(&mut after);
        if before.as_ref() != Some(&after) {
            let options = ReplaceOptions { skip_sync: true, ..ReplaceOptions::default() };
            replace_with(&file, &serde_json::to_vec(&after)?, options)?;
        }
        Ok(result)
    }

    pub fn forget(checkout: &Checkout, role: &RoleName) -> io::Result<()> {
        if_present(fs::remove_file(file(checkout, role, "json"))).map(drop)
    }
}

/// Returns the file that Claude Code watches. A write to the file wakes its agent.
pub fn wake_file(checkout: &Checkout, role: &RoleName) -> PathBuf {
    file(checkout, role, "wake")
}

fn file(checkout: &Checkout, role: &RoleName, extension: &str) -> PathBuf {
    checkout.agents_dir().join(format!("{role}.{extension}"))
}
