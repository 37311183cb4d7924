//! What a wake-up says. No text of a handoff is ever used.

use super::Reason;
use crate::project::{Role, WakeSettings};

/// Without a mount there is no `inbox/next` or `status` file to point to.
pub fn message<'a>(settings: &'a WakeSettings, role: &Role, reason: Reason, is_mounted: bool) -> &'a str {
    let has_script = || role.worktree.join("swarmforge/scripts/ready_for_next.sh").exists();
    match (reason, &settings.message) {
        (Reason::Unsent, _) if is_mounted => {
            "You have an UNSENT handoff. To see why, run: cat .swarmforge/handoffs/status"
        }
        (Reason::Unsent, _) => "You have an UNSENT handoff. To see why, run: handoff-fs status",
        (Reason::Urgent, _) if is_mounted => "You have urgent handoff mail. Run: cat .swarmforge/handoffs/inbox/urgent",
        (Reason::Urgent, _) => "You have urgent handoff mail. Run: handoff-fs next --urgent",
        (Reason::Mail, Some(message)) => message,
        (Reason::Mail, None) if has_script() => "You have new handoff mail. If idle, run ready_for_next.sh.",
        (Reason::Mail, None) if !is_mounted => "You have new handoff mail. If idle, run: handoff-fs next",
        (Reason::Mail, None) => "You have new handoff mail. If idle, run: cat .swarmforge/handoffs/inbox/next",
    }
}

pub(super) fn all<'a>(settings: &'a WakeSettings, role: &Role) -> Vec<&'a str> {
    let reasons = [Reason::Mail, Reason::Unsent, Reason::Urgent].into_iter();
    reasons.flat_map(|reason| [true, false].map(|is_mounted| message(settings, role, reason, is_mounted))).collect()
}
