//! Commands that set up and repair a project's roles, worktrees, hooks and scripts.

pub mod deinit;
pub mod init;
pub mod install;
mod prompts;
pub mod repair;
pub mod roles;

#[cfg(test)]
mod tests;
