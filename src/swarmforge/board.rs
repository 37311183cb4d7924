//! The directories and headers that SwarmForge's task board adds to the main checkout's store and to mail.

use std::io;
use std::path::{Path, PathBuf};

use crate::handoff::Handoff;
use crate::store::{Store, is_temporary};

/// Mail that `handoffd` holds until the person approves it.
pub const PENDING_APPROVAL: &str = "pending_approval";
/// A file for each delivery that has failed three times.
const DELIVERY_ATTENTION: &str = "delivery_attention";
pub const DIRS: [&str; 2] = [PENDING_APPROVAL, DELIVERY_ATTENTION];

/// The instructions that an agent gets in place of ours.
pub const INSTRUCTIONS: &str = "\
This project has SwarmForge's task board, so use its helpers, from the worktree:
  ready_for_next.sh           # take your next task, or see the current one again
  swarm_handoff.sh tmp/DRAFT  # send; run it again if it says AUDIT_REQUIRED
  done_with_current.sh        # finish a task that you do not hand on
If it says NO_TASK or WAITING_FOR_APPROVAL, stop; you are told when to go on.
";

/// Whether a handoff belongs to a card on the board. SwarmForge's helpers merge and stamp such mail themselves.
pub fn belongs_to_card(handoff: &Handoff) -> bool {
    handoff.get("task_id").is_some()
}

/// Returns the files that report the deliveries which `handoffd` keeps failing at.
pub fn failing_deliveries(main: &Store) -> io::Result<Vec<PathBuf>> {
    let dir = Path::new(DELIVERY_ATTENTION);
    let reports = main.list(dir)?.into_iter().filter(|entry| !is_temporary(&entry.name));
    let mut paths: Vec<PathBuf> = reports.map(|entry| dir.join(entry.name)).collect();
    paths.sort_unstable();
    Ok(paths)
}
