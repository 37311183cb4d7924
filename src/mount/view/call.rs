//! What a call on the view is about, and who makes it.

use super::{Error, Result};
use crate::queue::LockWait;
use crate::sys::Thread;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(pub u64);

impl NodeId {
    pub const ROOT: Self = Self(1);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HandleId(pub u64);

/// Later calls have higher numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// One try of a call that may have to wait.
#[derive(Clone, Copy, Debug)]
pub struct CallContext {
    pub request: RequestId,
    pub thread: Thread,
    pub lock_wait: LockWait,
    /// Whether the caller has been signalled since it made the call.
    pub is_interrupted: bool,
}

impl CallContext {
    /// A waiter whose output nobody can read must take nothing.
    pub(super) fn check_heard(self) -> Result<()> {
        if self.thread.is_unheard() { Err(Error::Unheard) } else { Ok(()) }
    }
}

/// The part of a file that a read asks for.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub offset: u64,
    pub len: usize,
    /// Whether the kernel is filling its cache, rather than a caller's buffer.
    pub is_cached: bool,
}

impl Span {
    pub(super) fn of(self, bytes: &[u8]) -> &[u8] {
        let rest = usize::try_from(self.offset).ok().and_then(|offset| bytes.get(offset..)).unwrap_or_default();
        rest.get(..self.len).unwrap_or(rest)
    }
}
