//! The control file as the first release speaks it, with printed text for an answer.
//!
//! After an upgrade, a new command may meet the old daemon, and an old command the new one.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::request::{join, split};
use crate::handoff::{RoleName, WorkerName};

#[derive(Debug, Serialize, Deserialize)]
pub struct Request {
    pub caller: Option<RoleName>,
    pub action: Action,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Action {
    Send {
        name: OsString,
        /// The file's path in the mailbox, if it is there and may be used up.
        source: Option<OsString>,
        #[serde(skip)]
        text: Vec<u8>,
    },
    Next {
        worker: Option<WorkerName>,
        json: bool,
    },
    Done {
        worker: Option<WorkerName>,
        only: Option<String>,
        then_next: bool,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    #[default]
    Success,
    NoWork,
    Failure,
    /// An invalid draft or an ambiguous queue.
    Invalid,
}

/// What a command prints, and how it ends.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Reply {
    pub outcome: Outcome,
    pub stdout: String,
    pub stderr: String,
}

impl Request {
    pub fn encode(&self) -> serde_json::Result<Vec<u8>> {
        join(self, if let Action::Send { text, .. } = &self.action { text } else { &[] })
    }

    pub fn decode(bytes: &[u8]) -> serde_json::Result<Self> {
        let (mut request, rest): (Self, &[u8]) = split(bytes)?;
        if let Action::Send { text, .. } = &mut request.action {
            *text = rest.to_vec();
        }
        Ok(request)
    }
}
