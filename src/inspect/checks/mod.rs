//! The one list of checks behind `status`, `doctor` and alerts.
//!
//! Checks change nothing and take no lock, so a problem is reported every time until its cause is gone.

mod files;
mod roles;
mod run;
mod swarm;

use std::io;

pub use self::roles::mail_for_human;
use super::problem::{Problem, REPAIR, count_by_key, report_unreadable};
use super::snapshot::{Contents, Snapshot};
use crate::project::{self, Checkout, Project};
use crate::service::Access;
use crate::store::if_present;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// Fast enough for `status` and alerts, however much mail there is.
    Cheap,
    /// Also scans all stored mail, and checks FUSE and tmux. Only `doctor` runs these slow checks.
    Deep,
}

enum Check {
    Swarm(fn(&Snapshot) -> Vec<Problem>),
    /// Runs once for each readable mailbox. An error is reported as a problem of that mailbox.
    Mailbox(fn(&Snapshot, &Contents) -> io::Result<Vec<Problem>>),
}

const CHECKS: &[(Depth, Check)] = &[
    (Depth::Cheap, Check::Swarm(swarm::daemon)),
    (Depth::Deep, Check::Swarm(swarm::fuse_access)),
    (Depth::Cheap, Check::Swarm(swarm::daemon_warnings)),
    (Depth::Cheap, Check::Swarm(swarm::second_daemon)),
    (Depth::Cheap, Check::Swarm(swarm::stale_mounts)),
    (Depth::Cheap, Check::Swarm(swarm::worktrees)),
    (Depth::Cheap, Check::Swarm(swarm::unfinished_role_changes)),
    (Depth::Cheap, Check::Swarm(swarm::relay)),
    (Depth::Cheap, Check::Swarm(swarm::orphaned_mail)),
    (Depth::Cheap, Check::Swarm(swarm::unused_settings)),
    (Depth::Cheap, Check::Mailbox(swarm::failing_deliveries)),
    (Depth::Cheap, Check::Swarm(|snapshot| swarm::loops(snapshot).unwrap_or_default())),
    (Depth::Cheap, Check::Swarm(|snapshot| swarm::deadlock(snapshot).unwrap_or_default())),
    (Depth::Deep, Check::Swarm(run::machine_lacks)),
    (Depth::Cheap, Check::Swarm(run::holds)),
    (Depth::Cheap, Check::Swarm(run::failing_then)),
    (Depth::Cheap, Check::Mailbox(roles::stuck_work)),
    (Depth::Cheap, Check::Mailbox(roles::agents)),
    (Depth::Cheap, Check::Mailbox(roles::waiting_for_human)),
    (Depth::Cheap, Check::Mailbox(roles::relay_backlog)),
    (Depth::Cheap, Check::Mailbox(roles::approvals)),
    (Depth::Cheap, Check::Mailbox(roles::unsent)),
    (Depth::Cheap, Check::Mailbox(roles::failed_work)),
    (Depth::Cheap, Check::Swarm(swarm::wake_errors)),
    (Depth::Deep, Check::Swarm(swarm::tmux_sessions)),
    (Depth::Cheap, Check::Mailbox(files::bad_files)),
    (Depth::Deep, Check::Swarm(files::history)),
    (Depth::Deep, Check::Swarm(roles::git_locks)),
    (Depth::Deep, Check::Swarm(run::linked_git_files)),
];

/// Runs the checks up to `depth`. The problems are ordered by kind, and the most urgent of each kind come first.
pub fn find(snapshot: &Snapshot, depth: Depth) -> Vec<Problem> {
    let mut problems = Vec::new();
    for ((mailbox, access), contents) in snapshot.mailboxes.iter().zip(snapshot.read_all()) {
        if let (Access::Failed(error), _) | (_, Err(error)) = (access, contents) {
            report_unreadable(&mut problems, mailbox, error);
        }
    }
    for (_, check) in CHECKS.iter().filter(|(needed, _)| *needed <= depth) {
        match check {
            Check::Swarm(check) => problems.extend(check(snapshot)),
            Check::Mailbox(check) => {
                for contents in snapshot.contents() {
                    match if_present(check(snapshot, contents)) {
                        Ok(found) => problems.extend(found.unwrap_or_default()),
                        Err(error) => report_unreadable(&mut problems, &contents.mailbox, &error),
                    }
                }
            }
        }
    }
    problems.sort_by_key(|problem| problem.kind);
    problems
}

/// Runs every check for `doctor`, even if the project fails to load. Also returns a hint if wake-ups are off.
pub fn diagnose(checkout: &Checkout) -> anyhow::Result<(Vec<Problem>, Option<&'static str>)> {
    let problem = match Project::load(checkout.clone()) {
        Ok(project) => {
            let snapshot = Snapshot::new(project)?;
            let distinct = count_by_key(find(&snapshot, Depth::Deep), |it| format!("{}\n{}", it.text, it.cure));
            return Ok((distinct.into_iter().map(|(problem, _)| problem).collect(), snapshot.wake_hint()));
        }
        Err(error @ project::Error::OtherOwner { .. }) => return Err(error.into()),
        Err(project::Error::Relocated(relocation)) => Problem::of_swarm(&relocation.to_string(), REPAIR).repairable(),
        Err(error) => {
            Problem::of_swarm(&error.to_string(), "put that file right; a running daemon keeps its last good copy")
        }
    };
    Ok((vec![problem], None))
}
