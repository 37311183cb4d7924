//! The output of each attempt that `run` makes.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::Checkout;
use crate::handoff::RoleName;
use crate::handoff::name::{self, Ticket};

/// So much of the start of an output is kept, and as much of its end.
const HALF_BYTES: usize = 512 << 10;
const MAX_TOTAL_BYTES: u64 = 256 << 20;
const MAX_HANDOFFS: usize = 5000;

/// Another tool's id can be any text, so only a standard one enters a name.
fn dir_of(checkout: &Checkout, id: &str) -> PathBuf {
    let is_standard = Ticket::from_id(id).is_some_and(|(_, sender)| sender.parse::<RoleName>().is_ok());
    checkout.output_dir().join(if is_standard { id.to_owned() } else { format!("{:016x}", name::fingerprint(id)) })
}

/// The files of the attempts on a handoff, the first first, each with the role that made it.
pub fn files_of(checkout: &Checkout, id: &str) -> Vec<(String, PathBuf)> {
    let described = |path: PathBuf| {
        let (number, role) = path.file_stem()?.to_str()?.split_once('-')?;
        Some((number.parse::<u32>().ok()?, role.to_owned(), path.clone()))
    };
    let entries = fs::read_dir(dir_of(checkout, id)).into_iter().flatten().flatten();
    let mut files: Vec<(u32, String, PathBuf)> = entries.filter_map(|entry| described(entry.path())).collect();
    files.sort();
    files.into_iter().map(|(_, role, path)| (role, path)).collect()
}

/// One attempt's output, as it comes.
pub struct Output {
    /// `None` once the disk has refused it. The attempt goes on.
    file: Option<File>,
    len: usize,
    /// The latest bytes. Those past the first half reach the file only at the end.
    end: VecDeque<u8>,
}

impl Output {
    /// A batch has one file, which is linked under each of its `ids`.
    pub fn create(checkout: &Checkout, role: &RoleName, ids: &[&str]) -> io::Result<Self> {
        let mut first: Option<(PathBuf, File)> = None;
        for id in ids {
            let dir = dir_of(checkout, id);
            fs::create_dir_all(&dir)?;
            let path = dir.join(format!("{}-{role}.log", files_of(checkout, id).len() + 1));
            match &first {
                Some((original, _)) => fs::hard_link(original, path)?,
                None => first = Some((path.clone(), File::create(path)?)),
            }
        }
        Ok(Self { file: first.map(|(_, file)| file), ..Self::unkept() })
    }

    pub fn unkept() -> Self {
        Self { file: None, len: 0, end: VecDeque::new() }
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.write(bytes.get(..HALF_BYTES.saturating_sub(self.len)).unwrap_or(bytes));
        self.len = self.len.saturating_add(bytes.len());
        self.end.extend(bytes);
        self.end.drain(..self.end.len().saturating_sub(HALF_BYTES));
    }

    fn write(&mut self, bytes: &[u8]) {
        self.file.take_if(|file| file.write_all(bytes).is_err());
    }

    /// Returns the end of the output.
    pub fn finish(mut self) -> Vec<u8> {
        let (end, unwritten) = (Vec::from(std::mem::take(&mut self.end)), self.len.saturating_sub(HALF_BYTES));
        if unwritten > end.len() {
            self.write(format!("\n[{} bytes are left out]\n", unwritten - end.len()).as_bytes());
        }
        self.write(end.get(end.len().saturating_sub(unwritten)..).unwrap_or_default());
        end
    }
}

/// Deletes the oldest outputs, until the rest are within the bounds.
pub fn prune(checkout: &Checkout) {
    let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let mut dirs: Vec<_> = entries(&checkout.output_dir())
        .filter_map(|dir| Some((dir.metadata().ok()?.modified().ok()?, dir.path())))
        .collect();
    dirs.sort();
    let mut total = 0;
    for (newer, (_, dir)) in dirs.iter().rev().enumerate() {
        total += entries(dir).filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum::<u64>();
        if total > MAX_TOTAL_BYTES || newer >= MAX_HANDOFFS {
            let _another_run_may_have = fs::remove_dir_all(dir);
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
        for (len, expected_len) in [(10, 10), (HALF_BYTES + 7, HALF_BYTES + 7), (3 * HALF_BYTES, 2 * HALF_BYTES + 29)] {
            let text: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
            let mut output = Output::create(&checkout, &"QA".parse().unwrap(), &["../x"]).unwrap();
            text.chunks(5000).for_each(|chunk| output.add(chunk));
            assert!(text.ends_with(&output.finish()));
            let kept = fs::read(files_of(&checkout, "../x").pop().unwrap().1).unwrap();
            let half = len.min(HALF_BYTES);
            assert_eq!(kept.len(), expected_len);
            assert!(kept.starts_with(&text[..half]) && kept.ends_with(&text[len - half..]));
        }
    }
}
