//! Builds and parses handoff ids and file names. Names of the same priority sort in sending order.

use std::ffi::OsStr;

use jiff::{SignedDuration, Timestamp};

use super::{Handoff, RoleName, header};

pub const SUFFIX: &str = ".handoff";
const MAX_NAME_BYTES: usize = 200;
const BATCH_PREFIX: &str = "batch_";
const TIME_FORMAT: &str = "%Y%m%dT%H%M%SZ";
const SHORTENED_SUFFIX: &str = "_etc";

/// The highest valid sequence number in a handoff id. A `sequence` file with a higher one is treated as corrupt.
pub const MAX_SEQUENCE: u64 = 999_999_999_999;
/// Ids with a higher sequence number never advance the send counter, so that it cannot run out of numbers.
const MAX_CONTINUED_SEQUENCE: u64 = MAX_SEQUENCE / 10;

/// Sequence numbers from here up are reserved for notices.
const FIRST_NOTICE_NUMBER: u64 = 900_000_000_000;

/// The timestamp and sequence number that make up a handoff id, together with the sender's name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ticket {
    pub time: Timestamp,
    pub sequence: u64,
}

impl Ticket {
    /// Returns the later of the two timestamps, paired with the higher of the two sequence numbers.
    pub fn highest(self, other: Self) -> Self {
        Self { time: self.time.max(other.time), sequence: self.sequence.max(other.sequence) }
    }

    /// Builds the id parts of a notice. Its sequence number is a hash of `about`, so the same event gets the same id.
    pub(super) fn for_notice(time: Timestamp, about: &str) -> Self {
        Self { time, sequence: FIRST_NOTICE_NUMBER + fingerprint(about) % (MAX_SEQUENCE - FIRST_NOTICE_NUMBER) }
    }

    /// Returns whether this sequence number is low enough for the send counter to continue from it.
    pub fn continues_sequence(self) -> bool {
        self.sequence <= MAX_CONTINUED_SEQUENCE
    }

    /// Adds `step` to the sequence number. The resulting id sorts later, even if the clock has gone back.
    pub fn advance(self, step: u64, now: Timestamp) -> Self {
        let sequence = self.sequence + step;
        let digits = |number: u64| number.max(100_000).ilog10();
        // Add a second when the number gains a digit, since "1000000" would sort before "999999".
        let gap = SignedDuration::from_secs(i64::from(digits(sequence) > digits(self.sequence)));
        Self { time: now.max(self.time.checked_add(gap).unwrap_or(self.time)), sequence }
    }

    pub fn id(self, sender: &RoleName) -> String {
        format!("{}_{:06}_from_{sender}", self.time.strftime(TIME_FORMAT), self.sequence)
    }

    /// Parses an id of the form `TIME_SEQUENCE_from_SENDER` into its time and number, and its sender.
    pub fn from_id(id: &str) -> Option<(Self, &str)> {
        let (time, rest) = id.split_once('_')?;
        let (sequence, sender) = rest.split_once("_from_")?;
        let digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
        let (date, clock) = time.strip_suffix('Z')?.split_once('T')?;
        let well_formed = date.len() == 8 && clock.len() == 6 && (6..=12).contains(&sequence.len());
        if !(well_formed && digits(date) && digits(clock) && digits(sequence)) {
            return None;
        }
        Some((Self { time: time.parse().ok()?, sequence: sequence.parse().ok()? }, sender))
    }
}

/// The fields parsed from a handoff's file name. Reading them often avoids opening the file.
#[derive(Debug, PartialEq, Eq)]
pub struct StandardName<'a> {
    pub id: &'a str,
    pub ticket: Ticket,
    pub sender: &'a str,
    recipients: &'a str,
    /// The role that owns this copy. Present only if several roles share the worktree.
    pub owner: Option<&'a str>,
}

