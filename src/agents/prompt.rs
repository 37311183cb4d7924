//! `prompt`: the instructions for a role's agent. The hooks and `run` give the same.

use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::cli::agent::Caller;
use crate::cli::screen;
use crate::handoff::RoleName;
use crate::project::{Project, Role, RoleKind};
use crate::service::print;
use crate::store::if_present;
use crate::swarmforge::{Policy, board};
use crate::sys::text::{BYTE_ORDER_MARK, printable_path};

const MAX_BYTES: u64 = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// It stays, and takes one task after another.
    Session,
    /// It is started for the task that follows the instructions.
    OneTask,
}

pub fn run(project: &Project, caller: &Caller) -> Result<()> {
    let agent = caller.open()?;
    let local: Vec<&Role> = project.roles_in(agent.worktree()).collect();
    let role = local.iter().find(|role| local.len() == 1 || Some(&role.name) == agent.role());
    screen::print_raw(
        instructions(project, role.context("several roles work here; name one")?, Audience::Session)?.as_bytes(),
    )
}

pub fn instructions(project: &Project, role: &Role, audience: Audience) -> Result<String> {
    let (me, pools) = (&role.name, &project.settings.pools);
    let is_listed = |other: &&Role| {
        other.name != *me && other.kind != RoleKind::Former && project.pools_of(&other.name).next().is_none()
    };
    let others = RoleName::join(project.everyone().filter(is_listed).map(|other| &other.name), ", ");
    let about_pool = |(pool, members): (&RoleName, &Vec<RoleName>)| {
        format!("Each mail to `{pool}` goes to whichever of these is free: {}.\n", RoleName::join(members, ", "))
    };
    let about_pools: String = pools.iter().map(about_pool).collect();
    let is_shared = project.roles_in(&role.worktree).count() > 1;
    let (command, program) =
        (if is_shared { format!("handoff-fs --as {me}") } else { "handoff-fs".to_owned() }, own_path()?);
    if Policy::of(&project.settings).has_board {
        return Ok(format!("You are `{me}`.\n{}", board::INSTRUCTIONS));
    }
    let start = match audience {
        Audience::Session => format!(
            "Get your task with `{command} next`. It shows the same task until you end it.\n\
             When it says NO_TASK, stop; you are told when there is more."
        ),
        Audience::OneTask => {
            "Your one task follows these instructions. End it, and then exit; take no other.".to_owned()
        }
    };
    let merging = if project.settings.kinds.name_the_merge_script() { print::ABOUT_MERGE_SCRIPT } else { "" };
    let mut text = format!(
        "\
You are `{me}`, one of several agents that hand work to each other as mail.
You can write to: {others}. `human` is the person who runs the swarm.
{about_pools}{start}
{merging}
End every task with one of these. Its sender sees your words.
  {command} done -m 'the result, in one line'
  {command} fail -m 'why it cannot be done'
To hand work on, commit it, and send it before you end your own task:
  {command} send --to ROLE --task NAME --commit HEAD -m 'what is wanted'
  {command} send --to ROLE -m 'a note'
To ask in the middle of a task, and wait for the answer:
  {command} send --to ROLE --urgent -m 'the question' --wait
To answer, with an ID or the path of the mail, or `current` for your task:
  {command} send --re ID -m 'the answer'
`{command} sent` shows how your mail stands. Send no thanks and no acknowledgements.
If handoff-fs is not on your PATH, it is {}
",
        printable_path(program)
    );
    text.extend(own_prompt(project, role)?.map(|own| format!("\n{own}\n")));
    Ok(text)
}

pub fn own_path() -> Result<PathBuf> {
    std::env::current_exe().context("cannot find this program's own path")
}

fn own_prompt(project: &Project, role: &Role) -> Result<Option<String>> {
    // A member that has none of its own has its pool's.
    let names = std::iter::once(&role.name).chain(project.pools_of(&role.name));
    for (dir, name) in names.flat_map(|name| [(&project.checkout.root, name), (&role.worktree, name)]) {
        let (file, mut bytes) = (dir.join(format!("swarmforge/roles/{name}.prompt")), Vec::new());
        let read = File::open(&file).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        if if_present(read).with_context(|| format!("cannot read {}", file.display()))?.is_some() {
            ensure!(bytes.len() as u64 <= MAX_BYTES, "{} is over {} KiB; shorten it", file.display(), MAX_BYTES >> 10);
            let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
            let text = text.with_context(|| format!("{} is not UTF-8; save it as UTF-8", file.display()))?;
            return Ok(Some(text.trim_start_matches(BYTE_ORDER_MARK).trim().replace("\r\n", "\n")));
        }
    }
    Ok(None)
}
