//! The daemon's log, `.swarmforge/daemon/handoffd.log`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use log::LevelFilter;

use crate::handoff::text::printable;

/// A log of this size becomes `handoffd.log.1`, in place of the one before.
const MAX_BYTES: u64 = 8 << 20;

/// It is opened for each line, so that it comes back after a `git clean` and can be rotated with `mv`.
struct LogFile(PathBuf);

impl LogFile {
    fn open(&self) -> io::Result<File> {
        let open = || File::options().append(true).create(true).open(&self.0);
        open().or_else(|error| fs::create_dir(self.0.parent().ok_or(error)?).and_then(|()| open()))
    }
}

impl Write for LogFile {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut file = self.open()?;
        if file.metadata()?.len() >= MAX_BYTES {
            fs::rename(&self.0, self.0.with_extension("log.1"))?;
            file = self.open()?;
        }
        file.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Nothing goes to standard error: a launcher that never reads it would in time block every send.
pub(super) fn start(file: PathBuf) {
    let _already_started = env_logger::Builder::new()
        .filter_level(LevelFilter::Info)
        .filter_module("fuser", LevelFilter::Error)
        .parse_env("HANDOFF_FS_LOG")
        .format(|line, record| {
            writeln!(line, "{:.3} {} {}", jiff::Timestamp::now(), record.level(), printable(&record.args().to_string()))
        })
        .target(env_logger::Target::Pipe(Box::new(LogFile(file))))
        .try_init();
    std::panic::set_hook(Box::new(|panic| log::error!("{panic}")));
}
