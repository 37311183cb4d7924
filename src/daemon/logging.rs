//! The daemon's log, `.swarmforge/daemon/handoffd.log`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use log::{Level, LevelFilter};
use rustix::io::Errno;

use crate::sys::text::printable;

/// The size at which the log is rotated to `handoffd.log.1`, replacing the previous one.
const MAX_BYTES: u64 = 8 << 20;

/// A log writer that reopens its file for each line, so that the log survives `git clean` and rotation with `mv`.
struct LogFile(PathBuf);

/// Opens a log for appending, after rotating it if it is full.
pub(super) fn open(path: &Path) -> io::Result<File> {
    let open = || File::options().append(true).create(true).open(path);
    let file = open().or_else(|error| fs::create_dir(path.parent().ok_or(error)?).and_then(|()| open()))?;
    if file.metadata()?.len() < MAX_BYTES {
        return Ok(file);
    }
    fs::rename(path, path.with_extension("log.1")).and_then(|()| open())
}

impl Write for LogFile {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        open(&self.0)?.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Whether a log message is fuser's harmless error about a reply that came after an unmount. At an unmount the kernel
/// drops the requests that nobody waits for, such as the release of a closed file, so replying to one fails.
fn is_late_reply(module: &str, text: &str) -> bool {
    module == "fuser::reply" && text.ends_with(&io::Error::from(Errno::NOENT).to_string())
}

fn logger() -> env_logger::Builder {
    let mut logger = env_logger::Builder::new();
    logger.filter_level(LevelFilter::Info).filter_module("fuser", LevelFilter::Error);
    logger.filter_module("async_nats", LevelFilter::Off).parse_env("HANDOFF_FS_LOG").format(|line, record| {
        let text = record.args().to_string();
        let level = if is_late_reply(record.target(), &text) { Level::Info } else { record.level() };
        writeln!(line, "{:.3} {level} {}", jiff::Timestamp::now(), printable(&text))
    });
    logger
}

/// Starts logging to `file`. Standard error is not used: a full pipe that nobody reads would block every send.
pub(super) fn start(file: PathBuf) {
    let _ = logger().target(env_logger::Target::Pipe(Box::new(LogFile(file)))).try_init();
    std::panic::set_hook(Box::new(|panic| log::error!("{panic}")));
}

pub fn start_on_stderr() {
    let _ = logger().try_init();
}
