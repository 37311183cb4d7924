//! What the next daemon must know of the nodes and the open files that the kernel has, should this one die.
//!
//! The ledger is a log in an in-memory file, which the holder keeps open. Each line has an id and its latest record,
//! or no record if the id has gone. A record is written before the kernel is answered.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;
use rustix::fs::{self as posix, FallocateFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::handoff::name::fingerprint;

/// How many bytes of outdated lines may gather before the log is compacted, beyond as many as the current ones take.
const SLACK_BYTES: u64 = 64 << 10;

pub struct Ledger(Mutex<Log>);

struct Log {
    file: File,
    /// The lines are between these offsets. The space before them has been freed.
    start: u64,
    end: u64,
    current: HashMap<u64, Line>,
    current_bytes: u64,
}

#[derive(Clone, Copy)]
struct Line {
    offset: u64,
    len: usize,
    hash: u64,
}

impl Ledger {
    /// Opens a ledger in an empty file, or in one that an earlier daemon has written.
    pub fn open(mut file: File) -> io::Result<Self> {
        let start = posix::seek(&file, posix::SeekFrom::Data(0)).unwrap_or(0);
        let mut bytes = Vec::new();
        file.seek(SeekFrom::Start(start)).and_then(|_| file.read_to_end(&mut bytes))?;
        let mut log = Log { file, start, end: start, current: HashMap::new(), current_bytes: 0 };
        // A last line without its end was cut short by a kill, and the kernel was never told of it.
        for line in bytes.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n")) {
            let text = &line[line.iter().take_while(|&&byte| byte == 0).count()..];
            log.end += (line.len() - text.len()) as u64;
            log.account_for(text);
        }
        log.file.set_len(log.end)?;
        Ok(Self(Mutex::new(log)))
    }

    /// Returns the records that are of the type `T`, by id.
    pub(super) fn records<T: DeserializeOwned>(&self) -> BTreeMap<u64, T> {
        let log = self.0.lock();
        let parse = |line: &Line| serde_json::from_slice(split(&log.read(*line).ok()?)?.1).ok();
        log.current.iter().filter_map(|(&id, line)| Some((id, parse(line)?))).collect()
    }

    pub(super) fn has(&self, id: u64) -> bool {
        self.0.lock().current.contains_key(&id)
    }

    pub(super) fn set(&self, id: u64, record: &impl Serialize) {
        let Ok(json) = serde_json::to_string(record) else { return self.remove(id) };
        let line = format!("{id} {json}\n");
        let mut log = self.0.lock();
        if log.current.get(&id).is_none_or(|earlier| earlier.hash != fingerprint(&line)) {
            log.add(line.as_bytes());
        }
    }

    pub(super) fn remove(&self, id: u64) {
        let mut log = self.0.lock();
        if log.current.contains_key(&id) {
            log.add(format!("{id} \n").as_bytes());
        }
    }
}

impl Log {
    /// Forgets everything if the line cannot be written, since an outdated record would mislead the next daemon.
    fn add(&mut self, line: &[u8]) {
        if let Err(error) = self.append(line).and_then(|()| self.compact_if_due()) {
            log::debug!("the files that are open now would not outlast the daemon: {error}");
            let _ = self.file.set_len(0);
            self.current.clear();
            (self.start, self.end, self.current_bytes) = (0, 0, 0);
        }
    }

    fn append(&mut self, line: &[u8]) -> io::Result<()> {
        self.file.write_all_at(line, self.end).map(|()| self.account_for(line))
    }

    /// Takes note of a line that stands in the file at `end`.
    fn account_for(&mut self, line: &[u8]) {
        if let Some((id, record)) = split(line) {
            self.current_bytes -= self.current.remove(&id).map_or(0, |earlier| earlier.len as u64);
            if !record.is_empty() {
                self.current.insert(id, Line { offset: self.end, len: line.len(), hash: fingerprint(line) });
                self.current_bytes += line.len() as u64;
            }
        }
        self.end += line.len() as u64;
    }

    /// Repeats the current lines at the end, and then frees all before them. A kill at any point loses nothing.
    fn compact_if_due(&mut self) -> io::Result<()> {
        if self.end - self.start > 2 * self.current_bytes + SLACK_BYTES {
            let start = self.end;
            for line in Vec::from_iter(self.current.values().copied()) {
                self.append(&self.read(line)?)?;
            }
            posix::fallocate(&self.file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, start)?;
            self.start = start;
        }
        Ok(())
    }

    fn read(&self, line: Line) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; line.len];
        self.file.read_exact_at(&mut bytes, line.offset).map(|()| bytes)
    }
}

/// Splits a line into its id and its record.
fn split(line: &[u8]) -> Option<(u64, &[u8])> {
    let (id, record) = line.split_at(line.iter().position(|&byte| byte == b' ')?);
    Some((str::from_utf8(id).ok()?.parse().ok()?, record.trim_ascii()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::process::scratch_file;

    #[test]
    fn a_reopened_ledger_has_the_latest_records_and_stays_small() {
        let file = scratch_file().unwrap();
        let open = || Ledger::open(file.try_clone().unwrap()).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let mut ledger = open();
        let mut expected = BTreeMap::new();
        for _ in 0..20_000 {
            let id = random.u64(..20);
            if random.bool() {
                let text = "x".repeat(random.usize(..500));
                ledger.set(id, &text);
                expected.insert(id, text);
            } else {
                expected.remove(&id);
                ledger.remove(id);
            }
            if random.u8(..100) == 0 {
                file.write_all_at(b"7 \"cut sh", file.metadata().unwrap().len()).unwrap();
                ledger = open();
                assert_eq!(ledger.records::<String>(), expected);
            }
        }
        assert!(posix::fstat(&file).unwrap().st_blocks * 512 < 128 << 10);
    }
}
