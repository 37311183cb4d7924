//! A change to the store, described so that `crashes` can cut it short at every step.

use super::rig::{Rig, draft};
use super::{endings, machines, months, plans, transport};
use crate::queue::Result;
use crate::store::memory::Machine;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Process {
    Daemon,
    /// A command, or a daemon that has yet to recover.
    Fresh,
    /// A daemon that leaves delivery to SwarmForge's.
    BesideHandoffd,
}

pub struct Scenario {
    pub name: &'static str,
    /// The files that this step leaves are durable.
    pub given: fn(&Rig),
    /// The files that this step leaves are unsynced, as after `kill -9` or a script.
    pub unsynced: fn(&Rig),
    pub process: Process,
    pub act: fn(&Rig) -> Result<()>,
    pub then: &'static [&'static str],
    /// What the next recovery makes of that, if it is anything else.
    pub recovered: Option<&'static [&'static str]>,
    /// States between before and after that lose and double nothing, and that an unacknowledged act may leave.
    pub part_way: &'static [&'static [&'static str]],
    /// Syncs that this scenario could do without. A comment names the one that needs the same line of code.
    pub spare_syncs: &'static [&'static str],
}

impl Scenario {
    pub fn settled(&self) -> &'static [&'static str] {
        self.recovered.unwrap_or(self.then)
    }

    pub fn machine(&self) -> Machine {
        let rig = Rig::started(Machine::default());
        (self.given)(&rig);
        rig.machine.sync_everything();
        (self.unsynced)(&rig);
        rig.machine.after_kill()
    }
}

pub fn all() -> impl Iterator<Item = &'static Scenario> {
    [transport::SCENARIOS, endings::SCENARIOS, months::SCENARIOS, machines::SCENARIOS, plans::SCENARIOS]
        .into_iter()
        .flatten()
}

pub const PLAIN: Scenario = Scenario {
    name: "",
    given: |_| {},
    unsynced: |_| {},
    process: Process::Daemon,
    act: Rig::recover,
    then: &[],
    recovered: None,
    part_way: &[],
    spare_syncs: &[],
};
pub const RECOVERY: Scenario = Scenario { process: Process::Fresh, ..PLAIN };

pub fn send(rig: &Rig, to: &str, message: &str) {
    rig.send("coder", &draft(to, 50, message)).unwrap();
}

pub fn waiting(rig: &Rig) {
    send(rig, "QA", "a");
}

pub fn claimed(rig: &Rig) {
    waiting(rig);
    rig.claim("QA", Some("w")).unwrap();
}

pub fn batch_waiting(rig: &Rig) {
    send(rig, "cleaner", "a");
    send(rig, "cleaner", "b");
}

pub fn batch_claimed(rig: &Rig) {
    batch_waiting(rig);
    rig.claim("cleaner", None).unwrap();
}
