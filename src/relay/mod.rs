//! Carrying mail between machines, over NATS JetStream. `docs/machines.md` is its manual.
//!
//! The server may lose messages that it has acknowledged, so the sender's machine is the source of truth: it resends
//! mail until the other machine confirms it, and polls its state until it has ended. Every step is idempotent, so the
//! recovery from any error is the same: start a new session.

mod claims;
mod connection;
mod envelope;
mod error;
mod incoming;
mod outgoing;
mod pushes;
mod results;
mod server;
mod session;
mod watcher;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use self::claims::RelayIdentity;
use self::connection::{Connector, SECRET_ENV_VARS};
pub use self::error::Error;
use self::error::{ProblemReporter, Result};
use self::outgoing::OutgoingTask;
use self::server::Server;
use self::session::Session;
use self::watcher::MailWatcher;
use crate::handoff::RoleName;
use crate::project::Project;
use crate::project::remote::GitRemote;
use crate::swarmforge::Policy;
use crate::sys::{ProcessLock, process};

const MIN_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(2);

/// Runs the relay until it meets an error that a retry will not cure.
pub fn run(project: Project, take_over: bool) -> Error {
    let _lock = match ProcessLock::take(&project.checkout.relay_lock()) {
        Ok(Some(lock)) => lock,
        Ok(None) => return Error::AlreadyRunning,
        Err(error) => return error.into(),
    };
    process::limit_malloc_arenas();
    let problems = Arc::new(ProblemReporter::new(&project.checkout));
    let Err(error) = run_sessions(project, take_over, &problems);
    problems.stop(&error);
    error
}

fn run_sessions(mut project: Project, take_over: bool, problems: &Arc<ProblemReporter>) -> Result<Infallible> {
    let mut identity = RelayIdentity::new(&project.checkout, take_over)?;
    let mut connector = Connector::default();
    let mut backoff = MIN_BACKOFF;
    let mut was_refused = false;
    loop {
        Policy::of(&project.settings).require_own_delivery().map_err(|_| Error::BesideHandoffd)?;
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let start = Instant::now();
        let mut tasks = JoinSet::new();
        let Err(end) =
            runtime.block_on(run_session(&project, &mut connector, &mut identity, problems.clone(), &mut tasks));
        if let Error::Unreachable { .. } = end {
            problems.disconnect(&end);
        }
        // Stop the old tasks and wait for their mailbox calls, so that two sessions never receive mail at once.
        runtime.block_on(tasks.shutdown());
        runtime.shutdown_background();
        // A refusal may come of a race with another relay, as for making the stream, so it counts only if it repeats.
        let is_first_refusal = !std::mem::replace(&mut was_refused, matches!(end, Error::Refused { .. }));
        match end {
            Error::Refused { .. } if is_first_refusal => std::thread::sleep(MAX_BACKOFF / 4),
            Error::ProjectChanged | Error::EventsLost => log::info!("{end}"),
            Error::Unreachable { .. } => {}
            _ => return Err(end),
        }
        backoff = if start.elapsed() > MAX_BACKOFF * 5 { MIN_BACKOFF } else { (backoff * 2).min(MAX_BACKOFF) };
        std::thread::sleep(backoff);
        project = session::reload_if_changed(&project).unwrap_or(project);
    }
}

/// Connects to the NATS server and spawns the relay's async tasks in `tasks`. Returns when any of them ends.
async fn run_session(
    project: &Project,
    connector: &mut Connector,
    identity: &mut RelayIdentity,
    problems: Arc<ProblemReporter>,
    tasks: &mut JoinSet<Result<Infallible>>,
) -> Result<Infallible> {
    let settings = project.settings.relay.as_ref().ok_or(Error::NoSettings)?;
    let git_remote = settings.git_remote.clone().ok_or(Error::NoGitRemote)?;
    let addresses = session::shared_addresses(project);
    if addresses.is_empty() {
        return Err(Error::NothingToRelay);
    }
    let (client, mut ended) = connector.connect(settings).await?;
    let set_up = async {
        connector.check_jetstream(settings, &client).await?;
        let server = Server::open(settings, client.clone()).await?;
        let consumers = identity.claim(&server, &addresses).await?;
        Ok::<_, Error>((server, consumers))
    };
    let (server, consumers) = tokio::select! {
        Some(error) = ended.recv() => return Err(error),
        ready = set_up => ready?,
    };
    problems.connect();
    log::info!("connected to {} for {}", settings.url, RoleName::join(&addresses, ", "));

    let git = GitRemote::new(&project.checkout, settings.swarm.clone(), git_remote, &SECRET_ENV_VARS);
    let queues = project.elsewhere().map(|role| (role.name.clone(), Arc::default())).collect();
    let last_serial = identity.last_serial.clone();
    let session = Arc::new(Session { project: project.clone(), addresses, server, git, problems, queues, last_serial });
    let watcher = Arc::new(MailWatcher::new(session.clone())?);
    watcher.rescan()?;
    for (address, consumer) in session.addresses.iter().zip(consumers) {
        tasks.spawn(incoming::run(session.clone(), address.clone(), consumer));
    }
    for (address, queue) in &session.queues {
        tasks.spawn(OutgoingTask::new(session.clone(), address.clone(), queue.clone())?.run(watcher.clone()));
    }
    tokio::select! {
        Some(error) = ended.recv() => Err(error),
        ended = watcher.run() => ended,
        Some(ended) = tasks.join_next() => ended.map_err(std::io::Error::other)?,
    }
}
