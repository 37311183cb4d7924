//! Finding and running SwarmForge's helper scripts, such as `swarm_handoff.sh`, and detecting their version.
//!
//! A mount never runs a helper: the helper uses the same mount, and could deadlock it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fmt, fs, io};

use crate::project::{Checkout, Role};
use crate::store::{if_present, layout};
use crate::sys::files;

pub const SEND: &str = "swarm_handoff.sh";
pub const NEXT: &str = "ready_for_next.sh";
pub const DONE: &str = "done_with_current.sh";
pub const ORIGINAL_SUFFIX: &str = ".before-handoff-fs";
const WRAPPER_MARK: &str = "# Installed by handoff-fs.";

pub fn original_of(script: &Path) -> PathBuf {
    layout::joined(script, ORIGINAL_SUFFIX).into()
}

pub fn read_script(file: &Path) -> io::Result<Option<String>> {
    Ok(if_present(files::read(file))?.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
}

pub fn is_wrapper(text: &str) -> bool {
    text.lines().any(|line| line.starts_with(WRAPPER_MARK))
}

/// Builds the command to run SwarmForge's script `name` as `role`. Skips our wrapper scripts, which would call us back.
pub fn command(checkout: &Checkout, role: &Role, name: &str) -> Option<Command> {
    let dirs = [role.worktree.join("swarmforge/scripts"), checkout.scripts_dir()];
    let mut scripts = dirs.iter().flat_map(|dir| [dir.join(name), original_of(&dir.join(name))]);
    let script = scripts.find(|script| read_script(script).ok().flatten().is_some_and(|text| !is_wrapper(&text)))?;
    let old_path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([layout::parent(&script).to_owned()].into_iter().chain(env::split_paths(&old_path)));
    let mut command = Command::new(script);
    command.current_dir(&role.worktree).env("SWARMFORGE_ROLE", role.name.as_str());
    command.envs(path.map(|path| ("PATH", path)));
    Some(command)
}

/// Which SwarmForge a project has, judging by its scripts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    /// The July 2026 version, whose `done` goes on to claim the next task.
    July,
    /// A later version, whose `done` only says whether mail is waiting.
    Later,
    Board,
}

impl Version {
    pub fn of(checkout: &Checkout) -> io::Result<Option<Self>> {
        if checkout.has_board() {
            return Ok(Some(Self::Board));
        }
        let Some(entries) = if_present(fs::read_dir(checkout.scripts_dir()))? else { return Ok(None) };
        let says_mail_waiting = |text: String| !is_wrapper(&text) && text.contains("MAIL_WAITING");
        for entry in entries {
            let file = entry?.path();
            if file.is_file() && read_script(&file)?.is_some_and(says_mail_waiting) {
                return Ok(Some(Self::Later));
            }
        }
        Ok(Some(Self::July))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::July => "the July 2026 version, with no task board",
            Self::Later => "a version after July 2026, with no task board",
            Self::Board => "a version with a task board",
        })
    }
}
