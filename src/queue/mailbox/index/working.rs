//! Which reader has which task or batch.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use super::Index;
use crate::handoff::RoleName;
use crate::queue::mailbox::in_process::InProcess;
use crate::queue::mailbox::local_roles::Reader;
use crate::store::{Folder, Store};

/// The names in `inbox/in_process/`, by reader.
#[derive(Default)]
pub(super) struct WorkByReader {
    by_reader: HashMap<Reader, BTreeSet<OsString>>,
    reader_of: HashMap<OsString, Reader>,
    /// Names with a damaged file, and empty batches.
    damaged_or_empty: BTreeSet<OsString>,
    /// Names that have changed since they were read.
    changed: HashSet<OsString>,
}

impl WorkByReader {
    /// Replaces what is cached for `name` with what has just been `found` there.
    fn replace(&mut self, name: OsString, found: InProcess) {
        self.damaged_or_empty.remove(&name);
        if let Some(reader) = self.reader_of.remove(&name)
            && let Some(names) = self.by_reader.get_mut(&reader)
            && names.remove(&name)
            && names.is_empty()
        {
            self.by_reader.remove(&reader);
        }
        if !(found.damaged.is_empty() && found.empty_batches.is_empty()) {
            self.damaged_or_empty.insert(name.clone());
        }
        if let Some(assignment) = found.assignments.into_iter().next() {
            self.by_reader.entry(assignment.reader.clone()).or_default().insert(name.clone());
            self.reader_of.insert(name, assignment.reader);
        }
    }
}

impl Index {
    pub(super) fn mark_changed(&mut self, name: &OsStr) {
        /// A set this large has no consumer, and rereading the folder would cost no more.
        const MAX_CHANGED: usize = 4096;
        self.cache.working.take_if(|working| working.changed.len() >= MAX_CHANGED);
        if let Some(working) = &mut self.cache.working {
            working.changed.insert(name.to_owned());
        }
    }

    fn working(&mut self) -> io::Result<&WorkByReader> {
        // The cache is taken out, so that a failed read cannot leave it half updated.
        let mut working = match self.cache.working.take() {
            Some(working) => working,
            None => {
                let entries = self.store.disk().list(Folder::InProcess.path())?;
                WorkByReader {
                    changed: entries.into_iter().map(|entry| entry.name).collect(),
                    ..WorkByReader::default()
                }
            }
        };
        for name in std::mem::take(&mut working.changed) {
            let found = InProcess::read(&self.store, &self.roles, [&name], Store::load_headers)?;
            working.replace(name, found);
        }
        Ok(self.cache.working.insert(working))
    }

    pub fn has_work(&mut self, reader: &Reader) -> io::Result<bool> {
        Ok(self.working()?.by_reader.contains_key(reader))
    }

    /// The path of each task or batch in process, with its reader.
    pub(in crate::queue) fn assignments(&mut self) -> io::Result<Vec<(Reader, PathBuf)>> {
        let names = self.working()?.by_reader.iter().flat_map(|(reader, names)| std::iter::repeat(reader).zip(names));
        Ok(names.map(|(reader, name)| (reader.clone(), Folder::InProcess.join(name))).collect())
    }

    /// Whether the role, or any worker of it, has work in process.
    pub fn is_working(&mut self, role: &RoleName) -> io::Result<bool> {
        Ok(self.working()?.by_reader.keys().any(|reader| reader.role == *role))
    }

    /// Reads the work of `reader`, if one is given, and whatever in `in_process/` is damaged or empty.
    pub(in crate::queue) fn in_process(&mut self, reader: Option<&Reader>) -> io::Result<InProcess> {
        let working = self.working()?;
        let own = reader.and_then(|reader| working.by_reader.get(reader)).into_iter().flatten();
        let names: BTreeSet<OsString> = own.chain(&working.damaged_or_empty).cloned().collect();
        InProcess::read(&self.store, &self.roles, &names, Store::load)
    }
}
