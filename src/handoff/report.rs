//! Reads and writes the `.error` report that explains why a file is in `failed/`.

use std::ffi::OsStr;
use std::fmt::Display;
use std::path::Path;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Remark, RoleName};
use crate::sys::text::{printable, printable_path, truncated};

const NO_REASON: &str = "it was given up, with no reason";
const GIVEN_UP_AT: &str = " was given up at ";
const OUT_OF_ATTEMPTS: &str = "(max_attempts)";
const CANCELLED_WITH_LINE: &str = "cancelled with its line";
const LACKS_IT: &str = " lacks it: ";
const HOW_TO_RESTORE: &str = "To take it back, move it into inbox/new/.\n";

/// Why a file is in `failed/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Failure {
    Invalid,
    /// The text may be valid, but the disk or the mount failed while it was written.
    NotStored,
    Undelivered,
    PartlyDelivered,
    GivenUp,
    /// The user cancelled the task, or dismissed its failure.
    Cancelled,
    Damaged,
    /// The mail never started, since a line in its `after` has ended badly.
    NotStarted,
    /// The work failed, and other work has since been done in its place.
    FollowedUp,
}

impl Failure {
    fn heading(self) -> &'static str {
        match self {
            Self::Invalid => "HANDOFF INVALID: ",
            Self::NotStored => "HANDOFF NOT STORED: ",
            Self::Undelivered => "HANDOFF UNDELIVERED: ",
            Self::PartlyDelivered => "HANDOFF PARTLY DELIVERED: ",
            Self::GivenUp => "HANDOFF GIVEN UP: ",
            Self::Cancelled => "HANDOFF CANCELLED: ",
            Self::Damaged => "HANDOFF DAMAGED: ",
            Self::NotStarted => "HANDOFF NOT STARTED: ",
            Self::FollowedUp => "HANDOFF FOLLOWED UP: ",
        }
    }

    /// Returns whether the failure happened while sending a handoff, rather than after receiving it.
    pub fn is_send_failure(self) -> bool {
        matches!(self, Self::Invalid | Self::NotStored | Self::Undelivered | Self::PartlyDelivered)
    }

    /// Whether somebody has dealt with the failure, so that it needs no more attention.
    pub fn is_dealt_with(self) -> bool {
        matches!(self, Self::Cancelled | Self::FollowedUp)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub failure: Failure,
    pub problems: Vec<String>,
    /// The closing paragraph, which tells the reader what to do.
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
            Failure::GivenUp | Failure::Cancelled | Failure::FollowedUp => Some(HOW_TO_RESTORE),
            Failure::NotStarted => Some("Retry the mail that has failed, and this waits for it again.\n"),
            Failure::Damaged => Some("Repair it and move it into inbox/new/, or ask its sender to send it again.\n"),
        };
        Self { failure, problems, advice: advice.map(str::to_owned) }
    }

    /// Builds the report for a task that was given up by moving it from `path` to `failed/` with `mv`.
    pub fn for_move_to_failed(path: &Path, now: Timestamp) -> Self {
        Self::new(Failure::GivenUp, vec![format!("{}{GIVEN_UP_AT}{now:.0}", printable_path(path))])
    }

    /// The report for work that has used its last attempt. `why` says how that attempt ended.
    pub fn out_of_attempts(why: &str, attempts: u32) -> Self {
        let plural = if attempts == 1 { "" } else { "s" };
        Self::new(Failure::GivenUp, vec![format!("{why}, after {attempts} attempt{plural} {OUT_OF_ATTEMPTS}")])
    }

    /// The report for open mail that is cancelled. `is_within_line` says that the mail that led to it is cancelled too.
    pub fn cancelled(is_within_line: bool, reason: Option<&Remark>) -> Self {
        let word = if is_within_line { CANCELLED_WITH_LINE } else { "cancelled" };
        Self::new(Failure::Cancelled, vec![with_reason(word, reason)])
    }

    /// Returns this report with a line that says that the person has seen it. The first reason stays for the sender.
    pub fn dismissed(self, reason: Option<&Remark>) -> Self {
        Self::new(Failure::Cancelled, [self.problems, vec![with_reason("dismissed", reason)]].concat())
    }

    pub fn followed_up(self) -> Self {
        Self::new(Failure::FollowedUp, self.problems)
    }

    /// Whether the mail was cancelled along with the mail that led to it. Its sender then needs no notice.
    pub fn is_cancelled_with_line(&self) -> bool {
        self.failure == Failure::Cancelled
            && self.problems.first().is_some_and(|it| it.starts_with(CANCELLED_WITH_LINE))
    }

    /// Whether the work failed because it reached `tasks.max_attempts`.
    pub fn is_out_of_attempts(&self) -> bool {
        self.reason().ends_with(OUT_OF_ATTEMPTS)
    }

    /// The line of a report that says why `role` did not receive a send. [`Self::undelivered_reason`] reads it back.
    pub fn undelivered_line(role: impl Display, cause: impl Display) -> String {
        format!("{role}{LACKS_IT}{cause}")
    }

    /// Returns whether the report says that a task was given up, without giving a reason.
    pub fn lacks_reason(&self) -> bool {
        matches!(self.problems.as_slice(), [only] if only == NO_REASON || only.starts_with("inbox/") && only.contains(GIVEN_UP_AT))
    }

    pub(super) fn with_example(self, draft: Option<String>) -> Self {
        // Start the example with a `#` comment, so that all of it can be pasted as a valid draft.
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

    /// Parses an `.error` file. If an agent appended text to a given-up task's report, that text is the reason.
    pub fn parse(text: &str) -> Option<Self> {
        use Failure::{Cancelled, Damaged, FollowedUp, GivenUp, Invalid, NotStarted, NotStored};
        let undelivered = [Failure::Undelivered, Failure::PartlyDelivered];
        let all =
            [Invalid, NotStored, GivenUp, Cancelled, Damaged, NotStarted, FollowedUp].into_iter().chain(undelivered);
        let failure = all.into_iter().find(|failure| text.starts_with(failure.heading()))?;
        let after_advice = text.lines().skip_while(|&line| line != HOW_TO_RESTORE.trim_end()).skip(1);
        let problems = match as_one_line(after_advice) {
            Some(reason) if failure == GivenUp => vec![reason],
            _ => text.lines().filter_map(|line| line.strip_prefix("- ")).map(str::to_owned).collect(),
        };
        Some(Self::new(failure, problems))
    }

    /// Builds a report from a failed send's nonstandard `.error` file: either one line from SwarmForge's daemon
    /// about an undelivered handoff, or an empty file left by a full disk.
    pub fn from_foreign_text(text: &str) -> Self {
        if text.is_empty() {
            let problem = "it could not be stored (No space left on device, or a failing disk); write it again";
            return Self::new(Failure::NotStored, vec![problem.to_owned()]);
        }
        Self::new(Failure::Undelivered, text.lines().take(1).map(str::to_owned).collect())
    }

    /// Builds a given-up report from an `.error` file that is empty or holds an agent's free-form reason.
    pub fn from_reader_text(text: &str) -> Self {
        Self::new(Failure::GivenUp, vec![as_one_line(text.lines()).unwrap_or(NO_REASON.to_owned())])
    }

    /// Why `role` did not receive a send, or `None` if the report names only other recipients.
    pub fn undelivered_reason(&self, role: &RoleName) -> Option<String> {
        let mut lacking = self.problems.iter().filter_map(|problem| problem.split_once(LACKS_IT)).peekable();
        match lacking.peek() {
            Some(_) => lacking.find(|(name, _)| *name == role.as_str()).map(|(_, cause)| printable(cause)),
            None => Some(self.summary()),
        }
    }

    /// The reason for a failure, as shown to the sender.
    pub fn reason(&self) -> String {
        if self.lacks_reason() { NO_REASON.to_owned() } else { self.summary() }
    }

    /// All the problems on one line.
    pub fn summary(&self) -> String {
        printable(&self.problems.join("; "))
    }
}

fn with_reason(word: &str, reason: Option<&Remark>) -> String {
    reason.map_or(word.to_owned(), |reason| format!("{word}: {}", reason.as_str()))
}

fn as_one_line<'a>(lines: impl Iterator<Item = &'a str>) -> Option<String> {
    let lines: Vec<&str> = lines.map(str::trim).filter(|line| !line.is_empty()).collect();
    (!lines.is_empty()).then(|| truncated(&lines.join(" "), Remark::MAX_BYTES))
}
