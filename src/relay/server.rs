//! One connection to the NATS server, and the swarm's JetStream stream on it.
//!
//! The stream is a work queue with a consumer for each address. A message's subject ends in a hash of its bytes, and a
//! subject holds only one message. So publishing is idempotent, however long ago the first attempt was.
//! A long message is stored in pieces, on subjects that no consumer reads, and a short one then points to them.

use std::error::Error as _;
use std::fmt::Display;
use std::io;
use std::time::Duration;

use async_nats::Client;
use async_nats::jetstream::consumer::PullConsumer;
use async_nats::jetstream::context::{CreateStreamErrorKind, PublishError};
use async_nats::jetstream::stream::{self, DiscardPolicy, LastRawMessageErrorKind, RetentionPolicy, Stream};
use async_nats::jetstream::{self, ErrorCode, Message};
use futures_util::StreamExt;
use tokio::time::timeout;

use super::Error;
use super::envelope::{DecodeError, Envelope, MAX_BYTES};
use super::error::Result;
use crate::handoff::{RoleName, name};
use crate::project::RelaySettings;

/// How long one pull request waits for a message.
pub(super) const PULL_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the server may take to store or deliver one message, allowing for a slow network.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(60);
/// The most bytes in one message. Pings wait behind a message, so on a slow line a long one would end the connection.
const MAX_PIECE_BYTES: usize = 16 << 10;

pub(super) struct Server {
    settings: RelaySettings,
    jetstream: jetstream::Context,
    pub stream: Stream,
    piece_bytes: usize,
    upload: tokio::sync::Mutex<()>,
}

impl Server {
    /// Opens the swarm's stream, and creates it if it does not exist.
    pub async fn open(settings: &RelaySettings, client: Client) -> Result<Self> {
        // A piece grows by a third when it is read back.
        let piece_bytes = (client.server_info().max_payload / 2).clamp(1, MAX_PIECE_BYTES);
        let mut jetstream = jetstream::new(client);
        jetstream.set_timeout(MESSAGE_TIMEOUT);
        let stream = open_stream(settings, &jetstream).await?;
        Ok(Self { settings: settings.clone(), jetstream, stream, piece_bytes, upload: Default::default() })
    }

    pub fn url(&self) -> &str {
        &self.settings.url
    }

    pub fn unreachable(&self, cause: impl Display) -> Error {
        Error::unreachable(self.url(), cause)
    }

    /// Returns the NATS subject for `address` that ends in `last`. The address is in hex, since it may contain a dot.
    pub fn subject(&self, address: &RoleName, last: impl Display) -> String {
        format!("handoff-fs.{}.{}.{last}", self.settings.swarm, hex(address))
    }

    /// Publishes a message for `address` on the NATS stream. Returns false if the stream already has the same message.
    pub async fn publish(&self, address: &RoleName, envelope: &Envelope) -> Result<bool> {
        let payload = envelope.encode().map_err(io::Error::from)?;
        let hash = name::fingerprint([address.as_str().as_bytes(), &payload].concat());
        let subject = self.subject(address, hash);
        if payload.len() <= self.piece_bytes {
            return self.store(subject, payload).await;
        }
        // The count is in the pieces' key, since they may have been cut differently before `max_payload` changed.
        let key = name::fingerprint(format!("{hash} {}", payload.len().div_ceil(self.piece_bytes)));
        // Nobody consumes the pieces of half a message, so in a stream of limited size they must not pile up.
        let _one_at_a_time = self.upload.lock().await;
        let stored = self.store_in_pieces(subject, key, &payload).await;
        if stored.is_err() {
            self.delete_pieces(key).await?;
        }
        stored
    }

    async fn store_in_pieces(&self, subject: String, key: u64, payload: &[u8]) -> Result<bool> {
        let pieces = payload.len().div_ceil(self.piece_bytes);
        if self.piece(key, pieces - 1).await?.is_none() {
            for (index, piece) in payload.chunks(self.piece_bytes).enumerate() {
                self.store(self.piece_subject(key, index), piece.to_vec()).await?;
            }
        }
        self.store(subject, Envelope::Stored { key, pieces }.encode().map_err(io::Error::from)?).await
    }

