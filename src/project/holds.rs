//! A hold keeps roles from starting tasks, because their program has met a limit or their budget is spent.
//!
//! Each hold is a file beside the records of `run`. So every `run` obeys it, `status` shows it, and `resume` ends it.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::paths::dir_entries;
use super::{Budget, Checkout, Launch, Project, Role, run_record};
use crate::handoff::name;
use crate::sys::ProcessLock;
use crate::sys::files::{remove_any, replace};
use crate::sys::text::format_duration;

/// The start of the names of all the files that belong to holds.
pub const FILE_PREFIX: &str = ".hold-";
const FIRST_DELAY: Duration = Duration::from_secs(5);
const MAX_DELAY: Duration = Duration::from_secs(10 * 60);
/// The longest wait for a reset. A try costs nothing, and a wrong time must not cost more than a part of the night.
const MAX_WAIT_FOR_RESET: Duration = Duration::from_secs(5 * 60 * 60 + 5 * 60);

/// Names what is held: a program, a command line or a budget.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HoldKey(u64);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HoldKind {
    /// One role tries again, and the hold ends if that works. `tries` counts those that have not.
    Limit {
        tries: u32,
    },
    Budget,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub key: HoldKey,
    pub kind: HoldKind,
    /// What is held, and why, in words.
    pub cause: String,
    pub next_try: Timestamp,
}

impl HoldKey {
    pub fn of_launch(launch: &Launch) -> Self {
        Self(match launch {
            Launch::Agent(program) => name::fingerprint(program.name),
            Launch::Command(words) => name::fingerprint(format!("{words:?}")),
        })
    }

    /// The key includes the amount, so that changing the budget ends its hold.
    pub fn of_budget(budget: &Budget) -> Self {
        Self(name::fingerprint(format!("{budget:?}")))
    }

    pub fn load(&self, checkout: &Checkout) -> Option<Hold> {
        read(self.file(checkout, "json"))
    }

    pub fn lift(&self, checkout: &Checkout) -> io::Result<()> {
        remove_any(&self.file(checkout, "json"))
    }

    /// Takes the right to try whether the limit has passed. Returns `None` if another role is trying.
    pub fn begin_try(&self, checkout: &Checkout) -> io::Result<Option<ProcessLock>> {
        // Test the lock first: closing its file after a failed try would wake every held role.
        if self.is_being_tried(checkout) {
            Ok(None)
        } else {
            ProcessLock::take(&self.file(checkout, run_record::LOCK_EXTENSION))
        }
    }

    fn is_being_tried(&self, checkout: &Checkout) -> bool {
        ProcessLock::is_held(&self.file(checkout, run_record::LOCK_EXTENSION))
    }

    fn file(&self, checkout: &Checkout, extension: &str) -> PathBuf {
        run_record::dir(checkout).join(format!("{FILE_PREFIX}{:016x}.{extension}", self.0))
    }
}

impl Hold {
    /// Returns the hold for a limit that has been met `now`, after `tries` tries since it was first met.
    pub fn for_limit(key: HoldKey, cause: String, tries: u32, resets_at: Option<Timestamp>, now: Timestamp) -> Self {
        let backoff = FIRST_DELAY.saturating_mul(2_u32.saturating_pow(tries)).min(MAX_DELAY);
        let until_reset = resets_at.and_then(|time| Duration::try_from(time.duration_since(now)).ok());
        // A reset that is always just ahead must not make the tries any more frequent than they are without one.
        let delay = match until_reset {
            Some(delay) if tries == 0 || delay > backoff => delay.min(MAX_WAIT_FOR_RESET),
            _ => backoff,
        };
        Self { key, kind: HoldKind::Limit { tries }, cause, next_try: now.checked_add(delay).unwrap_or(now) }
    }

    /// Returns the number of failed tries, counting the one just made. After a long idle time it starts again at 0.
    pub fn tries_after_another(&self, now: Timestamp) -> u32 {
        match self.kind {
            HoldKind::Limit { tries } if now - MAX_WAIT_FOR_RESET < self.next_try => tries.saturating_add(1),
            _ => 0,
        }
    }

