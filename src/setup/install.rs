//! `install` and `uninstall`: putting wrappers in place of SwarmForge's scripts, and taking them away.

use std::fs::{self};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::cli::screen;
use crate::project::{Checkout, Project, Settings};
use crate::swarmforge::helpers::{self, ORIGINAL_SUFFIX, is_ours, original_of};
use crate::swarmforge::{Policy, Version};
use crate::sys::files::{ReplaceOptions, replace_with};
use crate::sys::text::printable_path;

const DAEMON: &str = include_str!("../../mount-scripts/swarmforge/handoffd.sh");
const SEND: &str = include_str!("../../mount-scripts/swarmforge/swarm_handoff.sh");
const NEXT: &str = include_str!("../../mount-scripts/swarmforge/ready_for_next.sh");
const DONE: &str = include_str!("../../mount-scripts/swarmforge/done_with_current.sh");
const MERGE: &str = include_str!("../../mount-scripts/swarmforge/merge_and_process.sh");

const WRAPPERS: [(&str, &str); 8] = [
    ("handoffd.bb", DAEMON),
    ("swarm_handoff.sh", SEND),
    ("ready_for_next.sh", NEXT),
    ("ready_for_next_task.sh", NEXT),
    ("ready_for_next_batch.sh", NEXT),
    ("done_with_current.sh", DONE),
    ("done_with_current_task.sh", DONE),
    ("done_with_current_batch.sh", DONE),
];
const MERGE_NAME: &str = "merge_and_process.sh";

fn text_of(file: &Path) -> Result<Option<String>> {
    helpers::text_of(file).with_context(|| format!("cannot read {}", file.display()))
}

pub fn install(checkout: &Checkout) -> Result<()> {
    let dir = checkout.scripts_dir();
    let settings = match checkout.has_roles() {
        true => Project::load_and_prepare(checkout.clone())?.settings,
        false => Settings::load(checkout, None)?,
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
    let home = program.parent().unwrap_or(&program).to_string_lossy().replace('\'', r"'\''");
    for (name, template) in WRAPPERS {
        let script = dir.join(name);
        if text_of(&script)?.is_some_and(|text| !is_ours(&text)) {
            fs::rename(&script, original_of(&script))?;
        }
        let kind = ["task", "batch"].iter().find(|kind| name.ends_with(&format!("_{kind}.sh")));
        let template = template.replace("@KIND@", &kind.map(|kind| format!(" --only {kind}")).unwrap_or_default());
        let wrapper = template.replace("@NEXT@", if claims_next { " --next" } else { "" }).replace("@BIN_DIR@", &home);
        write_script(&script, &wrapper)?;
    }
    if text_of(&dir.join(MERGE_NAME))?.is_none_or(|text| is_ours(&text)) {
        write_script(&dir.join(MERGE_NAME), MERGE)?;
    }
    screen::print(&format!(
        "The scripts in {} now run handoff-fs. The originals are beside them, as *{ORIGINAL_SUFFIX}.\n\
         `done_with_current.sh` {}, as it did before.\n\
         This takes effect at the next ./swarm. For a swarm that is running, run `handoff-fs mount` now.\n",
        printable_path(&dir),
        if claims_next { "goes on to claim the next task" } else { "only says whether mail is waiting" }
    ))
}

/// By rename, since a shell may be in the middle of reading the old one.
fn write_script(script: &Path, text: &str) -> Result<()> {
    replace_with(script, text.as_bytes(), ReplaceOptions { mode: Some(0o755), ..ReplaceOptions::default() })
        .with_context(|| format!("cannot write {}", script.display()))
}

pub fn uninstall(checkout: &Checkout) -> Result<()> {
    checkout.check_owner()?;
    let dir = checkout.scripts_dir();
    let mut changed = 0;
    for script in WRAPPERS.iter().map(|&(name, _)| name).chain([MERGE_NAME]).map(|name| dir.join(name)) {
        let original = original_of(&script);
        match (text_of(&script)?.map(|text| is_ours(&text)), original.symlink_metadata().is_ok()) {
            (Some(false), true) => {
                let (script, original) = (printable_path(&script), printable_path(&original));
                screen::print(&format!(
                    "{script} has been replaced since the install, so it stays, and so does {original}.\n"
                ))?;
                continue;
            }
            (_, true) => fs::rename(&original, &script)?,
            (Some(true), false) => fs::remove_file(&script)?,
            (_, false) => continue,
        }
        changed += 1;
    }
    screen::print(match changed {
        0 => "Nothing was installed.\n",
        _ => "SwarmForge's own scripts are back. They take effect at the next ./swarm, which also ends handoff-fs.\n",
    })
}