    async fn delete_pieces(&self, key: u64) -> Result<()> {
        let purged = self.stream.purge().filter(self.piece_subject(key, '*')).await;
        purged.map(drop).map_err(|error| self.unreachable(error))
    }

    fn piece_subject(&self, key: u64, index: impl Display) -> String {
        format!("handoff-fs.{}.piece.{key}.{index}", self.settings.swarm)
    }

    async fn piece(&self, key: u64, index: usize) -> Result<Option<Vec<u8>>> {
        match self.stream.get_last_raw_message_by_subject(&self.piece_subject(key, index)).await {
            Ok(message) => Ok(Some(message.payload.into())),
            Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => Ok(None),
            Err(error) => Err(self.unreachable(error)),
        }
    }

    /// Returns false if `subject` has its message already.
    async fn store(&self, subject: String, payload: Vec<u8>) -> Result<bool> {
        let sent = self.jetstream.publish(subject, payload.into()).await;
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
            // Behind a leaf node, a hub can lose the consumer while our connection lasts. Pulls then get no answer.
            consumer.get_info().await.map_err(|error| self.unreachable(error))?;
        }
    }

    /// Decodes a message, fetching its pieces if it has any. The outer error ends the session.
    pub async fn decode(&self, message: &Message) -> Result<Result<Envelope, DecodeError>> {
        let (key, pieces) = match Envelope::decode(&message.payload) {
            Ok(Envelope::Stored { key, pieces }) => (key, pieces),
            whole => return Ok(whole),
        };
        let mut bytes = Vec::new();
        for index in 0..pieces {
            match self.piece(key, index).await? {
                Some(piece) if bytes.len() <= MAX_BYTES => bytes.extend(piece),
                Some(_) => break,
                None => return Ok(Err(DecodeError::Missing)),
            }
        }
        Ok(Envelope::decode(&bytes))
    }

    /// Acknowledges a message, which removes it from the stream, and deletes its pieces.
    pub async fn acknowledge(&self, message: &Message) -> Result<()> {
        if let Ok(Envelope::Stored { key, .. }) = Envelope::decode(&message.payload) {
            self.delete_pieces(key).await?;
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

pub(super) fn stream_name(settings: &RelaySettings) -> String {
    format!("handoff-fs-{}", settings.swarm)
}

async fn open_stream(settings: &RelaySettings, jetstream: &jetstream::Context) -> Result<Stream> {
    /// The sizes to ask for. Some accounts need one, and the smallest holds the longest handoff.
    const MAX_BYTES_TO_TRY: [i64; 4] = [-1, 256 << 20, 32 << 20, 4 << 20];
    let name = stream_name(settings);
    let mut refusal = Error::ForeignStream(name.clone());
    for max_bytes in MAX_BYTES_TO_TRY {
        let config = stream::Config {
            name: name.clone(),
            subjects: vec![format!("handoff-fs.{}.>", settings.swarm)],
            retention: RetentionPolicy::WorkQueue,
            max_messages_per_subject: 1,
            max_bytes,
            discard: DiscardPolicy::New,
            discard_new_per_subject: true,
            ..stream::Config::default()
        };
        match jetstream.get_or_create_stream(config).await {
            Ok(stream) if stream.cached_info().config.retention == RetentionPolicy::WorkQueue => return Ok(stream),
            Ok(_) => return Err(Error::ForeignStream(name)),
            Err(error) => match error.kind() {
                CreateStreamErrorKind::JetStream(cause) => refusal = Error::of_jetstream(&settings.url, &cause),
                _ => return Err(Error::unreachable(&settings.url, error)),
            },
        }
        if matches!(refusal, Error::Unreachable { .. }) {
            break;
        }
    }
    Err(refusal)
}

pub(super) fn hex(address: &RoleName) -> String {
    address.as_str().bytes().map(|byte| format!("{byte:02x}")).collect()
}
