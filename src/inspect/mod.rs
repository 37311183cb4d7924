//! Reading a swarm without changing its mail: a snapshot, its status, its problems, and its history.

pub mod causes;
pub mod checks;
pub mod endings;
pub mod history;
pub mod logs;
mod problem;
pub mod readiness;
pub mod relay_state;
pub mod report;
pub mod snapshot;
pub mod status;
#[cfg(test)]
mod tests;
pub mod waits;

pub use self::history::Hop;
pub use self::problem::{Problem, ProblemKind, ProblemMail, count_by_key};
pub use self::snapshot::{Contents, DaemonState, Snapshot};
pub use self::status::Status;
