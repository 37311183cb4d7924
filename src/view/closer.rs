//! Telling a writer's last `close` from its others.
//!
//! The kernel sends FLUSH for every close of every duplicate descriptor, and marks none as the last.
//! Its RELEASE comes too late: the writer has gone on by then. So we look at what the closer still holds.

use std::fs;
use std::io::Read;

/// The thread that made a request. It is 0 for one in a pid namespace that we cannot see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Thread(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Process(u32);

/// Who opened a draft.
#[derive(Clone, Copy, Debug)]
pub(super) struct Opener {
    thread: Thread,
    process: Option<Process>,
}

impl Opener {
    pub fn new(thread: Thread) -> Self {
        Self { thread, process: thread.process() }
    }

    /// Whether `closer` is of this process, which now has no descriptor left for writing to any of `inodes`.
    /// Where `/proc` does not say, the answer is yes: a draft judged early is reported, and one judged late is not.
    pub fn has_let_go(self, closer: Thread, inodes: [u64; 2]) -> bool {
        // Node.js opens, writes and closes one file on three threads.
        (closer == self.thread || closer.process() == self.process) && !closer.can_write_to(inodes)
    }
}

impl Thread {
    fn process(self) -> Option<Process> {
        let status = read_start(format!("/proc/{}/status", self.0))?;
        field(&status, "Tgid:")?.parse().ok().map(Process)
    }

    /// By `fdinfo`, because a `stat` of `fd/N` would come back to this mount and wait for ever.
    fn can_write_to(self, inodes: [u64; 2]) -> bool {
        let Ok(descriptors) = fs::read_dir(format!("/proc/{}/fdinfo", self.0)) else { return false };
        descriptors.flatten().filter_map(|entry| read_start(entry.path())).any(|info| {
            let inode = field(&info, "ino:").and_then(|number| number.parse().ok());
            let flags = field(&info, "flags:").and_then(|flags| i32::from_str_radix(flags, 8).ok());
            inode.is_some_and(|inode| inodes.contains(&inode))
                && flags.is_some_and(|flags| flags & libc::O_ACCMODE != libc::O_RDONLY)
        })
    }
}

/// The fields that we need are in the first lines, and this is on the path of every send.
fn read_start(path: impl AsRef<std::path::Path>) -> Option<String> {
    let mut bytes = [0; 256];
    let len = fs::File::open(path).ok()?.read(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(bytes.get(..len)?).into_owned())
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim)
}
