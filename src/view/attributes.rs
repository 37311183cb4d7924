//! `stat`, `chmod`, `truncate` and their kin.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT, utimensat};
use rustix::io::Errno;
use rustix::process::{getgid, getuid};

use super::draft::Draft;
use super::nodes::{Body, Fate, NodeId};
use super::virtual_file::Virtual;
use super::{Handle, HandleId, View};
use crate::handoff::name;
use crate::store::{FileKind, layout, proc_path};

/// With a size of 0, readers that use sendfile or splice (busybox `cat`) read nothing and succeed.
pub(super) const LEAST_VIRTUAL_LEN: u64 = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    pub inode: u64,
    pub kind: FileKind,
    pub permissions: u32,
    pub links: u64,
    pub owner: (u32, u32),
    pub len: u64,
    pub blocks: u64,
    pub accessed: SystemTime,
    pub modified: SystemTime,
    pub changed: SystemTime,
}

impl Attributes {
    pub(super) fn of_stored(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let kind = FileType::from_raw_mode(metadata.mode()).into();
        let since_epoch =
            Duration::new(metadata.ctime().unsigned_abs(), u32::try_from(metadata.ctime_nsec()).unwrap_or(0));
        Ok(Self {
            inode: metadata.ino(),
            kind,
            permissions: if kind == FileKind::Other { 0 } else { metadata.mode() & 0o7777 },
            links: metadata.nlink(),
            owner: (metadata.uid(), metadata.gid()),
            len: metadata.len(),
            blocks: metadata.blocks(),
            accessed: metadata.accessed()?,
            modified: metadata.modified()?,
            changed: SystemTime::UNIX_EPOCH + since_epoch,
        })
    }

    fn in_memory(inode: u64, permissions: u32, len: u64, time: SystemTime) -> Self {
        let (owner, blocks) = ((getuid().as_raw(), getgid().as_raw()), len.div_ceil(512));
        Self {
            inode,
            kind: FileKind::File,
            permissions,
            links: 1,
            owner,
            len,
            blocks,
            accessed: time,
            modified: time,
            changed: time,
        }
    }

    pub(super) fn of_draft(draft: &Draft) -> Self {
        Self::in_memory(draft.inode, draft.permissions, draft.text.len() as u64, draft.modified)
    }

    /// Always just modified, since agent tools skip reading a file whose time has not changed.
    pub(super) fn of_virtual(path: &Path, file: &Virtual, len: Option<u64>) -> Self {
        let permissions = if *file == Virtual::Control { 0o600 } else { 0o444 };
        Self::in_memory(
            Self::virtual_inode(path),
            permissions,
            len.unwrap_or(0).max(LEAST_VIRTUAL_LEN),
            SystemTime::now(),
        )
    }

    /// The same at every lookup, or `cp` would say that the file was replaced while being copied.
    pub(super) fn virtual_inode(path: &Path) -> u64 {
        (1 << 51) | (name::fingerprint(&path.to_string_lossy()) >> 16)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Change {
    pub permissions: Option<u32>,
    pub user: Option<u32>,
    pub group: Option<u32>,
    pub len: Option<u64>,
    pub accessed: Option<SystemTime>,
    pub modified: Option<SystemTime>,
}

impl View {
    pub fn attributes(&mut self, id: NodeId) -> io::Result<Attributes> {
        let node = self.nodes.get(id)?;
        match &node.body {
            Body::Virtual { file, len } => {
                let (path, file) = (node.path.clone(), file.clone());
                // A store that cannot be read fails the read, not the `stat`.
                let len = len.or_else(|| Some(self.preview(&file).ok()?.len() as u64));
                self.nodes.get_mut(id)?.body = Body::Virtual { file: file.clone(), len };
                Ok(Attributes::of_virtual(&path, &file, len))
            }
            body => match body.draft() {
                Some(draft) => Ok(Attributes::of_draft(&draft.lock())),
                None => Attributes::of_stored(&*self.pin(id)?),
            },
        }
    }

    /// The stored file of a node: one that is open, or else whatever has its path.
    fn pin(&self, id: NodeId) -> io::Result<Arc<File>> {
        let node = self.nodes.get(id)?;
        if let Body::Stored { open, fate, .. } = &node.body {
            if let Some(file) = open.iter().find_map(Weak::upgrade) {
                return Ok(file);
            }
            if *fate != Fate::Linked {
                return Err(Errno::NOENT.into());
            }
        }
        Ok(Arc::new(self.directory.pin(&self.stored_path(&node.path))?))
    }

    pub fn change(&mut self, id: NodeId, handle: Option<HandleId>, change: Change) -> io::Result<Attributes> {
        let body = &self.nodes.get(id)?.body;
        if matches!(body, Body::Virtual { .. }) {
            return Err(Errno::PERM.into());
        }
        if let Some(shared) = body.draft() {
            let mut draft = shared.lock();
            draft.permissions = change.permissions.map_or(draft.permissions, |mode| mode & 0o7777);
            draft.modified = change.modified.unwrap_or(draft.modified);
            drop(draft);
            change.len.map(|len| self.resize_draft(id, &shared, len, handle)).transpose()?;
        } else {
            self.change_stored(id, handle, change)?;
        }
        self.attributes(id)
    }

    fn change_stored(&self, id: NodeId, handle: Option<HandleId>, change: Change) -> io::Result<()> {
        let file = self.pin(id)?;
        if Attributes::of_stored(&file)?.kind == FileKind::Other {
            return Err(Errno::PERM.into());
        }
        if let Some(len) = change.len {
            let stored = self.stored_path(&self.nodes.get(id)?.path);
            if layout::is_mail(&stored) || layout::is_send(&stored) && name::is_handoff(stored.as_os_str()) {
                return Err(Errno::PERM.into());
            }
            match handle.and_then(|handle| self.handles.get(&handle)) {
                Some(Handle::File { file, .. }) => file.set_len(len)?,
                _ => self.directory.open_file(&stored, OFlags::WRONLY, Mode::empty())?.set_len(len)?,
            }
        }
        let path = proc_path(&file);
        if change.user.or(change.group).is_some() {
            chown(&path, change.user, change.group)?;
        }
        if let Some(mode) = change.permissions {
            std::fs::set_permissions(&path, Permissions::from_mode(mode))?;
        }
        if change.accessed.or(change.modified).is_some() {
            let times =
                Timestamps { last_access: timespec(change.accessed)?, last_modification: timespec(change.modified)? };
            utimensat(CWD, &path, &times, AtFlags::empty())?;
        }
        Ok(())
    }
}

fn timespec(time: Option<SystemTime>) -> io::Result<Timespec> {
    let Some(time) = time else { return Ok(Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT }) };
    let nanos = jiff::Timestamp::try_from(time).map_err(|_| Errno::INVAL)?.as_nanosecond();
    let (seconds, nanos) = (nanos.div_euclid(1_000_000_000), nanos.rem_euclid(1_000_000_000));
    Ok(Timespec {
        tv_sec: seconds.try_into().map_err(|_| Errno::INVAL)?,
        tv_nsec: nanos.try_into().map_err(|_| Errno::INVAL)?,
    })
}
