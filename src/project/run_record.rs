//! What `run` records of each role that it serves: the attempt under way, and how to leave the worktree.
//!
//! The record tells the mail rules which attempt is calling, and lets the next `run` clean up after a killed one.
//! It holds no state of the mail.

use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs, io};

use rustix::process::getpid;
use serde::{Deserialize, Serialize};

use super::Checkout;
use super::git::refs::Refs;
use super::git::task_branch::Head;
use super::paths::dir_entries;
use crate::handoff::{AttemptUsage, RoleName, name};
use crate::sys::files::{remove_any, replace};
use crate::sys::{LockOwner, ProcessLock, confine, keeper};

/// The environment variable that holds the `AttemptId`, in every process of an attempt.
pub const ATTEMPT_VARIABLE: &str = "HANDOFF_FS_ATTEMPT";
pub const LOCK_EXTENSION: &str = "lock";
/// The extension of the file that names the last attempt of a role to have been stopped by `cancel`.
pub const STOP_EXTENSION: &str = "stop";

/// Identifies one attempt, as `PROJECT:RANDOM:ROLE`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptId(String);

impl AttemptId {
    pub fn new(checkout: &Checkout, role: &RoleName) -> Self {
        Self(format!("{}{:016x}:{role}", Self::prefix(checkout), RandomState::new().hash_one(())))
    }

    /// Returns the attempt that this process belongs to.
    pub fn of_this_process(checkout: &Checkout) -> Option<Self> {
        Self::confining_this_process(checkout).or_else(|| Self::parse(checkout, env::var(ATTEMPT_VARIABLE).ok()?))
    }

    /// Returns the attempt that this process belongs to, if that is confined. No variable affects this.
    pub fn confining_this_process(checkout: &Checkout) -> Option<Self> {
        static LABELS: OnceLock<Vec<String>> = OnceLock::new();
        let find = || if confine::may_be_confined() { keeper::labels_above(getpid()) } else { None };
        Self::among(checkout, LABELS.get_or_init(|| find().unwrap_or_default()))
    }

    /// Returns the attempt that is named by one of `labels`, which are those of the keepers above a process.
    pub fn among(checkout: &Checkout, labels: &[String]) -> Option<Self> {
        labels.iter().find_map(|label| Self::parse(checkout, label.clone()))
    }

    /// Returns `None` for the attempt of another project, whose agent may be testing a swarm of its own.
    pub fn parse(checkout: &Checkout, text: String) -> Option<Self> {
        text.starts_with(&Self::prefix(checkout)).then_some(Self(text))
    }

    fn prefix(checkout: &Checkout) -> String {
        format!("{:016x}:", name::fingerprint(checkout.git_dir.as_os_str().as_encoded_bytes()))
    }

    /// Returns a path for the attempt's own `TMPDIR`. It is short, since tests often make sockets there.
    pub fn temp_dir(&self) -> io::Result<PathBuf> {
        std::path::absolute(env::temp_dir().join(format!("handoff-fs-{:016x}", name::fingerprint(&self.0))))
    }

