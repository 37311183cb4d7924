//! Handles a mount's path operations: lookup, `stat`, listing, making directories, removing and renaming.

use std::ffi::OsStr;
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use rustix::fs::{Mode, OFlags};

use super::draft::{DEFAULT_PERMISSIONS, DraftBuffer, DraftStage, NamedDrafts, SharedDraft};
use super::error::{Limit, MAX_DEPTH};
use super::nodes::{LinkState, NodeKind, Nodes};
use super::virtual_file::{VirtualName, VirtualNode};
use super::{Attributes, Backing, CallContext, ChildName, Error, NodeId, NotAllowed, Result, SetAttr};
use crate::handoff::Verdict;
use crate::queue::work::{moves, pools};
use crate::queue::{self, Forbidden, LockWait, Origin, Submission};
use crate::store::{DirEntry, Disk, Entry, FileKind, Folder, Overwrite, layout};
use crate::swarmforge::leftovers::HeaderEditGuard;

/// The result of a lookup. The kernel must later call `forget` for its node.
pub struct LookupResult {
    pub node: NodeId,
    pub attributes: Attributes,
    /// Whether the name is a standard directory, which the kernel may cache.
    pub is_cacheable: bool,
}

/// The directory tree of one mount: stored files, drafts in memory, and virtual files.
pub struct Tree {
    pub(super) backing: Backing,
    pub(super) nodes: Nodes,
    pub(super) drafts: NamedDrafts,
    pub(super) restamps: HeaderEditGuard,
    mounted_at: SystemTime,
}

impl Tree {
    pub(super) fn new(backing: Backing) -> Self {
        Self {
            nodes: Nodes::new(backing.ledger.clone()),
            drafts: NamedDrafts::new(backing.clock().clone()),
            restamps: HeaderEditGuard::new(backing.directory.clone(), backing.clock().clone()),
            mounted_at: backing.clock().file_time(),
            backing,
        }
    }

    /// Returns the path of a name that is to be created, moved or removed. Fails if the name is reserved.
    pub(super) fn unreserved_path(&self, child: &ChildName) -> Result<PathBuf> {
        let path = self.nodes.get(child.parent)?.path.join(&child.name);
        if VirtualName::at(&path).is_some() || layout::is_private(&child.name) {
            return Err(NotAllowed::ReservedName(path).into());
        }
        Ok(path)
    }

    pub fn lookup(&mut self, parent: NodeId, name: &OsStr) -> Result<LookupResult> {
        let path = self.nodes.get(parent)?.path.join(name);
        // The kernel looks up each name before it makes it, so this limits both.
        if path.iter().count() > MAX_DEPTH {
            return Err(Limit::Depth.into());
        }
        if let Some(name) = VirtualName::at(&path) {
            let file = VirtualNode::new(name, self.backing.clock().file_time());
            let attributes = file.attributes(&path);
            let node = self.nodes.add_new(path, NodeKind::Virtual(file));
            self.nodes.save(node);
            return Ok(LookupResult { node, attributes, is_cacheable: false });
        }
        if let Some(draft) = self.drafts.get(&path) {
            let node = self.nodes.add_new(path, NodeKind::Draft(Arc::downgrade(&draft)));
            return Ok(LookupResult { node, attributes: draft.lock().attributes(), is_cacheable: false });
        }
        match Entry::of(&path) {
            Entry::Private | Entry::Taken => return Err(Error::NotFound),
            _ if self.restamps.is_hidden(&path) => return Err(Error::NotFound),
            Entry::SequenceLock => match moves::break_abandoned_lock(&self.backing.mailbox, LockWait::Brief) {
                // Ignore a busy mailbox: the script that waits for `sequence.lock` polls, so the next lookup retries.
                Err(queue::Error::Locked(_)) => {}
                broken => broken?,
            },
            _ => {}
        }
        self.find_stored(path)
    }

