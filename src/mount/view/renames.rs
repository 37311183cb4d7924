//! `rename`, which sends a file, moves mail, or only gives a plain file another name.

use std::ffi::OsStr;
use std::path::Path;

use super::draft::{DEFAULT_PERMISSIONS, Draft, SharedDraft, Stage};
use super::nodes::Fate;
use super::tree::{Tree, is_mail};
use super::{CallContext, Error, NodeId, NotAllowed, Result};
use crate::handoff::Verdict;
use crate::queue::work::{moves, pools};
use crate::queue::{Author, Forbidden, Origin, Submission};
use crate::store::{Disk, Entry, FileKind, Folder, Overwrite, layout};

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