    pub fn role(&self) -> Option<RoleName> {
        self.0.rsplit(':').next()?.parse().ok()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_stopped(&self, checkout: &Checkout) -> bool {
        self.role()
            .is_some_and(|role| fs::read(file(checkout, &role, STOP_EXTENSION)).is_ok_and(|id| id == self.0.as_bytes()))
    }

    /// Whether the attempt may still send mail and end its task.
    pub fn is_running(&self, checkout: &Checkout) -> bool {
        self.role().and_then(|role| running_attempt(checkout, &role)).is_some_and(|attempt| attempt.id == *self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// The worktree is being put on the task's branch, and holds no work of the attempt.
    Preparing,
    Running,
    /// The attempt may change no mail any more. Its work is still only in the worktree.
    Over,
    /// The work is under refs. The worktree is being cleaned, and the task ended or put back.
    Saved,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptRecord {
    pub id: AttemptId,
    pub stage: Stage,
    /// The ids of the task, or of the batch's items.
    pub mail: Vec<String>,
    /// The `dequeued_at` of the first of them, which tells this claim from a later one.
    pub claimed_at: Option<String>,
    /// `None` if the role runs in place.
    pub branch: Option<TaskBranch>,
    /// The attempt's own `TMPDIR`, if it has one.
    #[serde(default)]
    pub temp_dir: Option<PathBuf>,
    /// What the command has used, until that is stamped on the mail.
    #[serde(default)]
    pub usage: Option<AttemptUsage>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskBranch {
    pub name: String,
    /// The commit that was checked out first.
    pub start: String,
    /// Whether `start` was an earlier attempt's. This attempt's end then has to be saved even if it is the same.
    pub is_resumed: bool,
    /// Whether the worktree had a sparse checkout before the attempt.
    pub was_sparse: bool,
    /// The name under which the work is saved, for each of the attempt's mail.
    pub refs: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunRecord {
    pub attempt: Option<AttemptRecord>,
    /// What the worktree had checked out before `run` took it over.
    pub own_head: Option<Head>,
    /// The commit at which `run` left the worktree after the last task.
    pub left_at: Option<String>,
    /// The branches of earlier tasks that git could not delete. Other refs keep their commits.
    pub undeleted_branches: Refs,
    /// Why the role is not being served.
    pub trouble: Option<String>,
    /// Whether the role has work that waits for a `Hold` to end.
    pub is_held: bool,
    /// For `land`: whether the branch may have moved since `land.then` last succeeded.
    pub owes_then: bool,
    /// For `land`: how `land.then` has last failed.
    pub then_failure: Option<String>,
}

impl RunRecord {
    /// Whether the role would start a task now, and has nothing else to do.
    pub fn is_ready(&self) -> bool {
        self.trouble.is_none() && !self.is_held && !self.owes_then
    }

    pub fn load(checkout: &Checkout, role: &RoleName) -> Self {
        let text = fs::read(file(checkout, role, "json")).unwrap_or_default();
        serde_json::from_slice(&text).unwrap_or_default()
    }

    /// Writes the record. The caller must hold the role's lock.
    pub fn save(&self, checkout: &Checkout, role: &RoleName) -> io::Result<()> {
        let file = file(checkout, role, "json");
        if *self == Self::default() { remove_any(&file) } else { replace(&file, &serde_json::to_vec(self)?) }
    }
}

/// Returns the attempt that a live `run` has for `role`, at any stage.
pub fn current_attempt(checkout: &Checkout, role: &RoleName) -> Option<AttemptRecord> {
    RunRecord::load(checkout, role).attempt.filter(|_| is_served_by_run(checkout, role))
}

/// Returns every attempt that a live `run` has.
pub fn current_attempts(checkout: &Checkout) -> Vec<AttemptRecord> {
    let role_of = |name: &str| name.strip_suffix(".json")?.parse().ok();
    let roles = dir_entries(&dir(checkout)).filter_map(|entry| role_of(entry.file_name().to_str()?));
    roles.filter_map(|role| current_attempt(checkout, &role)).collect()
}

/// Returns the attempt whose command is running for `role`.
pub fn running_attempt(checkout: &Checkout, role: &RoleName) -> Option<AttemptRecord> {
    current_attempt(checkout, role)
        .filter(|attempt| attempt.stage == Stage::Running && !attempt.id.is_stopped(checkout))
}

/// Stops the attempt that `role` has at the mail `id`, which may have ended already. Returns false if there is none.
pub fn stop_attempt(checkout: &Checkout, role: &RoleName, id: &str) -> io::Result<bool> {
    let can_stop = |attempt: &AttemptRecord| {
        attempt.mail.iter().any(|mail| mail == id)
            && attempt.stage == Stage::Running
            && !attempt.id.is_stopped(checkout)
    };
    let Some(attempt) = current_attempt(checkout, role).filter(can_stop) else { return Ok(false) };
    replace(&file(checkout, role, STOP_EXTENSION), attempt.id.as_str().as_bytes()).map(|()| true)
}

/// Locks the role so that only one `run` serves it. Returns `None` if another holds the lock.
pub fn lock_for_run(checkout: &Checkout, role: &RoleName) -> io::Result<Option<ProcessLock>> {
    checkout.make_state_dir(&dir(checkout))?;
    ProcessLock::take(&file(checkout, role, LOCK_EXTENSION))
}

pub fn is_served_by_run(checkout: &Checkout, role: &RoleName) -> bool {
    serving_run(checkout, role).is_some()
}

pub fn serving_run(checkout: &Checkout, role: &RoleName) -> Option<LockOwner> {
    ProcessLock::owner(&file(checkout, role, LOCK_EXTENSION))
}

pub fn is_any_role_served(checkout: &Checkout) -> bool {
    lock_files(checkout).any(|lock| ProcessLock::is_held(&lock))
}

pub fn lock_files(checkout: &Checkout) -> impl Iterator<Item = PathBuf> + use<> {
    let is_lock = |path: &PathBuf| path.extension().is_some_and(|extension| extension == LOCK_EXTENSION);
    dir_entries(&dir(checkout)).map(|entry| entry.path()).filter(is_lock)
}

/// Records on a role's lock whether its `run` is meant to go on, which tells a death from a stop afterwards.
pub fn set_meant_to_serve(lock: &ProcessLock, is_meant: bool) -> io::Result<()> {
    lock.write(if is_meant { b"serving\n" } else { b"" })
}

/// Whether the last `run` of `role` has ended without being stopped.
pub fn has_run_died(checkout: &Checkout, role: &RoleName) -> bool {
    is_left_by_dead_run(&file(checkout, role, LOCK_EXTENSION))
}

fn is_left_by_dead_run(lock: &Path) -> bool {
    // A `run` that stops empties the file while it has the lock, so the length is read last.
    !ProcessLock::is_held(lock) && lock.metadata().is_ok_and(|file| file.len() > 0)
}

/// Counts each `run` that has died as stopped.
pub fn forget_deaths(checkout: &Checkout) -> io::Result<()> {
    for path in lock_files(checkout).filter(|path| is_left_by_dead_run(path)) {
        ProcessLock::take(&path)?.iter().try_for_each(|lock| set_meant_to_serve(lock, false))?;
    }
    Ok(())
}

/// The directory of the records and the locks.
pub fn dir(checkout: &Checkout) -> PathBuf {
    checkout.state_path("run")
}

fn file(checkout: &Checkout, role: &RoleName, extension: &str) -> PathBuf {
    dir(checkout).join(format!("{role}.{extension}"))
}
