//! Compatibility with SwarmForge: the code that exists only to work with its scripts and its daemon.

pub mod board;
pub mod handoffd;
pub mod helpers;
pub mod leftovers;

pub use self::helpers::Version;
use crate::handoff::{
    MAX_DRAFT_BYTES, MAX_STORED_BYTES, SWARMFORGE_DELIVERS, is_sealed_externally, starts_with_id_header,
};
use crate::project::{Deliverer, Settings};

/// The rules that depend on who delivers the mail: handoff-fs, or SwarmForge's daemon, `handoffd`.
///
/// The task board and the approvals live in that daemon, so nothing of ours may bypass it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    deliverer: Deliverer,
    /// Whether SwarmForge's task board is in use. It audits each `git_handoff`, and its helper scripts claim its mail.
    pub has_board: bool,
    /// Whether a mount refuses to delete mail.
    pub protects_mail: bool,
}

/// The error for a feature that is unavailable while SwarmForge's daemon, `handoffd`, delivers the mail.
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
    /// If not, a send waits in the outbox for `handoffd`. That daemon and its dashboard send under any name, repeat
    /// deliveries, and write and move mail freely, so the mount allows those too.
    pub fn we_deliver(self) -> bool {
        self.deliverer == Deliverer::Own
    }

    pub fn require_own_delivery(self) -> Result<(), HandoffdInCharge> {
        if self.we_deliver() { Ok(()) } else { Err(HandoffdInCharge) }
    }

    /// Returns the most bytes that a send of `text` may have. A finished handoff has more headers than its draft had.
    pub fn size_limit(self, text: &[u8]) -> usize {
        const ROOM_FOR_STAMPS: usize = 64 << 10;
        match self.is_handoff(text.get(..MAX_DRAFT_BYTES).unwrap_or(text)) {
            true if self.we_deliver() => MAX_STORED_BYTES - ROOM_FOR_STAMPS,
            true => MAX_STORED_BYTES,
            false => MAX_DRAFT_BYTES,
        }
    }

    pub fn cut_to_limit(self, text: &[u8]) -> &[u8] {
        text.get(..self.size_limit(text)).unwrap_or(text)
    }

    /// Whether a text in the outbox is a finished handoff, rather than a draft that handoff-fs must give an id.
    pub fn is_handoff(self, text: &[u8]) -> bool {
        if self.we_deliver() { starts_with_id_header(text) } else { is_sealed_externally(text) }
    }
}
