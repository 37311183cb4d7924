//! There never are any.

use std::io;
use std::path::Path;

use crate::sys::mounts::Mounted;

pub fn list() -> io::Result<Vec<Mounted>> {
    Ok(Vec::new())
}

pub fn detach(_: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
