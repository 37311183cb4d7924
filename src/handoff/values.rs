//! Small validated values, which are safe to put in a file name or a header.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, de};

use crate::sys::text::quoted;

/// The length limit of a role or worker name, chosen so that a sender and a recipient fit in one file name.
const MAX_NAME_BYTES: usize = 64;

/// The name of a role. It has no `_`, which separates roles in file names.
pub type RoleName = ValidName<false>;
/// The name of one of several instances that share a role's inbox.
pub type WorkerName = ValidName<true>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct ValidName<const IS_WORKER: bool>(String);

impl<const IS_WORKER: bool> ValidName<IS_WORKER> {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl RoleName {
    pub const LAND: &str = "land";

    /// The address that merges and checks commits, and moves a branch to them.
    pub fn land() -> Self {
        Self(Self::LAND.to_owned())
    }

    /// The address of the person who runs the swarm.
    pub fn human() -> Self {
        Self("human".to_owned())
    }

    /// Returns whether two role names are equal, ignoring case as a draft's `to` header does.
    pub fn eq_ignore_case(&self, other: &Self) -> bool {
        self.0.to_lowercase() == other.0.to_lowercase()
    }

    /// Whether this is `all` or `human`, which have special meanings in a draft's `to`.
    pub fn is_reserved_address(&self) -> bool {
        ["all", "human"].iter().any(|word| self.0.eq_ignore_ascii_case(word))
    }

    pub fn join<'a>(roles: impl IntoIterator<Item = &'a Self>, separator: &str) -> String {
        roles.into_iter().map(Self::as_str).collect::<Vec<_>>().join(separator)
    }
}

impl<const IS_WORKER: bool> FromStr for ValidName<IS_WORKER> {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let what = if IS_WORKER { "worker" } else { "role" };
        let punctuation: &[char] = if IS_WORKER { &['-', '.', '_'] } else { &['-', '.'] };
        let allowed = |c: char| c.is_alphanumeric() || punctuation.contains(&c);
        if name.len() <= MAX_NAME_BYTES && name.starts_with(char::is_alphanumeric) && name.chars().all(allowed) {
            return Ok(Self(name.to_owned()));
        }
        let rule = format!("up to {MAX_NAME_BYTES} letters, digits and {punctuation:?}");
        Err(format!("{} is no {what} name: use {rule}, starting with a letter or digit", quoted(name)))
    }
}

impl<const IS_WORKER: bool> fmt::Display for ValidName<IS_WORKER> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// A handoff's priority, from 0 to 99. Lower numbers are claimed first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "i64")]
pub struct Priority(u8);

impl Default for Priority {
    fn default() -> Self {
        Self(50)
    }
}

impl FromStr for Priority {
    type Err = String;

    fn from_str(value: &str) -> Result<Self, String> {
        let rule = "a whole number from 0 to 99 (lowest first; 50 is usual)";
        match value.parse() {
            Ok(number @ 0..=99) if !value.starts_with('+') => Ok(Self(number)),
            _ => Err(format!("priority {} must be {rule}", quoted(value))),
        }
    }
}

impl TryFrom<i64> for Priority {
    type Error = String;

    fn try_from(number: i64) -> Result<Self, String> {
        number.to_string().parse()
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:02}", self.0)
    }
}

/// When the sender of a handoff is notified: never, only on failure, or on both success and failure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Notify {
    #[default]
    None,
    Failed,
    Ended,
}

impl FromStr for Notify {
    type Err = String;

    fn from_str(value: &str) -> Result<Self, String> {
        match value.to_ascii_lowercase().as_str() {
            "none" | "no" => Ok(Self::None),
            "failed" => Ok(Self::Failed),
            "ended" => Ok(Self::Ended),
            _ => Err(format!("notify {} must be `failed`, `ended` or `none`", quoted(value))),
        }
    }
}

impl fmt::Display for Notify {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A failure reason or a task result: non-empty text of at most `MAX_BYTES`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Remark(String);

impl Remark {
    pub const MAX_BYTES: usize = 8 << 10;

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Remark {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let kib = Self::MAX_BYTES >> 10;
        match text.trim().len() {
            0 => Err("the text is empty".to_owned()),
            1..=Self::MAX_BYTES => Ok(Self(text.trim().to_owned())),
            _ => Err(format!("the text is over {kib} KiB; shorten it, and send the rest as a note")),
        }
    }
}

/// Deserializes each type through its `FromStr`, so that the settings and requests get the same checks as a draft.
macro_rules! deserialize_by_parsing {
    ($($name:ty),*) => {$(
        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                String::deserialize(input)?.parse().map_err(de::Error::custom)
            }
        }
    )*};
}
deserialize_by_parsing!(RoleName, WorkerName, Notify, Remark);
