//! What a role's agent last told us through its hooks.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, io};

use jiff::Timestamp;
use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};

use super::{NativeWake, Program};
use crate::handoff::RoleName;
use crate::project::Checkout;
use crate::store::if_present;
use crate::sys::ProcessLock;
use crate::sys::files::{ReplaceOptions, replace_with};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    Working,
    #[default]
    Idle,
    /// A dialog is open.
    Asking,
    Gone,
}

impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Working => "working",
            Self::Idle => "idle",
            Self::Asking => "asking",
            Self::Gone => "gone",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReportedPane {
    pub id: String,
    pub socket: Option<PathBuf>,
    /// A tmux server that started after this has other panes under the same ids.
    pub at: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Presence {
    pub program: String,
    pub session: Option<String>,
    pub activity: Activity,
    /// When it began that activity.
    pub since: Timestamp,
    pub pane: Option<ReportedPane>,
    /// Such a process lasts for one task, and `run` speaks for it.
    pub is_under_run: bool,
    /// The hashes of the urgent mail and the cancellations that it has been given.
    pub given: Vec<u64>,
    /// The hash of the duties that it would stop with, and how often it has tried to.
    pub stops: Option<(u64, u32)>,
}

impl Presence {
    /// So often a stop is prevented while nothing changes.
    pub const REMINDERS: u32 = 3;

    /// That of the role's session, if it has had one.
    pub fn of(checkout: &Checkout, role: &RoleName) -> Option<Self> {
        Self::read(checkout, role).filter(|presence| !presence.is_under_run)
    }

    fn read(checkout: &Checkout, role: &RoleName) -> Option<Self> {
        serde_json::from_slice(&fs::read(file(checkout, role, "json")).ok()?).ok()
    }

    pub fn native_wake(&self) -> Option<NativeWake> {
        Program::named(&self.program).ok()?.native_wake.filter(|_| self.activity != Activity::Gone)
    }

    /// Whether it can be reached without the session that `roles.tsv` names.
    pub fn tells_a_way(&self) -> bool {
        self.native_wake().is_some() || self.pane.is_some()
    }

    /// The hash of the duties that it has stopped with in spite of all reminders.
    pub fn ignored_duties(&self) -> Option<u64> {
        self.stops.filter(|&(_, count)| count > Self::REMINDERS).map(|(pending, _)| pending)
    }

    /// Changes the record under a lock, since an agent's tools run side by side and so do their hooks.
    pub fn update<T>(checkout: &Checkout, role: &RoleName, change: impl FnOnce(&mut Self) -> T) -> io::Result<T> {
        let dir = File::open(checkout.make_agents_dir()?)?;
        while flock(&dir, FlockOperation::NonBlockingLockExclusive)
            .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        let before = Self::read(checkout, role);
        let mut after = before.clone().unwrap_or_default();
        let result = change(&mut after);
        if before.as_ref() != Some(&after) {
            let options = ReplaceOptions { skip_sync: true, ..ReplaceOptions::default() };
            replace_with(&file(checkout, role, "json"), &serde_json::to_vec(&after)?, options)?;
        }
        Ok(result)
    }

    pub fn forget(checkout: &Checkout, role: &RoleName) -> io::Result<()> {
        if_present(fs::remove_file(file(checkout, role, "json"))).map(drop)
    }
}

/// The file that Claude Code watches, to be woken.
pub fn wake_file(checkout: &Checkout, role: &RoleName) -> PathBuf {
    file(checkout, role, "wake")
}

fn file(checkout: &Checkout, role: &RoleName, ending: &str) -> PathBuf {
    checkout.agents_dir().join(format!("{role}.{ending}"))
}

/// The right to serve a role.
pub struct Serving {
    _lock: ProcessLock,
}

impl Serving {
    /// `None` if another `run` has the role.
    pub fn begin(checkout: &Checkout, role: &RoleName) -> io::Result<Option<Self>> {
        checkout.make_agents_dir()?;
        Ok(ProcessLock::take(&file(checkout, role, "run"))?.map(|_lock| Self { _lock }))
    }
}

/// Never call this in `run` itself, which would lose its lock.
pub fn is_served(checkout: &Checkout, role: &RoleName) -> bool {
    ProcessLock::is_held(&file(checkout, role, "run"))
}
