//! The wire format between relays: a line of JSON, followed by the text of the handoff if there is one.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::handoff::{MAX_STORED_BYTES, RemoteStatus, RoleName};
use crate::service::request::{join, split};

/// The size limit of one message between relays: the largest handoff, plus room for the JSON line before it.
pub(super) const MAX_BYTES: usize = MAX_STORED_BYTES + 1024;
/// The most handoffs that one message between relays, or one call on a mailbox, may cover.
pub(super) const MAX_HANDOFFS_PER_CALL: usize = 50;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Envelope {
    Mail {
        #[serde(skip)]
        text: Vec<u8>,
    },
    /// Tells a sender that its mail was refused.
    Refused { id: String, address: RoleName, left_at: Option<Timestamp>, reason: String },
    /// Tells the sender's machine how its mail stands here: for example waiting, in process or completed.
    #[serde(rename = "standings")]
    Statuses(Vec<RemoteStatus>),
    /// Asks for the state of the handoffs with these ids, on behalf of their sender. The answer's `serial` has to be
    /// above `after`.
    Ask {
        sender: RoleName,
        ids: Vec<String>,
        #[serde(default)]
        after: u64,
    },
    /// Asks for the result commit of the handoff `id` to be pushed, and for its state to be sent again.
    AskForResult { sender: RoleName, id: String },
    /// Announces that a relay has just connected, so that other relays resend and poll for what it may have missed.
    Hello { addresses: Vec<RoleName> },
    /// Points to an envelope that is too large for one message, and is stored in pieces under `key`.
    Stored { key: u64, pieces: usize },
}

#[derive(Debug, thiserror::Error)]
pub(super) enum DecodeError {
    #[error("it has {0} bytes, which is more than any handoff")]
    TooLarge(usize),
    #[error("it is nothing that a relay sends ({0})")]
    Unknown(#[from] serde_json::Error),
    /// A piece of a long message is missing. Its sender uploads it again if it is undelivered.
    #[error("is no longer on the server")]
    Missing,
}

impl Envelope {
    pub fn encode(&self) -> serde_json::Result<Vec<u8>> {
        join(self, if let Self::Mail { text } = self { text } else { &[] })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        if bytes.len() > MAX_BYTES {
            return Err(DecodeError::TooLarge(bytes.len()));
        }
        Ok(match split(bytes)? {
            (Self::Mail { .. }, text) => Self::Mail { text: text.to_vec() },
            (other, _) => other,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::handoff::any_input;

    #[test]
    fn whatever_is_decoded_can_be_acted_on_and_is_encoded_the_same() {
        let line = r#"{"standings":[{"id":"1","address":"QA","holder":"QA-1","seen_at":"2026-06-15T14:05:31Z",
            "progress":{"Failed":{"reason":"no\n- spade","is_cancelled":false}},"claim":{"attempts":1,"result":"a\nb: c"}}]}"#;
        let line = line.replace('\n', "");
        assert!(matches!(Envelope::decode(line.as_bytes()), Ok(Envelope::Statuses(_))));
        any_input::mutate(&[&line, "{\"mail\":{}}\nid: 1\n", r#"{"ask":{"sender":"QA","ids":["1"]}}"#], |bytes| {
            let Ok(envelope) = Envelope::decode(bytes) else { return };
            assert_eq!(Envelope::decode(&envelope.encode().unwrap()).unwrap(), envelope);
            if let Envelope::Statuses(statuses) = envelope {
                statuses.iter().for_each(any_input::check_remote_status);
            }
        });
    }
}
