//! Mail that another tool puts straight into `inbox/new/`.

use std::io;
use std::path::Path;

use rustix::io::Errno;

use super::mailbox::Locked;
use crate::handoff::Handoff;
use crate::store::{Folder, Overwrite, layout};

impl Locked<'_> {
    /// Stores `text` at `path`, whole and durably. What is no handoff is dealt with by the next claim.
    pub fn receive(&mut self, path: &Path, text: &[u8]) -> io::Result<()> {
        let (name, mut path) = (layout::file_name(path), path.to_owned());
        if let Ok(handoff) = Handoff::parse(text)
            && let Some(role) = self.residents.owner(&handoff)
        {
            if let Some(held) = self.held(handoff.id(), role, name, None)? {
                return if held.handoff.body() == handoff.body() { Ok(()) } else { Err(Errno::EXIST.into()) };
            }
            // Under the name of earlier mail, it could never be claimed or completed.
            let is_reused = self.store.exists(&Folder::InProcess.join(name))?
                || self.store.exists(&Folder::Completed.join(name))?;
            // handoffd gives every copy one name, even for roles that share this inbox.
            let is_neighbours = self.residents.is_shared()
                && self.store.stat(&path)?.is_some_and(|stat| stat.len > 0)
                && self.residents.owner_at(self.store, &path)? != Some(role);
            if is_reused || is_neighbours {
                path = Folder::New.join(self.standard_name(&handoff, role));
            }
        }
        let path = path.as_path();
        // Some tools create a file, close it, and only then write it.
        let is_placeholder = self.store.stat(path)?.is_some_and(|stat| stat.len == 0);
        self.store.stage_durably(text)?.place(path, if is_placeholder { Overwrite::Yes } else { Overwrite::No })?;
        self.notice(path)?;
        self.store.sync(Folder::New.path())
    }

    pub(super) fn receive_file(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        let text = self.store.read(from)?.ok_or(Errno::NOENT)?;
        if text.len() > crate::handoff::MAX_STORED_BYTES {
            return Err(Errno::FBIG.into());
        }
        self.receive(to, &text)?;
        self.store.remove_file(from)
    }
}
