//! An in-memory record of a mailbox's recent sends and failures, for status reports and for saving failures later.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Mailbox;
use crate::handoff::Report;

/// A failed send that could not be written to `failed/`, not even as an empty file.
pub struct UnsavedFailure {
    pub name: OsString,
    pub text: Vec<u8>,
    pub report: Report,
    pub since: SystemTime,
}

/// A record that maps a draft's file name in the outbox to the name under which it was stored when sent or refused.
#[derive(Clone, Serialize, Deserialize)]
pub struct DraftRename {
    pub draft: OsString,
    pub stored: OsString,
    pub at: SystemTime,
}

impl DraftRename {
    /// Appends this record to `latest`, dropping any earlier record of the same draft, and the oldest if it is full.
    pub fn add_to(self, latest: &mut Vec<Self>) {
        const MAX_KEPT: usize = 16;
        latest.retain(|earlier| earlier.draft != self.draft);
        if latest.len() >= MAX_KEPT {
            latest.remove(0);
        }
        latest.push(self);
    }
}

/// A mailbox's recent send results and failures. They are kept in memory, so that a failing disk cannot lose them.
#[derive(Default)]
pub struct SendLog {
    pub last_result: Mutex<Option<String>>,
    last_refusal: Mutex<Option<(String, Instant)>>,
    pub unsaved: Mutex<Vec<UnsavedFailure>>,
    pub renames: Mutex<Vec<DraftRename>>,
    /// The modification time and length of each file in an unmounted outbox at the moment its writer closed it.
    pub closed: Mutex<HashMap<PathBuf, (SystemTime, u64)>>,
    /// A random number that marks this process's copies of open drafts, once it has any.
    pub open_drafts_owner: OnceLock<u64>,
}

impl Mailbox {
    /// The result of the last send that this process saw, as a sentence.
    pub fn last_send(&self) -> Option<String> {
        self.send_log.last_result.lock().clone()
    }

    /// Remembers why the mount refused a filesystem call, so that `status` can show it: the caller gets only an errno.
    pub fn record_refusal(&self, reason: String) {
        *self.send_log.last_refusal.lock() = Some((reason, self.clock().instant()));
    }

    /// Why the mount last refused a call, and how long ago.
    pub fn last_refusal(&self) -> Option<(String, Duration)> {
        self.send_log.last_refusal.lock().clone().map(|(reason, at)| (reason, self.clock().since(at)))
    }

    /// Keeps a failed send in memory until it can be written to `failed/`. Over the memory limit, its text is dropped.
    pub(in crate::queue) fn keep_failure_in_memory(&self, name: &OsStr, text: &[u8], report: Report) {
        const MAX_KEPT: usize = 1000;
        const MAX_BYTES: usize = 16 << 20;
        let mut unsaved = self.send_log.unsaved.lock();
        let has_room = unsaved.iter().map(|earlier| earlier.text.len()).sum::<usize>() <= MAX_BYTES;
        let text = if has_room { text.to_vec() } else { Vec::new() };
        unsaved.truncate(MAX_KEPT);
        unsaved.push(UnsavedFailure { name: name.to_owned(), text, report, since: self.clock().file_time() });
    }
}
