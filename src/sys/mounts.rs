//! Listing and removing the mounts of handoff-fs. Only Linux has any.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::HAS_MOUNTS;
use super::wait::with_timeout;

pub const SUBTYPE: &str = "handoff-fs";
/// The program that mounts and unmounts for users other than root.
pub const HELPER: &str = "fusermount3";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mounted {
    pub point: PathBuf,
    /// The main checkout of the project that this mount belongs to.
    pub project: PathBuf,
    pub device: u64,
}

/// Whether a mount has ended. `statfs` fails at once on a dead mount, so a timeout counts as alive.
pub fn is_dead(point: &Path) -> bool {
    let point = point.to_owned();
    // An aborted call proves nothing: before Linux 6.9, that is also how a call ends when only the daemon has died.
    let is_aborted =
        |result: &io::Result<()>| result.as_ref().is_err_and(|it| it.kind() == ErrorKind::ConnectionAborted);
    let ask = move || {
        let mut tries = (0..3).map(|_| Ok(rustix::fs::statfs(&point).map(drop)?));
        tries.find(|result| !is_aborted(result)).unwrap_or(Ok(()))
    };
    with_timeout(Duration::from_secs(1), ask).is_err_and(|error| is_disconnected(&error))
}

/// Whether a call failed because the mount that it was made on has ended.
pub fn is_disconnected(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotConnected | ErrorKind::ConnectionAborted)
}

/// Lists the handoff-fs mounts from `/proc/self/mountinfo`, without touching any, since one may be dead or suspended.
pub fn list() -> io::Result<Vec<Mounted>> {
    if !HAS_MOUNTS {
        return Ok(Vec::new());
    }
    let table = std::fs::read("/proc/self/mountinfo")?;
    Ok(String::from_utf8_lossy(&table).lines().filter_map(parse_line).collect())
}

/// Whether `device` is that of a handoff-fs mount.
pub fn is_our_device(device: u64) -> io::Result<bool> {
    /// How long a listing can confirm a mount. A command asks about every mailbox in turn, and the table may be long.
    const LIFETIME: Duration = Duration::from_millis(100);
    static LAST_LISTING: Mutex<Option<(Instant, Vec<u64>)>> = Mutex::new(None);
    let mut last = LAST_LISTING.lock();
    if last.as_ref().is_some_and(|(at, devices)| at.elapsed() < LIFETIME && devices.contains(&device)) {
        return Ok(true);
    }
    let (_, devices) = last.insert((Instant::now(), list()?.iter().map(|mounted| mounted.device).collect()));
    Ok(devices.contains(&device))
}

/// Unmounts lazily, even if the mount is busy. Processes that are still inside it keep seeing the old mount.
pub fn detach(point: &Path) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    match rustix::mount::unmount(point, rustix::mount::UnmountFlags::DETACH | rustix::mount::UnmountFlags::NOFOLLOW) {
        Err(rustix::io::Errno::PERM) => {}
        result => return Ok(result?),
    }
    let mut helper = std::process::Command::new(HELPER);
    helper.args(["-u", "-z", "--"]).arg(point);
    super::child::run_with_timeout(&mut helper, Duration::from_secs(5)).map(drop).map_err(io::Error::other)
}

/// Parses a line in the format of proc_pid_mountinfo(5).
fn parse_line(line: &str) -> Option<Mounted> {
    let (place, filesystem) = line.split_once(" - ")?;
    let project = filesystem.strip_prefix("fuse.")?.strip_prefix(SUBTYPE)?.strip_prefix(' ')?.split(' ').next()?;
    let mut fields = place.split(' ');
    let (major, minor) = fields.nth(2)?.split_once(':')?;
    let device = rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?) as _;
    Some(Mounted { point: unescape(fields.nth(1)?), project: unescape(project), device })
}

/// Decodes the octal escapes in a path from `/proc/self/mountinfo`, such as `\040` for a space.
fn unescape(field: &str) -> PathBuf {
    let mut parts = field.split('\\');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for (code, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.extend(u8::from_str_radix(code, 8));
        bytes.extend(rest.bytes());
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_os = "linux")]
    fn only_our_mounts_are_read_and_their_paths_are_unescaped() {
        let ours = parse_line(r"61 24 0:52 / /a\040b/h rw shared:1 - fuse.handoff-fs /a\040b rw,user_id=0").unwrap();
        assert_eq!(ours, Mounted { point: "/a b/h".into(), project: "/a b".into(), device: 52 });
        assert_eq!(parse_line("61 24 0:52 / /h rw - fuse.sshfs host: rw"), None);
    }
}
