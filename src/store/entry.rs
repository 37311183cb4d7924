//! What a path in a store means. A path is classified here, once, and the rest of the code matches on the result.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::{Folder, layout};
use crate::handoff::name;

/// The meaning of a path, judged only by its name and location, without reading the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    /// The store itself, or one of the directories that it always has.
    StandardDir,
    /// A file directly in `outbox/` whose name is not temporary. Putting a file there sends it.
    Draft,
    /// A `*.handoff` directly in `outbox/`, such as a send that is accepted but not yet delivered.
    Outgoing,
    /// A draft in an unmounted `outbox/` that handoff-fs has renamed to a hidden name while it sends the draft.
    Taken,
    /// An internal file of handoff-fs, other than a `Taken` draft. The mount hides it.
    Private,
    /// A `*.handoff` in any folder but the outbox.
    Mail {
        folder: Folder,
        in_batch: bool,
    },
    /// A `*.handoff` under `sent/` or `inbox/`, but not directly in a mail folder or a batch.
    StrayMail,
    /// A `*.handoff` in one of the per-day directories of `archive/`.
    Archived,
    /// A path that is named like a batch. It is a batch only if it is a directory.
    Batch(Folder),
    /// A file in `failed/` that is neither a `*.handoff` nor an `.error`.
    FailedDraft,
    /// The temporary file that SwarmForge's scripts write beside mail to change a header.
    Restamp,
    SequenceLock,
    /// A path under `sent/` or `inbox/` that is not mail, a batch or any other known kind of file.
    AmongMail,
    /// An ordinary file or directory with no special meaning to handoff-fs.
    Plain,
}

impl Entry {
    pub fn of(path: &Path) -> Self {
        let dir = layout::parent(path);
        let name = layout::file_name(path);
        let is_handoff = name::is_handoff(name);
        if name.is_empty() || !is_handoff && layout::STANDARD_DIRS.iter().any(|standard| path == Path::new(standard)) {
            return Self::StandardDir;
        }
        let is_among_mail = path.starts_with(Folder::Sent.path()) || path.starts_with(layout::INBOX);
        let is_private = layout::is_private(name);
        match Folder::ALL.into_iter().find(|folder| folder.path() == dir) {
            Some(Folder::Outbox) if is_private && !name.as_bytes().starts_with(layout::MARKER_PREFIX.as_bytes()) => {
                Self::Taken
            }
            _ if is_private => Self::Private,
            Some(Folder::Outbox) if is_temporary(name) => Self::Plain,
            Some(Folder::Outbox) if is_handoff => Self::Outgoing,
            Some(Folder::Outbox) => Self::Draft,
            Some(folder) if is_handoff => Self::Mail { folder, in_batch: false },
            Some(Folder::Failed) if layout::strip_error_suffix(name).is_some() => Self::Plain,
            Some(folder) if !matches!(folder, Folder::Sent | Folder::Blocked) && name::is_batch(name) => {
                Self::Batch(folder)
            }
            Some(Folder::Failed) => Self::FailedDraft,
            None if is_handoff => match Self::of(dir) {
                Self::Batch(folder) => Self::Mail { folder, in_batch: true },
                _ if is_among_mail => Self::StrayMail,
                _ if layout::parent(dir) == Folder::Archive.path() => Self::Archived,
                _ => Self::Plain,
            },
            _ if is_among_mail && name.as_bytes().starts_with(b".headers.") => Self::Restamp,
            _ if is_among_mail => Self::AmongMail,
            _ if path == Path::new(layout::SEQUENCE_LOCK) => Self::SequenceLock,
            _ => Self::Plain,
        }
    }

    /// Whether putting a file at this path sends it.
    pub fn is_send(self) -> bool {
        matches!(self, Self::Draft | Self::Outgoing)
    }

    /// Whether this path is a handoff directly in `inbox/new/`, where other tools may deliver mail.
    pub fn is_arrival(self) -> bool {
        self == Self::Mail { folder: Folder::New, in_batch: false }
    }

