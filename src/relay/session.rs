//! All that runs while one connection lasts, for one version of the roles and settings.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::{JoinSet, block_in_place};

use super::claims::Claimant;
use super::commits::Commits;
use super::error::Result;
use super::outgoing::{Chores, Lane, Todo};
use super::server::Server;
use super::watcher::Lookout;
use super::{Error, Troubles, incoming};
use crate::handoff::RoleName;
use crate::project::{Project, Role, RoleKind};
use crate::service::Agent;
use crate::service::relaying::{RelayCall, RelayResponse};

pub(super) struct Session {
    pub project: Project,
    /// The addresses of this machine that the others know.
    pub addresses: Vec<RoleName>,
    pub server: Server,
    pub commits: Commits,
    pub lookout: Lookout,
    pub troubles: Arc<Troubles>,
    /// For each address elsewhere.
    pub chores: BTreeMap<RoleName, Chores>,
}

/// For what has failed on this machine.
pub(super) const RETRY_GAP: Duration = Duration::from_secs(2);

/// The addresses of this machine that the others know.
fn shared_addresses(project: &Project) -> Vec<RoleName> {
    let is_shared = |role: &&Role| match role.kind {
        RoleKind::Agent | RoleKind::Pool => project.settings.shared_addresses().contains(&role.name),
        kind => kind == RoleKind::Human && project.settings.relay.is_some(),
    };
    project.everyone().filter(is_shared).map(|role| role.name.clone()).collect()
}

/// The project as it is now, if that has changed and can be relayed.
///
/// A slip in editing the settings must not stop the relay, nor must an agent that checks out an older commit.
pub(super) fn changed(project: &Project) -> Option<Project> {
    Project::load_and_prepare(project.checkout.clone())
        .ok()
        .filter(|new| new != project && !shared_addresses(new).is_empty())
}

/// Ends when any of its tasks does.
pub(super) async fn run(
    project: &Project,
    claimant: &mut Claimant,
    troubles: &Arc<Troubles>,
    tasks: &mut JoinSet<Result<Infallible>>,
) -> Result<Infallible> {
    let settings = project.settings.relay.as_ref().ok_or(Error::NoSettings)?;
    let addresses = Some(shared_addresses(project)).filter(|all| !all.is_empty()).ok_or(Error::NothingToRelay)?;
    let server = Server::connect(settings).await?;
    let consumers = claimant.claim(&server, &addresses).await?;
    troubles.connect();
    log::info!("connected to {} for {}", settings.url, RoleName::join(&addresses, ", "));

    let session = Arc::new(Session {
        project: project.clone(),
        addresses: addresses.clone(),
        server,
        commits: Commits::new(project.checkout.root.clone(), settings),
        lookout: Lookout::new()?,
        troubles: troubles.clone(),
        chores: project.elsewhere().map(|role| (role.name.clone(), Chores::default())).collect(),
    });
    session.lookout.cover(&session)?;
    for (address, consumer) in addresses.into_iter().zip(consumers) {
        tasks.spawn(incoming::run(session.clone(), address, consumer));
    }
    for address in session.chores.keys() {
        tasks.spawn(Lane::new(session.clone(), address.clone())?.run());
    }
    tokio::select! {
        lost = session.server.lose_connection() => Err(lost),
        ended = session.lookout.run(&session) => ended,
        Some(ended) = tasks.join_next() => ended.map_err(io::Error::other)?,
    }
}

impl Session {
    /// An address that is not elsewhere has no lane, and needs nothing.
    pub fn add_chore<T>(&self, address: &RoleName, add: impl FnOnce(&mut Todo) -> T) {
        if let Some(chores) = self.chores.get(address) {
            chores.add(add);
        }
    }

    /// Asks the mailbox of `role`. If that fails, `status` says why until a later call succeeds.
    pub fn call(&self, role: &RoleName, call: RelayCall) -> Option<RelayResponse> {
        let (agent, subject) =
            (Agent::of_role(&self.project, self.project.anyone(role).ok()?), format!("the mailbox of {role}"));
        let answer = block_in_place(|| agent.relay(call));
        match &answer {
            Ok(_) => self.troubles.clear(&subject),
            Err(error) => self.troubles.set(&subject, format!("cannot use {subject}: {error}")),
        }
        answer.ok()
    }
}
