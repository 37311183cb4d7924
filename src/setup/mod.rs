//! Commands that set up and repair a project's roles, worktrees, hooks and scripts.

pub mod connect;
mod exclude;
pub mod init;
pub mod install;
pub mod repair;
pub mod roles;

#[cfg(test)]
mod tests;
