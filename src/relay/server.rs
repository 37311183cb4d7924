//! One connection to the NATS server, and the swarm's JetStream stream on it.
//!
//! The stream is a work queue with a consumer for each address. A message's subject ends in a hash of its bytes, and a
//! subject holds only one message. So publishing is idempotent, however long ago the first attempt was.

use std::error::Error as _;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, io};

use async_nats::jetstream::consumer::PullConsumer;
use async_nats::jetstream::context::PublishError;
use async_nats::jetstream::object_store::{self, GetErrorKind, ObjectStore};
use async_nats::jetstream::stream::{self, DiscardPolicy, RetentionPolicy, Stream};
use async_nats::jetstream::{self, ErrorCode, Message};
use async_nats::{ConnectError, ConnectErrorKind, ConnectOptions, Event};
use futures_util::StreamExt;
use tokio::io::AsyncReadExt;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::Error;
use super::envelope::{DecodeError, Envelope, MAX_BYTES};
use super::error::{OLDEST_SERVER, Result};
use crate::handoff::{RoleName, name};
use crate::project::RelaySettings;

/// How often to ping the NATS server. Three unanswered pings end the connection.
const PING_INTERVAL: Duration = Duration::from_secs(3);
/// How long one pull request waits for a message.
pub(super) const PULL_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the server may take to store or deliver one message, allowing for a slow network.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Server {
    settings: RelaySettings,
    jetstream: jetstream::Context,
    pub stream: Stream,
    objects: ObjectStore,
    max_payload: usize,
    disconnected: Arc<Notify>,
}

impl Server {
    /// Connects, and creates the stream and the object store if they do not exist.
    pub async fn connect(settings: &RelaySettings) -> Result<Self> {
        let url = &settings.url;
        let unreachable = |cause: &dyn Display| Error::Unreachable { url: url.clone(), cause: cause.to_string() };
        let has_tried = AtomicBool::new(false);
        let disconnected = Arc::new(Notify::new());
        let on_disconnect = disconnected.clone();
        let options = credentials_from_environment()?
            .name("handoff-fs")
            .ping_interval(PING_INTERVAL)
            // Never reconnect: new mail could overtake messages that the server lost in the meantime.
            .reconnect_delay_callback(move |_| {
                if has_tried.swap(true, Ordering::Relaxed) { Duration::MAX } else { Duration::ZERO }
            })
            .event_callback(move |event| {
                if let Event::Disconnected = event {
                    on_disconnect.notify_one();
                }
                std::future::ready(())
            });
        let client = options.connect(url).await.map_err(|error| explain_connect_error(url, &error))?;
        let info = client.server_info();
        if parse_version(&info.version) < parse_version(OLDEST_SERVER) {
            return Err(Error::OldServer { url: url.clone(), version: info.version });
        }
        if !info.jetstream {
            return Err(Error::NoJetStream { url: url.clone() });
        }
        let mut jetstream = jetstream::new(client);
        let name = format!("handoff-fs-{}", settings.swarm);
        let config = stream::Config {
            name: name.clone(),
            subjects: vec![format!("handoff-fs.{}.>", settings.swarm)],
            retention: RetentionPolicy::WorkQueue,
            max_messages_per_subject: 1,
            discard: DiscardPolicy::New,
            discard_new_per_subject: true,
            ..stream::Config::default()
        };
        let stream = jetstream.get_or_create_stream(config).await.map_err(|error| unreachable(&error))?;
        if stream.cached_info().config.retention != RetentionPolicy::WorkQueue {
            return Err(Error::ForeignStream(name));
        }
        let config = object_store::Config { bucket: name.clone(), ..Default::default() };
        let objects = match jetstream.get_object_store(&name).await {
            Ok(objects) => objects,
            Err(_) => jetstream.create_object_store(config).await.map_err(|error| unreachable(&error))?,
        };
        jetstream.set_timeout(MESSAGE_TIMEOUT);
        Ok(Self { settings: settings.clone(), jetstream, stream, objects, max_payload: info.max_payload, disconnected })
    }

    pub async fn wait_for_disconnect(&self) -> Error {
        self.disconnected.notified().await;
        self.unreachable("the connection was lost")
    }

    pub fn unreachable(&self, cause: impl Display) -> Error {
        Error::Unreachable { url: self.settings.url.clone(), cause: cause.to_string() }
    }

    /// Returns the NATS subject for `address` that ends in `last`. The address is in hex, since it may contain a dot.
    pub fn subject(&self, address: &RoleName, last: impl Display) -> String {
        format!("handoff-fs.{}.{}.{last}", self.settings.swarm, hex(address))
    }

    /// Publishes a message for `address` on the NATS stream. Returns false if the stream already has the same message.
    pub async fn publish(&self, address: &RoleName, envelope: &Envelope) -> Result<bool> {
        let mut payload = envelope.encode().map_err(io::Error::from)?;
        let key = name::fingerprint([address.as_str().as_bytes(), &payload].concat());
        if payload.len() > self.max_payload {
            let name = key.to_string();
            if !self.objects.info(&name).await.is_ok_and(|stored| !stored.deleted) {
                let stored = self.objects.put(name.as_str(), &mut payload.as_slice()).await;
                stored.map_err(|error| self.unreachable(error))?;
            }
            payload = Envelope::Stored { key }.encode().map_err(io::Error::from)?;
        }
        let sent = self.jetstream.publish(self.subject(address, key), payload.into()).await;
        match sent.map_err(|error| self.unreachable(error))?.await {
            Ok(_) => Ok(true),
            Err(error) if is_subject_taken(&error) => Ok(false),
            Err(error) => Err(self.unreachable(error)),
        }
    }

