//! One `run` for each role.

use std::io;

use super::presence::file;
use crate::handoff::RoleName;
use crate::project::Checkout;
use crate::sys::ProcessLock;

/// The right to serve a role.
pub struct Serving {
    _lock: ProcessLock,
}

impl Serving {
    /// `None` if another `run` has the role.
    pub fn begin(checkout: &Checkout, role: &RoleName) -> io::Result<Option<Self>> {
        checkout.make_agents_dir()?;
        Ok(ProcessLock::take(&file(checkout, role, "run"))?.map(|_lock| Self { _lock }))
    }
}

/// Never call this in `run` itself, which would lose its lock.
pub fn is_served(checkout: &Checkout, role: &RoleName) -> bool {
    ProcessLock::is_held(&file(checkout, role, "run"))
}
