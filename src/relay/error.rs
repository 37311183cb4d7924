//! The relay's errors, which end its connection, and the reporting of lesser problems, which only delay mail.

use std::fmt::Display;
use std::io;

use async_nats::jetstream::{self, ErrorCode};
use parking_lot::Mutex;

use crate::handoff::{RoleName, SWARMFORGE_DELIVERS};
use crate::inspect::relay_state::RelayState;
use crate::project::Checkout;
use crate::sys::text::printable;

/// The oldest supported NATS server: the first that can reject a second message on a subject, as deduplication needs.
pub(super) const OLDEST_SERVER: &str = "2.9.2";

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the relay's connection ended. The relay reconnects after `Unreachable`, `ProjectChanged` or `EventsLost`.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach {url}: {cause}")]
    Unreachable { url: String, cause: String },
    #[error("the roles or settings have changed")]
    ProjectChanged,
    #[error("more has changed than the kernel could tell of, so everything is read again")]
    EventsLost,
    #[error("swarmforge/handoff-fs.toml has no [relay] table; add one with url, swarm, roles and git_remote")]
    NoSettings,
    #[error("set git_remote under [relay]; commits that nobody has reviewed are pushed there, so name a private one")]
    NoGitRemote,
    #[error("{SWARMFORGE_DELIVERS}")]
    BesideHandoffd,
    #[error("a relay is already running for this checkout")]
    AlreadyRunning,
    #[error("`roles` under [relay] has no role of this machine; list those of every machine")]
    NothingToRelay,
    #[error("the url {url} cannot be used: {cause}")]
    BadUrl { url: String, cause: String },
    #[error("{variable} cannot be used: {cause}")]
    BadVariable { variable: &'static str, cause: String },
    #[error(
        "{url} has refused the password or token (authorization violation); \
         check NATS_TOKEN, NATS_USER and NATS_PASSWORD, NATS_NKEY or NATS_CREDS"
    )]
    NotAuthorized { url: String },
    #[error("TLS with {url} has failed: {cause}; check NATS_CA, NATS_CERT and NATS_KEY, and the name in the url")]
    Tls { url: String, cause: String },
    #[error(
        "{url} has no JetStream; start nats-server with -js or, if it is a leaf node, see that it reaches its hub's"
    )]
    NoJetStream { url: String },
    #[error("the account that {url} has given us has no JetStream; enable it there, or use other credentials")]
    AccountWithoutJetStream { url: String },
    #[error("{url} refuses what the relay needs: {}; change that account's permissions or limits", printable(cause))]
    Refused { url: String, cause: String },
    #[error(
        "{url} is not only on loopback and lets anyone in, so whoever reaches it could give your agents tasks; \
         give it a token, or set `trusted_network = true` under [relay]"
    )]
    OpenServer { url: String },
    #[error("{url} is nats-server {version}, and the relay needs {OLDEST_SERVER} or later")]
    OldServer { url: String, version: String },
    #[error("the stream {0} was not made by a relay; delete it, or choose another `swarm`")]
    ForeignStream(String),
    #[error(
        "{role} is already claimed by another machine ({holder}); a role lives on one machine, so remove it here, \
         or run `handoff-fs relay --take-over` if it has moved"
    )]
    Claimed { role: RoleName, holder: String },
    #[error("the person is at another machine ({holder}); list the same role first in `roles` on every machine")]
    PersonClaimed { holder: String },
    #[error("the relay cannot go on: {0}")]
    Local(#[from] io::Error),
}

impl Error {
    pub(super) fn unreachable(url: &str, cause: impl Display) -> Self {
        Self::Unreachable { url: url.to_owned(), cause: cause.to_string() }
    }

    /// Classifies JetStream's refusal to make a stream or a consumer.
    pub(super) fn of_jetstream(url: &str, error: &jetstream::Error) -> Self {
        /// A cluster is not ready, the server has lost its data, or another relay has been faster.
        const TRANSIENT: [ErrorCode; 9] = [
            ErrorCode::CLUSTER_NOT_AVAILABLE,
            ErrorCode::CLUSTER_NOT_LEADER,
            ErrorCode::CLUSTER_INCOMPLETE,
            ErrorCode::CLUSTER_NO_PEERS,
            ErrorCode::JETSTREAM_NOT_ENABLED,
            ErrorCode::STREAM_OFFLINE,
            ErrorCode::STREAM_NOT_FOUND,
            ErrorCode::STREAM_NAME_EXIST,
            ErrorCode::CONSUMER_WQ_CONSUMER_NOT_UNIQUE,
        ];
        if TRANSIENT.contains(&error.error_code()) {
            return Self::unreachable(url, error);
        }
        Self::Refused { url: url.to_owned(), cause: error.to_string() }
    }
}

/// Tells the log and `status` what is delaying mail: once when a problem begins, and once when it ends.
pub(super) struct ProblemReporter {
    checkout: Checkout,
    state: Mutex<RelayState>,
}

impl ProblemReporter {
    pub fn new(checkout: &Checkout) -> Self {
        let reporter = Self { checkout: checkout.clone(), state: Mutex::default() };
        reporter.save(&RelayState::default());
        reporter
    }

    /// Records that the relay has connected, and clears old problems. Those that remain will be reported again.
    pub fn connect(&self) {
        self.change(|state| *state = RelayState { is_connected: true, ..RelayState::default() });
    }

    pub fn disconnect(&self, error: &Error) {
        self.change(|state| state.is_connected = false);
        self.set("the server", Some(error.to_string()));
    }

    pub fn stop(&self, error: &Error) {
        self.change(|state| *state = RelayState { stopped_by: Some(error.to_string()), ..RelayState::default() });
    }

    /// Sets the current problem for `subject`, or clears it with `None`. `status` prints the text after "the relay".
    pub fn set(&self, subject: &str, problem: Option<String>) {
        self.change(|state| {
            let previous = state.troubles.remove(subject);
            if let Some(problem) = problem {
                if previous.as_ref() != Some(&problem) {
                    log::warn!("{problem}");
                }
                state.troubles.insert(subject.to_owned(), problem);
            } else if previous.is_some() {
                log::info!("the trouble with {subject} is over");
            }
        });
    }

    fn change(&self, change: impl FnOnce(&mut RelayState)) {
        let mut state = self.state.lock();
        let before = state.clone();
        change(&mut state);
        if *state != before {
            self.save(&state);
        }
    }

    fn save(&self, state: &RelayState) {
        let json = serde_json::to_vec(state).map_err(Into::into);
        if let Err(error) = json.and_then(|json| self.checkout.save_relay_state(&json)) {
            log::warn!("cannot tell `status` how the relay stands: {error}");
        }
    }
}
