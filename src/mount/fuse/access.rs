//! Why this process cannot mount, and the cure.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::obstacle::Obstacle;
use crate::sys::mounts::HELPER;
use crate::sys::process::may_administer;

const DEVICE: &str = "/dev/fuse";
const CONTAINER_CURE: &str =
    "start the container with `--device /dev/fuse --cap-add SYS_ADMIN --security-opt apparmor=unconfined`";

fn is_in_container() -> bool {
    ["/.dockerenv", "/run/.containerenv"].iter().any(|marker| Path::new(marker).exists())
        || ["container", "KUBERNETES_SERVICE_HOST"].iter().any(|variable| std::env::var_os(variable).is_some())
}

/// Checks what can be known without mounting.
pub fn check_access() -> Result<(), Obstacle> {
    if let Err(error) = File::options().read(true).write(true).open(DEVICE) {
        let cure = match error.raw_os_error() {
            Some(libc::EACCES) => "have it made usable with `sudo chmod 666 /dev/fuse`",
            _ if is_in_container() => CONTAINER_CURE,
            _ => "load the kernel's module with `sudo modprobe fuse`; in a container, pass `--device /dev/fuse`",
        };
        return Err(Obstacle::new(format!("cannot open {DEVICE}: {error}"), cure));
    }
    let path = std::env::var_os("PATH").unwrap_or_default();
    let has_helper = std::env::split_paths(&path).any(|dir| dir.join(HELPER).is_file());
    if !has_helper && !rustix::process::geteuid().is_root() {
        return Err(Obstacle::new(
            format!("{HELPER} is not on the PATH, and only root can mount without it"),
            "install the `fuse3` package",
        ));
    }
    if rustix::process::geteuid().is_root() && !may_administer() {
        return Err(Obstacle::new("this process lacks CAP_SYS_ADMIN, which mounting needs".to_owned(), CONTAINER_CURE));
    }
    Ok(())
}

/// The likely reason that the kernel or the helper refused a mount.
pub(super) fn explain_refusal(error: &io::Error) -> Obstacle {
    let has_apparmor =
        fs::read_to_string("/sys/module/apparmor/parameters/enabled").is_ok_and(|enabled| enabled.starts_with('Y'));
    let cure = match () {
        () if is_in_container() => CONTAINER_CURE,
        () if has_apparmor => {
            "AppArmor may allow fusermount3 only under your home, /mnt, /media and /tmp: move the project there, \
             or allow its path in /etc/apparmor.d/local/fusermount3"
        }
        () => "see that you own the directory, and that fusermount3 is setuid root",
    };
    Obstacle::new(error.to_string().trim().to_owned(), cure)
}
