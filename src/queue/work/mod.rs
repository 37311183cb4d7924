//! Operations on delivered mail: claiming, finishing, cancelling, moving and archiving it.

pub mod advance;
pub mod archive;
pub mod cancel_lines;
pub mod claim;
pub mod controls;
pub mod defer;
pub mod elsewhere;
pub mod finish;
pub mod moves;
pub mod pools;
pub mod redirect;
