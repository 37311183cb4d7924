//! The tree that agents see: what each path means, the drafts being written, and the virtual files.
//!
//! `docs/semantics.md` says what each call does. Each file here uses only those after it in this order:
//! dispatcher, open_files, open_drafts, renames, tree, control, nodes, pages, virtual_file, sent_file, texts, waiters, writing, drafts, draft,
//! backing, attributes, budget, call, error.

mod attributes;
mod backing;
mod budget;
mod call;
mod control;
mod dispatcher;
mod draft;
mod drafts;
mod error;
mod nodes;
mod open_drafts;
mod open_files;
mod pages;
mod renames;
mod sent_file;
mod texts;
mod tree;
mod virtual_file;
mod waiters;
mod writing;

#[cfg(test)]
mod tests;

pub use self::attributes::{Attributes, Change};
pub use self::backing::Backing;
pub use self::call::{CallContext, HandleId, NodeId, RequestId, Span};
pub use self::dispatcher::{Dispatcher, View};
pub use self::error::{Error, Limit, NotAllowed, Result};
pub use self::open_files::Opened;
pub use self::renames::rename;
pub use self::tree::Found;
