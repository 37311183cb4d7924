//! Why a mailbox cannot be mounted.

const WITHOUT_FUSE: &str = "Or do without: `handoff-fs mount --no-fuse`, with the commands `send`, `next` and `done`.";

#[derive(Debug, thiserror::Error)]
#[error("{problem}; {cure}")]
pub struct Obstacle {
    pub problem: String,
    pub cure: String,
}

impl Obstacle {
    pub(super) fn new(problem: String, cure: &str) -> Self {
        Self { problem, cure: format!("{cure}. {WITHOUT_FUSE}") }
    }
}