    /// Waits for the consumer's next message. The server redelivers a message until it is acknowledged.
    pub async fn next(&self, consumer: &PullConsumer) -> Result<Message> {
        loop {
            let pull = consumer.batch().max_messages(1).expires(PULL_TIMEOUT);
            let mut batch = pull.messages().await.map_err(|error| self.unreachable(error))?;
            if let Some(message) = batch.next().await {
                return message.map_err(|error| self.unreachable(error));
            }
        }
    }

    /// Decodes a message, fetching it from the object store if need be. The outer error ends the session.
    pub async fn decode(&self, message: &Message) -> Result<Result<Envelope, DecodeError>> {
        let key = match Envelope::decode(&message.payload) {
            Ok(Envelope::Stored { key }) => key,
            whole => return Ok(whole),
        };
        let mut object = match self.objects.get(key.to_string()).await {
            Ok(object) if object.info.size > MAX_BYTES => return Ok(Err(DecodeError::TooLarge(object.info.size))),
            Ok(object) => object.take(MAX_BYTES as u64 + 1),
            Err(error) if matches!(error.kind(), GetErrorKind::TimedOut | GetErrorKind::ConsumerCreate) => {
                return Err(self.unreachable(error));
            }
            Err(_) => return Ok(Err(DecodeError::Missing)),
        };
        let mut bytes = Vec::new();
        // Read the object, treating a timeout as a missing chunk: a lost connection would have ended the session first.
        loop {
            match timeout(MESSAGE_TIMEOUT, object.read_buf(&mut bytes)).await {
                Ok(Ok(0)) => return Ok(Envelope::decode(&bytes)),
                Ok(Ok(_)) => {}
                Ok(Err(_)) | Err(_) => return Ok(Err(DecodeError::Missing)),
            }
        }
    }

    /// Acknowledges a message, which removes it from the stream, and deletes its stored object.
    pub async fn acknowledge(&self, message: &Message) -> Result<()> {
        if let Ok(Envelope::Stored { key }) = Envelope::decode(&message.payload) {
            // Ignore a failed delete: the object may be gone already.
            let _ = self.objects.delete(key.to_string()).await;
        }
        let acknowledged = timeout(MESSAGE_TIMEOUT, message.double_ack()).await;
        acknowledged.map_err(|error| self.unreachable(error))?.map_err(|error| self.unreachable(error))
    }
}

/// Whether a publish failed as a duplicate. This reads the error text, as all failures to store share one error code.
fn is_subject_taken(error: &PublishError) -> bool {
    let Some(cause) = error.source().and_then(|cause| cause.downcast_ref::<jetstream::Error>()) else { return false };
    cause.error_code() == ErrorCode::STREAM_STORE_FAILED && cause.to_string().contains("per subject")
}

fn explain_connect_error(url: &str, error: &ConnectError) -> Error {
    let url = url.to_owned();
    let cause = error.to_string();
    let io_error = error.source().and_then(|cause| cause.downcast_ref::<io::Error>());
    let is_tls_error = io_error.is_some_and(|error| error.kind() == io::ErrorKind::InvalidData);
    match error.kind() {
        ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => Error::NotAuthorized { url },
        ConnectErrorKind::ServerParse => Error::BadUrl { url, cause },
        kind if kind == ConnectErrorKind::Tls || is_tls_error => Error::Tls { url, cause },
        _ => Error::Unreachable { url, cause },
    }
}

fn parse_version(version: &str) -> Vec<u32> {
    version.split(['.', '-']).map_while(|part| part.parse().ok()).collect()
}

pub(super) fn hex(address: &RoleName) -> String {
    address.as_str().bytes().map(|byte| format!("{byte:02x}")).collect()
}

/// The variables that hold secrets, which the programs that the relay starts must not inherit.
pub(super) const SECRET_ENV_VARS: [&str; 3] = ["NATS_TOKEN", "NATS_USER", "NATS_PASSWORD"];

/// Reads credentials from the same environment variables as the NATS command line.
fn credentials_from_environment() -> Result<ConnectOptions> {
    let [token, user, password] = SECRET_ENV_VARS.map(env_value);
    let mut options = match (user?, password?, token?) {
        (Some(user), Some(password), _) => ConnectOptions::with_user_and_password(user, password),
        (None, Some(_), _) => return Err(bad_variable("NATS_PASSWORD", "NATS_USER is not set")),
        // Treat a user name without a password as a token, as NATS's own tools do.
        (_, None, Some(token)) | (Some(token), None, None) => ConnectOptions::with_token(token),
        (None, None, None) => ConnectOptions::new(),
    };
    if let Some((_, text)) = env_file("NATS_CREDS")? {
        options = options.credentials(&text).map_err(|error| bad_variable("NATS_CREDS", error))?;
    }
    if let Some((_, seed)) = env_file("NATS_NKEY")? {
        options = options.nkey(seed.trim().to_owned());
    }
    if let Some((authority, _)) = env_file("NATS_CA")? {
        options = options.add_root_certificates(authority).require_tls(true);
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
