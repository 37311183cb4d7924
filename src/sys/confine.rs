//! Limits which files another program may use. The kernel can only allow a path, with all that is beneath it.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

pub use super::platform::confine::{Ruleset, check_support, may_be_confined, shield_parent};

#[derive(Debug, thiserror::Error)]
#[error("this system cannot confine it, since that needs Landlock and Linux 5.19 or later")]
pub struct Unsupported;

/// What a confined program may do with a path. It may list every directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Right {
    Read,
    /// Change, make and delete files, and connect to sockets.
    Write,
    Connect,
}

/// Returns the paths to allow, so that everything but the paths in `hidden` is allowed. Those must have no links.
///
/// A directory above a hidden path is allowed entry by entry, so a file that appears in it later is not.
pub fn all_except(hidden: &BTreeSet<PathBuf>) -> Vec<PathBuf> {
    let is_hidden = |path: &Path| path.ancestors().any(|above| hidden.contains(above));
    let parents: BTreeSet<&Path> =
        hidden.iter().flat_map(|path| path.ancestors().skip(1)).filter(|dir| !is_hidden(dir)).collect();
    if hidden.is_empty() {
        return vec!["/".into()];
    }
    let entries = parents.iter().flat_map(|dir| fs::read_dir(dir).into_iter().flatten().flatten());
    // The kernel judges a link by where it leads, so a link needs no rule.
    let paths = entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink())).map(|it| it.path());
    // Compare bytes, since comparing paths name by name would take longer than all the system calls.
    let left_out: HashSet<&OsStr> =
        hidden.iter().map(|it| it.as_os_str()).chain(parents.iter().map(|it| it.as_os_str())).collect();
    paths.filter(|path| !left_out.contains(path.as_os_str())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_but_the_hidden_paths_are_allowed() {
        let scratch = tempfile::tempdir().unwrap();
        let home = scratch.path().canonicalize().unwrap();
        for dir in [".ssh/inner", ".config/gh", ".config/git", "work"] {
            fs::create_dir_all(home.join(dir)).unwrap();
        }
        fs::write(home.join(".ssh/key"), "").unwrap();
        std::os::unix::fs::symlink(".ssh", home.join("link")).unwrap();
        let allowed = all_except(&[".ssh", ".ssh/inner", ".config/gh"].map(|name| home.join(name)).into());
        let in_home: BTreeSet<&Path> = allowed.iter().filter_map(|path| path.strip_prefix(&home).ok()).collect();
        assert_eq!(in_home, [".config/git", "work"].map(Path::new).into());
        assert!(allowed.iter().any(|path| path == Path::new("/usr")));
        assert!(!allowed.iter().any(|path| home.starts_with(path)));
        assert_eq!(all_except(&BTreeSet::new()), [Path::new("/")]);
    }
}
