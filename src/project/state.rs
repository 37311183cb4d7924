//! The project's set-up files, and copies of them in git's common directory, where `git clean` does not reach.
//!
//! A copy stands in for its file only while `roles.tsv` is missing. Otherwise a missing file was removed on purpose.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Access, access};

use super::{Checkout, Error, roles};
use crate::handoff::RoleName;
use crate::sys::files::{make_dir, replace};

const DIR: &str = "handoff-fs";
const ALERTS: &str = "alerts";
const HOMES: &str = "mailboxes";
const LAST_ROOT: &str = "root";
const MACHINE: &str = "machine";
const RELAY_STATE: &str = "relay";
const PAST_WORKTREES: &str = "past-worktrees";
/// `git clean` removes one file at a time, so a file that has only just gone may be followed by `roles.tsv`.
const CLEANING_TIME: Duration = Duration::from_secs(2);

/// Where the main checkout was when the project was last used.
pub(super) fn last_root(common_dir: &Path) -> Option<PathBuf> {
    let path = PathBuf::from(OsString::from_vec(fs::read(common_dir.join(DIR).join(LAST_ROOT)).ok()?));
    path.is_absolute().then_some(path)
}

impl Checkout {
    /// Whether this checkout is a project.
    pub fn has_roles(&self) -> bool {
        self.roles_file().exists() || self.copy_of(&self.roles_file()).exists()
    }

    /// The text of `.swarmforge/tmux-socket`.
    pub fn tmux_socket(&self) -> Option<String> {
        self.read_setup(&self.tmux_socket_file()).ok()?
    }

    /// The directory that holds the person's mailbox.
    pub(super) fn home_of_human(&self) -> PathBuf {
        self.saved("human")
    }

    /// The directory that holds the mailbox of a pool, or of a former role.
    pub fn home_of(&self, name: &RoleName) -> PathBuf {
        self.saved(HOMES).join(name.as_str())
    }

    pub fn make_home(&self, name: &RoleName) -> io::Result<PathBuf> {
        let home = self.home_of(name);
        self.make_state_dir(&home).map(|()| home)
    }

    /// Durably makes `dir`, which is below git's common directory, and its parents.
    pub(super) fn make_state_dir(&self, dir: &Path) -> io::Result<()> {
        if dir.is_dir() {
            return Ok(());
        }
        // Git's own directory is never opened, since closing it would drop the daemon's lock on it.
        let dirs: Vec<&Path> = dir.ancestors().take_while(|&above| above != self.git_dir).collect();
        dirs.iter().rev().try_for_each(|dir| make_dir(dir))?;
        dirs.iter().try_for_each(|dir| File::open(dir)?.sync_all())
    }

    /// Whether `dir` exists, or `make_state_dir` would be allowed to make it.
    pub(super) fn can_have_state_dir(&self, dir: &Path) -> bool {
        dir.ancestors()
            .find(|above| above.is_dir())
            .is_some_and(|nearest| nearest == dir || access(nearest, Access::WRITE_OK).is_ok())
    }

