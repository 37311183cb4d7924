//! Changing what a project is made of: its roles, worktrees, hooks and scripts.

pub mod connect;
pub mod exclude;
pub mod init;
pub mod install;
pub mod roles;
pub mod worktrees;
