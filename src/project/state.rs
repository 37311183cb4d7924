//! Manages `.git/handoff-fs`, which holds state that must survive `git clean`, such as backups of the config files.
//!
//! A backup is used only while `roles.tsv` is missing too. Otherwise the missing file was removed on purpose.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Access, access};

use super::paths::{LAST_ROOT_FILE, STATE_DIR, dir_entries};
use super::run_record::AttemptId;
use super::{Checkout, Error, roles};
use crate::handoff::RoleName;
use crate::sys::files::{self, make_dir, replace};

pub(super) const ASIDE_DIR: &str = "kept";
pub(super) const LOGS_DIR: &str = "output";
const ALERTS: &str = "alerts";
const ARCHIVED: &str = "archived";
const MAILBOXES: &str = "mailboxes";
const MACHINE_ID: &str = "machine";
const RELAY_STATE: &str = "relay";
#[cfg(feature = "relay")]
const RELAY_STARTS: &str = "relay-starts";
const PAST_WORKTREES: &str = "past-worktrees";
/// How long after a change to `.swarmforge/` to assume that `git clean` may still be deleting files.
const GIT_CLEAN_DURATION: Duration = Duration::from_secs(2);

impl Checkout {
    /// Returns whether `roles.tsv` or its backup exists, which makes this checkout a project.
    pub fn has_roles(&self) -> bool {
        self.roles_file().exists() || self.backup_of(&self.roles_file()).exists()
    }

    /// Reads the path of the tmux server's socket from `.swarmforge/tmux-socket`.
    pub fn tmux_socket(&self) -> Option<String> {
        self.read_setup_file(&self.tmux_socket_file()).ok()?
    }

    /// The directory that holds the mailbox of a pool, or of a former role.
    pub fn mailbox_dir(&self, name: &RoleName) -> PathBuf {
        self.state_path(MAILBOXES).join(name.as_str())
    }

    /// The directory that holds the person's mailbox.
    pub(super) fn human_dir(&self) -> PathBuf {
        self.state_path("human")
    }

    /// The directories with all the mailboxes that are in no worktree.
    pub(super) fn dirs_of_other_mailboxes(&self) -> [PathBuf; 2] {
        [self.human_dir(), self.state_path(MAILBOXES)]
    }

    /// Creates and fsyncs `dir` and its parents. `dir` must be below git's common directory.
    pub fn make_state_dir(&self, dir: &Path) -> io::Result<()> {
        if dir.is_dir() {
            return Ok(());
        }
        // List the directories to create and sync, except `.git` itself: closing it would drop the daemon's lock.
        let dirs: Vec<&Path> = dir.ancestors().take_while(|&above| above != self.git_dir).collect();
        dirs.iter().rev().try_for_each(|dir| make_dir(dir))?;
        dirs.iter().try_for_each(|dir| File::open(dir)?.sync_all())
    }

    /// Returns whether `dir` exists, or its nearest existing parent is writable.
    pub(super) fn can_create_state_dir(&self, dir: &Path) -> bool {
        let nearest = dir.ancestors().find(|above| above.is_dir());
        nearest.is_some_and(|nearest| nearest == dir || access(nearest, Access::WRITE_OK).is_ok())
    }

    pub(super) fn names_with_mailbox_dir(&self) -> BTreeSet<RoleName> {
        dir_entries(&self.state_path(MAILBOXES)).filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    /// Returns the directory of per-role agent files: presence records, wake files and locks.
    pub fn agents_dir(&self) -> PathBuf {
        self.state_path("agents")
    }

    pub fn make_agents_dir(&self) -> io::Result<PathBuf> {
        let dir = self.agents_dir();
        make_dir(&self.state_dir()).and_then(|()| make_dir(&dir)).map(|()| dir)
    }

    /// The file that a running relay keeps locked.
    pub fn relay_lock(&self) -> PathBuf {
        self.state_path("relay.lock")
    }

    /// The file that the supervisor of `up` keeps locked.
    pub fn up_lock(&self) -> PathBuf {
        self.state_path("up.lock")
    }

    /// The file that the `run` of `up` keeps locked, even while it serves no role.
    pub fn up_run_lock(&self) -> PathBuf {
        self.state_path("up-run.lock")
    }

    /// Returns the settings as they were when they last parsed.
    pub(super) fn last_good_settings(&self) -> Result<Option<String>, Error> {
        self.read_if_trusted(&self.backup_of(&self.settings_file()))
    }

    /// Returns the status that the relay last saved.
    pub fn relay_state(&self) -> Option<Vec<u8>> {
        fs::read(self.state_path(RELAY_STATE)).ok()
    }

    #[cfg(feature = "relay")]
    pub fn save_relay_state(&self, state: &[u8]) -> io::Result<()> {
        write_or_remove(&self.state_path(RELAY_STATE), Some(state))
    }

    /// Returns the saved id that identifies this checkout to other machines. On first use, saves and returns `new`.
    #[cfg(feature = "relay")]
    pub fn machine_id(&self, new: u64) -> io::Result<u64> {
        let file = self.state_path(MACHINE_ID);
        let saved_id = fs::read_to_string(&file).ok().and_then(|text| text.trim().parse().ok());
        saved_id.map_or_else(|| replace(&file, format!("{new}\n").as_bytes()).map(|()| new), Ok)
    }

    /// Counts a start of the relay, and returns the count. If the count is lost, other machines just ask again.
    #[cfg(feature = "relay")]
    pub fn count_relay_start(&self) -> u32 {
        let file = self.state_path(RELAY_STARTS);
        let before: u32 = fs::read_to_string(&file).ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0);
        let count = before.wrapping_add(1);
        let _ = replace(&file, format!("{count}\n").as_bytes());
        count
    }