    /// Says what is held, why, and until when.
    pub fn describe(&self, now: Timestamp) -> String {
        let time = self.next_try.strftime("%F %T UTC");
        let when = match Duration::try_from(self.next_try.duration_since(now)) {
            Ok(delay) => format!("{time}, in {}", format_duration(Duration::from_secs(delay.as_secs() + 1))),
            Err(_) => return format!("{}, and is being tried again", self.cause),
        };
        match self.kind {
            HoldKind::Limit { .. } => format!("{}, so its roles are held; the next try is at {when}", self.cause),
            HoldKind::Budget => format!("{}, so no task starts until {when}", self.cause),
        }
    }

    pub fn save(&self, checkout: &Checkout) -> io::Result<()> {
        replace(&self.key.file(checkout, "json"), &serde_json::to_vec(self)?)
    }
}

fn read(file: PathBuf) -> Option<Hold> {
    serde_json::from_slice(&fs::read(file).ok()?).ok()
}

fn all(checkout: &Checkout) -> impl Iterator<Item = Hold> + use<> {
    let is_hold = |name: &str| name.starts_with(FILE_PREFIX) && name.ends_with(".json");
    let entries = dir_entries(&run_record::dir(checkout));
    entries.filter(move |entry| entry.file_name().to_str().is_some_and(is_hold)).filter_map(|entry| read(entry.path()))
}

/// Returns the holds that still matter. One whose time has passed with no task to try holds nothing up.
pub fn in_force(project: &Project, now: Timestamp) -> Vec<Hold> {
    /// How long `run` may take to begin a try that is due.
    const GRACE: Duration = Duration::from_secs(5);
    let has_budget = |hold: &Hold, role: &Role| {
        project.settings.run_for(&role.name, &[]).budgets.iter().any(|budget| HoldKey::of_budget(budget) == hold.key)
    };
    let matters = |hold: &Hold| match hold.kind {
        HoldKind::Limit { .. } => now - GRACE < hold.next_try || hold.key.is_being_tried(&project.checkout),
        HoldKind::Budget => now < hold.next_try && project.roles.iter().any(|role| has_budget(hold, role)),
    };
    all(&project.checkout).filter(matters).collect()
}

/// Makes the next try due now, for each limit that holds one of `roles`.
pub fn try_at_once(project: &Project, roles: &[&Role], now: Timestamp) -> io::Result<()> {
    let key_of = |role: &Role| project.run_settings(role, &[]).launch.as_ref().map(HoldKey::of_launch);
    for hold in all(&project.checkout).filter(|hold| hold.kind != HoldKind::Budget) {
        let holds = |role: &Role| key_of(role).as_ref() == Some(&hold.key);
        // The settings do not say which roles a command given after `--` is for.
        if roles.iter().any(|role| holds(role)) || !project.roles.iter().any(holds) {
            Hold { next_try: now, kind: HoldKind::Limit { tries: 0 }, ..hold }.save(&project.checkout)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_try_is_at_the_reset_or_after_a_delay_that_doubles() {
        let now = Timestamp::from_second(1_000_000).unwrap();
        for (tries, reset, delay) in [
            (0, None, 5),
            (1, None, 10),
            (7, None, 600),
            (u32::MAX, None, 600),
            (0, Some(2), 2),
            (3, Some(3600), 3600),
            (3, Some(1), 40),
            (0, Some(-50), 5),
            (0, Some(9_000_000_000), 18_300),
        ] {
            let resets_at = reset.map(|seconds: i64| Timestamp::from_second(now.as_second() + seconds).unwrap());
            let hold = Hold::for_limit(HoldKey(0), String::new(), tries, resets_at, now);
            assert_eq!(hold.next_try.duration_since(now).as_secs(), delay, "{tries} {reset:?}");
        }
    }
}
