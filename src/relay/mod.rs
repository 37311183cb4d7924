//! Carrying mail between machines, over NATS JetStream. `docs/machines.md` is its manual.
//!
//! The server may lose what it has acknowledged, so the sender's machine keeps the truth: it offers mail until the
//! other machine confirms it, and asks about it until it has ended. Everything here can be repeated without harm. So
//! there is one way to recover from anything, which is to begin a new session.

mod claims;
mod commits;
mod envelope;
mod error;
mod incoming;
mod outgoing;
mod pushes;
mod server;
mod session;
mod watcher;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use self::claims::Claimant;
pub use self::error::Error;
use self::error::Troubles;
use crate::project::Project;
use crate::swarmforge::Policy;
use crate::sys::{ProcessLock, process};

const MIN_PAUSE: Duration = Duration::from_millis(50);
const MAX_PAUSE: Duration = Duration::from_secs(2);

/// Runs until there is an error that waiting will not cure.
pub fn run(project: Project, take_over: bool) -> Error {
    let _lock = match ProcessLock::take(&project.checkout.relay_lock()) {
        Ok(Some(lock)) => lock,
        Ok(None) => return Error::AlreadyRunning,
        Err(error) => return error.into(),
    };
    process::share_one_heap();
    let troubles = Arc::new(Troubles::new(&project.checkout));
    let Err(error) = run_sessions(project, take_over, &troubles);
    troubles.stop(&error);
    error
}

fn run_sessions(mut project: Project, take_over: bool, troubles: &Arc<Troubles>) -> Result<Infallible, Error> {
    let (mut claimant, mut pause) = (Claimant::new(&project.checkout, take_over)?, MIN_PAUSE);
    loop {
        Policy::of(&project.settings).require_own_delivery().map_err(|_| Error::BesideHandoffd)?;
        let (runtime, start) =
            (tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?, Instant::now());
        let mut tasks = JoinSet::new();
        let Err(end) = runtime.block_on(session::run(&project, &mut claimant, troubles, &mut tasks));
        if let Error::Unreachable { .. } = end {
            troubles.disconnect(&end);
        }
        // This waits for any call on a mailbox, so mail is never taken in by two sessions at once.
        runtime.block_on(tasks.shutdown());
        runtime.shutdown_background();
        match end {
            Error::ProjectChanged | Error::EventsLost => log::info!("{end}"),
            Error::Unreachable { .. } => {}
            _ => return Err(end),
        }
        pause = if start.elapsed() > MAX_PAUSE * 5 { MIN_PAUSE } else { (pause * 2).min(MAX_PAUSE) };
        std::thread::sleep(pause);
        project = session::changed(&project).unwrap_or(project);
    }
}
