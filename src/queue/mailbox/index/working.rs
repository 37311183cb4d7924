//! Which reader has which task or batch.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsString;

use crate::queue::mailbox::in_process::InProcess;
use crate::queue::mailbox::local_roles::Reader;

/// The names in `inbox/in_process/`, by reader.
#[derive(Default)]
pub(super) struct Working {
    pub by_reader: HashMap<Reader, BTreeSet<OsString>>,
    pub reader_of: HashMap<OsString, Reader>,
    /// Names with a damaged file, and empty batches.
    pub irregular: BTreeSet<OsString>,
    /// Names that have changed since they were read.
    pub changed: HashSet<OsString>,
}

impl Working {
    /// Takes what has been `found` under `name` in place of what was known of it.
    pub fn replace(&mut self, name: OsString, found: InProcess) {
        self.irregular.remove(&name);
        if let Some(reader) = self.reader_of.remove(&name)
            && let Some(names) = self.by_reader.get_mut(&reader)
            && names.remove(&name)
            && names.is_empty()
        {
            self.by_reader.remove(&reader);
        }
        if !(found.damaged.is_empty() && found.empty_batches.is_empty()) {
            self.irregular.insert(name.clone());
        }
        if let Some(assignment) = found.assignments.into_iter().next() {
            self.by_reader.entry(assignment.reader.clone()).or_default().insert(name.clone());
            self.reader_of.insert(name, assignment.reader);
        }
    }
}
