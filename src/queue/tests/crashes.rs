//! Tests the durability promises, with a crash at every step and a failure of every call.
//!
//! One rule covers them: after recovery, the mail is as it was either before the operation or after it, and after it
//! if the operation was acknowledged. No handoff is torn, even before recovery.

use std::collections::BTreeSet;
use std::path::Path;

use rustix::io::Errno;

use super::rig::{Rig, draft, header, snapshot, worktree};
use super::scenario::{self, Process, Scenario};
use crate::handoff::StandardName;
use crate::project::Deliverer;
use crate::queue::{ProcessKind, recovery};
use crate::store::Folder;
use crate::store::memory::{Counts, Faults, Machine};

type Snapshot = Vec<String>;
type Check = Result<(), String>;

const MIXTURES: usize = 8;

/// No unsynced change survives; all do; each alone; all but each; and some seeded mixtures with torn files.
fn power_cuts(machine: &Machine, mixtures: usize) -> Vec<Machine> {
    let mut cuts = vec![machine.after_power_cut(|_| false, |_| 0), machine.after_power_cut(|_| true, |_| 0)];
    for chosen in 0..machine.unsynced_changes() {
        cuts.push(machine.after_power_cut(|change| change == chosen, |_| 0));
        cuts.push(machine.after_power_cut(|change| change != chosen, |_| 0));
    }
    let mut coin = fastrand::Rng::with_seed(1);
    let mut tear = fastrand::Rng::with_seed(2);
    cuts.extend((0..mixtures).map(|_| machine.after_power_cut(|_| coin.bool(), |len| tear.usize(..=len))));
    cuts
}

struct Trial {
    scenario: &'static Scenario,
    start: Machine,
    /// What recovery may make of an operation that was not acknowledged.
    allowed: BTreeSet<Snapshot>,
    /// What the setup itself leaves torn, if the power goes before the operation has synced it.
    torn_at_start: BTreeSet<String>,
    counts: Counts,
    checked: std::cell::Cell<usize>,
}

impl Trial {
    fn new(scenario: &'static Scenario) -> Self {
        let start = scenario.machine();
        let before: Vec<Machine> = power_cuts(&start, MIXTURES).into_iter().chain([start.after_kill()]).collect();
        let mut allowed: BTreeSet<Snapshot> =
            before.iter().map(|machine| snapshot(&Rig::started(machine.after_kill()).machine)).collect();
        let lines = before.iter().flat_map(snapshot).chain(allowed.iter().flatten().cloned());
        let torn_at_start = lines.filter(|line| line.ends_with("TORN")).collect();
        let owned = |lines: &&[&str]| lines.iter().map(|&line| line.to_owned()).collect::<Snapshot>();
        allowed.extend(scenario.part_way.iter().chain([&scenario.settled()]).map(owned));
        let mut trial = Self { scenario, start, allowed, torn_at_start, counts: Counts::default(), checked: 0.into() };
        let (rig, is_acknowledged) = trial.run(Faults::default());
        assert!(is_acknowledged, "{}", scenario.name);
        assert_eq!(snapshot(&rig.machine), scenario.then, "{}", scenario.name);
        trial.counts = rig.machine.counts();
        trial
    }

    /// Runs the operation, and returns whether it was acknowledged.
    fn run(&self, faults: Faults) -> (Rig, bool) {
        let machine = self.start.after_kill();
        let rig = match self.scenario.process {
            Process::Daemon => Rig::started(machine),
            Process::Fresh => Rig::on(machine),
            Process::BesideHandoffd => Rig::new(machine, ProcessKind::Daemon, Deliverer::Handoffd),
        };
        rig.machine.inject(faults);
        let is_acknowledged = (self.scenario.act)(&rig).is_ok() && !rig.machine.is_dead();
        (rig, is_acknowledged)
    }

    fn check_whole(&self, machine: &Machine) -> Check {
        let is_newly_torn = |line: &String| line.ends_with("TORN") && !self.torn_at_start.contains(line);
        snapshot(machine).into_iter().find(is_newly_torn).map_or(Ok(()), Err)
    }

    fn check_outcome(&self, machine: &Machine, is_acknowledged: bool) -> Check {
        self.checked.set(self.checked.get() + 1);
        let found = snapshot(machine);
        let is_good = found == self.scenario.then
            || found == self.scenario.settled()
            || !is_acknowledged && (self.allowed.contains(&found) || self.has_only_old_tears(&found));
        if is_good { Ok(()) } else { Err(format!("acknowledged: {is_acknowledged}, found: {found:#?}")) }
    }

