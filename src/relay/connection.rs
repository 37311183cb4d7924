//! Connecting to the NATS server, and telling transient errors from permanent ones.

use std::error::Error as _;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, io};

use async_nats::jetstream::context::RequestErrorKind;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::{self, ErrorCode};
use async_nats::{Client, ConnectError, ConnectErrorKind, ConnectOptions, Event, ServerAddr, ServerError, rustls};
use serde::de::IgnoredAny;
use tokio::sync::mpsc::{self, Receiver};
use tokio::time::{Instant, sleep};

use super::error::{Error, OLDEST_SERVER, Result};
use super::server::stream_name;
use crate::project::RelaySettings;

/// How often to ping the NATS server. Three unanswered pings end the connection.
const PING_INTERVAL: Duration = Duration::from_secs(3);
/// How long JetStream may be absent before that counts as permanent. A leaf node needs a moment to find its hub.
const JETSTREAM_GRACE: Duration = Duration::from_secs(3);

/// The variables that hold secrets, which the programs that the relay starts must not inherit.
pub(super) const SECRET_ENV_VARS: [&str; 3] = ["NATS_TOKEN", "NATS_USER", "NATS_PASSWORD"];

/// What the relay has learnt of its server in earlier connections.
#[derive(Default)]
pub(super) struct Connector {
    /// Whether to begin with the TLS handshake. A server that wants that says nothing, so each silence flips this.
    is_tls_first: bool,
    /// Whether JetStream has been reached through a server that has none itself, and so can lose it for a while.
    is_behind_leaf_node: bool,
}

impl Connector {
    /// Connects. The receiver gets the error with which the connection ends, or becomes useless.
    pub async fn connect(&mut self, settings: &RelaySettings) -> Result<(Client, Receiver<Error>)> {
        let url = &settings.url;
        let (end, ended) = mpsc::channel(1);
        let own_url = url.clone();
        let options = self.options(with_credentials(ConnectOptions::new())?)?.event_callback(move |event| {
            error_of(&own_url, event).into_iter().for_each(|error| _ = end.try_send(error));
            std::future::ready(())
        });
        let client = options.connect(url).await.map_err(|error| self.explain(url, &error))?;
        let info = client.server_info();
        if parse_version(&info.version) < parse_version(OLDEST_SERVER) {
            return Err(Error::OldServer { url: url.clone(), version: info.version });
        }
        if !settings.trusted_network && !is_on_loopback(url, &info.host).await {
            self.refuse_if_open(url).await?;
        }
        Ok((client, ended))
    }

    fn options(&self, mut options: ConnectOptions) -> Result<ConnectOptions> {
        if let Some((authority, _)) = env_file("NATS_CA")? {
            options = options.add_root_certificates(authority).require_tls(true);
        }
        if self.is_tls_first {
            options = options.tls_first();
        }
        let has_tried = AtomicBool::new(false);
        // Never reconnect: new mail could overtake messages that the server lost in the meantime.
        let delay = move |_| if has_tried.swap(true, Ordering::Relaxed) { Duration::MAX } else { Duration::ZERO };
        Ok(options.name("handoff-fs").ping_interval(PING_INTERVAL).reconnect_delay_callback(delay))
    }

    /// Tries to get in with no credentials. What a server says of itself does not settle that.
    async fn refuse_if_open(&self, url: &str) -> Result<()> {
        match self.options(ConnectOptions::new())?.connect(url).await {
            Ok(_) => Err(Error::OpenServer { url: url.to_owned() }),
            Err(error) if is_not_authorized(&error) || is_tls_failure(&error) => Ok(()),
            // Any other failure, such as a full server, does not show that strangers are kept out.
            Err(error) => Err(Error::unreachable(url, format!("cannot check that it needs credentials: {error}"))),
        }
    }

    fn explain(&mut self, url: &str, error: &ConnectError) -> Error {
        let (url, cause) = (url.to_owned(), error.to_string());
        let is_wrong_guess = self.is_tls_first
            && (error.kind() == ConnectErrorKind::Tls
                || matches!(tls_cause(error), Some(rustls::Error::InvalidMessage(_))));
        if is_wrong_guess || error.kind() == ConnectErrorKind::TimedOut {
            self.is_tls_first = !self.is_tls_first;
            return Error::Unreachable { url, cause };
        }
        match error.kind() {
            _ if is_not_authorized(error) => Error::NotAuthorized { url },
            ConnectErrorKind::ServerParse => Error::BadUrl { url, cause },
            _ if is_tls_failure(error) => Error::Tls { url, cause },
            _ => Error::Unreachable { url, cause },
        }
    }

