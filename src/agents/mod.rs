//! Starting, instructing and waking the agent programs.
//!
//! The records about each role's agent are in `handoff-fs/` in git's common directory. Losing them loses no mail.

pub mod hooks;
pub mod presence;
pub mod prompt;
pub mod run;
pub mod wake;

pub use self::presence::{Activity, Presence};
pub use self::wake::WakeErrors;
