//! One file for each command, with its flags.

pub mod archive;
pub mod demo;
pub mod doctor;
pub mod man;
pub mod mount;
pub mod relay;
pub mod sent;
pub mod status;
pub mod trace;
