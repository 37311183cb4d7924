//! The `.error` file that lies beside everything in `failed/`.

use std::ffi::OsStr;

use serde::{Deserialize, Serialize};

use super::text::{printable, printable_path};

/// Why a file is in `failed/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Failure {
    Invalid,
    /// The text may be right, but the disk or the mount failed its writer.
    NotStored,
    Undelivered,
    PartlyDelivered,
    GivenUp,
    Damaged,
}

impl Failure {
    const ALL: [Self; 6] =
        [Self::Invalid, Self::NotStored, Self::Undelivered, Self::PartlyDelivered, Self::GivenUp, Self::Damaged];

    fn heading(self) -> &'static str {
        match self {
            Self::Invalid => "HANDOFF INVALID: ",
            Self::NotStored => "HANDOFF NOT STORED: ",
            Self::Undelivered => "HANDOFF UNDELIVERED: ",
            Self::PartlyDelivered => "HANDOFF PARTLY DELIVERED: ",
            Self::GivenUp => "HANDOFF GIVEN UP: ",
            Self::Damaged => "HANDOFF DAMAGED: ",
        }
    }

    /// Whether the file was on its way out, rather than received.
    pub fn is_of_a_send(self) -> bool {
        !matches!(self, Self::GivenUp | Self::Damaged)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub failure: Failure,
    pub problems: Vec<String>,
    /// What to do about it.
    advice: Option<String>,
}

impl Report {
    pub fn new(failure: Failure, problems: Vec<String>) -> Self {
        let advice = match failure {
            Failure::Invalid => None,
            Failure::NotStored => Some("If the text here is whole, move it into outbox/. Otherwise delete it.\n"),
            Failure::Undelivered | Failure::PartlyDelivered => {
                Some("Once that is cured, move the handoff into outbox/. Only those who lack it will get it.\n")
            }
            Failure::GivenUp => Some("To take it back, move it into inbox/new/.\n"),
            Failure::Damaged => Some("Repair it and move it into inbox/new/, or ask its sender to send it again.\n"),
        };
        Self { failure, problems, advice: advice.map(str::to_owned) }
    }

    pub(super) fn with_example(self, draft: Option<String>) -> Self {
        // A comment line, so that all of it can be copied as a draft.
        Self { advice: draft.map(|draft| format!("# A correct draft:\n{draft}")), ..self }
    }

    pub fn render(&self, name: &OsStr) -> String {
        let mut text = format!("{}{}\n\nErrors:\n", self.failure.heading(), printable_path(name));
        for problem in &self.problems {
            text.extend(["- ", &printable(problem), "\n"]);
        }
        text.extend(self.advice.iter().flat_map(|advice| ["\n", advice]));
        text
    }

    /// Reads a report back. SwarmForge's daemon writes one bare line, about a handoff that it could not deliver.
    /// An empty report is all that a full disk would take.
    pub fn parse(text: &str) -> Self {
        match Failure::ALL.into_iter().find(|failure| text.starts_with(failure.heading())) {
            Some(failure) => {
                let problems = text.lines().filter_map(|line| line.strip_prefix("- "));
                Self::new(failure, problems.map(str::to_owned).collect())
            }
            None if text.is_empty() => {
                let problem = "it could not be stored (No space left on device, or a failing disk); write it again";
                Self::new(Failure::NotStored, vec![problem.to_owned()])
            }
            None => Self::new(Failure::Undelivered, text.lines().take(1).map(str::to_owned).collect()),
        }
    }

    /// All the problems on one line.
    pub fn summary(&self) -> String {
        printable(&self.problems.join("; "))
    }
}
