//! The directory names, headers and instructions that apply when a project uses SwarmForge's task board.

use std::io;
use std::path::{Path, PathBuf};

use crate::handoff::Handoff;
use crate::store::{Store, is_temporary};

/// The directory in which SwarmForge's daemon holds mail until the person approves it.
pub const PENDING_APPROVAL: &str = "pending_approval";
/// The directory in which SwarmForge's daemon writes a file for each delivery that has failed three times.
const DELIVERY_ATTENTION: &str = "delivery_attention";
pub const DIRS: [&str; 2] = [PENDING_APPROVAL, DELIVERY_ATTENTION];

/// The instructions that an agent gets instead of the usual ones when the project has SwarmForge's task board.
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

/// Lists the report files for the deliveries that SwarmForge's daemon has repeatedly failed to make.
pub fn failing_deliveries(main: &Store) -> io::Result<Vec<PathBuf>> {
    let dir = Path::new(DELIVERY_ATTENTION);
    let reports = main.list(dir)?.into_iter().filter(|entry| !is_temporary(&entry.name));
    let mut paths: Vec<PathBuf> = reports.map(|entry| dir.join(entry.name)).collect();
    paths.sort_unstable();
    Ok(paths)
}
