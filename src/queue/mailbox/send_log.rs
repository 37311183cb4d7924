//! What a process remembers of a mailbox's sends.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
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

/// The name that a draft had in the outbox, and the name under which it was then stored.
#[derive(Clone, Serialize, Deserialize)]
pub struct Renaming {
    pub draft: OsString,
    pub stored: OsString,
    pub at: SystemTime,
}

impl Renaming {
    /// Appends this renaming to a short list of the latest ones, in which each draft appears once.
    pub fn add_to(self, latest: &mut Vec<Self>) {
        const MAX_KEPT: usize = 16;
        latest.retain(|earlier| earlier.draft != self.draft);
        if latest.len() >= MAX_KEPT {
            latest.remove(0);
        }
        latest.push(self);
    }
}

/// The log is kept in memory, so it works when the disk does not.
#[derive(Default)]
pub struct SendLog {
    pub last_result: Mutex<Option<String>>,
    last_refusal: Mutex<Option<(String, Instant)>>,
    pub unsaved: Mutex<Vec<UnsavedFailure>>,
    pub renamings: Mutex<Vec<Renaming>>,
    /// The modification time and length that each file in a plain outbox had when its writer closed it.
    pub closed: Mutex<HashMap<PathBuf, (SystemTime, u64)>>,
}

impl Mailbox {
    /// The result of the last send that this process saw, as a sentence.
    pub fn last_send(&self) -> Option<String> {
        self.send_log.last_result.lock().clone()
    }

    /// Keeps the reason for a refused call for `status`, since a caller of the mount gets only an errno.
    pub fn record_refusal(&self, reason: String) {
        *self.send_log.last_refusal.lock() = Some((reason, self.clock().instant()));
    }

    /// Why the mount last refused a call, and how long ago.
    pub fn last_refusal(&self) -> Option<(String, Duration)> {
        self.send_log.last_refusal.lock().clone().map(|(reason, at)| (reason, self.clock().since(at)))
    }

    /// Keeps a failure in memory until the disk takes it. Past a limit, only its report is kept.
    pub(in crate::queue) fn keep_unsaved(&self, name: &OsStr, text: &[u8], report: Report) {
        const MAX_KEPT: usize = 1000;
        const MAX_BYTES: usize = 16 << 20;
        let mut unsaved = self.send_log.unsaved.lock();
        let has_room = unsaved.iter().map(|earlier| earlier.text.len()).sum::<usize>() <= MAX_BYTES;
        let text = if has_room { text.to_vec() } else { Vec::new() };
        unsaved.truncate(MAX_KEPT);
        unsaved.push(UnsavedFailure { name: name.to_owned(), text, report, since: self.clock().file_time() });
    }
}
