//! This build cannot confine a program.

use std::io;
use std::path::PathBuf;
use std::process::Command;

use crate::sys::confine::{Right, Unsupported};

pub fn check_support() -> Result<(), Unsupported> {
    Err(Unsupported)
}

pub fn may_be_confined() -> bool {
    false
}

pub enum Ruleset {}

impl Ruleset {
    pub fn new(_: &[(PathBuf, Right)]) -> io::Result<Self> {
        Err(io::Error::other(Unsupported))
    }

    pub fn allow(self, _: &[(PathBuf, Right)]) -> io::Result<Self> {
        match self {}
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        match *self {}
    }

    pub fn apply_to(&self, _: &mut Command) -> io::Result<()> {
        match *self {}
    }
}

pub fn shield_parent(_: &mut Command) -> io::Result<()> {
    Err(io::Error::other(Unsupported))
}
