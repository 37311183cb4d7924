//! Pausing a role: its mail still arrives, but none is claimed.

use std::io;

use super::{LockWait, Mailbox, Result};
use crate::handoff::RoleName;
use crate::store::layout;

pub fn is_paused(mailbox: &Mailbox, role: &RoleName) -> io::Result<bool> {
    mailbox.store.exists(&layout::paused_path(role))
}

/// Returns the reason for an automatic pause of `role`, or `None` if it is not paused or a person paused it.
pub fn automatic_reason(mailbox: &Mailbox, role: &RoleName) -> io::Result<Option<String>> {
    let text = mailbox.store.read(&layout::paused_path(role))?.filter(|text| !text.is_empty());
    Ok(text.map(|text| String::from_utf8_lossy(&text).into_owned()))
}

/// Pauses `role`, or resumes it if `reason` is `None`. Takes the mailbox lock, so any claim under way ends first.
pub fn set(mailbox: &Mailbox, role: &RoleName, reason: Option<&str>, lock_wait: LockWait) -> Result<()> {
    let locked = mailbox.lock(lock_wait)?;
    let path = layout::paused_path(role);
    match reason {
        Some(reason) => locked.store.write(&path, reason.as_bytes())?,
        None => locked.store.remove_file(&path)?,
    }
    Ok(locked.store.sync(layout::parent(&path))?)
}