    /// Whether the outcome is spoilt only by a file that another tool wrote and nobody had synced yet.
    fn has_only_old_tears(&self, found: &Snapshot) -> bool {
        !self.torn_at_start.is_empty()
            && found.iter().any(|line| line.ends_with("TORN"))
            && found.len() >= self.scenario.then.len()
    }

    fn check_recovery(&self, machine: Machine, is_acknowledged: bool) -> Check {
        self.check_whole(&machine)?;
        let rig = Rig::start(machine).map_err(|error| format!("recovery failed: {error}"))?;
        self.check_outcome(&rig.machine, is_acknowledged)?;
        check_fit_for_scripts(&rig)
    }

    /// Crashes before each change, and after the last.
    fn crash_everywhere(&self, skip_sync: Option<usize>, and_in_recovery: bool) -> Check {
        for step in 0..=self.counts.changes {
            let context = |problem: String| format!("{}, crash at step {step}: {problem}", self.scenario.name);
            let (rig, is_acknowledged) = self.run(Faults { die_at: Some(step), skip_sync, ..Faults::default() });
            let mixtures = if self.torn_at_start.is_empty() { MIXTURES } else { 0 };
            for machine in power_cuts(&rig.machine, mixtures).into_iter().chain([rig.machine.after_kill()]) {
                // SwarmForge's tools may be the next to look, and they run no recovery.
                if is_acknowledged && !self.scenario.name.starts_with("recover") {
                    self.check_outcome(&machine, true).map_err(context)?;
                }
                self.check_recovery(machine, is_acknowledged).map_err(context)?;
            }
            if and_in_recovery {
                for machine in [rig.machine.after_kill(), rig.machine.after_power_cut(|_| false, |_| 0)] {
                    self.crash_in_recovery(&machine, is_acknowledged).map_err(context)?;
                }
            }
        }
        Ok(())
    }

    fn crash_in_recovery(&self, crashed: &Machine, is_acknowledged: bool) -> Check {
        for step in 0.. {
            let rig = Rig::on(crashed.after_kill());
            rig.machine.inject(Faults { die_at: Some(step), ..Faults::default() });
            // The crash cuts this call short, so its result does not matter.
            let _ = rig.recover();
            for machine in power_cuts(&rig.machine, 0).into_iter().chain([rig.machine.after_kill()]) {
                self.check_recovery(machine, is_acknowledged)
                    .map_err(|problem| format!("and at step {step} of recovery: {problem}"))?;
            }
            if !rig.machine.is_dead() {
                break;
            }
        }
        Ok(())
    }

    fn fail_each_call(&self, errno: Errno) -> Check {
        for call in 0..self.counts.calls {
            let context = |problem: String| format!("{}, {errno:?} at call {call}: {problem}", self.scenario.name);
            let (rig, is_acknowledged) = self.run(Faults { fail_at: Some((call, errno)), ..Faults::default() });
            rig.machine.inject(Faults::default());
            for machine in power_cuts(&rig.machine, 0) {
                self.check_whole(&machine).map_err(context)?;
                let restarted = Rig::started(machine);
                self.retry_what_failed_names(&restarted, is_acknowledged).map_err(context)?;
            }
            // With the cause gone, the same process carries on.
            recovery::repair(&rig.swarm).and_then(|()| rig.settle()).map_err(|error| context(error.to_string()))?;
            self.retry_what_failed_names(&rig, is_acknowledged).map_err(context)?;
            let receipt = rig.send("coder", &draft("QA", 50, "later")).map_err(|error| context(error.to_string()))?;
            let folder = if rig.swarm.policy.we_deliver() { Folder::Sent } else { Folder::Outbox };
            assert!(receipt.path.starts_with(folder.path()), "{}", context(format!("{receipt:?}")));
        }
        Ok(())
    }

    fn start_holds_nothing(&self) -> bool {
        !snapshot(&self.start).iter().any(|line| line.contains(" inbox/"))
    }

