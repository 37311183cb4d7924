//! Reading a swarm without changing its mail: a snapshot, its problems, and its history.

pub mod checks;
pub mod history;
pub mod relay_state;
pub mod snapshot;
