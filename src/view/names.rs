//! Calls on names: look up, list, make and remove.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::Mode;
use rustix::io::Errno;

use super::nodes::{Body, Fate, NodeId};
use super::virtual_file::{Virtual, unmeasured_len};
use super::{Attributes, Handle, HandleId, View};
use crate::handoff::name;
use crate::store::{Disk, Entry, FileKind, Folder, if_present, layout};

/// A name that has been looked up. The kernel must later forget its node.
pub struct Found {
    pub node: NodeId,
    pub attributes: Attributes,
    /// A standard directory, which the kernel may remember.
    pub is_fixed: bool,
}

impl View {
    pub(super) fn child_path(&self, parent: NodeId, name: &OsStr) -> io::Result<PathBuf> {
        Ok(self.nodes.get(parent)?.path.join(name))
    }

    /// As `child_path`, for a name that is to be made, moved or removed.
    pub(super) fn changeable_path(&self, parent: NodeId, name: &OsStr) -> io::Result<PathBuf> {
        let path = self.child_path(parent, name)?;
        if Virtual::at(&path).is_some() || layout::is_private(name) { Err(Errno::PERM.into()) } else { Ok(path) }
    }

    /// Where the file that is seen at `path` is in the store.
    pub(super) fn stored_path(&self, path: &Path) -> PathBuf {
        let may_be_disguised = layout::is_send(path) && name::is_handoff(layout::file_name(path));
        if may_be_disguised && self.directory.stat(path).is_err() {
            layout::unfinished_path(path)
        } else {
            path.to_owned()
        }
    }

    pub fn lookup(&mut self, parent: NodeId, name: &OsStr) -> io::Result<Found> {
        let path = self.child_path(parent, name)?;
        if let Some(file) = Virtual::at(&path) {
            let attributes = Attributes::of_virtual(&path, &file, Some(unmeasured_len()));
            return Ok(Found {
                node: self.nodes.add_fresh(path, Body::Virtual { file, len: None }),
                attributes,
                is_fixed: false,
            });
        }
        if let Some(draft) = self.drafts.at(&path) {
            let node = self.nodes.add_fresh(path, Body::Draft(Arc::downgrade(&draft)));
            return Ok(Found { node, attributes: Attributes::of_draft(&draft.lock()), is_fixed: false });
        }
        if layout::is_private(name) || self.restamps.is_hidden(&path) {
            return Err(Errno::NOENT.into());
        }
        if path == Path::new(layout::SEQUENCE_LOCK) {
            self.mailbox.lock()?.break_abandoned_lock()?;
        }
        self.find_stored(path)
    }

    pub(super) fn find_stored(&mut self, path: PathBuf) -> io::Result<Found> {
        let attributes = Attributes::of_stored(&self.directory.pin(&self.stored_path(&path))?)?;
        let is_fixed = layout::is_standard_dir(&path) && attributes.kind == FileKind::Directory;
        Ok(Found { node: self.nodes.add_stored(path, attributes.inode, attributes.kind), attributes, is_fixed })
    }

    pub fn forget(&mut self, node: NodeId, lookups: u64) {
        self.nodes.forget(node, lookups);
    }

    pub fn open_dir(&mut self) -> io::Result<HandleId> {
        self.add_handle(Handle::Listing(Vec::new()))
    }

    /// The entries from `offset` on. They are as they were when the reader was at the start.
    pub fn read_dir(&mut self, node: NodeId, handle: HandleId, offset: u64) -> io::Result<&[Entry]> {
        let fresh = (offset == 0).then(|| self.list(node)).transpose()?;
        let Some(Handle::Listing(entries)) = self.handles.get_mut(&handle) else { return Err(Errno::BADF.into()) };
        if let Some(fresh) = fresh {
            *entries = fresh;
        }
        Ok(usize::try_from(offset).ok().and_then(|offset| entries.get(offset..)).unwrap_or_default())
    }

    fn list(&mut self, node: NodeId) -> io::Result<Vec<Entry>> {
        let dir = self.nodes.get(node)?.path.clone();
        let mut entries = self.directory.list(&dir)?;
        entries.retain(|entry| !layout::is_private(&entry.name) && !self.restamps.is_hidden(&dir.join(&entry.name)));
        if dir == Folder::Outbox.path() {
            self.show_drafts(&mut entries);
        }
        if dir.as_os_str().is_empty() || dir == Path::new(layout::INBOX) {
            entries.retain(|entry| Virtual::at(&dir.join(&entry.name)).is_none());
            entries.extend(Virtual::listed_in(&dir));
        }
        let dots = [".", ".."].map(|name| Entry { name: name.into(), kind: FileKind::Directory, inode: node.0 });
        entries.splice(..0, dots);
        Ok(entries)
    }

    fn show_drafts(&self, entries: &mut Vec<Entry>) {
        if !self.mailbox.residents().settings.delivers_itself() {
            // SwarmForge's daemon must see only what is finished.
            let is_draft =
                |entry: &Entry| entry.kind == FileKind::File && layout::is_send(&Folder::Outbox.join(&entry.name));
            return entries.retain(|entry| name::is_handoff(&entry.name) || !is_draft(entry));
        }
        for entry in entries.iter_mut() {
            entry.name = layout::draft_name(&entry.name);
        }
        for (path, inode) in self.drafts.open_in(Folder::Outbox.path()) {
            let name = layout::file_name(&path).to_owned();
            entries.retain(|entry| entry.name != name);
            entries.push(Entry { name, kind: FileKind::File, inode });
        }
    }

    pub fn make_dir(&mut self, parent: NodeId, name: &OsStr, permissions: u32) -> io::Result<Found> {
        let path = self.changeable_path(parent, name)?;
        self.mailbox
            .lock()?
            .make_dir(&path, || self.directory.make_dir_with_mode(&path, Mode::from_raw_mode(permissions)))?;
        self.find_stored(path)
    }

    pub fn remove_dir(&mut self, parent: NodeId, name: &OsStr) -> io::Result<()> {
        let path = self.changeable_path(parent, name)?;
        self.mailbox.lock()?.remove_dir(&path)?;
        self.nodes.detach(&path, Fate::Unlinked);
        Ok(())
    }

    /// A draft's writer carries on without the name, and its send still counts.
    pub fn unlink(&mut self, parent: NodeId, name: &OsStr) -> io::Result<()> {
        let path = self.changeable_path(parent, name)?;
        if self.drafts.unlink(&path).is_some() {
            return self.remove_unfinished(&path);
        }
        if self.restamps.hide(&path, &*self.directory)? {
            return Ok(());
        }
        let removed = self.mailbox.lock()?.unlink(&self.stored_path(&path));
        // Another writer's name may have come and gone since the kernel looked it up.
        if layout::is_send(&path) { if_present(removed).map(drop) } else { removed }?;
        self.nodes.detach(&path, Fate::Unlinked);
        Ok(())
    }

    /// Removes the unfinished draft that is stored for `path`, if there is one.
    pub(super) fn remove_unfinished(&self, path: &Path) -> io::Result<()> {
        if layout::is_send(path) {
            if_present(self.directory.remove_file(&layout::unfinished_path(path))).map(drop)
        } else {
            Ok(())
        }
    }
}