    /// Asks JetStream itself whether it is there, since a server can pass its requests on to another.
    pub async fn check_jetstream(&mut self, settings: &RelaySettings, client: &Client) -> Result<()> {
        const ABSENT: [ErrorCode; 2] = [ErrorCode::JETSTREAM_NOT_ENABLED, ErrorCode::JETSTREAM_NOT_ENABLED_FOR_ACCOUNT];
        let (url, start) = (settings.url.clone(), Instant::now());
        let is_local = client.server_info().jetstream;
        while start.elapsed() < JETSTREAM_GRACE {
            let subject = format!("STREAM.INFO.{}", stream_name(settings));
            match jetstream::new(client.clone()).request::<_, _, Response<IgnoredAny>>(subject, &()).await {
                Ok(Response::Err { error }) if ABSENT.contains(&error.error_code()) => {}
                Ok(_) => {
                    self.is_behind_leaf_node = !is_local;
                    return Ok(());
                }
                Err(error) if error.kind() == RequestErrorKind::NoResponders && !self.is_behind_leaf_node => {}
                Err(error) => return Err(Error::unreachable(&url, error)),
            }
            sleep(JETSTREAM_GRACE / 10).await;
        }
        Err(if is_local { Error::AccountWithoutJetStream { url } } else { Error::NoJetStream { url } })
    }
}

fn is_not_authorized(error: &ConnectError) -> bool {
    matches!(error.kind(), ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation)
}

fn is_tls_failure(error: &ConnectError) -> bool {
    error.kind() == ConnectErrorKind::Tls || tls_cause(error).is_some()
}

fn tls_cause(error: &ConnectError) -> Option<&rustls::Error> {
    error.source()?.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref()
}

fn error_of(url: &str, event: Event) -> Option<Error> {
    /// The server reports these as events, and the request that caused one only times out.
    const FATAL: [&str; 3] = ["permissions violation", "maximum payload", "maximum subscriptions"];
    match event {
        Event::Disconnected => Some(Error::unreachable(url, "the connection was lost")),
        Event::ServerError(ServerError::Other(cause)) if FATAL.iter().any(|it| cause.to_lowercase().contains(it)) => {
            Some(Error::Refused { url: url.to_owned(), cause })
        }
        _ => None,
    }
}

/// Whether the server is reached by loopback, and listens only there. `listens_on` is the host that it reports.
async fn is_on_loopback(url: &str, listens_on: &str) -> bool {
    let Ok(server) = url.parse::<ServerAddr>() else { return false };
    let (Ok(reached), Ok(listening)) = (server.socket_addrs().await, tokio::net::lookup_host((listens_on, 0)).await)
    else {
        return false;
    };
    reached.chain(listening).all(|address| address.ip().to_canonical().is_loopback())
}

fn parse_version(version: &str) -> Vec<u32> {
    version.split(['.', '-']).map_while(|part| part.parse().ok()).collect()
}

/// Reads credentials from the same environment variables as the NATS command line.
fn with_credentials(options: ConnectOptions) -> Result<ConnectOptions> {
    let [token, user, password] = SECRET_ENV_VARS.map(env_value);
    let mut options = match (user?, password?, token?) {
        (Some(user), Some(password), _) => options.user_and_password(user, password),
        (None, Some(_), _) => return Err(bad_variable("NATS_PASSWORD", "NATS_USER is not set")),
        // Treat a user name without a password as a token, as NATS's own tools do.
        (_, None, Some(token)) | (Some(token), None, None) => options.token(token),
        (None, None, None) => options,
    };
    if let Some((_, text)) = env_file("NATS_CREDS")? {
        options = options.credentials(&text).map_err(|error| bad_variable("NATS_CREDS", error))?;
    }
    if let Some((_, seed)) = env_file("NATS_NKEY")? {
        options = options.nkey(seed.trim().to_owned());
    }
    match (env_file("NATS_CERT")?, env_file("NATS_KEY")?) {
        (Some((cert, _)), Some((key, _))) => Ok(options.add_client_certificate(cert, key).require_tls(true)),
        (Some(_), None) => Err(bad_variable("NATS_CERT", "NATS_KEY is not set")),
        (None, Some(_)) => Err(bad_variable("NATS_KEY", "NATS_CERT is not set")),
        (None, None) => Ok(options),
    }
}

fn env_value(variable: &'static str) -> Result<Option<String>> {
    let value = std::env::var_os(variable).filter(|value| !value.is_empty());
    value.map(|value| value.into_string().map_err(|_| bad_variable(variable, "it is not UTF-8"))).transpose()
}

/// Returns the path and text of the file that an environment variable names. Errors omit the value: it may be a secret.
fn env_file(name: &'static str) -> Result<Option<(PathBuf, String)>> {
    let Some(path) = env_value(name)? else { return Ok(None) };
    let text = fs::read_to_string(&path).map_err(|why| bad_variable(name, format!("it must name a file: {why}")))?;
    Ok(Some((path.into(), text)))
}

fn bad_variable(variable: &'static str, cause: impl Display) -> Error {
    Error::BadVariable { variable, cause: cause.to_string() }
}
