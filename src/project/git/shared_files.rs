//! Keeps two files of git's common directory usable by confined agents, by putting links in their place.
//!
//! The kernel allows a directory only with all that is beneath it, so the common directory itself cannot be allowed.
//! But git makes `packed-refs.lock` there to delete any ref, and it replaces `config`, which would then be unreadable.
//! git follows a link before it locks or replaces a file, so each moves to a directory of its own while `run` confines.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

use parking_lot::Mutex;

use super::{TreeError, TreeResult, locks};
use crate::sys::Clock;
use crate::sys::files::{make_dir, remove_any};

pub const PACKED_REFS: &str = "packed-refs";
const NAMES: [&str; 2] = [PACKED_REFS, "config"];

/// The directory that the file `name` moves to. It is not in our state directory, which a person may delete.
pub fn dir_of(common_dir: &Path, name: &str) -> PathBuf {
    common_dir.join(format!("handoff-fs-{name}"))
}

fn link_target(name: &str) -> PathBuf {
    dir_of(Path::new(""), name).join(name)
}

fn is_linked(common_dir: &Path, name: &str) -> bool {
    fs::read_link(common_dir.join(name)).is_ok_and(|target| target == link_target(name))
}

pub fn are_any_linked(common_dir: &Path) -> bool {
    NAMES.iter().any(|name| is_linked(common_dir, name))
}

/// Returns the locks that git takes for these files, with and without the links.
pub(super) fn lock_files(common_dir: &Path) -> impl Iterator<Item = PathBuf> {
    NAMES.iter().flat_map(|name| [common_dir.join(name), common_dir.join(link_target(name))]).map(|it| lock_of(&it))
}

/// Puts the links in place, unless they are there. A link that someone else has made is left alone.
pub fn link(common_dir: &Path) -> TreeResult<()> {
    for name in NAMES {
        let file = common_dir.join(name);
        if file.is_symlink() || name == PACKED_REFS && common_dir.join("reftable").is_dir() {
            continue;
        }
        with_lock(common_dir, &file, || {
            if file.is_symlink() {
                return Ok(());
            }
            let dir = dir_of(common_dir, name);
            remove_any(&dir).and_then(|()| make_dir(&dir))?;
            // A repository may have no `packed-refs`, and git takes a link that leads nowhere in the same way.
            if file.exists() {
                fs::hard_link(&file, dir.join(name)).or_else(|_| fs::copy(&file, dir.join(name)).map(drop))?;
                File::open(dir.join(name))?.sync_all()?;
            }
            symlink(link_target(name), dir.join("link"))?;
            File::open(&dir)?.sync_all()?;
            fs::rename(dir.join("link"), &file)?;
            File::open(common_dir)?.sync_all()
        })?;
    }
    Ok(())
}

/// Makes the files ordinary ones again. The daemon must not call this: it opens the directory that has its lock.
pub fn unlink(common_dir: &Path) -> TreeResult<()> {
    for name in NAMES {
        let file = common_dir.join(name);
        let dir = dir_of(common_dir, name);
        let moved = dir.join(name);
        if !dir.exists() {
            continue;
        }
        // The usual lock keeps `link` out, and the one beside the moved file keeps git out.
        with_lock(common_dir, &file, || {
            let removed = common_dir.join("handoff-fs-removed");
            let _held_until_its_directory_goes = take_lock(&moved)?;
            if is_linked(common_dir, name) {
                if moved.exists() { fs::rename(&moved, &file) } else { fs::remove_file(&file) }?;
                File::open(common_dir)?.sync_all()?;
            }
            // Take the directory away in one step, so that a git which waits for its lock fails, and writes nothing.
            remove_any(&removed).and_then(|()| fs::rename(&dir, &removed)).and_then(|()| remove_any(&removed))
        })?;
    }
    Ok(())
}

fn lock_of(file: &Path) -> PathBuf {
    file.with_extension("lock")
}

fn with_lock(common_dir: &Path, file: &Path, change: impl FnOnce() -> io::Result<()>) -> TreeResult<()> {
    // Our own threads take turns, so that none takes another's lock for a stale one.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    locks::remove_stale_shared(common_dir)?;
    let lock = take_lock(file).map_err(TreeError::at(&lock_of(file)))?;
    let changed = change();
    changed.and(fs::remove_file(lock)).map_err(TreeError::at(file))
}

/// Takes git's lock for `file`, and returns its path.
fn take_lock(file: &Path) -> io::Result<PathBuf> {
    const TIMEOUT: Duration = Duration::from_secs(3);
    let clock = Clock::system();
    let start = clock.instant();
    loop {
        match File::create_new(lock_of(file)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists && clock.since(start) < TIMEOUT => {
                clock.back_off(start, Duration::from_millis(20));
            }
            created => return created.map(|_| lock_of(file)),
        }
    }
}
