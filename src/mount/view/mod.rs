//! The tree that agents see: what each path means, the drafts being written, and the virtual files.
//!
//! `docs/semantics.md` says what each call does. Each file here uses only those after it in this order: dispatcher,
//! open_files, handles, writing, control, tree, nodes, virtual_file, ending, texts, waiters, draft, backing, mirror,
//! ledger, call, error.

mod backing;
mod call;
mod control;
mod dispatcher;
mod draft;
mod ending;
mod error;
mod handles;
mod ledger;
mod mirror;
mod nodes;
mod open_files;
mod texts;
mod tree;
mod virtual_file;
mod waiters;
mod writing;

#[cfg(test)]
mod tests;

pub use self::backing::Backing;
pub use self::call::{Attributes, CallContext, ChildName, HandleId, NodeId, PollId, ReadRange, RequestId, SetAttr};
pub use self::dispatcher::Dispatcher;
pub use self::error::{Error, Limit, NotAllowed, Result, RetryWhen};
pub use self::handles::OpenResult;
pub use self::open_files::{NewFile, ReadData, View, listing_offset};
pub use self::tree::LookupResult;
