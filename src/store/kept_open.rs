//! The descriptors that one operation would otherwise open again and again. None outlasts the store's lock, so a
//! directory that another program replaces is found afresh by the next operation.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

/// Room for the standard directories, and for the files of a send.
const MOST: usize = 16;

/// It is `None` while the store is not locked.
#[derive(Default)]
pub(super) struct KeptOpen(Mutex<Option<Vec<Kept>>>);

struct Kept {
    path: PathBuf,
    file: Arc<File>,
}

impl KeptOpen {
    pub fn begin(&self) {
        *self.0.lock() = Some(Vec::new());
    }

    pub fn end(&self) {
        *self.0.lock() = None;
    }

    pub fn keep(&self, path: &Path, file: &Arc<File>) {
        if let Some(all) = self.0.lock().as_mut().filter(|all| all.len() < MOST) {
            all.push(Kept { path: path.to_owned(), file: file.clone() });
        }
    }

    pub fn get(&self, path: &Path) -> Option<Arc<File>> {
        Some(self.0.lock().iter().flatten().find(|kept| kept.path.as_os_str() == path.as_os_str())?.file.clone())
    }

    pub fn forget(&self, path: &Path) {
        self.0.lock().iter_mut().for_each(|all| all.retain(|kept| kept.path.as_os_str() != path.as_os_str()));
    }
}
