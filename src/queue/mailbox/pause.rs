//! Pausing a role: its mail still arrives, but none is claimed.

use std::io;

use super::{LockWait, Mailbox, Result};
use crate::handoff::RoleName;
use crate::store::layout;

pub fn is_paused(mailbox: &Mailbox, role: &RoleName) -> io::Result<bool> {
    mailbox.store.exists(&layout::paused_path(role))
}

/// Why the role was paused, if a program did it rather than a person.
pub fn alarm(mailbox: &Mailbox, role: &RoleName) -> io::Result<Option<String>> {
    let text = mailbox.store.read(&layout::paused_path(role))?.filter(|text| !text.is_empty());
    Ok(text.map(|text| String::from_utf8_lossy(&text).into_owned()))
}

/// `None` ends the pause. Taking the lock means that no claim is under way when this returns.
pub fn set(mailbox: &Mailbox, role: &RoleName, alarm: Option<&str>, lock_wait: LockWait) -> Result<()> {
    let (locked, path) = (mailbox.lock(lock_wait)?, layout::paused_path(role));
    match alarm {
        Some(alarm) => locked.store.write(&path, alarm.as_bytes())?,
        None => locked.store.remove_file(&path)?,
    }
    Ok(locked.store.sync(layout::parent(&path))?)
}
