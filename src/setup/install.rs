//! Implements `install` and `uninstall`, which replace SwarmForge's scripts with handoff-fs wrappers and restore them.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::project::{Checkout, Project, Settings};
use crate::swarmforge::helpers::{self, is_wrapper, original_of};
use crate::swarmforge::{Policy, Version};
use crate::sys::files::{ReplaceOptions, replace_with};

const NEXT: &str = include_str!("../../mount-scripts/swarmforge/ready_for_next.sh");
const DONE: &str = include_str!("../../mount-scripts/swarmforge/done_with_current.sh");
const MERGE: &str = include_str!("../../mount-scripts/swarmforge/merge_and_process.sh");

const WRAPPERS: [(&str, &str); 8] = [
    ("handoffd.bb", include_str!("../../mount-scripts/swarmforge/handoffd.sh")),
    ("swarm_handoff.sh", include_str!("../../mount-scripts/swarmforge/swarm_handoff.sh")),
    ("ready_for_next.sh", NEXT),
    ("ready_for_next_task.sh", NEXT),
    ("ready_for_next_batch.sh", NEXT),
    ("done_with_current.sh", DONE),
    ("done_with_current_task.sh", DONE),
    ("done_with_current_batch.sh", DONE),
];
const MERGE_SCRIPT_NAME: &str = "merge_and_process.sh";

fn read_script(file: &Path) -> Result<Option<String>> {
    helpers::read_script(file).with_context(|| format!("cannot read {}", file.display()))
}

/// Replaces SwarmForge's scripts with wrappers. Returns whether the wrapper for `done` also claims the next task.
pub fn install(checkout: &Checkout) -> Result<bool> {
    let dir = checkout.scripts_dir();
    let settings = if checkout.has_roles() {
        Project::load_and_prepare(checkout.clone())?.settings
    } else {
        Settings::load_without_roles(checkout)?
    };
    ensure!(
        Policy::of(&settings).we_deliver(),
        "delivery is \"handoffd\": this SwarmForge's daemon keeps a task board and approvals, and must stay. \
         Run `handoff-fs mount` beside the swarm instead"
    );
    ensure!(
        dir.is_dir(),
        "{} is missing, so there is no SwarmForge to stand in for; use `handoff-fs init` and `mount`",
        dir.display()
    );

    let claims_next = Version::of(checkout)? == Some(Version::July);
    let program = std::env::current_exe()?;
    let bin_dir = program.parent().unwrap_or(&program).to_string_lossy().replace('\'', r"'\''");
    for (name, template) in WRAPPERS {
        let script = dir.join(name);
        if read_script(&script)?.is_some_and(|text| !is_wrapper(&text)) {
            fs::rename(&script, original_of(&script))?;
        }
        let kind = ["task", "batch"].iter().find(|kind| name.ends_with(&format!("_{kind}.sh")));
        let template = template.replace("@KIND@", &kind.map(|kind| format!(" --only {kind}")).unwrap_or_default());
        let wrapper =
            template.replace("@NEXT@", if claims_next { " --next" } else { "" }).replace("@BIN_DIR@", &bin_dir);
        write_script(&script, &wrapper)?;
    }
    if read_script(&dir.join(MERGE_SCRIPT_NAME))?.is_none_or(|text| is_wrapper(&text)) {
        write_script(&dir.join(MERGE_SCRIPT_NAME), MERGE)?;
    }
    Ok(claims_next)
}

/// Replaces a script atomically, since a shell may be in the middle of reading the old one.
fn write_script(script: &Path, text: &str) -> Result<()> {
    replace_with(script, text.as_bytes(), ReplaceOptions { mode: Some(0o755), ..ReplaceOptions::default() })
        .with_context(|| format!("cannot write {}", script.display()))
}

/// Brings back SwarmForge's own scripts, and returns whether anything changed.
///
/// A script that someone has replaced since the install is kept, and `on_kept` gets its path and its backup's.
pub fn uninstall(checkout: &Checkout, on_kept: impl Fn(&Path, &Path) -> Result<()>) -> Result<bool> {
    checkout.check_owner()?;
    let dir = checkout.scripts_dir();
    let mut changed = false;
    for script in WRAPPERS.iter().map(|&(name, _)| name).chain([MERGE_SCRIPT_NAME]).map(|name| dir.join(name)) {
        let original = original_of(&script);
        match (read_script(&script)?.map(|text| is_wrapper(&text)), original.symlink_metadata().is_ok()) {
            (Some(false), true) => {
                on_kept(&script, &original)?;
                continue;
            }
            (_, true) => fs::rename(&original, &script)?,
            (Some(true), false) => fs::remove_file(&script)?,
            (_, false) => continue,
        }
        changed = true;
    }
    Ok(changed)
}
