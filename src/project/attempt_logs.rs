//! Log files that keep the command's output for each task attempt of `handoff-fs run`.

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use super::Checkout;
use super::paths::dir_entries;
use crate::handoff::{RoleName, Ticket, name};

const LOGS_DIR: &str = "output";
/// A long log keeps this many bytes from the start of the output, and the same number from the end.
const HEAD_OR_TAIL_BYTES: usize = 512 << 10;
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
    let parse_name = |path: PathBuf| {
        let (number, role) = path.file_stem()?.to_str()?.split_once('-')?;
        Some((number.parse::<u32>().ok()?, role.to_owned(), path.clone()))
    };
    let files: BTreeSet<_> = dir_entries(&log_dir(checkout, id)).filter_map(|entry| parse_name(entry.path())).collect();
    files.into_iter().map(|(_, role, path)| (role, path)).collect()
}

/// The log of one attempt, written as the output arrives.
pub struct AttemptLog {
    /// The log file, or `None` if creating or writing it failed. The attempt then continues without one.
    file: Option<File>,
    len: usize,
    /// The tail of the output, which `finish` writes to the file.
    end: VecDeque<u8>,
}

impl AttemptLog {
    /// Creates the log file for an attempt. For a batch, one file is hard-linked under each handoff id in `ids`.
    pub fn create(checkout: &Checkout, role: &RoleName, ids: &[&str]) -> io::Result<Self> {
        let mut first: Option<(PathBuf, File)> = None;
        for id in ids {
            let dir = log_dir(checkout, id);
            fs::create_dir_all(&dir)?;
            let path = dir.join(format!("{}-{role}.log", log_files(checkout, id).len() + 1));
            match &first {
                Some((original, _)) => fs::hard_link(original, path)?,
                None => first = Some((path.clone(), File::create(path)?)),
            }
        }
        Ok(Self { file: first.map(|(_, file)| file), ..Self::without_file() })
    }

    pub fn without_file() -> Self {
        Self { file: None, len: 0, end: VecDeque::new() }
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.write(bytes.get(..HEAD_OR_TAIL_BYTES.saturating_sub(self.len)).unwrap_or(bytes));
        self.len = self.len.saturating_add(bytes.len());
        self.end.extend(bytes);
        self.end.drain(..self.end.len().saturating_sub(HEAD_OR_TAIL_BYTES));
    }

    fn write(&mut self, bytes: &[u8]) {
        self.file.take_if(|file| file.write_all(bytes).is_err());
    }

    /// Writes the rest of the log file, and returns the tail of the output.
    pub fn finish(mut self) -> Vec<u8> {
        let end = Vec::from(std::mem::take(&mut self.end));
        let unwritten = self.len.saturating_sub(HEAD_OR_TAIL_BYTES);
        if unwritten > end.len() {
            self.write(format!("\n[{} bytes are left out]\n", unwritten - end.len()).as_bytes());
        }
        self.write(end.get(end.len().saturating_sub(unwritten)..).unwrap_or_default());
        end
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
        ] {
            let text: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
            let mut output = AttemptLog::create(&checkout, &"QA".parse().unwrap(), &["../x"]).unwrap();
            text.chunks(5000).for_each(|chunk| output.add(chunk));
            assert!(text.ends_with(&output.finish()));
            let kept = fs::read(log_files(&checkout, "../x").pop().unwrap().1).unwrap();
            let half = len.min(HEAD_OR_TAIL_BYTES);
            assert_eq!(kept.len(), expected_len);
            assert!(kept.starts_with(&text[..half]) && kept.ends_with(&text[len - half..]));
        }
    }
}
