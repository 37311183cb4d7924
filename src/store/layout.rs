//! The names and paths of the files and directories in a store. The layout is SwarmForge's.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use crate::handoff::{RoleName, Ticket, name};
pub use crate::project::{STORE_DIR, split_at_store};

pub const INBOX: &str = "inbox";
pub const OUTBOX_TMP: &str = "outbox/tmp";
pub const SEQUENCE: &str = "sequence";
pub const SEQUENCE_LOCK: &str = "sequence.lock";
/// The file with the time and sequence number of the last handoff id issued. It saves commands from listing `sent/`.
pub const LAST_ID_FILE: &str = ".handoff-fs-last-ticket";
/// The file that records the results of the latest drafts sent from an unmounted `outbox/`.
pub const RECEIPTS: &str = ".handoff-fs-receipts";

/// A marker file, created when mail first arrives with `notify: ended`.
pub const NOTIFY_ENDED_MARKER: &str = ".handoff-fs-notify-ended";
/// The file that lists each reader whose work was cancelled, until that reader has other work.
pub const CANCELLED: &str = "inbox/.handoff-fs-cancelled";

/// The directories that every store has, parents first.
pub const STANDARD_DIRS: [&str; 9] = [
    "outbox",
    OUTBOX_TMP,
    "sent",
    "failed",
    INBOX,
    "inbox/blocked",
    "inbox/new",
    "inbox/in_process",
    "inbox/completed",
];

pub(super) const ERROR_SUFFIX: &str = ".error";
const PRIVATE_PREFIX: &str = ".handoff-fs-";
/// The name prefix of marker files in `outbox/`. No draft renamed for sending has it, as dot files are never sent.
pub(super) const MARKER_PREFIX: &str = ".handoff-fs-.";
const PLEDGE_SUFFIX: &str = ".pledge";
const REFUSED_SUFFIX: &str = ".refused";
const MOVING_SUFFIX: &str = ".moving";
const WAIT_PREFIX: &str = ".handoff-fs-wait-";
const OPEN_DRAFT_PREFIX: &str = ".handoff-fs-draft-";
const ACCEPTED_PREFIX: &str = ".accepted-";
/// The suffix that replaces `.handoff` on an unfinished draft. It is equally long, so the name still fits.
const UNFINISHED_SUFFIX: &str = ".hfs-wip";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Folder {
    Outbox,
    Sent,
    Failed,
    /// Mail that waits for other mail: it has an `after`, or is deferred.
    Blocked,
    New,
    InProcess,
    Completed,
    /// Mail that was moved to another role. The directory is created on first use.
    Moved,
    /// Old mail, in one directory for each day. Each directory is read only when it is needed.
    Archive,
}

impl Folder {
    /// The folders that hold mail directly, which is all but the archive.
    pub const ALL: [Self; 8] = [
        Self::Outbox,
        Self::Sent,
        Self::Failed,
        Self::Blocked,
        Self::New,
        Self::InProcess,
        Self::Completed,
        Self::Moved,
    ];
    /// The folders that may hold a recipient's copy of a handoff, with the usually small ones first.
    pub const RECEIVED: [Self; 6] =
        [Self::New, Self::InProcess, Self::Blocked, Self::Failed, Self::Completed, Self::Moved];
    /// The folders of the inbox, in the order that mail passes through them.
    pub const INBOX: [Self; 4] = [Self::Blocked, Self::New, Self::InProcess, Self::Completed];
    /// The folders of mail that has not ended.
    pub const OPEN: [Self; 3] = [Self::Blocked, Self::New, Self::InProcess];

    pub fn path(self) -> &'static Path {
        Path::new(match self {
            Self::Outbox => "outbox",
            Self::Sent => "sent",
            Self::Failed => "failed",
            Self::Blocked => "inbox/blocked",
            Self::New => "inbox/new",
            Self::InProcess => "inbox/in_process",
            Self::Completed => "inbox/completed",
            Self::Moved => "inbox/moved",
            Self::Archive => "archive",
        })
    }

    pub fn join(self, name: impl AsRef<Path>) -> PathBuf {
        self.path().join(name)
    }
}

