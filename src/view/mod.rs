//! The tree that agents see: what each path means, the drafts being written, and the virtual files.
//!
//! One `View` serves one mount, one call at a time. `docs/semantics.md` says what each call does.

mod attributes;
mod closer;
pub mod command;
mod control;
mod draft;
mod drafting;
mod files;
mod names;
mod nodes;
mod pages;
mod print;
mod renames;
mod restamps;
mod virtual_file;
mod waiters;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::io::Errno;

pub use attributes::{Attributes, Change};
pub use closer::Thread;
pub use files::{Opened, Span};
pub use names::Found;
pub use nodes::NodeId;
pub use virtual_file::CONTROL_FILE;
pub use waiters::RequestId;

use self::control::Control;
use self::draft::Drafts;
use self::drafting::DraftHandle;
use self::nodes::Nodes;
use self::restamps::Restamps;
use self::virtual_file::Page;
use self::waiters::Waiters;
use crate::queue::{Mailbox, Queue};
use crate::store::{Directory, Entry};
use crate::wake::Troubles;

/// Each open file may hold a descriptor of the daemon's.
const MAX_HANDLES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HandleId(pub u64);

enum Handle {
    File { file: Arc<File>, node: NodeId },
    Listing(Vec<Entry>),
    Draft(DraftHandle),
    Page(Page),
    Control(Control),
}

pub struct View {
    queue: Arc<Queue>,
    mailbox: Arc<Mailbox>,
    directory: Arc<Directory>,
    wake_troubles: Arc<Troubles>,
    nodes: Nodes,
    handles: HashMap<HandleId, Handle>,
    last_handle: u64,
    drafts: Drafts,
    restamps: Restamps,
    waiters: Waiters,
    is_closed: bool,
    /// For the thread that releases waiters.
    myself: Weak<Mutex<Self>>,
}

impl View {
    pub fn new(
        queue: Arc<Queue>,
        mailbox: Arc<Mailbox>,
        directory: Arc<Directory>,
        wake_troubles: Arc<Troubles>,
    ) -> Arc<Mutex<Self>> {
        Arc::new_cyclic(|myself| {
            Mutex::new(Self {
                queue,
                mailbox,
                directory,
                wake_troubles,
                nodes: Nodes::new(),
                handles: HashMap::new(),
                last_handle: 0,
                drafts: Drafts::default(),
                restamps: Restamps::default(),
                waiters: Waiters::default(),
                is_closed: false,
                myself: myself.clone(),
            })
        })
    }

    /// Ends service: waiters are turned away, and what open drafts hold goes to `failed/`.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.dismiss_waiters();
        self.abandon_drafts();
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub fn space(&self) -> io::Result<rustix::fs::StatVfs> {
        self.directory.space()
    }

    fn add_handle(&mut self, handle: Handle) -> io::Result<HandleId> {
        if self.handles.len() >= MAX_HANDLES {
            return Err(Errno::NFILE.into());
        }
        self.last_handle += 1;
        self.handles.insert(HandleId(self.last_handle), handle);
        Ok(HandleId(self.last_handle))
    }
}