    pub(super) fn find_stored(&mut self, path: PathBuf) -> Result<LookupResult> {
        let stored = self.backing.stored_path(&path)?;
        let attributes = Attributes::from_stored_file(&self.backing.directory.open_path_only(&stored)?)?;
        let is_cacheable = attributes.kind == FileKind::Directory && Entry::of(&path) == Entry::StandardDir;
        let node = self.nodes.add_stored(path, attributes.inode, attributes.kind);
        Ok(LookupResult { node, attributes, is_cacheable })
    }

    pub fn forget(&mut self, node: NodeId, lookups: u64) -> Result<()> {
        self.nodes.forget(node, lookups);
        Ok(())
    }

    pub fn attributes(&mut self, id: NodeId) -> Result<Attributes> {
        let node = self.nodes.get_mut(id)?;
        if let NodeKind::Virtual(file) = &mut node.kind {
            file.measure(&self.backing)?;
            let attributes = file.attributes(&node.path);
            self.nodes.save(id);
            return Ok(attributes);
        }
        if let Some(draft) = node.kind.draft() {
            return Ok(draft.lock().attributes());
        }
        let stored = Attributes::from_stored_file(&*self.stored_file(id)?)?;
        // Give the root a fixed size and ctime, or `tar` would report a change when the kernel's cached copy expires.
        Ok(if id == NodeId::ROOT { Attributes { len: 0, changed: self.mounted_at, ..stored } } else { stored })
    }

    /// Returns the stored file of a node: an open handle if there is one, or else the file at its path.
    fn stored_file(&self, id: NodeId) -> Result<Arc<File>> {
        let node = self.nodes.get(id)?;
        if let NodeKind::Stored { open, link_state, .. } = &node.kind {
            if let Some(file) = open.iter().find_map(Weak::upgrade) {
                return Ok(file);
            }
            if *link_state != LinkState::Linked {
                return Err(Error::NotFound);
            }
        }
        Ok(Arc::new(self.backing.directory.open_path_only(&self.backing.stored_path(&node.path)?)?))
    }

    /// Sets the attributes of a stored file. `open` is the open file, if the call was made on a handle.
    pub(super) fn set_attr(&self, id: NodeId, open: Option<&File>, change: SetAttr) -> Result<()> {
        let file = self.stored_file(id)?;
        if Attributes::from_stored_file(&file)?.kind == FileKind::Other {
            return Err(NotAllowed::SpecialFile.into());
        }
        if let Some(len) = change.len {
            let stored = self.backing.stored_path(&self.nodes.get(id)?.path)?;
            if is_mail(&stored) {
                return Err(Forbidden::ProtectedMail(stored).into());
            }
            match open {
                Some(file) => file.set_len(len)?,
                None => self.backing.directory.open_file(&stored, OFlags::WRONLY, Mode::empty())?.set_len(len)?,
            }
        }
        change.apply_to(&file)
    }

    pub(super) fn list(&self, node: NodeId) -> Result<Vec<DirEntry>> {
        let dir = &self.nodes.get(node)?.path;
        let mut entries = self.backing.directory.list(dir)?;
        entries.retain(|entry| {
            let path = dir.join(&entry.name);
            !(layout::is_private(&entry.name) || self.restamps.is_hidden(&path) || VirtualName::at(&path).is_some())
        });
        if dir == Folder::Outbox.path() {
            self.adjust_outbox_listing(&mut entries);
        }
        entries.extend(VirtualName::listed_in(dir));
        let dots = [".", ".."].map(|name| DirEntry { name: name.into(), kind: FileKind::Directory, inode: node.0 });
        entries.splice(..0, dots);
        Ok(entries)
    }

