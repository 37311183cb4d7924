//! What a process remembers of a mailbox's sends. It is kept in memory, so it works when the disk does not.

use std::collections::{HashMap, VecDeque};
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::{Instant, SystemTime};

use serde::{Deserialize, Serialize};

use crate::handoff::Report;

/// A failed send for which the disk had no room at all, not even for an empty file.
pub(in crate::queue) struct Unfiled {
    pub name: OsString,
    pub text: Vec<u8>,
    pub report: Report,
    pub since: SystemTime,
}

/// The name that a draft had in the outbox, and the name under which it was then stored.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::queue) struct Renaming {
    pub draft: OsString,
    pub stored: OsString,
    pub at: SystemTime,
}

/// The latest renamings, oldest first.
#[derive(Default, Serialize, Deserialize)]
pub(in crate::queue) struct Renamings(VecDeque<Renaming>);

impl Renamings {
    pub fn add(&mut self, renaming: Renaming) {
        const MAX_KEPT: usize = 16;
        self.0.retain(|earlier| earlier.draft != renaming.draft);
        if self.0.len() >= MAX_KEPT {
            self.0.pop_front();
        }
        self.0.push_back(renaming);
    }

    pub fn of(&self, draft: &OsStr) -> Option<Renaming> {
        self.0.iter().find(|renaming| renaming.draft == draft).cloned()
    }
}

#[derive(Default)]
pub(in crate::queue) struct SendLog {
    /// What became of the last send, as a sentence.
    pub last: Option<String>,
    /// Why the mount last refused a call, and when.
    pub last_refusal: Option<(String, Instant)>,
    pub unfiled: Vec<Unfiled>,
    pub renamings: Renamings,
    /// The time and length that files in a plain outbox had when their writers closed them.
    pub closed: HashMap<PathBuf, (SystemTime, u64)>,
}

impl SendLog {
    pub fn add_unfiled(&mut self, mut unfiled: Unfiled) {
        const MAX_KEPT: usize = 1000;
        const MAX_BYTES: usize = 16 << 20;
        if self.unfiled.iter().map(|earlier| earlier.text.len()).sum::<usize>() > MAX_BYTES {
            unfiled.text = Vec::new();
        }
        self.unfiled.truncate(MAX_KEPT);
        self.unfiled.push(unfiled);
    }
}
