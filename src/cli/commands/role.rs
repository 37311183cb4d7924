use std::cell::RefCell;

use anyhow::Result;

use crate::cli::{Globals, screen};
use crate::handoff::RoleName;
use crate::setup::init::NewRole;
use crate::setup::roles::{self, RoleEvent};
use crate::sys::text::{printable, printable_path};

/// Add or remove a role, also while the swarm runs
#[derive(clap::Args)]
#[command(
    arg_required_else_help = true,
    after_help = "Examples:\n  handoff-fs role add worker-4 --pool worker\n  handoff-fs role remove worker-1 --to worker"
)]
pub struct RoleArgs {
    #[command(subcommand)]
    command: RoleCommand,
}

#[derive(clap::Subcommand)]
enum RoleCommand {
    /// Add a role with a worktree of its own, or give one to the role in the main checkout
    Add {
        /// Its name
        #[arg(value_name = "ROLE[:batch]")]
        role: NewRole,
        /// Make it a member of this pool, which may be a new one
        #[arg(long, value_name = "NAME")]
        pool: Option<RoleName>,
    },
    /// Remove a role and its worktree; its history and its branch stay
    Remove {
        /// Its name
        role: RoleName,
        /// The role or pool that gets its open mail
        #[arg(long, value_name = "ROLE")]
        to: Option<RoleName>,
    },
}

pub fn run(globals: &Globals, args: RoleArgs) -> Result<()> {
    let checkout = &globals.project()?.checkout;
    // The change goes on if it cannot be printed. The command fails for that afterwards.
    let printed = RefCell::new(Ok(()));
    let report = |role: &RoleName, event: RoleEvent| {
        if let error @ Err(_) = print_event(role, event) {
            *printed.borrow_mut() = error;
        }
    };
    match args.command {
        RoleCommand::Add { role, pool } => {
            let name = &role.name;
            let changed = roles::add(checkout, &role, pool.as_ref(), &|event| report(name, event))?;
            let mut text = format!("ADDED: {name} {}\n", printable_path(checkout.default_worktree(name)));
            if let Some(pool) = &pool {
                text += &format!("Mail to {pool} goes to one of: {}\n", RoleName::join(changed.members_of(pool), ", "));
            }
            screen::print(&text)?;
        }
        RoleCommand::Remove { role, to } => roles::remove(checkout, &role, to.as_ref(), &|event| report(&role, event))?,
    }
    printed.into_inner()
}

fn print_event(role: &RoleName, event: RoleEvent) -> Result<()> {
    match event {
        RoleEvent::Reassigned(ids, to) => screen::print(
            &ids.iter().map(|id| format!("MOVED: {} {role} to {to}\n", printable(id))).collect::<String>(),
        ),
        RoleEvent::Removed => screen::print(&format!("REMOVED: {role}\n")),
        RoleEvent::MailLeftBehind(source, target) => {
            let source = printable_path(source);
            screen::warn(&format!("the mail in {source} stays there, since {} has other mail", printable_path(target)))
        }
        RoleEvent::WorktreeKept(path) => {
            screen::print(&format!("Its history is kept, and {} is left as it is.\n", printable_path(path)))
        }
        RoleEvent::WorktreeRemoved(kept) => {
            let kept = kept.map(|path| format!("The work in its submodules is kept in {}\n", printable_path(path)));
            screen::print(&format!(
                "{}Its history and its branch are kept, and its worktree is gone.\n",
                kept.unwrap_or_default()
            ))
        }
        RoleEvent::WorktreeNotRemoved(path, error) => {
            screen::warn(&format!("its history is kept, but {} could not be removed: {error}", printable_path(path)))
        }
    }
}
