//! Builds the instructions that tell an agent how to use its mailbox, for hooks and the `prompt` and `run` commands.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::handoff::RoleName;
use crate::project::{Project, Role, RoleKind, prompts};
use crate::service::print;
use crate::store::if_present;
use crate::swarmforge::{Policy, board};
use crate::sys::files;
use crate::sys::text::{printable_path, without_bom};

const MAX_PROMPT_KIB: u64 = 256;

pub enum Audience {
    /// An interactive agent, which takes one task after another.
    Session,
    /// An agent that `handoff-fs run` starts for a single task.
    OneTask,
}

/// Returns the only role of `worktree`, or the one called `name` if several share it.
pub fn role_in_worktree<'a>(project: &'a Project, worktree: &'a Path, name: Option<&str>) -> Option<&'a Role> {
    let is_shared = project.roles_in(worktree).count() > 1;
    project.roles_in(worktree).find(|role| !is_shared || Some(role.name.as_str()) == name)
}

pub fn instructions(project: &Project, role: &Role, audience: Audience) -> Result<String> {
    let me = &role.name;
    let program = printable_path(current_executable()?);
    if Policy::of(&project.settings).has_board {
        return Ok(format!("You are `{me}`.\n{}", board::INSTRUCTIONS));
    }
    let is_listed = |other: &&Role| {
        other.name != *me && other.kind != RoleKind::Former && project.pools_of(&other.name).next().is_none()
    };
    let others = RoleName::join(project.everyone().filter(is_listed).map(|other| &other.name), ", ");
    let mut pools = String::new();
    for (pool, members) in &project.settings.pools {
        let members = RoleName::join(members, ", ");
        pools += &format!("Each mail to `{pool}` goes to whichever of these is free: {members}.\n");
    }
    let is_shared = project.roles_in(&role.worktree).count() > 1;
    let command = if is_shared { format!("handoff-fs --as {me}") } else { "handoff-fs".to_owned() };
    let start = match audience {
        Audience::Session => &format!(
            "Get your task with `{command} next`. It shows the same task until you end it.\n\
             When it says NO_TASK, stop; you are told when there is more.\n\
             Outside your own worktree, give each command `--as {me}`."
        ),
        Audience::OneTask => "Your one task follows these instructions. End it, and then exit; take no other.",
    };
    let asking = match audience {
        Audience::Session => format!(
            "To set your task aside until all that you sent for it has ended, and get it back with the results:\n  \
             {command} defer -m 'notes for then'\n\
             To ask in the middle of a task, and wait for the answer:\n  \
             {command} send --to ROLE --urgent -m 'the question' --wait"
        ),
        Audience::OneTask => format!(
            "Never wait for other work or for an answer. Send the parts or the question, run this, and exit:\n  \
             {command} defer -m 'notes for yourself'\n\
             Once all of it has ended, you get the task again, with your notes, the results and the answers."
        ),
    };
    let landing = project.settings.land.as_ref().filter(|_| project.land().is_some()).map(|land| {
        format!("A commit that is sent to `land` is checked, and merged into the branch {}.\n", land.branch)
    });
    let landing = landing.unwrap_or_default();
    let merging = if project.settings.kinds.uses_merge_script() { print::MERGE_SCRIPT_HINT } else { "" };
    let custom = role_prompt(project, role)?.map(|text| format!("\n{text}\n")).unwrap_or_default();
    Ok(format!(
        "\
You are `{me}`, one of several agents that hand work to each other as mail.
You can write to: {others}. `human` is the person who runs the swarm.
{pools}{start}
{merging}
End every task with one of these. Its sender sees your words.
  {command} done -m 'the result, in one line'
  {command} fail -m 'why it cannot be done'
To hand work on, commit it, and send it before you end your own task:
  {command} send --to ROLE --task NAME --commit HEAD -m 'what is wanted'
  {command} send --to ROLE -m 'a note'
Mail with `--after NAME,NAME` waits until the tasks that you sent under those names have ended well.
{landing}{asking}
To answer, with an ID or the path of the mail, or `current` for your task:
  {command} send --re ID -m 'the answer'
`{command} sent` shows how your mail stands. Send no thanks and no acknowledgements.
If handoff-fs is not on your PATH, it is {program}
{custom}"
    ))
}

pub fn current_executable() -> Result<PathBuf> {
    std::env::current_exe().context("cannot find this program's own path")
}

/// Reads `swarmforge/roles/ROLE.prompt`. A pool member with no such file falls back to its pool's file.
fn role_prompt(project: &Project, role: &Role) -> Result<Option<String>> {
    let names = std::iter::once(&role.name).chain(project.pools_of(&role.name));
    for file in names.flat_map(|name| [project.checkout.prompt_file(name), role.worktree.join(prompts::path_of(name))])
    {
        let path = file.display();
        let mut bytes = Vec::new();
        let read = files::open(&file).and_then(|file| file.take((MAX_PROMPT_KIB << 10) + 1).read_to_end(&mut bytes));
        if if_present(read).with_context(|| format!("cannot read {path}"))?.is_some() {
            ensure!(bytes.len() as u64 <= MAX_PROMPT_KIB << 10, "{path} is over {MAX_PROMPT_KIB} KiB; shorten it");
            let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
            let text = text.with_context(|| format!("{path} is not UTF-8; save it as UTF-8"))?;
            return Ok(Some(without_bom(&text).trim().replace("\r\n", "\n")));
        }
    }
    Ok(None)
}
