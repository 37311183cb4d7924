//! The swarm's stream, on one connection to the server.
//!
//! It is a work queue with a consumer for each address. A message's subject ends in a hash of its bytes, and a subject
//! holds only one message. So offering mail again never fills the stream, however long ago the first offer was.

use std::error::Error as _;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, io};

use async_nats::jetstream::consumer::PullConsumer;
use async_nats::jetstream::object_store::{self, GetErrorKind, ObjectStore};
use async_nats::jetstream::stream::{self, DiscardPolicy, RetentionPolicy, Stream};
use async_nats::jetstream::{self, ErrorCode, Message};
use async_nats::{ConnectError, ConnectErrorKind, ConnectOptions, Event};
use futures_util::StreamExt;
use tokio::io::AsyncReadExt;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::Error;
use super::envelope::{Envelope, MAX_BYTES, Malformed};
use super::error::Result;
use crate::handoff::{RoleName, name};
use crate::project::RelaySettings;

/// The oldest NATS server that can refuse a second message on one subject.
pub(super) const OLDEST_SERVER: &str = "2.9.2";
/// Three pings without an answer end a connection.
const PING_GAP: Duration = Duration::from_secs(3);
/// For how long one request for a message stands.
pub(super) const ONE_WAIT: Duration = Duration::from_secs(20);
/// For the server to take or give one message, over a slow line.
const TIME_LIMIT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Published {
    New,
    AlreadyThere,
}

pub(super) struct Server {
    settings: RelaySettings,
    jetstream: jetstream::Context,
    pub stream: Stream,
    objects: ObjectStore,
    max_payload: usize,
    disconnected: Arc<Notify>,
}

impl Server {
    /// Makes the stream and the object store, if they are not there.
    pub async fn connect(settings: &RelaySettings) -> Result<Self> {
        let (url, disconnected, has_tried) = (&settings.url, Arc::new(Notify::new()), AtomicBool::new(false));
        let to_tell = disconnected.clone();
        let options = credentials_from_environment()?
            .name("handoff-fs")
            .ping_interval(PING_GAP)
            // After a reconnection, new mail could overtake what the server had lost meanwhile.
            .reconnect_delay_callback(move |_| {
                if has_tried.swap(true, Ordering::Relaxed) { Duration::MAX } else { Duration::ZERO }
            })
            .event_callback(move |event| {
                matches!(event, Event::Disconnected).then(|| to_tell.notify_one());
                std::future::ready(())
            });
        let client = options.connect(url).await.map_err(|error| why_not_connected(url, &error))?;
        let info = client.server_info();
        if numbers_of(&info.version) < numbers_of(OLDEST_SERVER) {
            return Err(Error::OldServer { url: url.clone(), version: info.version });
        }
        if !info.jetstream {
            return Err(Error::NoJetStream { url: url.clone() });
        }
        let jetstream = jetstream::new(client);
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
        let stream = jetstream.get_or_create_stream(config).await.map_err(|error| Error::unreachable(url, error))?;
        if stream.cached_info().config.retention != RetentionPolicy::WorkQueue {
            return Err(Error::ForeignStream(name));
        }
        let objects = match jetstream.get_object_store(&name).await {
            Ok(objects) => objects,
            Err(_) => {
                let made = jetstream.create_object_store(object_store::Config { bucket: name, ..Default::default() });
                made.await.map_err(|error| Error::unreachable(url, error))?
            }
        };
        let mut jetstream = jetstream;
        jetstream.set_timeout(TIME_LIMIT);
        Ok(Self { settings: settings.clone(), jetstream, stream, objects, max_payload: info.max_payload, disconnected })
    }

    pub async fn lose_connection(&self) -> Error {
        self.disconnected.notified().await;
        self.lost("the connection was lost")
    }

    pub fn lost(&self, cause: impl Display) -> Error {
        Error::unreachable(&self.settings.url, cause)
    }

    /// A role's name may have a dot, so it is spelled in hex.
    pub fn subject(&self, address: &RoleName, last: impl Display) -> String {
        format!("handoff-fs.{}.{}.{last}", self.settings.swarm, hex(address))
    }

    pub async fn publish(&self, address: &RoleName, envelope: &Envelope) -> Result<Published> {
        let mut payload = envelope.encode().map_err(io::Error::from)?;
        let key = name::fingerprint([address.as_str().as_bytes(), &payload].concat());
        if payload.len() > self.max_payload {
            let name = key.to_string();
            if !self.objects.info(&name).await.is_ok_and(|stored| !stored.deleted) {
                self.objects.put(name.as_str(), &mut payload.as_slice()).await.map_err(|error| self.lost(error))?;
            }
            payload = Envelope::Stored { key }.encode().map_err(io::Error::from)?;
        }
        let sent = self.jetstream.publish(self.subject(address, key), payload.into()).await;
        match sent.map_err(|error| self.lost(error))?.await {
            Ok(_) => Ok(Published::New),
            Err(error) if error.source().and_then(|cause| cause.downcast_ref()).is_some_and(is_subject_taken) => {
                Ok(Published::AlreadyThere)
            }
            Err(error) => Err(self.lost(error)),
        }
    }

    /// Waits for the consumer's next message. It comes again unless it is given to `finish`.
    pub async fn next(&self, consumer: &PullConsumer) -> Result<Message> {
        loop {
            let mut batch = consumer
                .batch()
                .max_messages(1)
                .expires(ONE_WAIT)
                .messages()
                .await
                .map_err(|error| self.lost(error))?;
            if let Some(message) = batch.next().await {
                return message.map_err(|error| self.lost(error));
            }
        }
    }

