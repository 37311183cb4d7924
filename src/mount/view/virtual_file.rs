//! The names of the files that the mount adds.

use std::path::Path;

use super::sent_file::SentFile;
use crate::handoff::name;
use crate::service::request::{CONTROL_FILE, Caller};
use crate::store::{DirEntry, FileKind, layout};

const README: &str = "README";
const STATUS: &str = "status";

#[derive(Clone, Debug)]
pub(super) enum Virtual {
    Readme,
    Status,
    Control,
    Next(Caller),
    Wait(Caller),
    Peek(Caller),
    Urgent(Caller),
    Sent(SentFile),
}

impl Virtual {
    pub fn at(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        match (path.parent()?.to_str()?, name) {
            ("", README) => Some(Self::Readme),
            ("", STATUS) => Some(Self::Status),
            ("", CONTROL_FILE) => Some(Self::Control),
            (layout::INBOX, _) => match split_reader(name)? {
                ("next", caller) => Some(Self::Next(caller)),
                ("wait", caller) => Some(Self::Wait(caller)),
                ("peek", caller) => Some(Self::Peek(caller)),
                ("urgent", caller) => Some(Self::Urgent(caller)),
                _ => None,
            },
            ("sent", _) => SentFile::named(name).map(Self::Sent),
            _ => None,
        }
    }

    /// `next` is not listed, or `grep -r` and `cp -r` would claim mail.
    pub fn is_listed(&self) -> bool {
        matches!(self, Self::Readme | Self::Status)
    }

    pub fn listed_in(dir: &Path) -> impl Iterator<Item = DirEntry> {
        let names = [README, STATUS].into_iter().filter(|_| dir.as_os_str().is_empty());
        names.map(|name| DirEntry { name: name.into(), kind: FileKind::File, inode: Self::inode(Path::new(name)) })
    }

    /// The same at every lookup, or `cp` would say that the file was replaced while being copied.
    pub fn inode(path: &Path) -> u64 {
        (1 << 51) | (name::fingerprint(path.as_os_str().as_encoded_bytes()) >> 16)
    }
}

/// A name may end in `@NAME`, or in `@ROLE@WORKER` in a shared worktree.
fn split_reader(name: &str) -> Option<(&str, Caller)> {
    let (verb, role, worker) = match *name.split('@').collect::<Vec<_>>().as_slice() {
        [verb] => (verb, None, None),
        [verb, name] => (verb, None, Some(name.parse().ok()?)),
        [verb, role, worker] => (verb, Some(role.parse().ok()?), Some(worker.parse().ok()?)),
        _ => return None,
    };
    Some((verb, Caller { role, worker, dir: None }))
}
