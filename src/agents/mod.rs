//! What is known of the agent programs, and what is kept about each role's agent.
//!
//! That is kept in `handoff-fs/` in git's common directory. Losing it loses no mail.

pub mod hooks;
pub mod presence;
mod programs;
pub mod prompt;
pub mod run;
pub mod wake;

pub use self::presence as serving;
pub use self::programs::{NativeWake, Place, Program};
