//! The graph of lines is read with no mailbox locked, so another thread can read it in the middle of any operation.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::rig::Rig;
use super::scenario::{self, Process};
use crate::queue::Swarm;
use crate::queue::lines::Lines;

/// Brings the graph up to date with all the mail, and describes each file in it.
fn files_in_graph(swarm: &Swarm) -> BTreeSet<String> {
    let lines = Lines::of(swarm, &["an id with no time, which all mail may descend from"]).unwrap();
    lines.nodes.values().flat_map(|mail| &mail.files).map(|file| format!("{file:?}")).collect()
}

#[test]
fn the_daemons_graph_ends_up_right_whenever_it_is_read() {
    let mut faults = Vec::new();
    for scenario in scenario::all().filter(|scenario| scenario.process == Process::Daemon) {
        let rig = Rig::started(scenario.machine());
        let swarm = Arc::downgrade(&rig.swarm);
        rig.machine.observe(move || {
            let swarm = swarm.upgrade().unwrap();
            if !swarm.graph().is_locked() {
                files_in_graph(&swarm);
            }
        });
        (scenario.act)(&rig).unwrap();
        let kept = files_in_graph(&rig.swarm);
        let fresh = files_in_graph(&Rig::on(rig.machine.after_kill()).swarm);
        faults.extend(kept.difference(&fresh).map(|file| format!("{} keeps {file}", scenario.name)));
        faults.extend(fresh.difference(&kept).map(|file| format!("{} lacks {file}", scenario.name)));
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
