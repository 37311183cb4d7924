//! Calls on names: look up, `stat`, list, create, remove and rename.

use std::ffi::OsStr;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use rustix::fs::{Mode, OFlags};

use super::backing::Budget;
use super::draft::{DEFAULT_PERMISSIONS, Draft, Drafts, SharedDraft, Stage};
use super::nodes::{Body, Fate, Nodes};
use super::virtual_file::{Page, Virtual};
use super::{Attributes, Backing, CallContext, Change, Error, NodeId, NotAllowed, Result};
use crate::handoff::Verdict;
use crate::queue::work::{moves, pools};
use crate::queue::{self, Author, Forbidden, LockWait, Origin, Submission};
use crate::store::{DirEntry, Disk, Entry, FileKind, Folder, Overwrite, layout};
use crate::swarmforge::restamps::Restamps;

/// A name that has been looked up. The kernel must later forget its node.
pub struct Found {
    pub node: NodeId,
    pub attributes: Attributes,
    /// A standard directory, which the kernel may remember.
    pub is_fixed: bool,
}

/// Every name of a mount, whether it is stored, a draft or virtual.
pub struct Tree {
    pub(super) backing: Backing,
    pub(super) nodes: Nodes,
    pub(super) drafts: Drafts,
    pub(super) restamps: Restamps,
    pub(super) budget: Budget,
    mounted_at: SystemTime,
}

impl Tree {
    pub(super) fn new(backing: Backing) -> Self {
        Self {
            nodes: Nodes::new(),
            drafts: Drafts::new(backing.clock().clone()),
            restamps: Restamps::new(backing.directory.clone(), backing.clock().clone()),
            budget: Budget::default(),
            mounted_at: backing.clock().file_time(),
            backing,
        }
    }

    /// The path of a name that is to be made, moved or removed.
    pub(super) fn changeable_path(&self, parent: NodeId, name: &OsStr) -> Result<PathBuf> {
        let path = self.nodes.get(parent)?.path.join(name);
        if Virtual::at(&path).is_some() || is_private(&path) {
            return Err(NotAllowed::ReservedName(path).into());
        }
        Ok(path)
    }

    pub fn lookup(&mut self, parent: NodeId, name: &OsStr) -> Result<Found> {
        let path = self.nodes.get(parent)?.path.join(name);
        let in_memory = match (Virtual::at(&path), self.drafts.at(&path)) {
            (Some(file), _) => {
                let page = Page::new(file, self.backing.clock().file_time());
                Some((page.attributes(&path), Body::Virtual(page)))
            }
            (None, draft) => draft.map(|draft| (draft.lock().attributes(), Body::Draft(Arc::downgrade(&draft)))),
        };
        if let Some((attributes, body)) = in_memory {
            return Ok(Found { node: self.nodes.add_fresh(path, body), attributes, is_fixed: false });
        }
        match Entry::of(&path) {
            Entry::Private | Entry::Taken => return Err(Error::NotFound),
            _ if self.restamps.is_hidden(&path) => return Err(Error::NotFound),
            Entry::SequenceLock => match moves::break_abandoned_lock(&self.backing.mailbox, LockWait::Brief) {
                // The script that spins on it will look again.
                Err(queue::Error::Locked(_)) => {}
                broken => broken?,
            },
            _ => {}
        }
        self.find_stored(path)
    }

    pub(super) fn find_stored(&mut self, path: PathBuf) -> Result<Found> {
        let attributes = Attributes::of_stored(&self.backing.directory.pin(&self.backing.stored_path(&path)?)?)?;
        let is_fixed = attributes.kind == FileKind::Directory && Entry::of(&path) == Entry::StandardDir;
        Ok(Found { node: self.nodes.add_stored(path, attributes.inode, attributes.kind), attributes, is_fixed })
    }

    pub fn forget(&mut self, node: NodeId, lookups: u64) {
        self.nodes.forget(node, lookups);
    }

    pub fn attributes(&mut self, id: NodeId) -> Result<Attributes> {
        let node = self.nodes.get_mut(id)?;
        if let Body::Virtual(page) = &mut node.body {
            page.measure(&self.backing, &self.budget)?;
            return Ok(page.attributes(&node.path));
        }
        match node.body.draft() {
            Some(draft) => Ok(draft.lock().attributes()),
            // The kernel remembers these, and `tar` would complain if they changed when it asked again.
            None if id == NodeId::ROOT => {
                Ok(Attributes { len: 0, changed: self.mounted_at, ..Attributes::of_stored(&*self.pin(id)?)? })
            }
            None => Ok(Attributes::of_stored(&*self.pin(id)?)?),
        }
    }