    fn adjust_outbox_listing(&self, entries: &mut Vec<DirEntry>) {
        if !self.backing.mailbox.roles().policy.we_deliver() {
            let is_draft = |entry: &DirEntry| Entry::of(&Folder::Outbox.join(&entry.name)) == Entry::Draft;
            return entries.retain(|entry| entry.kind != FileKind::File || !is_draft(entry));
        }
        for entry in entries.iter_mut() {
            entry.name = layout::draft_name(&entry.name);
        }
        for (path, inode) in self.drafts.open_drafts_in(Folder::Outbox.path()) {
            let name = layout::file_name(&path).to_owned();
            entries.retain(|entry| entry.name != name);
            entries.push(DirEntry { name, kind: FileKind::File, inode });
        }
    }

    pub fn make_dir(&mut self, name: &ChildName, mode: u32, call: CallContext) -> Result<LookupResult> {
        let path = self.unreserved_path(name)?;
        let make = || self.backing.directory.make_dir_with_mode(&path, Mode::from_raw_mode(mode));
        let made = moves::make_dir(&self.backing.mailbox, &path, call.lock_wait, make);
        call.allow_repeat(made, ErrorKind::AlreadyExists)?;
        self.find_stored(path)
    }

    pub fn remove_dir(&mut self, name: &ChildName, call: CallContext) -> Result<()> {
        let path = self.unreserved_path(name)?;
        let removed = moves::remove_dir(&self.backing.mailbox, &path, call.lock_wait);
        call.allow_repeat(removed, ErrorKind::NotFound)?;
        self.nodes.detach(&path, LinkState::Unlinked);
        Ok(())
    }

    /// Removes a name. If the name is an open draft, its writer can still finish and send it.
    pub fn unlink(&mut self, name: &ChildName, call: CallContext) -> Result<()> {
        let path = self.unreserved_path(name)?;
        if self.drafts.unlink(&path).is_some() {
            return Ok(self.backing.remove_unfinished(&path)?);
        }
        if self.restamps.hide(&path)? {
            return Ok(());
        }
        let stored = self.backing.stored_path(&path)?;
        match moves::unlink(&self.backing.mailbox, &stored, || call.thread.is_git(), call.lock_wait) {
            // Treat a missing outbox file as removed: it may have been sent since the kernel looked up its name.
            Err(error) if error.is_not_found() && Entry::of(&path).is_send() => {}
            removed => call.allow_repeat(removed, ErrorKind::NotFound)?,
        }
        self.nodes.detach(&path, LinkState::Unlinked);
        Ok(())
    }

    /// Sends a file, moves mail, or renames a plain file, depending on the two paths.
    pub fn rename(&mut self, from: &ChildName, to: &ChildName, overwrite: Overwrite, call: CallContext) -> Result<()> {
        let from = self.unreserved_path(from)?;
        let to = self.unreserved_path(to)?;
        if from == to {
            return Ok(());
        }
        if let Some(draft) = self.drafts.get(&from) {
            return self.rename_draft(&draft, &from, &to);
        }
        let stored = self.backing.stored_path(&from)?;
        if call.is_repeat && !self.backing.mailbox.store.exists(&stored)? {
            return self.finish_repeated_rename(&from, &to);
        }
        if Entry::of(&to).is_send() && !is_mail(&stored) {
            match self.backing.directory.stat(&stored)?.kind {
                FileKind::File => return self.send_file(&from, &stored, &to, call),
                FileKind::Other => return Err(NotAllowed::SpecialFile.into()),
                FileKind::Directory => {}
            }
        }
        // Allow overwriting mail that the mount hides: the caller sees no file there, so its rename must succeed.
        let overwrite = if self.restamps.is_hidden(&to) { Overwrite::Yes } else { overwrite };
        moves::rename(&self.backing.mailbox, &stored, &to, overwrite, call.lock_wait)?;
        if to.starts_with(Folder::New.path()) {
            pools::try_return_to_pool(&self.backing.queue.swarm(), &self.backing.mailbox);
        }
        self.restamps.record_new_file(&to);
        self.drafts.unlink(&to);
        self.nodes.rename(&from, &to);
        Ok(())
    }

