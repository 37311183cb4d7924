//! Ids and file names. Within one priority, sorting names gives sending order.

use std::ffi::OsStr;

use jiff::{SignedDuration, Timestamp};

use super::{Handoff, RoleName, header};

pub const SUFFIX: &str = ".handoff";
const MAX_NAME_BYTES: usize = 200;
const BATCH_PREFIX: &str = "batch_";
const TIME_FORMAT: &str = "%Y%m%dT%H%M%SZ";
const SHORTENED_SUFFIX: &str = "_etc";

/// A higher number in the `sequence` file is treated as corrupt.
pub const MAX_SEQUENCE: u64 = 999_999_999_999;
/// Numbering never continues from a higher id than this, which leaves room below `MAX_SEQUENCE` for later sends.
const MAX_CONTINUED_SEQUENCE: u64 = MAX_SEQUENCE / 10;

/// Sequence numbers from here up are reserved for notices.
const FIRST_NOTICE_NUMBER: u64 = 900_000_000_000;

/// The time and sequence number in an id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ticket {
    pub time: Timestamp,
    pub sequence: u64,
}

impl Ticket {
    /// Combines the later time with the higher number.
    pub fn highest(self, other: Self) -> Self {
        Self { time: self.time.max(other.time), sequence: self.sequence.max(other.sequence) }
    }

    /// Derives a notice's number from a hash of `about`, without using the counter.
    pub(super) fn for_notice(time: Timestamp, about: &str) -> Self {
        Self { time, sequence: FIRST_NOTICE_NUMBER + fingerprint(about) % (MAX_SEQUENCE - FIRST_NOTICE_NUMBER) }
    }

    /// Whether later sends should continue numbering from this ticket.
    pub fn continues_sequence(self) -> bool {
        self.sequence <= MAX_CONTINUED_SEQUENCE
    }

    /// Returns the ticket `step` numbers later, which sorts after this one even if the clock has stepped back.
    pub fn advance(self, step: u64, now: Timestamp) -> Self {
        let sequence = self.sequence + step;
        let digits = |number: u64| number.max(100_000).ilog10();
        // "1000000" sorts before "999999", so a longer number needs a later second.
        let gap = SignedDuration::from_secs(i64::from(digits(sequence) > digits(self.sequence)));
        Self { time: now.max(self.time.checked_add(gap).unwrap_or(self.time)), sequence }
    }

    pub fn id(self, sender: &RoleName) -> String {
        format!("{}_{:06}_from_{sender}", self.time.strftime(TIME_FORMAT), self.sequence)
    }

    /// Parses a standard id into its ticket and its sender.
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

/// The fields of a standard file name, which often save opening the file.
#[derive(Debug, PartialEq, Eq)]
pub struct StandardName<'a> {
    pub id: &'a str,
    pub ticket: Ticket,
    pub sender: &'a str,
    recipients: &'a str,
    /// Whose copy this is, in a worktree that several roles share.
    pub owner: Option<&'a str>,
}

impl<'a> StandardName<'a> {
    pub fn parse(name: &'a OsStr) -> Option<Self> {
        let stem = name.to_str()?.strip_suffix(SUFFIX)?;
        let (_priority, rest) = stem.split_once('_').filter(|(priority, _)| priority.len() == 2)?;
        // The id has three underscores, and a role name has none.
        let (id, tail) = rest.split_at(rest.match_indices('_').nth(3)?.0);
        let (ticket, sender) = Ticket::from_id(id)?;
        let tail = tail.strip_prefix("_to_")?;
        let (recipients, owner) = tail.split_once('@').map_or((tail, None), |(to, owner)| (to, Some(owner)));
        Some(Self { id, ticket, sender, recipients, owner })
    }

    /// Every recipient, unless the name may have been shortened.
    pub fn recipients(&self) -> Option<impl Iterator<Item = &'a str> + use<'a>> {
        (!self.recipients.ends_with(SHORTENED_SUFFIX)).then(|| self.recipients.split('_'))
    }
}

/// The file name of `handoff`. `owner` keeps apart the copies for roles that share a worktree.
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

/// Another tool's id can be any text, so the file name gets a substitute: sorted by age, and never a standard id.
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

/// FNV-1a, because names on disk need a hash that no release changes.
pub fn fingerprint(text: impl AsRef<[u8]>) -> u64 {
    let bytes = text.as_ref().iter();
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3))
}

pub fn is_handoff(name: &OsStr) -> bool {
    name.as_encoded_bytes().ends_with(SUFFIX.as_bytes())
}

/// Whether a name has the form that `file_name` gives, whatever kind of id is in it.
pub fn is_sealed(name: &OsStr) -> bool {
    let has_priority = matches!(name.as_encoded_bytes(), [b'0'..=b'9', b'0'..=b'9', b'_', ..]);
    has_priority && is_handoff(name) && name.to_str().is_some_and(|name| name.contains("_from_"))
}

/// The sender in a name that `file_name` gave, whatever kind of id is in it.
pub fn sender_in(name: &OsStr) -> Option<&str> {
    if is_sealed(name) { name.to_str()?.split_once("_from_")?.1.split('_').next() } else { None }
}

/// A handoff's file name without its priority, which sorts in sending order.
pub fn without_priority(name: &OsStr) -> &[u8] {
    name.as_encoded_bytes().get(3..).unwrap_or_default()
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
