//! Log files that keep the command's output for each task attempt of `handoff-fs run`.

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::Checkout;
use super::paths::dir_entries;
use super::state::LOGS_DIR;
use crate::handoff::{RoleName, Ticket, name};

/// A long log keeps this many bytes from the start of the output, and the same number from the end.
const HEAD_OR_TAIL_BYTES: usize = 512 << 10;
/// How much of the output's end is kept in memory, for the reason of a failure.
const END_BYTES: usize = 4 << 10;
const MAX_TOTAL_BYTES: u64 = 256 << 20;
const MAX_HANDOFFS: usize = 5000;

/// Returns the directory of a handoff's logs. Another tool's id can be any text, so a nonstandard id is hashed.
fn log_dir(checkout: &Checkout, id: &str) -> PathBuf {
    let is_standard = Ticket::from_id(id).is_some_and(|(_, sender)| sender.parse::<RoleName>().is_ok());
    let name = if is_standard { id.to_owned() } else { format!("{:016x}", name::fingerprint(id)) };
    checkout.state_path(LOGS_DIR).join(name)
}

/// Returns the role and the log file of each attempt on a handoff, oldest first.
pub fn log_files(checkout: &Checkout, id: &str) -> Vec<(String, PathBuf)> {
    files_in(&log_dir(checkout, id))
}

/// As `log_files`, for all the handoffs that have had a new attempt since `time`.
pub fn log_files_since(checkout: &Checkout, time: SystemTime) -> Vec<(String, PathBuf)> {
    let is_recent = |dir: &fs::DirEntry| dir.metadata().and_then(|dir| dir.modified()).is_ok_and(|at| at >= time);
    dir_entries(&checkout.state_path(LOGS_DIR)).filter(is_recent).flat_map(|dir| files_in(&dir.path())).collect()
}

fn files_in(dir: &Path) -> Vec<(String, PathBuf)> {
    let parse_name = |path: PathBuf| {
        let (number, role) = path.file_stem()?.to_str()?.split_once('-')?;
        Some((number.parse::<u32>().ok()?, role.to_owned(), path.clone()))
    };
    let files: BTreeSet<_> = dir_entries(dir).filter_map(|entry| parse_name(entry.path())).collect();
    files.into_iter().map(|(_, role, path)| (role, path)).collect()
}

/// The log of one attempt, written as the output arrives. It holds no descriptor, since hundreds may be open at once.
#[derive(Default)]
pub struct AttemptLog {
    /// The log file, or `None` if creating or writing it failed. The attempt then continues without one.
    path: Option<PathBuf>,
    /// The bytes of output in the file.
    len: usize,
    left_out: usize,
    /// The last `END_BYTES` of the output.
    end: VecDeque<u8>,
}

impl AttemptLog {
    /// Creates the log file for an attempt. For a batch, one file is hard-linked under each handoff id in `ids`.
    pub fn create(checkout: &Checkout, role: &RoleName, ids: &[String]) -> io::Result<Self> {
        let mut first: Option<PathBuf> = None;
        for id in ids {
            let dir = log_dir(checkout, id);
            fs::create_dir_all(&dir)?;
            let path = dir.join(format!("{}-{role}.log", log_files(checkout, id).len() + 1));
            match &first {
                Some(original) => fs::hard_link(original, path)?,
                None => first = Some(File::create(&path).map(|_| path)?),
            }
        }
        Ok(Self { path: first, ..Self::default() })
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.end.extend(bytes);
        self.end.drain(..self.end.len().saturating_sub(END_BYTES));
        self.path.take_if(|path| {
            File::options().append(true).open(path).and_then(|mut file| file.write_all(bytes)).is_err()
        });
        self.len += bytes.len();
        if self.len > 4 * HEAD_OR_TAIL_BYTES {
            self.cut_middle(false);
        }
    }

    /// Returns the very end of the output so far.
    pub fn end(&self) -> Vec<u8> {
        self.end.iter().copied().collect()
    }

    /// Cuts the file down to the head and the tail of the output.
    pub fn finish(mut self) {
        if self.left_out > 0 || self.len > 2 * HEAD_OR_TAIL_BYTES {
            self.cut_middle(true);
        }
    }

    fn cut_middle(&mut self, says_so: bool) {
        self.left_out += self.len - 2 * HEAD_OR_TAIL_BYTES;
        self.len = 2 * HEAD_OR_TAIL_BYTES;
        let gap = if says_so { format!("\n[{} bytes are left out]\n", self.left_out) } else { String::new() };
        let cut = |path: &PathBuf| {
            let mut file = File::options().read(true).append(true).open(path)?;
            let mut tail = gap.into_bytes();
            file.seek(SeekFrom::End(-(HEAD_OR_TAIL_BYTES as i64)))?;
            file.read_to_end(&mut tail)?;
            file.set_len(HEAD_OR_TAIL_BYTES as u64)?;
            file.write_all(&tail)
        };
        self.path.take_if(|path| cut(path).is_err());
    }
}

/// Deletes the oldest logs, until the rest are within the limits on size and number.
pub fn prune(checkout: &Checkout) {
    let with_time = |dir: fs::DirEntry| Some((dir.metadata().ok()?.modified().ok()?, dir.path()));
    let dirs: BTreeSet<_> = dir_entries(&checkout.state_path(LOGS_DIR)).filter_map(with_time).collect();
    let mut total = 0;
    for (newer, (_, dir)) in dirs.iter().rev().enumerate() {
        total += dir_entries(dir).filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum::<u64>();
        if total > MAX_TOTAL_BYTES || newer >= MAX_HANDOFFS {
            // Ignore errors: another `handoff-fs run` may have removed the directory already.
            let _ = fs::remove_dir_all(dir);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_start_and_the_end_of_a_long_output_are_kept() {
        let scratch = tempfile::tempdir().unwrap();
        let checkout = Checkout { root: scratch.path().into(), git_dir: scratch.path().into() };
        for (len, expected_len) in [
            (10, 10),
            (HEAD_OR_TAIL_BYTES + 7, HEAD_OR_TAIL_BYTES + 7),
            (3 * HEAD_OR_TAIL_BYTES, 2 * HEAD_OR_TAIL_BYTES + 29),
            (9 * HEAD_OR_TAIL_BYTES, 2 * HEAD_OR_TAIL_BYTES + 30),
        ] {
            let text: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
            let mut output = AttemptLog::create(&checkout, &"QA".parse().unwrap(), &["../x".to_owned()]).unwrap();
            text.chunks(5000).for_each(|chunk| output.add(chunk));
            assert!(text.ends_with(&output.end()));
            output.finish();
            let kept = fs::read(log_files(&checkout, "../x").pop().unwrap().1).unwrap();
            let half = len.min(HEAD_OR_TAIL_BYTES);
            assert_eq!(kept.len(), expected_len);
            assert!(kept.starts_with(&text[..half]) && kept.ends_with(&text[len - half..]));
        }
    }
}
