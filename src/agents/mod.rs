//! What is known of the agent programs, and what is kept about each role's agent.
//!
//! That is kept in `handoff-fs/` in git's common directory. Losing it loses no mail.

pub mod output;
pub mod presence;
mod programs;
pub mod serving;

pub use programs::{Event, Moment, OwnWay, Place, Program, Shape};