/// The archive's directory for the day of `time`, in UTC.
pub fn archive_dir_at(time: Timestamp) -> PathBuf {
    Folder::Archive.join(time.strftime("%Y-%m-%d").to_string())
}

/// Returns the archive directory for the date in a handoff id, or `None` if the id, from another tool, has no date.
pub fn archive_dir_of(id: &str) -> Option<PathBuf> {
    Ticket::from_id(id).map(|(ticket, _)| archive_dir_at(ticket.time))
}

pub fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new(""))
}

/// The directories to sync so that the mail at `path` stays where it is: its batch, if it has one, and its folder.
pub fn dirs_holding(path: &Path) -> impl Iterator<Item = &Path> {
    path.ancestors().skip(1).take_while(|&dir| dir != Path::new(INBOX) && dir != Path::new(""))
}

pub fn file_name(path: &Path) -> &OsStr {
    path.file_name().unwrap_or_default()
}

/// Whether this is the name of an internal file, which the mount hides.
pub fn is_private(name: &OsStr) -> bool {
    name.as_bytes().starts_with(PRIVATE_PREFIX.as_bytes())
}

pub(super) fn staging_path(number: u64) -> PathBuf {
    Path::new(OUTBOX_TMP).join(format!("{PRIVATE_PREFIX}{number}"))
}

/// Returns the hidden path that a draft in an unmounted outbox has while it is sent, which frees its name for reuse.
pub fn sending_draft_path(name: &OsStr) -> PathBuf {
    Folder::Outbox.join(joined(PRIVATE_PREFIX, truncated_name(name)))
}

/// Returns where to store the unfinished draft `path`: without `.handoff`, or SwarmForge's daemon would deliver it.
pub fn unfinished_path(path: &Path) -> PathBuf {
    match path.as_os_str().as_bytes().strip_suffix(name::SUFFIX.as_bytes()) {
        Some(stem) => joined(OsStr::from_bytes(stem), UNFINISHED_SUFFIX).into(),
        None => path.to_owned(),
    }
}

/// Returns where to keep the draft `name` once a command has told its writer why it was refused.
pub fn refused_path(name: &OsStr) -> PathBuf {
    Path::new(OUTBOX_TMP).join(joined(truncated_name(name), REFUSED_SUFFIX))
}

/// Returns the name to show for the refused text at `path`.
pub fn name_of_refused(path: &Path) -> &OsStr {
    let name = file_name(path);
    name.as_bytes().strip_suffix(REFUSED_SUFFIX.as_bytes()).map_or(name, OsStr::from_bytes)
}

/// Returns the path of the marker file which records that the outbox draft `text` was reported to its sender as sent.
pub fn accepted_path(text: &[u8]) -> PathBuf {
    Folder::Outbox.join(format!("{ACCEPTED_PREFIX}{:016x}", name::fingerprint(text)))
}

pub fn is_accepted_marker(name: &OsStr) -> bool {
    name.as_bytes().starts_with(ACCEPTED_PREFIX.as_bytes())
}

/// Returns the path of the marker file that exists while the mail `name` is being moved to another role.
pub fn moving_path(name: &OsStr) -> PathBuf {
    Folder::Outbox.join(joined(joined(MARKER_PREFIX, name), MOVING_SUFFIX))
}

/// Returns the name of the mail being moved, given the name of its `.moving` marker file.
pub fn mail_name_of_move_marker(name: &OsStr) -> Option<&OsStr> {
    let rest = name.as_bytes().strip_prefix(MARKER_PREFIX.as_bytes())?;
    rest.strip_suffix(MOVING_SUFFIX.as_bytes()).map(OsStr::from_bytes)
}