    /// Answers a rename that a daemon which has died may have carried out, since its source has gone.
    fn finish_repeated_rename(&mut self, from: &Path, to: &Path) -> Result<()> {
        let store = &self.backing.mailbox.store;
        let is_there = store.exists(to)?;
        // A send is gone from its new name at once.
        if !(is_there || Entry::of(to).is_send()) {
            return Err(Error::NotFound);
        }
        [from, to].into_iter().try_for_each(|path| store.sync(layout::parent(path)))?;
        if is_there {
            self.nodes.rename(from, to);
        } else {
            self.nodes.detach(from, LinkState::Sent);
        }
        Ok(())
    }

    fn send_file(&mut self, from: &Path, stored: &Path, to: &Path, call: CallContext) -> Result<()> {
        let backing = &self.backing;
        let text = backing.mailbox.store.read(stored)?.ok_or(Error::NotFound)?;
        let origin = match Origin::of_file(stored) {
            // Send an unfinished draft as if it had just been written, so that a refusal leaves its file in place.
            Some(Origin::Outbox(_)) | None => Origin::Written,
            Some(origin) => origin,
        };
        let dir = call.thread.working_dir();
        let mut submission = Submission::new(layout::file_name(to), &text, origin, call.lock_wait);
        submission.author.dir = dir.as_deref();
        let verdict = backing.serve(|service| service.judge(&submission));
        if matches!(verdict, Verdict::Empty(_)) {
            moves::rename(&backing.mailbox, stored, &layout::unfinished_path(to), Overwrite::Yes, call.lock_wait)?;
            self.drafts.unlink(to);
            self.nodes.rename(from, to);
            return Ok(());
        }
        let receipt = backing.serve(|service| service.send(verdict, &submission))?;
        self.nodes.detach(from, LinkState::Sent);
        for replaced in [from, to].into_iter().filter(|&path| path != receipt.path) {
            self.drafts.unlink(replaced);
            if let Err(error) = backing.remove_unfinished(replaced) {
                log::warn!("cannot remove the unfinished {}: {error}", replaced.display());
            }
        }
        if receipt.path != to {
            let inode = self.nodes.unique_number();
            let draft = DraftBuffer::new(to.to_owned(), inode, DEFAULT_PERMISSIONS, backing.clock().file_time());
            let draft = DraftBuffer { text, stage: DraftStage::Delivered(Some(receipt)), ..draft }.into_shared();
            self.drafts.insert(&draft);
            self.drafts.keep_visible_after_send(&draft);
        }
        Ok(())
    }

    /// Renames a draft without sending it: the draft has been sent already, or will be when its writer closes it.
    fn rename_draft(&mut self, shared: &SharedDraft, from: &Path, to: &Path) -> Result<()> {
        let mut draft = shared.lock();
        let target = Entry::of(to);
        let is_earlier_failure = || to.starts_with(Folder::Failed.path()) && self.backing.directory.stat(to).is_ok();
        if !draft.is_arrival && target.is_send() {
            self.backing.remove_unfinished(to)?;
            draft.path = to.to_owned();
            draft.update_mirror(&self.backing.mirrors);
            drop(draft);
            self.drafts.insert(shared);
        } else if draft.is_open() {
            return Err(Error::BeingWritten(from.to_owned()));
        } else if target.is_among_mail() || target == Entry::StandardDir || is_earlier_failure() {
            return Err(Forbidden::ReservedForMail(to.to_owned()).into());
        } else {
            // Save a plain copy of the sent text under the new name, since editors rename a file to back it up.
            self.backing.directory.write(to, &draft.text)?;
        }
        self.drafts.unlink(from);
        Ok(())
    }
}

/// Whether the file at `stored` is mail that has been received, sent or accepted for sending.
fn is_mail(stored: &Path) -> bool {
    let entry = Entry::of(stored);
    entry.is_protected() || entry == Entry::Outgoing
}
