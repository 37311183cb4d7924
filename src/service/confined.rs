//! What a confined agent may ask for. The kernel keeps it out of other mailboxes, and this does the same for the daemon.
//!
//! A caller is confined if it descends from the keeper of a confined command, whatever its request or variables say.

use std::path::Path;

use rustix::process::Pid;

use super::{Call, Error};
use crate::project::Project;
use crate::project::run_record::AttemptId;
use crate::sys::keeper;

/// Checks a call that the process `caller` has made to the daemon, on the mailbox of `worktree`.
pub fn check_process(project: &Project, caller: Pid, worktree: &Path, call: &Call) -> Result<(), Error> {
    let labels = keeper::labels_above(caller).ok_or(Error::not_allowed("the caller has gone"))?;
    AttemptId::among(&project.checkout, &labels).map_or(Ok(()), |attempt| check(project, &attempt, worktree, call))
}

pub(super) fn check(project: &Project, attempt: &AttemptId, worktree: &Path, call: &Call) -> Result<(), Error> {
    // The check of `land` is confined too, and has no mail of its own to end.
    let role = attempt.role().and_then(|name| project.role(&name).ok());
    let is_own = role.is_some_and(|role| role.worktree == worktree);
    if is_own && call.is_for_agents() { Ok(()) } else { Err(Error::Confined) }
}
