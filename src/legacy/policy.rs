//! Everything that we do differently while SwarmForge's daemon does the delivering.
//!
//! Its task board and approvals live in that daemon, so nothing of ours may go round it.

use crate::project::{Deliverer, Settings};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    /// We carry sends from the outbox to their recipients. Otherwise a send stops at its commit.
    pub delivers: bool,
    /// We check finished handoffs. Otherwise they pass untouched, since its dashboard sends as any name.
    pub checks_finished: bool,
    /// Mail cannot be deleted.
    pub protects_mail: bool,
    /// Mail moves only by the transitions that we know. Otherwise its board moves mail as it likes.
    pub restricts_moves: bool,
    /// The outbox lists unfinished drafts. Otherwise they are hidden, or its daemon would deliver them.
    pub lists_drafts: bool,
    /// Waiting mail may be written again, as its daemon does when it retries a delivery.
    pub allows_redelivery: bool,
    /// We put back stale work, fail it after too many attempts, and obey the controls.
    pub supervises: bool,
    /// We wake the agents.
    pub wakes: bool,
    /// `handoffd.pid` and the `stop` file are about our daemon.
    pub owns_daemon_files: bool,
}

impl Policy {
    pub fn of(settings: &Settings) -> Self {
        let is_alone = settings.delivery == Deliverer::Own;
        Self {
            delivers: is_alone,
            checks_finished: is_alone,
            protects_mail: is_alone && settings.protect_mail,
            restricts_moves: is_alone,
            lists_drafts: is_alone,
            allows_redelivery: !is_alone,
            supervises: is_alone,
            wakes: is_alone,
            owns_daemon_files: is_alone,
        }
    }
}