    /// Returns the keys of the alerts that have already been sent through `alert.command`.
    pub fn sent_alerts(&self) -> Vec<String> {
        fs::read(self.state_path(ALERTS)).ok().and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default()
    }

    pub fn save_sent_alerts(&self, keys: &[&String]) -> io::Result<()> {
        replace(&self.state_path(ALERTS), &serde_json::to_vec(keys)?)
    }

    /// Returns the mail that has refs and has been seen in the archive, by its name in those refs.
    pub fn archived_mail_with_refs(&self) -> BTreeSet<String> {
        fs::read_to_string(self.state_path(ARCHIVED)).unwrap_or_default().lines().map(str::to_owned).collect()
    }

    pub fn save_archived_mail_with_refs(&self, names: &BTreeSet<String>) -> io::Result<()> {
        let lines: String = names.iter().map(|name| format!("{name}\n")).collect();
        write_or_remove(&self.state_path(ARCHIVED), (!lines.is_empty()).then_some(lines.as_bytes()))
    }

    /// Restores `roles.tsv`, the settings, the prompts and the tmux socket file from backups if `git clean` removed them.
    pub fn recreate_setup_files(&self) -> Result<(), Error> {
        if !self.was_git_cleaned() {
            return Ok(());
        }
        if self.has_board() {
            let board = self.board_dir();
            make_dir(&self.root.join(".swarmforge")).and_then(|()| make_dir(&board)).map_err(Error::writing(&board))?;
        }
        self.restore_prompts().map_err(Error::writing(&self.root))?;
        // Restore `roles.tsv` last, because backups are read only while that file is missing.
        for file in [self.settings_file(), self.tmux_socket_file(), self.roles_file()] {
            if let Some(text) = self.read_setup_file(&file)?
                && !file.exists()
            {
                replace(&file, text.as_bytes()).map_err(Error::writing(&file))?;
            }
        }
        Ok(())
    }

    /// Returns the scripts that show SwarmForge has a task board, even before the board's directory exists.
    pub fn board_scripts(&self) -> [PathBuf; 2] {
        ["pack_board.sh", "pack_board.bb"].map(|name| self.scripts_dir().join(name))
    }

    /// Returns whether SwarmForge has a task board. Checks the backup too, so `git clean` cannot disable approvals.
    pub fn has_board(&self) -> bool {
        self.board_dir().is_dir()
            || self.board_scripts().iter().any(|script| script.exists())
            || self.backup_of(&self.board_dir()).exists() && self.was_git_cleaned()
    }

    /// Reads a config file such as `roles.tsv`, or its backup if `git clean` has removed it.
    pub(super) fn read_setup_file(&self, file: &Path) -> Result<Option<String>, Error> {
        let read = |path: &Path| match self.read_if_trusted(path) {
            // A confined process cannot read a file that has replaced the one that it was allowed.
            Err(Error::Unreadable { .. }) if AttemptId::confining_this_process(self).is_some() => {
                self.read_if_trusted(&self.copy_for_confined(file))
            }
            text => text,
        };
        match read(file)? {
            None if self.was_git_cleaned() => read(&self.backup_of(file)),
            text => Ok(text),
        }
    }

    /// Copies the roles and the settings to where a confined process can always read them.
    pub fn copy_setup_for_confined(&self) -> Result<(), Error> {
        [self.roles_file(), self.settings_file()].iter().try_for_each(|file| {
            let copy = self.copy_for_confined(file);
            let text = self.read_setup_file(file)?;
            write_or_remove(&copy, text.as_deref().map(str::as_bytes)).map_err(Error::writing(&copy))
        })
    }

    fn copy_for_confined(&self, file: &Path) -> PathBuf {
        self.state_path("for-confined").join(file.file_name().unwrap_or_default())
    }

