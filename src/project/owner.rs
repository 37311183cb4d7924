//! Refusing another user's project, whose settings could run any command as us. The rules are git's.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rustix::process::geteuid;

use super::paths::real_path;
use super::{Checkout, Error, git};
use crate::sys::child::run_with_timeout;

const TIME_LIMIT: Duration = Duration::from_secs(4);

impl Checkout {
    /// Fails if the checkout or its repository belongs to another user.
    pub fn check_owner(&self) -> Result<(), Error> {
        for dir in [&self.root, &self.git_dir] {
            if let Ok(found) = dir.metadata() {
                self.check_owner_of(dir, found.uid())?;
            }
        }
        Ok(())
    }

    pub(super) fn check_owner_of(&self, path: &Path, owner: u32) -> Result<(), Error> {
        if is_us(owner) || is_marked_safe(&self.root) {
            return Ok(());
        }
        Err(Error::OtherOwner { path: path.to_owned(), owner, root: self.root.clone() })
    }
}

fn is_us(owner: u32) -> bool {
    let before_sudo = || std::env::var("SUDO_UID").ok()?.parse().ok();
    owner == geteuid().as_raw() || geteuid().is_root() && before_sudo() == Some(owner)
}

fn is_marked_safe(root: &Path) -> bool {
    let mut command = git(Path::new("/"));
    command.args(["config", "--null", "--show-scope", "--type=path", "--get-all", "safe.directory"]);
    run_with_timeout(&mut command, TIME_LIMIT).is_ok_and(|listing| lists(&listing, root))
}

/// Whether git's listing of `safe.directory`, with a scope before each value, covers `root`.
fn lists(listing: &str, root: &Path) -> bool {
    let mut fields = listing.split('\0');
    let mut is_safe = false;
    while let (Some(scope), Some(value)) = (fields.next(), fields.next()) {
        // A repository cannot vouch for itself.
        if !matches!(scope, "system" | "global" | "command") {
            continue;
        }
        is_safe = match (value, value.strip_suffix("/*")) {
            ("", _) => false,
            ("*" | "/*", _) => true,
            _ if !value.starts_with('/') => is_safe,
            (_, Some(above)) => is_safe || root.starts_with(real_path(Path::new(above))),
            (dir, None) => is_safe || root == real_path(Path::new(dir)),
        };
    }
    is_safe
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn safe_directories_are_read_as_git_reads_them() {
        for (listing, is_safe) in [
            ("global|/no/such|", true),
            ("system|*|", true),
            ("command|/no/*|global|/other|", true),
            ("global|/no|", false),
            ("global|/n/*|", false),
            ("local|*|", false),
            ("system|*|global||", false),
        ] {
            assert_eq!(lists(&listing.replace('|', "\0"), Path::new("/no/such")), is_safe, "{listing}");
        }
    }
}
