//! Parses, validates and renders drafts, handoffs, their file names and error reports. Nothing here does I/O.

mod draft_check;
mod draft_parser;
mod draft_syntax;
mod judge;
pub mod keywords;
mod kind;
mod message;
pub mod name;
mod notice;
pub mod outcome;
mod plan;
mod relayed;
mod report;
mod rules;
mod sealed;
mod stamps;
mod usage;
mod values;

#[cfg(test)]
pub mod any_input;
#[cfg(test)]
mod tests;

pub use self::draft_syntax::{BODY_LINE, header_line};
pub use self::judge::{EarlyCheck, Verdict, is_draft_of_type, judge, missing_headers, unchecked_header};
pub use self::kind::{GIT_HANDOFF, Kind, Kinds, NOTE};
pub use self::message::{Handoff, header};
pub use self::name::{StandardName, Ticket};
pub use self::notice::Notice;
pub use self::outcome::{Outcome, State};
pub use self::plan::{MAX_AFTER, Results};
pub use self::relayed::{RemoteLine, RemoteState, RemoteStatus, ResultTransfer};
pub use self::report::{Failure, Report};
pub use self::rules::{CommitRef, MAX_VALUE_CHARS, ProposedSend, Rules, SWARMFORGE_DELIVERS};
pub use self::sealed::{Draft, Sealed, is_sealed_externally, starts_with_id_header};
pub use self::stamps::Progress;
pub use self::usage::{AttemptUsage, Dollars, Usage};
pub use self::values::{Notify, Priority, Remark, RoleName, WorkerName};

/// The largest draft that can be sent: 1 MiB.
pub const MAX_DRAFT_BYTES: usize = 1 << 20;

/// The size limit of a stored handoff, which leaves room for the headers and text added to a draft.
pub const MAX_STORED_BYTES: usize = 2 * MAX_DRAFT_BYTES;
