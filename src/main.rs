//! handoff-fs: durable mailboxes for coding agents. `docs/architecture.md` is the map.
//!
//! Each module uses only those after it in this order: cli, daemon, fuse, view, wake, queue, store,
//! project, handoff. The crate has no library, and so no Rust API.

#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

mod cli;
mod daemon;
mod fuse;
mod handoff;
mod project;
mod queue;
mod store;
mod view;
mod wake;

fn main() -> std::process::ExitCode {
    cli::run()
}