impl<'a> StandardName<'a> {
    pub fn parse(name: &'a OsStr) -> Option<Self> {
        let stem = name.to_str()?.strip_suffix(SUFFIX)?;
        let (_priority, rest) = stem.split_once('_').filter(|(priority, _)| priority.len() == 2)?;
        // Split at the fourth underscore, where the id ends: an id contains three, and role names contain none.
        let (id, tail) = rest.split_at(rest.match_indices('_').nth(3)?.0);
        let (ticket, sender) = Ticket::from_id(id)?;
        let tail = tail.strip_prefix("_to_")?;
        let (recipients, owner) = tail.split_once('@').map_or((tail, None), |(to, owner)| (to, Some(owner)));
        Some(Self { id, ticket, sender, recipients, owner })
    }

    /// Returns the recipients in the file name, or `None` if that list may have been truncated.
    pub fn recipients(&self) -> Option<impl Iterator<Item = &'a str> + use<'a>> {
        (!self.recipients.ends_with(SHORTENED_SUFFIX)).then(|| self.recipients.split('_'))
    }
}

/// Builds the file name of `handoff`. `owner` is appended to distinguish copies for roles that share a worktree.
pub fn file_name(handoff: &Handoff, sender: &RoleName, to: &[RoleName], owner: Option<&RoleName>) -> String {
    let start = format!("{}_{}_to_", handoff.priority(), sortable_id(handoff, sender));
    let end = owner.map_or(SUFFIX.to_owned(), |owner| format!("@{owner}{SUFFIX}"));
    let room = MAX_NAME_BYTES.saturating_sub(start.len() + end.len());
    let mut recipients = RoleName::join(to, "_");
    if recipients.len() > room {
        while recipients.len() + SHORTENED_SUFFIX.len() > room && recipients.pop().is_some() {}
        recipients.push_str(SHORTENED_SUFFIX);
    }
    format!("{start}{recipients}{end}")
}

/// Returns the id to put in a file name. A nonstandard id is replaced by the creation time and a hash.
fn sortable_id(handoff: &Handoff, sender: &RoleName) -> String {
    let id = handoff.id();
    if Ticket::from_id(id).is_some_and(|(_, named)| named == sender.as_str()) {
        return id.to_owned();
    }
    let created = handoff.time(header::CREATED_AT).unwrap_or_default();
    let second = created.strftime(TIME_FORMAT);
    let fraction = created.subsec_microsecond().abs();
    format!("{second}_{fraction:06}-{:016x}_from_{sender}", fingerprint(id))
}

/// Hashes `text` with FNV-1a. The hash is used in file names, so it must stay the same across releases.
pub fn fingerprint(text: impl AsRef<[u8]>) -> u64 {
    let bytes = text.as_ref().iter();
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}

pub fn is_handoff(name: &OsStr) -> bool {
    name.as_encoded_bytes().ends_with(SUFFIX.as_bytes())
}

/// Returns whether `name` looks like a sent handoff's file name: `NN_..._from_....handoff`.
pub fn is_sealed(name: &OsStr) -> bool {
    let has_priority = matches!(name.as_encoded_bytes(), [b'0'..=b'9', b'0'..=b'9', b'_', ..]);
    has_priority && is_handoff(name) && name.to_str().is_some_and(|name| name.contains("_from_"))
}

/// Extracts the sender from a handoff's file name, even if the id in the name is nonstandard.
pub fn sender_in(name: &OsStr) -> Option<&str> {
    if is_sealed(name) { name.to_str()?.split_once("_from_")?.1.split('_').next() } else { None }
}

/// Strips the priority prefix from a handoff's file name. The remainder sorts in sending order.
pub fn without_priority(name: &OsStr) -> &[u8] {
    name.as_encoded_bytes().get(3..).unwrap_or_default()
}

/// Writes `time` as an id has it, for comparing with `without_priority`.
pub fn sortable_time(time: Timestamp) -> String {
    time.strftime(TIME_FORMAT).to_string()
}

pub fn is_notice_id(id: &str) -> bool {
    Ticket::from_id(id).is_some_and(|(ticket, _)| (FIRST_NOTICE_NUMBER..MAX_SEQUENCE).contains(&ticket.sequence))
}

pub fn batch(now: Timestamp, number: u32) -> String {
    format!("{BATCH_PREFIX}{}_{number:06}", now.strftime(TIME_FORMAT))
}

pub fn is_batch(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(BATCH_PREFIX.as_bytes())
}