    /// Whether this path is mail that must not be changed or deleted. Mail in `failed/` is not protected.
    pub fn is_protected(self) -> bool {
        match self {
            Self::Mail { folder, .. } => folder != Folder::Failed,
            other => matches!(other, Self::StrayMail | Self::Archived),
        }
    }

    /// Whether this is under `sent/` or `inbox/`, where any directory may have mail in it.
    pub fn is_among_mail(self) -> bool {
        match self {
            Self::Mail { folder, .. } | Self::Batch(folder) => folder != Folder::Failed,
            other => matches!(other, Self::StrayMail | Self::Restamp | Self::AmongMail),
        }
    }
}

/// Whether this is a name that editors and agent tools use for temporary files or backups.
pub fn is_temporary(name: &OsStr) -> bool {
    /// The temporary-file extensions of Vim, nano, Kate, Chromium, `sed -i.bak`, `patch` and other tools.
    const EXTENSIONS: [&str; 12] =
        ["tmp", "swp", "swo", "swx", "bak", "backup", "orig", "rej", "save", "autosave", "kate-swp", "crswap"];
    /// The name endings of other files that are not drafts: backups, error reports, and SwarmForge's retry notes.
    const ENDINGS: [&str; 5] = ["~", "___jb_tmp___", "___jb_old___", layout::ERROR_SUFFIX, ".retry.edn"];
    // A sealed handoff's name is never temporary, even if it contains a role name such as `build.tmp`.
    if name::is_sealed(name) {
        return false;
    }
    let name = name.to_string_lossy();
    let is_emacs_autosave = name.starts_with('#') && name.ends_with('#');
    let is_nano_rescue = name.trim_end_matches(|c: char| c.is_ascii_digit()).ends_with(".save.");
    name.starts_with('.')
        || name.contains(".tmp.")
        || is_emacs_autosave
        || is_nano_rescue
        || name.rsplit_once('.').is_some_and(|(_, extension)| EXTENSIONS.contains(&extension))
        || ENDINGS.iter().any(|ending| name.ends_with(ending))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lasting_names_directly_in_the_outbox_are_sends() {
        let sealed = "50_20260615T140531Z_000001_from_a_to_build.tmp.handoff";
        for name in ["d", "x.handoff", "a b.txt", "sed3xYz", "tmpfile", "a.tmpl", "#12", "bak", sealed] {
            assert!(Entry::of(&Folder::Outbox.join(name)).is_send(), "{name}");
        }
        let of_tools = [".d", "d.tmp", "d.error", "d.tmp.12.ab", "tmp", "tmp/d", &format!("{sealed}.tmp")];
        let of_editors = ["d~", "d.~2~", "#d#", ".#d", "d.swp", "d.bak", "d.orig", "d.save", "d.save.3"];
        for name in of_tools.into_iter().chain(of_editors) {
            assert!(!Entry::of(&Folder::Outbox.join(name)).is_send(), "{name}");
        }
    }

    #[test]
    fn each_path_has_one_meaning() {
        for (path, entry) in [
            ("", Entry::StandardDir),
            ("inbox/new", Entry::StandardDir),
            ("outbox/.handoff-fs-d", Entry::Taken),
            ("outbox/tmp/.handoff-fs-1", Entry::Private),
            ("outbox/tmp/x.handoff", Entry::Plain),
            ("sent/x.handoff", Entry::Mail { folder: Folder::Sent, in_batch: false }),
            ("sent/batch_1/x.handoff", Entry::StrayMail),
            ("inbox/in_process/batch_1", Entry::Batch(Folder::InProcess)),
            ("inbox/in_process/batch_1/x.handoff", Entry::Mail { folder: Folder::InProcess, in_batch: true }),
            ("inbox/in_process/batch_1/.headers.7", Entry::Restamp),
            ("inbox/new/message.md", Entry::AmongMail),
            ("failed/d", Entry::FailedDraft),
            ("failed/batch_1.error", Entry::Plain),
            ("sequence.lock", Entry::SequenceLock),
        ] {
            assert_eq!(Entry::of(Path::new(path)), entry, "{path}");
        }
    }
}