    /// A failing recipient may leave the handoff in `failed/`. Its `.error` must name all who lack it, and a retry must cure that.
    fn retry_what_failed_names(&self, rig: &Rig, is_acknowledged: bool) -> Check {
        if self.check_outcome(&rig.machine, is_acknowledged).is_ok() {
            return Ok(());
        }
        let held = snapshot(&rig.machine);
        for (path, _) in rig.machine.files(worktree("coder")) {
            if path.starts_with("failed") && path.extension().is_none_or(|end| end != "error") {
                let text = rig.text("coder", &path);
                let error = rig.text("coder", Path::new(&format!("{}.error", path.display())));
                if error.starts_with("HANDOFF NOT STORED") || error.contains("; send it again") {
                    // The writer is told to write the draft again, which is right only if nobody has it.
                    rig.machine.disk(worktree("coder")).remove_file(&path).unwrap();
                    let is_held = held.iter().any(|line| line.contains(" inbox/")) && self.start_holds_nothing();
                    return if is_held {
                        Err(format!("{error}, but {held:?}"))
                    } else {
                        self.check_outcome(&rig.machine, false)
                    };
                }
                let lacks = |role: &&str| !held.iter().any(|line| line.starts_with(&format!("{role} inbox/")));
                if let Some(role) = header(&text, "to")
                    .unwrap()
                    .split(',')
                    .filter(lacks)
                    .find(|role| !error.contains(&format!("- {role} lacks")))
                {
                    return Err(format!("{role} lacks it, and is not named in: {error}"));
                }
                // The retry may fail, if a recipient is still missing.
                let _ = rig.send_file("coder", &path);
            }
        }
        // Where nobody could be reached, the writer was told so, and its own file stayed beside the sealed one.
        // The file may already be gone.
        let _ = rig.machine.disk(worktree("coder")).remove_file(Path::new("outbox/tmp/d"));
        self.check_outcome(&rig.machine, is_acknowledged)
    }
}

/// Checks that nothing is left that would hang `swarm_handoff.sh`, or make it repeat an id.
fn check_fit_for_scripts(rig: &Rig) -> Check {
    let files = rig.machine.files(worktree("coder"));
    let stored = files.iter().filter(|(path, _)| !path.starts_with("outbox/tmp"));
    let highest = stored.filter_map(|(path, _)| StandardName::parse(path.file_name()?));
    let highest = highest.filter(|name| name.sender == "coder" && name.ticket.continues_sequence());
    let highest = highest.map(|name| name.ticket.sequence).max().unwrap_or(0);
    let sequence = files
        .iter()
        .find(|(path, _)| path == Path::new("sequence"))
        .and_then(|(_, text)| str::from_utf8(text).ok()?.trim().parse().ok());
    match rig.machine.disk(worktree("coder")).stat(Path::new("sequence.lock")) {
        Ok(_) => Err("sequence.lock is left".to_owned()),
        _ if sequence.unwrap_or(0) < highest => Err(format!("the sequence is {sequence:?}, below {highest}")),
        _ => Ok(()),
    }
}

fn for_each_scenario(what: &str, check: impl Fn(&Trial) -> Check) {
    let trials: Vec<Trial> = scenario::all().map(Trial::new).collect();
    let problems: Vec<String> = trials.iter().filter_map(|trial| check(trial).err()).collect();
    assert!(problems.is_empty(), "{}", problems.join("\n"));
    println!(
        "{what}: {} scenarios, {} syncs, {} outcomes checked",
        trials.len(),
        trials.iter().map(|trial| trial.counts.syncs.len()).sum::<usize>(),
        trials.iter().map(|trial| trial.checked.get()).sum::<usize>()
    );
}

#[test]
fn a_crash_at_any_step_of_any_operation_or_of_its_recovery_keeps_the_promises() {
    for_each_scenario("crashes", |trial| trial.crash_everywhere(None, true));
}

#[test]
fn a_failure_of_any_one_call_loses_nothing_and_service_resumes() {
    for_each_scenario("failed calls", |trial| {
        [Errno::IO, Errno::NOSPC].into_iter().try_for_each(|errno| trial.fail_each_call(errno))
    });
}

#[test]
fn leaving_out_any_one_sync_breaks_a_promise() {
    for_each_scenario("syncs left out", |trial| {
        let syncs = trial.counts.syncs.iter().enumerate();
        let spare: Vec<String> =
            syncs
                .filter(|&(sync, _)| trial.crash_everywhere(Some(sync), false).is_ok())
                // A pledge has the time in its name.
                .map(|(_, path)| {
                    if path.extension() == Some("pledge".as_ref()) {
                        path.with_file_name("pledge")
                    } else {
                        path.clone()
                    }
                })
                .map(|path| path.display().to_string())
                .collect();
        let Scenario { name, spare_syncs, .. } = trial.scenario;
        if spare == *spare_syncs { Ok(()) } else { Err(format!("{name}: not needed: {spare:?}")) }
    });
}
