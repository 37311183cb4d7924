//! Everything that we do differently while SwarmForge's daemon does the delivering.
//!
//! Its task board and approvals live in that daemon, so nothing of ours may go round it.

use crate::handoff::{LEFT_TO_THEM, is_finished, is_sealed_by_another};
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
    /// Mail may be delivered again, as its daemon does when it retries. The repeat is dropped.
    pub allows_redelivery: bool,
    /// New mail may be written into `sent/` and `in_process/`, as its daemon and its dashboard do.
    pub lets_mail_be_filed: bool,
    /// Its board audits each `git_handoff`, holds some for approval, and has helpers that claim and complete cards.
    pub has_board: bool,
    /// We put back stale work, fail it after too many attempts, and obey the controls.
    pub supervises: bool,
    /// We wake an agent as soon as its mail comes. Otherwise that has been done, and we only repeat it.
    pub wakes_first: bool,
    /// `handoffd.pid` and the `stop` file are about our daemon.
    pub owns_daemon_files: bool,
}

impl Policy {
    /// Whether a text in the outbox is a handoff, rather than a draft for us to seal.
    pub fn is_handoff(self, text: &[u8]) -> bool {
        if self.checks_finished { is_finished(text) } else { is_sealed_by_another(text) }
    }

    /// Why we leave something alone, unless we do not.
    pub fn refusal(self) -> Option<&'static str> {
        (!self.supervises).then_some(LEFT_TO_THEM)
    }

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
            wakes_first: is_alone,
            lets_mail_be_filed: !is_alone,
            has_board: !is_alone && settings.has_board,
            owns_daemon_files: is_alone,
        }
    }
}
