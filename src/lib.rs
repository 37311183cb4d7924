//! Durable mailboxes for coding agents, in SwarmForge's layout.
//!
//! An [`Agent`] sends, claims and completes mail as one role of a project. It works the same whether the
//! mailboxes are mounted, are served as plain directories, or have no daemon. It prints nothing.
//!
//! ```
//! use handoff_fs::{Agent, Next};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let scratch = tempfile::tempdir()?;
//! # let project = scratch.path();
//! # std::process::Command::new("git").args(["init", "-q"]).arg(project).status()?;
//! # std::fs::create_dir(project.join(".swarmforge"))?;
//! # let row = |role: &str| format!("{role}\tmaster\t{}\t{role}\n", project.display());
//! # std::fs::write(project.join(".swarmforge/roles.tsv"), row("coder") + &row("QA"))?;
//! let coder = Agent::open_as(project, "coder")?;
//! coder.send("type: note\nto: QA\npriority: 50\nmessage: the cave is ready\n")?;
//!
//! let qa = Agent::open_as(project, "QA")?;
//! let Next::Work(work) = qa.next()? else { return Err("no mail".into()) };
//! assert_eq!(work.messages()[0].header("message"), Some("the cave is ready"));
//! qa.fail("it is full of bats")?;
//!
//! assert_eq!(coder.outcomes()?.all()[0].detail(), Some("it is full of bats"));
//! # Ok(())
//! # }
//! ```
//!
//! `docs/architecture.md` is the map of the rest.

#![warn(missing_docs)]
#![cfg_attr(not(feature = "fuse"), allow(dead_code, unused_imports, reason = "some of each layer serves only a mount"))]
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod agents;
mod cli;
mod daemon;
mod handoff;
mod inspect;
mod mount;
mod programs;
mod project;
mod queue;
#[cfg(feature = "relay")]
mod relay;
mod service;
mod setup;
mod store;
mod swarmforge;
mod sys;

pub use crate::handoff::outcome::{Outcome, State};
pub use crate::service::{Agent, Completed, Error, Idle, Message, Next, Outcomes, Refusal, Sent, Work};

/// The whole `handoff-fs` program, for its `main`. This is no part of the API.
#[doc(hidden)]
pub fn run_command_line() -> std::process::ExitCode {
    cli::run()
}