/// Returns the path of a send's pledge: the hard link to its staged file which records that the send is accepted.
/// The name has a hash of `text`, so a pledge counts only if the file's contents are complete.
pub fn pledge_path(name: &OsStr, text: &[u8]) -> PathBuf {
    let suffix = format!(".{:016x}{PLEDGE_SUFFIX}", name::fingerprint(text));
    Folder::Outbox.join(joined(joined(MARKER_PREFIX, name), suffix))
}

/// Returns the file name of the handoff being sent, given the file name of its pledge.
pub fn send_name_of_pledge(name: &OsStr) -> Option<&OsStr> {
    let rest = name.as_bytes().strip_prefix(MARKER_PREFIX.as_bytes())?.strip_suffix(PLEDGE_SUFFIX.as_bytes())?;
    Path::new(OsStr::from_bytes(rest)).file_stem()
}

/// The empty file that exists while `role` is paused.
pub fn paused_path(role: &RoleName) -> PathBuf {
    Path::new(INBOX).join(format!("{PRIVATE_PREFIX}paused-{role}"))
}

/// Returns the path of a file in which a blocked sender records which mail it is waiting on.
pub fn wait_path(number: u64) -> PathBuf {
    Path::new(INBOX).join(format!("{WAIT_PREFIX}{number:016x}"))
}

pub fn is_wait_file(name: &OsStr) -> bool {
    name.as_bytes().starts_with(WAIT_PREFIX.as_bytes())
}

/// Returns the path of a file in which the daemon `owner` keeps a copy of a draft that is open on its mount.
pub fn open_draft_path(owner: u64, number: usize) -> PathBuf {
    format!("{OPEN_DRAFT_PREFIX}{owner:016x}-{number}").into()
}

/// Returns the `owner` in the name of an open draft's copy.
pub fn owner_of_open_draft(name: &OsStr) -> Option<u64> {
    u64::from_str_radix(name.to_str()?.strip_prefix(OPEN_DRAFT_PREFIX)?.split_once('-')?.0, 16).ok()
}

/// Recovers the name that the writer gave a draft, from the name under which it is stored.
pub fn draft_name(stored: &OsStr) -> OsString {
    let name = stored.as_bytes().strip_prefix(PRIVATE_PREFIX.as_bytes()).unwrap_or(stored.as_bytes());
    match name.strip_suffix(UNFINISHED_SUFFIX.as_bytes()) {
        Some(stem) => joined(OsStr::from_bytes(stem), name::SUFFIX),
        None => OsStr::from_bytes(name).to_owned(),
    }
}

pub fn error_path(path: &Path) -> PathBuf {
    joined(path, ERROR_SUFFIX).into()
}

pub fn strip_error_suffix(name: &OsStr) -> Option<&OsStr> {
    name.as_bytes().strip_suffix(ERROR_SUFFIX.as_bytes()).map(OsStr::from_bytes)
}

/// Truncates `name` to leave room for a timestamp before it and `.error` after it.
pub fn truncated_name(name: &OsStr) -> &OsStr {
    const ROOM: usize = 224;
    let bytes = name.as_bytes();
    let is_boundary = |&at: &usize| bytes.get(at).is_none_or(|byte| byte & 0xc0 != 0x80);
    let len = (ROOM - 3..=ROOM).rev().find(is_boundary).unwrap_or(ROOM);
    bytes.get(..len).map_or(name, OsStr::from_bytes)
}

pub fn joined(start: impl AsRef<OsStr>, end: impl AsRef<OsStr>) -> OsString {
    [start.as_ref(), end.as_ref()].into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_draft_keeps_its_name_wherever_it_is_kept() {
        let unfinished = unfinished_path(Path::new("outbox/x.handoff"));
        assert!(!name::is_handoff(file_name(&unfinished)));
        assert_eq!(draft_name(file_name(&unfinished)), "x.handoff");
        assert_eq!(draft_name(file_name(&sending_draft_path(OsStr::new("d")))), "d");
    }

    #[test]
    fn a_long_name_is_cut_between_characters() {
        let name = "€".repeat(85);
        assert_eq!(truncated_name(OsStr::new(&name)).to_str().map(str::len), Some(222));
    }
}