    /// The stored file of a node: one that is open, or else whatever has its path.
    fn pin(&self, id: NodeId) -> Result<Arc<File>> {
        let node = self.nodes.get(id)?;
        if let Body::Stored { open, fate, .. } = &node.body {
            if let Some(file) = open.iter().find_map(Weak::upgrade) {
                return Ok(file);
            }
            if *fate != Fate::Linked {
                return Err(Error::NotFound);
            }
        }
        Ok(Arc::new(self.backing.directory.pin(&self.backing.stored_path(&node.path)?)?))
    }

    /// Changes a stored file. `open` is the handle's file, if the call came by one.
    pub(super) fn change_stored(&self, id: NodeId, open: Option<&File>, change: Change) -> Result<()> {
        let file = self.pin(id)?;
        if Attributes::of_stored(&file)?.kind == FileKind::Other {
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
            !(is_private(&path) || self.restamps.is_hidden(&path) || Virtual::at(&path).is_some())
        });
        if dir == Folder::Outbox.path() {
            self.show_drafts(&mut entries);
        }
        entries.extend(Virtual::listed_in(dir));
        let dots = [".", ".."].map(|name| DirEntry { name: name.into(), kind: FileKind::Directory, inode: node.0 });
        entries.splice(..0, dots);
        Ok(entries)
    }

    fn show_drafts(&self, entries: &mut Vec<DirEntry>) {
        if !self.backing.mailbox.roles().policy.we_deliver() {
            let is_draft = |entry: &DirEntry| Entry::of(&Folder::Outbox.join(&entry.name)) == Entry::Draft;
            return entries.retain(|entry| entry.kind != FileKind::File || !is_draft(entry));
        }
        for entry in entries.iter_mut() {
            entry.name = layout::draft_name(&entry.name);
        }
        for (path, inode) in self.drafts.open_in(Folder::Outbox.path()) {
            let name = layout::file_name(&path).to_owned();
            entries.retain(|entry| entry.name != name);
            entries.push(DirEntry { name, kind: FileKind::File, inode });
        }
    }

    pub fn make_dir(&mut self, parent: NodeId, name: &OsStr, permissions: u32, lock_wait: LockWait) -> Result<Found> {
        let path = self.changeable_path(parent, name)?;
        let make = || self.backing.directory.make_dir_with_mode(&path, Mode::from_raw_mode(permissions));
        moves::make_dir(&self.backing.mailbox, &path, lock_wait, make)?;
        self.find_stored(path)
    }

    pub fn remove_dir(&mut self, parent: NodeId, name: &OsStr, lock_wait: LockWait) -> Result<()> {
        let path = self.changeable_path(parent, name)?;
        moves::remove_dir(&self.backing.mailbox, &path, lock_wait)?;
        self.nodes.detach(&path, Fate::Unlinked);
        Ok(())
    }

    /// A draft's writer carries on without the name, and its send still counts.
    pub fn unlink(&mut self, parent: NodeId, name: &OsStr, context: CallContext) -> Result<()> {
        let path = self.changeable_path(parent, name)?;
        if self.drafts.unlink(&path).is_some() {
            return Ok(self.backing.remove_unfinished(&path)?);
        }
        if self.restamps.hide(&path)? {
            return Ok(());
        }
        match moves::unlink(
            &self.backing.mailbox,
            &self.backing.stored_path(&path)?,
            || context.thread.is_git(),
            context.lock_wait,
        ) {
            // Another writer's name may have come and gone since the kernel looked it up.
            Err(error) if error.is_absence() && Entry::of(&path).is_send() => {}
            removed => removed?,
        }
        self.nodes.detach(&path, Fate::Unlinked);
        Ok(())
    }

    pub fn space(&self) -> Result<rustix::fs::StatVfs> {
        Ok(self.backing.directory.space()?)
    }
}

fn is_private(path: &Path) -> bool {
    layout::is_private(layout::file_name(path))
}

/// Whether what is stored at `stored` is mail that has been received, sent or committed.
pub(super) fn is_mail(stored: &Path) -> bool {
    let entry = Entry::of(stored);
    entry.is_protected() || entry == Entry::Outgoing
}

