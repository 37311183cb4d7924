//! What each path in a store means. The layout is SwarmForge's.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::handoff::name;

/// Where a store is in its worktree.
pub const STORE_DIR: &str = ".swarmforge/handoffs";
pub const INBOX: &str = "inbox";
pub const OUTBOX_TMP: &str = "outbox/tmp";
pub const SEQUENCE: &str = "sequence";
pub const SEQUENCE_LOCK: &str = "sequence.lock";

/// Parents first.
pub const STANDARD_DIRS: [&str; 8] =
    ["outbox", OUTBOX_TMP, "sent", "failed", INBOX, "inbox/new", "inbox/in_process", "inbox/completed"];

const ERROR_SUFFIX: &str = ".error";
const PRIVATE_PREFIX: &str = ".handoff-fs-";
/// As long as `.handoff`, which it stands in for.
const UNFINISHED_SUFFIX: &str = ".hfs-wip";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Folder {
    Outbox,
    Sent,
    Failed,
    New,
    InProcess,
    Completed,
}

impl Folder {
    pub const ALL: [Self; 6] = [Self::Outbox, Self::Sent, Self::Failed, Self::New, Self::InProcess, Self::Completed];
    /// In the order that mail passes through them.
    pub const INBOX: [Self; 3] = [Self::New, Self::InProcess, Self::Completed];

    pub fn path(self) -> &'static Path {
        Path::new(match self {
            Self::Outbox => "outbox",
            Self::Sent => "sent",
            Self::Failed => "failed",
            Self::New => "inbox/new",
            Self::InProcess => "inbox/in_process",
            Self::Completed => "inbox/completed",
        })
    }

    pub fn join(self, name: impl AsRef<Path>) -> PathBuf {
        self.path().join(name)
    }

    fn at(dir: &Path) -> Option<Self> {
        Self::ALL.into_iter().find(|folder| folder.path() == dir)
    }
}

/// A name in one of the folders, or in a batch there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot<'a> {
    pub folder: Folder,
    pub in_batch: bool,
    pub name: &'a OsStr,
}

impl<'a> Slot<'a> {
    pub fn of(path: &'a Path) -> Option<Self> {
        let (dir, name) = (path.parent()?, path.file_name()?);
        if let Some(folder) = Folder::at(dir) {
            return Some(Self { folder, in_batch: false, name });
        }
        let folder = Folder::at(dir.parent()?).filter(|folder| !matches!(folder, Folder::Outbox | Folder::Sent))?;
        name::is_batch(dir.file_name()?).then_some(Self { folder, in_batch: true, name })
    }
}

pub fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new(""))
}

pub fn file_name(path: &Path) -> &OsStr {
    path.file_name().unwrap_or_default()
}

pub fn is_standard_dir(path: &Path) -> bool {
    path.as_os_str().is_empty() || STANDARD_DIRS.iter().any(|dir| path == Path::new(dir))
}

/// Whether `path` is in `sent/` or `inbox/`, where mail is protected.
pub fn is_guarded(path: &Path) -> bool {
    path.starts_with(Folder::Sent.path()) || path.starts_with(INBOX)
}

pub fn is_mail(path: &Path) -> bool {
    is_guarded(path) && name::is_handoff(file_name(path))
}

/// Whether another tool may put a new handoff at `path`.
pub fn is_arrival(path: &Path) -> bool {
    parent(path) == Folder::New.path() && name::is_handoff(file_name(path))
}

/// The names that editors and agent tools write under before they rename.
pub fn is_temporary(name: &OsStr) -> bool {
    let name = name.as_bytes();
    name.starts_with(b".")
        || [b"~".as_slice(), b".tmp", b".swp", ERROR_SUFFIX.as_bytes()].iter().any(|end| name.ends_with(end))
        || name.windows(5).any(|part| part == b".tmp.")
}

/// Whether a file put at `path` is a send.
pub fn is_send(path: &Path) -> bool {
    parent(path) == Folder::Outbox.path() && !is_temporary(file_name(path)) && !is_standard_dir(path)
}

/// Whether `send` may take the file at `path` as its source, and so remove it.
pub fn may_be_used_up(path: &Path) -> bool {
    [Folder::Outbox, Folder::Failed].iter().any(|folder| path.starts_with(folder.path()))
        && !is_private(file_name(path))
}

/// The temporary file of SwarmForge's header update.
pub fn is_restamp(name: &OsStr) -> bool {
    name.as_bytes().starts_with(b".headers.")
}

/// Whether a name is one of handoff-fs's own, which the mount never shows.
pub fn is_private(name: &OsStr) -> bool {
    name.as_bytes().starts_with(PRIVATE_PREFIX.as_bytes())
}

pub(super) fn staging_path(number: u64) -> PathBuf {
    Path::new(OUTBOX_TMP).join(format!("{PRIVATE_PREFIX}{number}"))
}

/// Where a plain outbox's draft goes while it is sent, out of the way of the next writer.
pub fn taken_path(name: &OsStr) -> PathBuf {
    Folder::Outbox.join(joined(PRIVATE_PREFIX, fitted(name)))
}

/// Where the unfinished draft `path` is kept. SwarmForge's daemon would deliver any `*.handoff`.
pub fn unfinished_path(path: &Path) -> PathBuf {
    match path.as_os_str().as_bytes().strip_suffix(name::SUFFIX.as_bytes()) {
        Some(stem) => joined(OsStr::from_bytes(stem), UNFINISHED_SUFFIX).into(),
        None => path.to_owned(),
    }
}

/// The name that its writer gave a file in the outbox.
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

/// The name that an `.error` file is about.
pub fn subject_of_error(name: &OsStr) -> Option<&OsStr> {
    name.as_bytes().strip_suffix(ERROR_SUFFIX.as_bytes()).map(OsStr::from_bytes)
}

/// `name`, cut to leave room for a timestamp before it and `.error` after it.
pub fn fitted(name: &OsStr) -> &OsStr {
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
    fn only_lasting_names_directly_in_the_outbox_are_sends() {
        for name in ["d", "x.handoff", "a b.txt", "sed3xYz", "tmpfile", "a.tmpl"] {
            assert!(is_send(&Folder::Outbox.join(name)), "{name}");
        }
        for name in [".d", "d~", "d.tmp", "d.swp", "d.error", "d.tmp.12.ab", "tmp", "tmp/d"] {
            assert!(!is_send(&Folder::Outbox.join(name)), "{name}");
        }
    }

    #[test]
    fn a_draft_keeps_its_name_wherever_it_is_kept() {
        let unfinished = unfinished_path(Path::new("outbox/x.handoff"));
        assert!(!name::is_handoff(file_name(&unfinished)));
        assert_eq!(draft_name(file_name(&unfinished)), "x.handoff");
        assert_eq!(draft_name(file_name(&taken_path(OsStr::new("d")))), "d");
    }

    #[test]
    fn a_long_name_is_cut_between_characters() {
        let name = "€".repeat(85);
        assert_eq!(fitted(OsStr::new(&name)).to_str().map(str::len), Some(222));
    }
}
