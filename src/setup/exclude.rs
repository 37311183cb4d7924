//! Edits `.git/info/exclude`, to hide handoff-fs's files from `git status` without changing `.gitignore`.

use std::fs;

use anyhow::{Context, Result};

use crate::project::Checkout;
use crate::store::if_present;
use crate::sys::files::replace;

pub const SWARM_DIRS: &str = ".swarmforge/\n.worktrees/\n";

/// Appends to `.git/info/exclude` each line of `patterns` that it lacks.
pub fn add(checkout: &Checkout, patterns: &str) -> Result<()> {
    edit(checkout, |lines| {
        for pattern in patterns.lines() {
            if !lines.split(|&byte| byte == b'\n').any(|line| line.trim_ascii_end() == pattern.as_bytes()) {
                let line_break = if lines.last().is_none_or(|&byte| byte == b'\n') { "" } else { "\n" };
                lines.extend(format!("{line_break}{pattern}\n").bytes());
            }
        }
    })
}

/// Removes `block` from `.git/info/exclude`. Only the whole block matches, so the user's own lines stay.
pub fn remove(checkout: &Checkout, block: &str) -> Result<()> {
    edit(checkout, |lines| {
        if let Some(at) = lines.windows(block.len()).position(|window| window == block.as_bytes()) {
            lines.drain(at..at + block.len());
        }
    })
}

fn edit(checkout: &Checkout, change: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
    let file = checkout.git_dir.join("info/exclude");
    // Resolve a symlink first, so that the write replaces its target and not the link.
    let file = file.canonicalize().unwrap_or(file);
    let before = if_present(fs::read(&file)).with_context(|| format!("cannot read {}", file.display()))?;
    let before = before.unwrap_or_default();
    let mut after = before.clone();
    change(&mut after);
    if after != before {
        replace(&file, &after).with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(())
}