pub fn rename(
    tree: &mut Tree,
    from: (NodeId, &OsStr),
    to: (NodeId, &OsStr),
    overwrite: Overwrite,
    context: CallContext,
) -> Result<()> {
    let (from, to) = (tree.changeable_path(from.0, from.1)?, tree.changeable_path(to.0, to.1)?);
    if from == to {
        return Ok(());
    }
    if let Some(draft) = tree.drafts.at(&from) {
        return rename_draft(tree, &draft, &from, &to);
    }
    let stored = tree.backing.stored_path(&from)?;
    if Entry::of(&to).is_send() && !is_mail(&stored) {
        match tree.backing.directory.stat(&stored)?.kind {
            FileKind::File => return send_file(tree, &from, &stored, &to, context),
            FileKind::Other => return Err(NotAllowed::SpecialFile.into()),
            FileKind::Directory => {}
        }
    }
    // To the kernel, hidden mail is absent, so it lets a no-replace rename through.
    let overwrite = if tree.restamps.is_hidden(&to) { Overwrite::Yes } else { overwrite };
    moves::rename(&tree.backing.mailbox, &stored, &to, overwrite, context.lock_wait)?;
    if to.starts_with(Folder::New.path()) {
        pools::try_return_to_pool(&tree.backing.queue.swarm(), &tree.backing.mailbox);
    }
    tree.restamps.note_arrival(&to);
    tree.drafts.unlink(&to);
    tree.nodes.rename(&from, &to);
    Ok(())
}

fn send_file(tree: &mut Tree, from: &Path, stored: &Path, to: &Path, context: CallContext) -> Result<()> {
    let backing = &tree.backing;
    let text = backing.mailbox.read(stored)?.ok_or(Error::NotFound)?;
    let origin = match Origin::of_file(stored) {
        // An unfinished draft is sent from memory, so that a refusal leaves it where it is.
        Some(Origin::Outbox(_)) | None => Origin::Written,
        Some(origin) => origin,
    };
    let dir = context.thread.working_dir();
    let author = Author { dir: dir.as_deref(), ..Author::default() };
    let submission = Submission { author, ..Submission::new(layout::file_name(to), &text, origin, context.lock_wait) };
    let verdict = backing.serve(|service| service.judge(&submission));
    if matches!(verdict, Verdict::Empty(_)) {
        moves::rename(&backing.mailbox, stored, &layout::unfinished_path(to), Overwrite::Yes, context.lock_wait)?;
        tree.drafts.unlink(to);
        tree.nodes.rename(from, to);
        return Ok(());
    }
    let receipt = backing.serve(|service| service.send(verdict, &submission))?;
    tree.nodes.detach(from, Fate::Sent);
    for replaced in [from, to].into_iter().filter(|&path| path != receipt.path) {
        tree.drafts.unlink(replaced);
        if let Err(error) = backing.remove_unfinished(replaced) {
            log::warn!("cannot remove the unfinished {}: {error}", replaced.display());
        }
    }
    if receipt.path != to {
        let draft =
            Draft::new(to.to_owned(), tree.nodes.unique_number(), DEFAULT_PERMISSIONS, backing.clock().file_time());
        let draft = Draft { text, stage: Stage::Delivered(Some(receipt)), ..draft }.shared();
        tree.drafts.name(&draft);
        tree.drafts.let_linger(&draft);
    }
    Ok(())
}

/// This never sends: the draft has been sent, or will be when its writer lets go.
fn rename_draft(tree: &mut Tree, shared: &SharedDraft, from: &Path, to: &Path) -> Result<()> {
    let (mut draft, target) = (shared.lock(), Entry::of(to));
    let is_earlier_failure = || to.starts_with(Folder::Failed.path()) && tree.backing.directory.stat(to).is_ok();
    if !draft.is_arrival && target.is_send() {
        tree.backing.remove_unfinished(to)?;
        draft.path = to.to_owned();
        drop(draft);
        tree.drafts.name(shared);
    } else if draft.is_open() {
        return Err(Error::BeingWritten(from.to_owned()));
    } else if target.is_among_mail() || target == Entry::StandardDir || is_earlier_failure() {
        return Err(Forbidden::PlaceOfMail(to.to_owned()).into());
    } else {
        // Editors keep a backup this way.
        tree.backing.directory.write(to, &draft.text)?;
    }
    tree.drafts.unlink(from);
    Ok(())
}
