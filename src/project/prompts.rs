//! The files of the roles' prompts. Those that `init` has written are hidden from git, and survive `git clean`.

use std::path::PathBuf;
use std::{fs, io};

use super::Checkout;
use super::git::{TreeError, TreeResult, exclude};
use super::paths::dir_entries;
use super::state::write_or_remove;
use crate::handoff::RoleName;
use crate::sys::files::{self, replace};

const DIR: &str = "swarmforge/roles";
const BACKUPS: &str = "prompts";

/// Returns where the prompt of a role or a pool is, from the top of a worktree.
pub fn path_of(name: &RoleName) -> String {
    format!("{DIR}/{name}.prompt")
}

impl Checkout {
    /// Writes a prompt, unless there is one.
    pub fn add_prompt(&self, name: &RoleName, text: &str) -> TreeResult<()> {
        let file = self.root.join(path_of(name));
        if file.exists() || self.prompt_backup(name).exists() && self.was_git_cleaned() {
            return Ok(());
        }
        exclude::add(self, &exclusion_of(name))?;
        let write = |path: PathBuf| replace(&path, text.as_bytes()).map_err(|cause| TreeError::File { path, cause });
        self.make_prompts_dir().map_err(|cause| TreeError::File { path: file.clone(), cause })?;
        write(self.prompt_backup(name)).and_then(|()| write(file))
    }

    /// Returns the names whose prompts `init` has written, and that are still there.
    pub fn names_with_added_prompt(&self) -> Vec<RoleName> {
        dir_entries(&self.state_path(BACKUPS)).filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    pub fn stop_hiding_prompt(&self, name: &RoleName) -> TreeResult<()> {
        exclude::remove(self, &exclusion_of(name))
    }

    /// Returns the file to read for a prompt in the main checkout, which after `git clean` is its backup.
    pub fn prompt_file(&self, name: &RoleName) -> PathBuf {
        let file = self.root.join(path_of(name));
        if !file.exists() && self.was_git_cleaned() { self.prompt_backup(name) } else { file }
    }

    pub(super) fn back_up_prompts(&self) -> io::Result<()> {
        for name in self.names_with_added_prompt() {
            let text = match files::read(self.root.join(path_of(&name))) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && self.roles_file().exists() => None,
                // Keep the last backup of a prompt that cannot be read. Its reader says why.
                Err(_) => continue,
                Ok(text) => Some(text),
            };
            write_or_remove(&self.prompt_backup(&name), text.as_deref())?;
        }
        Ok(())
    }

    pub(super) fn restore_prompts(&self) -> io::Result<()> {
        let is_missing = |name: &RoleName| !self.root.join(path_of(name)).exists();
        let restore = |name: RoleName| {
            self.make_prompts_dir()?;
            replace(&self.root.join(path_of(&name)), &files::read(self.prompt_backup(&name))?)
        };
        self.names_with_added_prompt().into_iter().filter(is_missing).try_for_each(restore)
    }

    fn make_prompts_dir(&self) -> io::Result<()> {
        fs::create_dir_all(self.root.join(DIR)).and_then(|()| self.make_state_dir(&self.state_path(BACKUPS)))
    }

    fn prompt_backup(&self, name: &RoleName) -> PathBuf {
        self.state_path(BACKUPS).join(name.as_str())
    }
}

fn exclusion_of(name: &RoleName) -> String {
    format!("/{}\n", path_of(name))
}