    /// `None` if its object is gone or damaged. Its sender then stores it afresh, unless it has been delivered.
    pub async fn open(&self, message: &Message) -> Result<Option<std::result::Result<Envelope, Malformed>>> {
        let key = match Envelope::decode(&message.payload) {
            Ok(Envelope::Stored { key }) => key,
            whole => return Ok(Some(whole)),
        };
        let (mut object, mut bytes) = match self.objects.get(key.to_string()).await {
            Ok(object) if object.info.size > MAX_BYTES => return Ok(Some(Err(Malformed::TooLarge(object.info.size)))),
            Ok(object) => (object.take(MAX_BYTES as u64 + 1), Vec::new()),
            Err(error) if matches!(error.kind(), GetErrorKind::TimedOut | GetErrorKind::ConsumerCreate) => {
                return Err(self.lost(error));
            }
            Err(_) => return Ok(None),
        };
        // A lost connection ends the session long before this limit, so a piece that does not come is missing.
        loop {
            match timeout(TIME_LIMIT, object.read_buf(&mut bytes)).await {
                Ok(Ok(0)) => return Ok(Some(Envelope::decode(&bytes))),
                Ok(Ok(_)) => {}
                Ok(Err(_)) | Err(_) => return Ok(None),
            }
        }
    }

    /// Takes a message off the stream, and its object with it.
    pub async fn finish(&self, message: &Message) -> Result<()> {
        if let Ok(Envelope::Stored { key }) = Envelope::decode(&message.payload) {
            let _may_be_gone = self.objects.delete(key.to_string()).await;
        }
        let acknowledged = timeout(TIME_LIMIT, message.double_ack()).await;
        acknowledged.map_err(|error| self.lost(error))?.map_err(|error| self.lost(error))
    }
}

/// The server has one code for everything that a stream will not store.
fn is_subject_taken(refusal: &jetstream::Error) -> bool {
    refusal.error_code() == ErrorCode::STREAM_STORE_FAILED && refusal.to_string().contains("per subject")
}

fn why_not_connected(url: &str, error: &ConnectError) -> Error {
    let (url, cause) = (url.to_owned(), error.to_string());
    let is_of_tls = error
        .source()
        .and_then(|cause| cause.downcast_ref::<io::Error>())
        .is_some_and(|cause| cause.kind() == io::ErrorKind::InvalidData);
    match error.kind() {
        ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => Error::NotAuthorized { url },
        ConnectErrorKind::ServerParse => Error::BadUrl { url, cause },
        kind if kind == ConnectErrorKind::Tls || is_of_tls => Error::Tls { url, cause },
        _ => Error::Unreachable { url, cause },
    }
}

fn numbers_of(version: &str) -> Vec<u32> {
    version.split(['.', '-']).map_while(|part| part.parse().ok()).collect()
}

pub(super) fn hex(address: &RoleName) -> String {
    address.as_str().bytes().map(|byte| format!("{byte:02x}")).collect()
}

/// No program that the relay starts needs these.
pub(super) const SECRETS: [&str; 3] = ["NATS_TOKEN", "NATS_USER", "NATS_PASSWORD"];

fn credentials_from_environment() -> Result<ConnectOptions> {
    let [token, user, password] = SECRETS.map(value_of);
    let mut options = match (user?, password?, token?) {
        (Some(user), Some(password), _) => ConnectOptions::with_user_and_password(user, password),
        (None, Some(_), _) => return Err(bad("NATS_PASSWORD", "NATS_USER is not set")),
        // For NATS's tools, a user with no password is a token.
        (_, None, Some(token)) | (Some(token), None, None) => ConnectOptions::with_token(token),
        (None, None, None) => ConnectOptions::new(),
    };
    if let Some((_, text)) = file_in("NATS_CREDS")? {
        options = options.credentials(&text).map_err(|error| bad("NATS_CREDS", error))?;
    }
    if let Some((_, seed)) = file_in("NATS_NKEY")? {
        options = options.nkey(seed.trim().to_owned());
    }
    if let Some((authority, _)) = file_in("NATS_CA")? {
        options = options.add_root_certificates(authority).require_tls(true);
    }
    match (file_in("NATS_CERT")?, file_in("NATS_KEY")?) {
        (Some((certificate, _)), Some((key, _))) => {
            Ok(options.add_client_certificate(certificate, key).require_tls(true))
        }
        (Some(_), None) => Err(bad("NATS_CERT", "NATS_KEY is not set")),
        (None, Some(_)) => Err(bad("NATS_KEY", "NATS_CERT is not set")),
        (None, None) => Ok(options),
    }
}

fn value_of(variable: &'static str) -> Result<Option<String>> {
    let value = std::env::var_os(variable).filter(|value| !value.is_empty());
    value.map(|value| value.into_string().map_err(|_| bad(variable, "it is not UTF-8"))).transpose()
}

/// The error does not repeat the value, in case someone has put the secret itself there.
fn file_in(variable: &'static str) -> Result<Option<(PathBuf, String)>> {
    let Some(path) = value_of(variable)? else { return Ok(None) };
    let text =
        fs::read_to_string(&path).map_err(|error| bad(variable, format_args!("it must name a file: {error}")))?;
    Ok(Some((path.into(), text)))
}

fn bad(variable: &'static str, cause: impl Display) -> Error {
    Error::BadVariable { variable, cause: cause.to_string() }
}
