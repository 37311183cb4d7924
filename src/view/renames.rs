//! `rename`, which sends a file, moves mail, or only gives a plain file another name.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::io::Errno;

use super::View;
use super::draft::{Draft, SharedDraft, Stage};
use super::drafting::DEFAULT_PERMISSIONS;
use super::nodes::{Fate, NodeId};
use crate::handoff::{MAX_STORED_BYTES, Verdict, name};
use crate::queue::Submission;
use crate::store::{Disk, FileKind, Folder, Overwrite, layout};

impl View {
    pub fn rename(&mut self, from: (NodeId, &OsStr), to: (NodeId, &OsStr), overwrite: Overwrite) -> io::Result<()> {
        let (from, to) = (self.changeable_path(from.0, from.1)?, self.changeable_path(to.0, to.1)?);
        if from == to {
            return Ok(());
        }
        if let Some(draft) = self.drafts.at(&from) {
            return self.rename_draft(&draft, &from, &to);
        }
        let stored = self.stored_path(&from);
        let is_mail = layout::is_mail(&stored) || layout::is_send(&stored) && name::is_handoff(stored.as_os_str());
        if layout::is_send(&to) && !is_mail && self.directory.stat(&stored)?.kind != FileKind::Directory {
            return self.send_file(&from, &stored, &to);
        }
        // To the kernel, hidden mail is absent, so it lets a no-replace rename through.
        let overwrite = if self.restamps.is_hidden(&to) { Overwrite::Yes } else { overwrite };
        self.mailbox.lock()?.rename(&stored, &to, overwrite)?;
        self.restamps.note_arrival(&to, &*self.directory);
        self.drafts.unlink(&to);
        self.nodes.rename(&from, &to);
        Ok(())
    }

    fn send_file(&mut self, from: &Path, stored: &Path, to: &Path) -> io::Result<()> {
        let swarm = self.queue.swarm();
        if self.directory.stat(stored)?.kind != FileKind::File {
            return Err(Errno::PERM.into());
        }
        let text = self.directory.read(stored, MAX_STORED_BYTES + 1)?;
        // An unfinished draft is sent from memory, so that a refusal leaves it where it is.
        let is_unfinished = layout::is_send(from);
        let submission =
            Submission { source: (!is_unfinished).then_some(stored), ..Submission::new(layout::file_name(to), &text) };
        let verdict = swarm.judge(&self.mailbox, &submission);
        if matches!(verdict, Verdict::Empty(_)) {
            self.mailbox.lock()?.rename(stored, &layout::unfinished_path(to), Overwrite::Yes)?;
            self.drafts.unlink(to);
            self.nodes.rename(from, to);
            return Ok(());
        }
        let receipt = swarm.act_on(verdict, &self.mailbox, submission)?;
        self.nodes.detach(from, Fate::Sent);
        for replaced in [from, to].into_iter().filter(|&path| path != receipt.path) {
            self.drafts.unlink(replaced);
            if let Err(error) = self.remove_unfinished(replaced) {
                log::warn!("cannot remove the unfinished {}: {error}", replaced.display());
            }
        }
        if receipt.path != to {
            let draft = Draft::new(to.to_owned(), self.nodes.unique_number(), DEFAULT_PERMISSIONS);
            let draft = Arc::new(Mutex::new(Draft { text, stage: Stage::Delivered(Some(receipt)), ..draft }));
            self.drafts.name(&draft);
            self.drafts.let_linger(&draft);
        }
        Ok(())
    }

    /// This never sends: the draft has been sent, or will be when its writer lets go.
    fn rename_draft(&mut self, shared: &SharedDraft, from: &Path, to: &Path) -> io::Result<()> {
        let mut draft = shared.lock();
        if layout::is_send(from) && layout::is_send(to) {
            self.remove_unfinished(to)?;
            draft.path = to.to_owned();
            drop(draft);
            self.drafts.name(shared);
        } else if draft.is_open() {
            return Err(Errno::BUSY.into());
        } else if layout::is_guarded(to)
            || layout::is_standard_dir(to)
            || to.starts_with(Folder::Failed.path()) && self.directory.stat(to).is_ok()
        {
            return Err(Errno::PERM.into());
        } else {
            // Editors keep a backup this way.
            self.directory.write(to, &draft.text)?;
        }
        self.drafts.unlink(from);
        Ok(())
    }
}
