//! What readers and the person do with mail that has arrived.

pub mod archive;
pub mod claim;
pub mod controls;
pub mod elsewhere;
pub mod finish;
pub mod moves;
pub mod pools;
pub mod redirect;
