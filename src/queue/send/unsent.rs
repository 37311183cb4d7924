//! Listing unfinished drafts and failed sends, which their sender may believe were sent. The list comes from the disk.

use std::io;
use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Author, outbox};
use crate::handoff::{Failure, missing_headers};
use crate::queue::follow::handoffd_queue;
use crate::queue::follow::lookup::MailFile;
use crate::queue::mailbox::{Mailbox, Swarm, UnsavedFailure};
use crate::store::{Entry, Folder, layout};
use crate::swarmforge::leftovers::ABANDONED_AFTER;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unsent {
    /// The path in the sender's mailbox, or an absolute one if the file is in another.
    pub path: PathBuf,
    pub reason: String,
    pub since: SystemTime,
    pub state: UnsentState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum UnsentState {
    /// The writer has to finish the draft, correct it or write it again.
    NeedsWriter,
    /// The draft is complete, but no daemon has sent it.
    NeedsDaemon,
    /// The send was valid, but did not reach every recipient.
    Undelivered,
}

/// Lists unfinished drafts and failed sends, oldest first. Each stays listed until it is sent or removed.
pub fn list(swarm: &Swarm, home: &Mailbox) -> io::Result<Vec<Unsent>> {
    let mut unsent = failed_sends(swarm, home)?;
    unsent.extend(left_in_outbox(swarm, home)?);
    unsent.extend(unsaved_failures(home));
    unsent.sort_by_key(|entry| entry.since);
    Ok(unsent)
}

/// The failed sends that are not yet saved on the disk. Only the process that saw them fail knows of them.
pub fn unsaved_failures(home: &Mailbox) -> Vec<Unsent> {
    let as_unsent = |failure: &UnsavedFailure| Unsent {
        path: Folder::Outbox.join(&*failure.name.to_string_lossy()),
        reason: failure.report.summary(),
        since: failure.since,
        state: UnsentState::NeedsWriter,
    };
    home.send_log.unsaved.lock().iter().map(as_unsent).collect()
}

fn left_in_outbox(swarm: &Swarm, home: &Mailbox) -> io::Result<Vec<Unsent>> {
    let mut unsent = Vec::new();
    for (path, stat) in outbox::queued(&home.store)? {
        let Some(text) = home.store.read(&path)? else { continue };
        let is_under_way = swarm.policy.is_handoff(&text) || Entry::of(&path) == Entry::Taken;
        if is_under_way && (swarm.clock.age_of(stat.modified) < ABANDONED_AFTER || !swarm.policy.we_deliver()) {
            continue;
        }
        let missing = swarm.with_rules(home, Author::default(), |rules| missing_headers(&text, rules).join("`, `"));
        let (state, reason) = if text.trim_ascii().is_empty() {
            (UnsentState::NeedsWriter, "the draft is empty".to_owned())
        } else if is_under_way || missing.is_empty() {
            let reason = "no daemon has taken it from the outbox; do not write it again, but see `handoff-fs status`";
            (UnsentState::NeedsDaemon, reason.to_owned())
        } else {
            (UnsentState::NeedsWriter, format!("the draft is unfinished: it lacks `{missing}`"))
        };
        let path = Folder::Outbox.join(layout::draft_name(layout::file_name(&path)));
        unsent.push(Unsent { path, reason, since: stat.modified, state });
    }
    Ok(unsent)
}

fn failed_sends(swarm: &Swarm, home: &Mailbox) -> io::Result<Vec<Unsent>> {
    let mut unsent = Vec::new();
    for MailFile { mailbox, path, .. } in handoffd_queue::failed_files_of(swarm, home)? {
        let store = &mailbox.store;
        if let Some(report) = store.read_report(&path)?.filter(|report| report.failure.is_send_failure())
            && let Some(error_file) = store.stat(&store.report_path(&path)?)?
        {
            let was_valid = matches!(report.failure, Failure::Undelivered | Failure::PartlyDelivered);
            let state = if was_valid { UnsentState::Undelivered } else { UnsentState::NeedsWriter };
            let path = if mailbox.worktree == home.worktree { path } else { mailbox.absolute_path(&path) };
            unsent.push(Unsent { path, reason: report.summary(), since: error_file.modified, state });
        }
    }
    unsent.sort_unstable_by(|a, b| a.path.cmp(&b.path));
    Ok(unsent)
}
