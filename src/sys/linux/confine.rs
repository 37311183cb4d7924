//! Confines other programs with Landlock. What an older kernel cannot limit stays allowed.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use landlock::{
    ABI, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, RulesetAttr, RulesetCreated, RulesetCreatedAttr,
    Scope,
};
use rustix::fs::{Mode, OFlags};

use crate::sys::confine::{Right, Unsupported};

/// Fails unless the kernel can confine a program and still let it move files between directories, as git does.
pub fn check_support() -> Result<(), Unsupported> {
    let ruleset = landlock::Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    ruleset.handle_access(AccessFs::Refer).map(drop).map_err(|_| Unsupported)
}

/// A quick test that rules out nearly every process that is not confined.
pub fn may_be_confined() -> bool {
    rustix::thread::no_new_privs().unwrap_or(true)
}

pub struct Ruleset(RulesetCreated);

impl Ruleset {
    /// Allows only `rules`, and no signal to a process outside. A path that cannot be found is skipped.
    pub fn new(rules: &[(PathBuf, Right)]) -> io::Result<Self> {
        check_support().map_err(io::Error::other)?;
        let limited = access_for(Right::Read) | access_for(Right::Write) | AccessFs::MakeChar | AccessFs::MakeBlock;
        let create = || landlock::Ruleset::default().handle_access(limited)?.scope(Scope::Signal)?.create();
        Self(create().map_err(io::Error::other)?).allow(rules)
    }

    /// Allows `rules` too, in this ruleset and its clones. A program that has started is not affected.
    pub fn allow(mut self, rules: &[(PathBuf, Right)]) -> io::Result<Self> {
        for (path, right) in rules {
            if let Ok(found) = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
                self.0 = self.0.add_rule(PathBeneath::new(found, access_for(*right))).map_err(io::Error::other)?;
            }
        }
        Ok(self)
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Makes `command` start confined, with all that it starts in turn.
    pub fn apply_to(&self, command: &mut Command) -> io::Result<()> {
        let mut ruleset = Some(self.0.try_clone()?);
        let restrict = move || match ruleset.take().map(RulesetCreated::restrict_self) {
            Some(Ok(_)) => Ok(()),
            _ => Err(io::Error::last_os_error()),
        };
        // SAFETY: the closure makes three system calls. It takes no lock and allocates nothing.
        unsafe { command.pre_exec(restrict) };
        Ok(())
    }
}

/// Keeps `command` from signalling this process, which is under the same confinement.
pub fn shield_parent(command: &mut Command) -> io::Result<()> {
    // Every ruleset forbids moves between directories unless it allows them, even one that limits no file.
    let root = rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let create = || {
        let ruleset = landlock::Ruleset::default().handle_access(AccessFs::Refer)?.scope(Scope::Signal)?;
        ruleset.create()?.add_rule(PathBeneath::new(root, AccessFs::Refer))
    };
    Ruleset(create().map_err(io::Error::other)?).apply_to(command)
}

fn access_for(right: Right) -> BitFlags<AccessFs> {
    match right {
        Right::Read => AccessFs::ReadFile.into(),
        Right::Write => {
            AccessFs::from_write(ABI::V9) & !(AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::IoctlDev)
        }
        Right::Connect => AccessFs::ResolveUnix.into(),
    }
}
