//! Edits `.git/info/exclude`, to hide handoff-fs's files from `git status` without changing `.gitignore`.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use parking_lot::Mutex;

use super::{TreeError, TreeResult};
use crate::project::checkout::Checkout;
use crate::sys::files::{self, replace};

pub const SWARM_DIRS: &str = ".swarmforge/\n.worktrees/\n";
pub const SETTINGS_FILE: &str = "/swarmforge/handoff-fs.toml\n";
/// The comment above each line that `add_copied_files` writes.
const COPIED_FILE: &[u8] = b"# handoff-fs copies this into worktrees\n";

/// Appends to `.git/info/exclude` each line of `patterns` that it lacks.
pub fn add(checkout: &Checkout, patterns: &str) -> TreeResult<()> {
    edit(checkout, |lines| {
        for pattern in patterns.lines() {
            if !lines.split(|&byte| byte == b'\n').any(|line| line.trim_ascii_end() == pattern.as_bytes()) {
                append(lines, format!("{pattern}\n").as_bytes());
            }
        }
    })
}

/// Removes `block` from `.git/info/exclude`. Only the whole block matches, so the user's own lines stay.
pub fn remove(checkout: &Checkout, block: &str) -> TreeResult<()> {
    edit(checkout, |lines| {
        let is_block_at =
            |&at: &usize| lines[at..].starts_with(block.as_bytes()) && (at == 0 || lines[at - 1] == b'\n');
        if let Some(at) = (0..lines.len()).find(is_block_at) {
            lines.drain(at..at + block.len());
        }
    })
}

/// Has git ignore exactly these paths, in every worktree.
pub(super) fn add_copied_files<'a>(checkout: &Checkout, paths: impl Iterator<Item = &'a PathBuf>) -> TreeResult<()> {
    let escaped = |&byte: &u8| match byte {
        b'\n' | b'\r' => vec![b'?'],
        b'\\' | b'*' | b'?' | b'[' | b' ' => vec![b'\\', byte],
        _ => vec![byte],
    };
    edit(checkout, |lines| {
        for path in paths {
            let pattern: Vec<u8> = path.as_os_str().as_bytes().iter().flat_map(escaped).collect();
            let block = [COPIED_FILE, b"/", &pattern, b"\n"].concat();
            if !lines.windows(block.len()).any(|window| window == block) {
                append(lines, &block);
            }
        }
    })
}

pub fn remove_copied_files(checkout: &Checkout) -> TreeResult<()> {
    edit(checkout, |text| {
        let lines: Vec<&[u8]> = text.split_inclusive(|&byte| byte == b'\n').collect();
        let is_ours = |at: usize| lines[at.saturating_sub(1)..=at].contains(&COPIED_FILE);
        *text = (0..lines.len()).filter(|&at| !is_ours(at)).flat_map(|at| lines[at]).copied().collect();
    })
}

fn append(lines: &mut Vec<u8>, more: &[u8]) {
    lines.extend(lines.last().is_some_and(|&byte| byte != b'\n').then_some(b'\n'));
    lines.extend(more);
}

fn edit(checkout: &Checkout, change: impl FnOnce(&mut Vec<u8>)) -> TreeResult<()> {
    /// Keeps the threads of `run` from losing each other's lines.
    static EDITING: Mutex<()> = Mutex::new(());
    let _editing = EDITING.lock();
    let file = checkout.git_dir.join("info/exclude");
    // Resolve a symlink first, so that the write replaces its target and not the link.
    let file = file.canonicalize().unwrap_or(file);
    let before = match files::read(&file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
        read => read.map_err(TreeError::at(&file))?,
    };
    let mut after = before.clone();
    change(&mut after);
    if after == before { Ok(()) } else { replace(&file, &after).map_err(TreeError::at(&file)) }
}
