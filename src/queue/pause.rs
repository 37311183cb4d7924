//! Pausing a role: its mail still arrives, but none is claimed.

use std::io;

use super::error::Result;
use super::mailbox::{Mailbox, Patience};
use crate::handoff::RoleName;
use crate::store::layout;

pub fn is_paused(mailbox: &Mailbox, role: &RoleName) -> io::Result<bool> {
    mailbox.store.exists(&layout::paused_path(role))
}

/// Taking the lock means that no claim is under way when this returns.
pub fn set(mailbox: &Mailbox, role: &RoleName, is_paused: bool, patience: Patience) -> Result<()> {
    let (locked, path) = (mailbox.lock(patience)?, layout::paused_path(role));
    match is_paused {
        true => locked.store.write(&path, b"")?,
        false => locked.store.remove_file(&path)?,
    }
    Ok(locked.store.sync(layout::parent(&path))?)
}
