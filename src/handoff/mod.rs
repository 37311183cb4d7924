//! The formats: drafts, stored handoffs, their names and error reports. Nothing here does I/O.

mod draft;
mod finished;
mod judge;
mod kind;
mod lines;
mod message;
pub mod name;
mod notice;
pub mod outcome;
mod relayed;
mod report;
mod rules;
mod stamps;
pub mod text;
mod values;

#[cfg(test)]
pub mod any_input;
#[cfg(test)]
mod tests;

pub use draft::Draft;
pub use finished::{Sealed, is_finished, is_sealed_by_another};
pub use judge::{EarlyCheck, Verdict, judge, missing_headers, names_type};
pub use kind::{GIT_HANDOFF, Kind, Kinds, NOTE};
pub use message::{Handoff, header};
pub use notice::End;
pub use relayed::{Progress, Standing};
pub use report::{Failure, Report};
pub use rules::{CommitRef, Hop, LEFT_TO_THEM, MAX_VALUE_CHARS, Rules};
pub use values::{Notify, Priority, Remark, RoleName, WorkerName};

/// The most that one send may hold.
pub const MAX_DRAFT_BYTES: usize = 1 << 20;

/// The most that a stored handoff may hold: a draft, with room for what sealing adds.
pub const MAX_STORED_BYTES: usize = 2 * MAX_DRAFT_BYTES;
