//! All that exists only for SwarmForge's own scripts and daemon.

pub mod board;
pub mod handoffd;
pub mod helpers;
pub mod leftovers;

pub use self::helpers::Version;
use crate::handoff::{SWARMFORGE_DELIVERS, is_finished, is_sealed_by_another};
use crate::project::{Deliverer, Settings};

/// What changes while SwarmForge's daemon, `handoffd`, delivers the mail.
///
/// The task board and the approvals live in that daemon, so nothing of ours may bypass it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    deliverer: Deliverer,
    /// SwarmForge's board audits each `git_handoff`, holds some for approval, and claims cards through its helpers.
    pub has_board: bool,
    /// Mail cannot be deleted through a mount.
    pub protects_mail: bool,
}

/// The error for a feature that would bypass `handoffd`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{SWARMFORGE_DELIVERS}")]
pub struct HandoffdInCharge;

impl Policy {
    pub fn of(settings: &Settings) -> Self {
        let we_deliver = settings.delivery == Deliverer::Own;
        Self {
            deliverer: settings.delivery,
            has_board: !we_deliver && settings.has_board,
            protects_mail: we_deliver && settings.protect_mail,
        }
    }

    /// Whether handoff-fs delivers, wakes agents, enforces the limits and owns `handoffd.pid`.
    ///
    /// If not, a send only waits in the outbox for `handoffd`. That daemon and its dashboard send under any name, repeat
    /// deliveries, and write and move mail freely, so the mount allows those too.
    pub fn we_deliver(self) -> bool {
        self.deliverer == Deliverer::Own
    }

    pub fn require_own_delivery(self) -> Result<(), HandoffdInCharge> {
        if self.we_deliver() { Ok(()) } else { Err(HandoffdInCharge) }
    }

    /// Whether a text in the outbox is a handoff, rather than a draft for us to seal.
    pub fn is_handoff(self, text: &[u8]) -> bool {
        if self.we_deliver() { is_finished(text) } else { is_sealed_by_another(text) }
    }
}
