//! What the versions with a task board keep in the main checkout's store, and in their mail.

use std::io;
use std::path::{Path, PathBuf};

use crate::handoff::Handoff;
use crate::store::{Store, is_temporary};

/// Mail that their daemon holds until the person approves it.
pub const PENDING_APPROVAL: &str = "pending_approval";
/// A file for each delivery that has failed three times.
const DELIVERY_ATTENTION: &str = "delivery_attention";
pub const DIRS: [&str; 2] = [PENDING_APPROVAL, DELIVERY_ATTENTION];
const TASK_ID: &str = "task_id";

/// What an agent is told in place of our own instructions.
pub const INSTRUCTIONS: &str = "\
This project has SwarmForge's task board, so use its helpers, from the worktree:
  ready_for_next.sh           # take your next task, or see the current one again
  swarm_handoff.sh tmp/DRAFT  # send; run it again if it says AUDIT_REQUIRED
  done_with_current.sh        # finish a task that you do not hand on
If it says NO_TASK or WAITING_FOR_APPROVAL, stop; you are told when to go on.
";

/// Whether this is about a card. Their helpers merge and stamp such mail as they claim and complete it.
pub fn is_of_a_card(handoff: &Handoff) -> bool {
    handoff.get(TASK_ID).is_some()
}

/// The files that report deliveries which their daemon keeps trying in vain.
pub fn failing_deliveries(main: &Store) -> io::Result<Vec<PathBuf>> {
    let names = main
        .list(Path::new(DELIVERY_ATTENTION))?
        .into_iter()
        .map(|entry| entry.name)
        .filter(|name| !is_temporary(name));
    let mut paths: Vec<PathBuf> = names.map(|name| Path::new(DELIVERY_ATTENTION).join(name)).collect();
    paths.sort_unstable();
    Ok(paths)
}