    /// The worktrees that roles have had in earlier versions of `roles.tsv`.
    pub(super) fn past_worktrees(&self) -> BTreeSet<PathBuf> {
        fs::read_to_string(self.state_path(PAST_WORKTREES)).unwrap_or_default().lines().map(PathBuf::from).collect()
    }

    /// Deletes the backups and records that refer to the old path of a moved or copied project.
    pub(super) fn clear_location_state(&self) -> Result<(), Error> {
        let _ = fs::remove_dir_all(self.agents_dir());
        let files = [self.roles_file(), self.settings_file(), self.tmux_socket_file(), self.board_dir()];
        let records = [PAST_WORKTREES, LAST_ROOT_FILE, MACHINE_ID, RELAY_STATE].map(|name| self.state_path(name));
        let mut stale = files.iter().map(|file| self.backup_of(file)).chain(records);
        stale.try_for_each(|file| write_or_remove(&file, None)).map_err(Error::writing(&self.state_dir()))
    }

    /// Backs up the config files. `roles` and `settings` are file contents that have just parsed without error.
    pub(super) fn back_up_setup_files(&self, roles: &str, settings: Option<&str>) -> io::Result<()> {
        write_or_remove(&self.state_path(LAST_ROOT_FILE), Some(self.root.as_os_str().as_bytes()))?;
        let socket = self.tmux_socket();
        let board = self.has_board().then_some("");
        if !self.roles_file().exists() {
            return Ok(());
        }
        write_or_remove(&self.backup_of(&self.settings_file()), settings.map(str::as_bytes))?;
        for (file, text) in [(self.tmux_socket_file(), socket.as_deref()), (self.board_dir(), board)] {
            let backup = self.backup_of(&file);
            if text.is_some() || backup.exists() && !self.may_git_clean_be_running() {
                write_or_remove(&backup, text.map(str::as_bytes))?;
            }
        }
        let backup = self.backup_of(&self.roles_file());
        let earlier = fs::read_to_string(&backup).unwrap_or_default();
        if earlier != roles {
            self.record_past_worktrees(&earlier)?;
            replace(&backup, roles.as_bytes())?;
        }
        self.back_up_prompts()
    }

    fn record_past_worktrees(&self, earlier_roles: &str) -> io::Result<()> {
        let mut worktrees = self.past_worktrees();
        worktrees.extend(roles::parse(earlier_roles).into_iter().flatten().map(|role| role.worktree));
        worktrees.retain(|worktree| worktree.exists());
        let lines: String = worktrees.iter().map(|worktree| format!("{}\n", worktree.display())).collect();
        write_or_remove(&self.state_path(PAST_WORKTREES), (!lines.is_empty()).then_some(lines.as_bytes()))
    }

    pub(super) fn was_git_cleaned(&self) -> bool {
        !self.roles_file().exists() && self.backup_of(&self.roles_file()).exists()
    }

    fn may_git_clean_be_running(&self) -> bool {
        let changed = self.root.join(".swarmforge").metadata().and_then(|dir| dir.modified());
        changed.map_or(true, |at| at.elapsed().is_ok_and(|age| age < GIT_CLEAN_DURATION))
    }

    fn read_if_trusted(&self, file: &Path) -> Result<Option<String>, Error> {
        let unreadable = |cause| Error::Unreadable { file: file.to_owned(), cause };
        let mut opened = match files::open(file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.map_err(unreadable)?,
        };
        // Refuse a file that another user owns, except root (as after `sudo`), who can already run anything as us.
        let owner = opened.metadata().map_err(unreadable)?.uid();
        if owner != 0 {
            self.check_owner_of(file, owner)?;
        }
        let mut text = String::new();
        opened.read_to_string(&mut text).map_err(unreadable)?;
        Ok(Some(text))
    }

    pub fn state_dir(&self) -> PathBuf {
        self.git_dir.join(STATE_DIR)
    }

    /// The directories of the state that cannot be made again: the attempts' logs, and the files that were set aside.
    pub fn state_worth_keeping(&self) -> [PathBuf; 2] {
        [LOGS_DIR, ASIDE_DIR].map(|name| self.state_path(name))
    }

    pub(super) fn state_path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.state_dir().join(name)
    }

    fn backup_of(&self, file: &Path) -> PathBuf {
        self.state_path(file.file_name().unwrap_or_default())
    }
}

/// Writes `file`, or removes it if `contents` is `None`. An up-to-date file is not touched.
pub(super) fn write_or_remove(file: &Path, contents: Option<&[u8]>) -> io::Result<()> {
    match contents {
        _ if fs::read(file).ok().as_deref() == contents => Ok(()),
        Some(contents) => replace(file, contents),
        None => fs::remove_file(file),
    }
}