    pub(super) fn names_with_a_home(&self) -> BTreeSet<RoleName> {
        let entries = fs::read_dir(self.saved(HOMES)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    /// Where what is known of each role's agent is kept.
    pub fn agents_dir(&self) -> PathBuf {
        self.saved("agents")
    }

    pub fn make_agents_dir(&self) -> io::Result<PathBuf> {
        make_dir(&self.git_dir.join(DIR)).and_then(|()| make_dir(&self.agents_dir())).map(|()| self.agents_dir())
    }

    /// Where `run` keeps what its commands print.
    pub fn output_dir(&self) -> PathBuf {
        self.saved("output")
    }

    /// The file that a running relay keeps locked.
    pub fn relay_lock(&self) -> PathBuf {
        self.saved("relay.lock")
    }

    /// What the relay last said of itself.
    pub fn relay_state(&self) -> Option<Vec<u8>> {
        fs::read(self.saved(RELAY_STATE)).ok()
    }

    #[cfg(feature = "relay")]
    pub fn save_relay_state(&self, state: &[u8]) -> io::Result<()> {
        update(&self.saved(RELAY_STATE), Some(state))
    }

    /// What tells this checkout from the others of its swarm. The first caller's `new` is kept.
    #[cfg(feature = "relay")]
    pub fn machine_id(&self, new: u64) -> io::Result<u64> {
        let kept = fs::read_to_string(self.saved(MACHINE)).ok().and_then(|text| text.trim().parse().ok());
        kept.map_or_else(|| replace(&self.saved(MACHINE), format!("{new}\n").as_bytes()).map(|()| new), Ok)
    }

    /// What `alert.command` has been run for.
    pub fn alerts_given(&self) -> Vec<String> {
        fs::read(self.saved(ALERTS)).ok().and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default()
    }

    pub fn save_alerts_given(&self, keys: &[&String]) -> io::Result<()> {
        replace(&self.saved(ALERTS), &serde_json::to_vec(keys)?)
    }

    /// Puts back the set-up files that were cleaned away.
    pub fn put_back_setup(&self) -> Result<(), Error> {
        if !self.was_cleaned() {
            return Ok(());
        }
        if self.has_board() {
            let board = self.board_dir();
            make_dir(&self.root.join(".swarmforge")).and_then(|()| make_dir(&board)).map_err(Error::writing(&board))?;
        }
        // The roles come last, because the other copies count only while they are missing.
        for file in [self.settings_file(), self.tmux_socket_file(), self.roles_file()] {
            if let Some(text) = self.read_setup(&file)?.filter(|_| !file.exists()) {
                replace(&file, text.as_bytes()).map_err(Error::writing(&file))?;
            }
        }
        Ok(())
    }

    /// A version with a board has one of these from the start. The board's directory comes with its first card.
    pub fn board_scripts(&self) -> [PathBuf; 2] {
        ["pack_board.sh", "pack_board.bb"].map(|name| self.scripts_dir().join(name))
    }

    /// Cleaning the board away must not let mail go past its approvals.
    pub fn has_board(&self) -> bool {
        self.board_dir().is_dir()
            || self.board_scripts().iter().any(|script| script.exists())
            || self.copy_of(&self.board_dir()).exists() && self.was_cleaned()
    }

    /// The text of a set-up file that may be absent.
    pub(super) fn read_setup(&self, file: &Path) -> Result<Option<String>, Error> {
        match self.read_trusted(file)? {
            None if self.was_cleaned() => self.read_trusted(&self.copy_of(file)),
            text => Ok(text),
        }
    }

    /// Brings the copies up to date with texts that were found good. A project works without them.
    pub(super) fn save_setup(&self, roles: &str, settings: Option<&str>) {
        let _git_dir_may_be_read_only = self.try_to_save(roles, settings);
    }

    /// The worktrees that roles have had in earlier versions of `roles.tsv`.
    pub(super) fn past_worktrees(&self) -> Vec<PathBuf> {
        fs::read_to_string(self.saved(PAST_WORKTREES)).unwrap_or_default().lines().map(PathBuf::from).collect()
    }

    /// Drops all that was saved, which in a moved or copied project is about the old place.
    pub(super) fn forget_saved(&self) -> Result<(), Error> {
        let dir = self.git_dir.join(DIR);
        let _there_may_be_none = fs::remove_dir_all(self.agents_dir());
        let files = [self.roles_file(), self.settings_file(), self.tmux_socket_file(), self.board_dir()];
        let copies = files.iter().map(|file| self.copy_of(file));
        copies
            .chain([PAST_WORKTREES, LAST_ROOT, MACHINE, RELAY_STATE].map(|name| self.saved(name)))
            .try_for_each(|copy| update(&copy, None))
            .map_err(Error::writing(&dir))
    }

    fn try_to_save(&self, roles: &str, settings: Option<&str>) -> io::Result<()> {
        update(&self.saved(LAST_ROOT), Some(self.root.as_os_str().as_bytes()))?;
        let socket = self.tmux_socket();
        let board = self.has_board().then_some("");
        if !self.roles_file().exists() {
            return Ok(());
        }
        update(&self.copy_of(&self.settings_file()), settings.map(str::as_bytes))?;
        for (file, text) in [(self.tmux_socket_file(), socket.as_deref()), (self.board_dir(), board)] {
            let copy = self.copy_of(&file);
            if text.is_some() || copy.exists() && !self.may_be_being_cleaned() {
                update(&copy, text.map(str::as_bytes))?;
            }
        }
        let copy = self.copy_of(&self.roles_file());
        let earlier = fs::read_to_string(&copy).unwrap_or_default();
        if earlier != roles {
            self.note_past_worktrees(&earlier)?;
            replace(&copy, roles.as_bytes())?;
        }
        Ok(())
    }

    fn note_past_worktrees(&self, earlier_roles: &str) -> io::Result<()> {
        let mut worktrees = self.past_worktrees();
        worktrees.extend(roles::parse(earlier_roles).into_iter().flatten().map(|role| role.worktree));
        worktrees.retain(|worktree| worktree.exists());
        worktrees.sort();
        worktrees.dedup();
        let lines: String = worktrees.iter().map(|worktree| format!("{}\n", worktree.display())).collect();
        update(&self.saved(PAST_WORKTREES), (!lines.is_empty()).then_some(lines.as_bytes()))
    }

    fn was_cleaned(&self) -> bool {
        !self.roles_file().exists() && self.copy_of(&self.roles_file()).exists()
    }

    fn may_be_being_cleaned(&self) -> bool {
        let changed = self.root.join(".swarmforge").metadata().and_then(|dir| dir.modified());
        changed.map_or(true, |at| at.elapsed().is_ok_and(|age| age < CLEANING_TIME))
    }

    fn read_trusted(&self, file: &Path) -> Result<Option<String>, Error> {
        let unreadable = |cause| Error::Unreadable { file: file.to_owned(), cause };
        let mut opened = match File::open(file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.map_err(unreadable)?,
        };
        // A file that was edited with `sudo` is no threat, since root needs no help to run commands as us.
        match opened.metadata().map_err(unreadable)?.uid() {
            0 => {}
            owner => self.check_owner_of(file, owner)?,
        }
        let mut text = String::new();
        opened.read_to_string(&mut text).map_err(unreadable)?;
        Ok(Some(text))
    }

    fn saved(&self, name: impl AsRef<Path>) -> PathBuf {
        self.git_dir.join(DIR).join(name)
    }

    fn copy_of(&self, file: &Path) -> PathBuf {
        self.saved(file.file_name().unwrap_or_default())
    }
}

/// Gives `file` these contents, or removes it. It is left alone if it is right already.
pub(super) fn update(file: &Path, contents: Option<&[u8]>) -> io::Result<()> {
    match contents {
        _ if fs::read(file).ok().as_deref() == contents => Ok(()),
        Some(contents) => replace(file, contents),
        None => fs::remove_file(file),
    }
}
