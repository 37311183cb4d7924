//! The state that the relay's async tasks share. It lasts until the connection ends or the roles or settings change.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::block_in_place;

use super::ProblemReporter;
use super::server::Server;
use crate::handoff::{Handoff, RemoteStatus, RoleName, header};
use crate::project::remote::{self, GitRemote};
use crate::project::{Project, Role, RoleKind};
use crate::queue::CopyId;
use crate::service::Agent;
use crate::service::relaying::{RelayCall, RelayResponse};

/// The wait before retrying a step that failed on this machine.
pub(super) const RETRY_DELAY: Duration = Duration::from_secs(2);

pub(super) struct Session {
    pub project: Project,
    /// The addresses of this machine that the other machines know.
    pub addresses: Vec<RoleName>,
    pub server: Server,
    pub git: GitRemote,
    pub problems: Arc<ProblemReporter>,
    /// For each address on another machine, the job queue of the async task that sends to it.
    pub queues: BTreeMap<RoleName, Arc<JobQueue>>,
    /// The `serial` of the last status that this machine has read.
    pub last_serial: Arc<AtomicU64>,
}

impl Session {
    /// Queues a job for the async task that sends to `address`. Does nothing unless `address` is on another machine.
    pub fn add_job<T>(&self, address: &RoleName, add: impl FnOnce(&mut Jobs) -> T) {
        if let Some(queue) = self.queues.get(address) {
            add(&mut queue.jobs.lock());
            queue.added.notify_one();
        }
    }

    /// Makes a call on the mailbox of `role`. If the call fails, `status` says why until a later call succeeds.
    pub fn call(&self, role: &RoleName, call: RelayCall) -> Option<RelayResponse> {
        let agent = Agent::of_role(&self.project, self.project.mailbox_owner(role).ok()?);
        let response = block_in_place(|| agent.relay(call));
        let subject = format!("the mailbox of {role}");
        self.problems.set(&subject, response.as_ref().err().map(|error| format!("cannot use {subject}: {error}")));
        response.ok()
    }

    /// Reads how the mail with these `ids` stands, which has come to `role`. On an error, a later poll makes up for it.
    pub fn statuses(&self, role: &RoleName, ids: Vec<String>) -> Vec<RemoteStatus> {
        // Take the number before the mail is read, so that a later state never has a lower one.
        let serial = self.last_serial.fetch_add(1, Ordering::Relaxed).wrapping_add(1);
        let Some(RelayResponse::Statuses(found)) = self.call(role, RelayCall::Statuses(ids)) else {
            return Vec::new();
        };
        found.into_iter().map(|status| RemoteStatus { serial, ..status }).collect()
    }

    /// Returns the commit to push or fetch for mail to `address`. With no git remote, mail goes without its base.
    pub fn commit_to_transfer<'a>(&self, mail: &'a Handoff, address: &RoleName) -> Option<&'a str> {
        let commit = self.project.commit_to_relay(mail, address)?;
        (mail.get(header::COMMIT).is_some() || block_in_place(|| self.git.exists())).then_some(commit)
    }

    /// Shows a failed git push or fetch (`verb`) for `address` in `status`. Any other result clears that problem.
    pub fn report_transfer(&self, address: &RoleName, verb: &str, result: &Result<(), remote::Error>) {
        let problem = match result {
            Err(remote::Error::Git(error)) => Some(format!("cannot {verb} a commit for {address}: {error}")),
            _ => None,
        };
        self.problems.set(&format!("{verb}ing for {address}"), problem);
    }
}

#[derive(Default)]
pub(super) struct JobQueue {
    pub jobs: Mutex<Jobs>,
    pub added: Notify,
}

/// The pending jobs of the async task that sends to one address on another machine.
#[derive(Default)]
pub(super) struct Jobs {
    /// New mail for the address: paths in `inbox/new/` of its mailbox on this machine.
    pub arrivals: BTreeSet<PathBuf>,
    /// The mail received from this address whose current state must be reported back to it.
    pub to_report: BTreeSet<CopyId>,
    pub has_mail_ended: bool,
    pub is_review_due: bool,
}

/// Returns the addresses of this machine that the other machines know.
pub(super) fn shared_addresses(project: &Project) -> Vec<RoleName> {
    let is_shared = |role: &&Role| match role.kind {
        RoleKind::Agent | RoleKind::Pool => project.settings.shared_addresses().contains(&role.name),
        kind => kind == RoleKind::Human && project.settings.relay.is_some(),
    };
    project.everyone().filter(is_shared).map(|role| role.name.clone()).collect()
}

/// Reloads the project, and returns it if it has changed and can still be relayed.
///
/// A mistake in the settings must not stop the relay, nor must an agent that checks out an older commit.
pub(super) fn reload_if_changed(project: &Project) -> Option<Project> {
    let new = Project::load_and_prepare(project.checkout.clone()).ok()?;
    (new != *project && !shared_addresses(&new).is_empty()).then_some(new)
}
