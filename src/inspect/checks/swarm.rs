//! Checks of the swarm as a whole: daemons, mounts, worktrees, the relay, tmux, and mail that involves several roles.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::agents::Presence;
use crate::agents::wake::tmux::Tmux;
use crate::handoff::{Handoff, Notify, RoleName, header};
use crate::inspect::problem::{Problem, ProblemKind, REPAIR};
use crate::inspect::readiness::is_set_up_for_run;
use crate::inspect::relay_state::{Connection, RelayState};
use crate::inspect::snapshot::{Contents, DaemonState, Snapshot};
use crate::mount::fuse;
use crate::project::run_record::is_served_by_run;
use crate::project::{Checkout, Project, Role, RoleChange, RoleKind};
use crate::queue::follow::{handoffd_queue, lookup, waits};
use crate::queue::send::hops;
use crate::queue::{Mailbox, Senders, Swarm};
use crate::service::Access;
use crate::service::client::instance;
use crate::store::{Folder, layout};
use crate::sys::text::{printable_path, quoted};
use crate::sys::{HAS_MOUNTS, mounts};

pub fn daemon(snapshot: &Snapshot) -> Vec<Problem> {
    let (text, cure) = match snapshot.daemon {
        DaemonState::Dead if is_set_up_for_run(&snapshot.swarm.project) => {
            ("the daemon has died", "run `handoff-fs up`")
        }
        DaemonState::Dead => ("the daemon has died, so nobody is woken", "run `handoff-fs mount`"),
        DaemonState::Stuck => ("the daemon does not answer", "run `handoff-fs unmount`, then `handoff-fs mount`"),
        DaemonState::Running if snapshot.is_other_build => {
            ("the daemon is another build than this command", "run `handoff-fs mount`, which replaces it")
        }
        DaemonState::Running if snapshot.daemon_status.leaves_delivery && snapshot.handoffd_pids().is_empty() => (
            "delivery is left to SwarmForge's handoffd, which is not running",
            "start the swarm again, or set `delivery = \"own\"` and run `handoff-fs mount`",
        ),
        _ => return Vec::new(),
    };
    vec![Problem::of_swarm(text, cure)]
}

pub fn fuse_access(snapshot: &Snapshot) -> Vec<Problem> {
    // Skip the FUSE check if a daemon is running, since the daemon reports its own mount failures.
    if !HAS_MOUNTS || snapshot.daemon.is_running() {
        return Vec::new();
    }
    fuse::check_access().err().iter().map(|obstacle| Problem::of_swarm(&obstacle.problem, &obstacle.cure)).collect()
}

pub fn daemon_warnings(snapshot: &Snapshot) -> Vec<Problem> {
    let cure = "remove that cause, then run `handoff-fs mount`";
    snapshot.daemon_status.warnings.iter().map(|text| Problem::of_swarm(text, cure).with_summary(text)).collect()
}

pub fn second_daemon(snapshot: &Snapshot) -> Vec<Problem> {
    let allowed = if snapshot.daemon.is_running() && snapshot.swarm.policy.we_deliver() { 0 } else { 1 };
    let problem = |pid| {
        let text = format!("a second daemon, SwarmForge's handoffd, is delivering too (pid {pid})");
        Problem::of_swarm(&text, &format!("end it with `kill {pid}`"))
    };
    snapshot.handoffd_pids().iter().skip(allowed).map(problem).collect()
}

/// Finds dead mounts that are not on any role's mailbox. The `worktrees` check reports those that are.
pub fn stale_mounts(snapshot: &Snapshot) -> Vec<Problem> {
    if snapshot.daemon.is_running() {
        return Vec::new();
    }
    let mut points: Vec<_> = match instance::mounts_of(&snapshot.swarm.project.checkout) {
        Ok(mounts) => mounts.into_iter().map(|mount| mount.point).collect(),
        Err(error) => return vec![Problem::of_swarm(&error.to_string(), "see that /proc is mounted")],
    };
    let hidden = snapshot.mailboxes.iter().filter(|(_, access)| matches!(access, Access::StaleMount));
    points.retain(|point| !hidden.clone().any(|(mailbox, _)| mailbox.path() == *point) && mounts::is_dead(point));
    points.iter().map(|point| stale_mount(point)).collect()
}

fn stale_mount(point: &Path) -> Problem {
    Problem::of_swarm(&format!("{} is a stale mount", point.display()), REPAIR).repairable()
}

pub fn worktrees(snapshot: &Snapshot) -> Vec<Problem> {
    let mut problems = Vec::new();
    for (mailbox, access) in &snapshot.mailboxes {
        if matches!(access, Access::StaleMount) {
            let problem = stale_mount(&mailbox.path()).with_summary("a dead mount hides its mail");
            problems.extend(problem.for_each_role(mailbox));
        }
        let worktree = mailbox.worktree.display();
        let problem = |text: String, cure| Problem::of_mailbox(ProblemKind::Swarm, mailbox, &text, cure);
        if mailbox.has_agents() && !mailbox.worktree.exists() {
            let cure = "restore it with `git worktree add`, which `run` also does, or remove the role from .swarmforge/roles.tsv";
            let missing = problem(format!("the worktree {worktree} is missing"), cure);
            problems.extend(missing.with_summary("its worktree is missing, so it gets no mail").for_each_role(mailbox));
        } else if mailbox.has_agents() && !Checkout::is_worktree(&mailbox.worktree) {
            // This is what remains when a mount makes `git worktree remove` fail half way, so the cure unmounts first.
            let cure = "remove the role from .swarmforge/roles.tsv; or run `handoff-fs unmount --role ROLE`, move the \
                        directory aside, and restore it with `git worktree add`";
            let text = format!("{worktree} is not a git worktree, but still takes mail");
            problems.extend(problem(text, cure).for_each_role(mailbox));
        }
    }
    problems
}

pub fn unfinished_role_changes(snapshot: &Snapshot) -> Vec<Problem> {
    let checkout = &snapshot.swarm.project.checkout;
    let problem = |name: RoleName| {
        let verb = if checkout.unfinished_change(&name)? == RoleChange::Add { "add" } else { "remove" };
        Some(Problem::of_swarm(&format!("`handoff-fs role {verb} {name}` was cut short"), "run it again"))
    };
    let names = if checkout.is_changing_roles() { Vec::new() } else { checkout.names_with_unfinished_change() };
    names.into_iter().filter_map(problem).collect()
}

pub fn relay(snapshot: &Snapshot) -> Vec<Problem> {
    let project = &snapshot.swarm.project;
    if project.elsewhere().next().is_none() {
        return Vec::new();
    }
    let texts = match RelayState::of(&project.checkout) {
        (Connection::Stopped, state) => vec![match state.stopped_by {
            Some(error) => format!("the relay has stopped: {error}"),
            None => "the relay is not running, so no mail crosses to other machines; run `handoff-fs relay`".to_owned(),
        }],
        (_, state) => state.troubles.values().map(|error| format!("the relay {error}")).collect(),
    };
    let cure = "once `handoff-fs relay` runs without that, it catches up by itself";
    texts.iter().map(|text| Problem::of_swarm(text, cure).with_summary(text)).collect()
}

pub fn wake_errors(snapshot: &Snapshot) -> Vec<Problem> {
    let cure = "look at the agent's pane, or at `command` under [wake]; its mail is safe in inbox/new/";
    let errors = snapshot.daemon_status.wake_errors.iter();
    errors.map(|(role, error)| Problem::stalled(role, error, cure).with_summary(error)).collect()
}

pub fn tmux_sessions(snapshot: &Snapshot) -> Vec<Problem> {
    let Project { checkout, roles, settings, .. } = &snapshot.swarm.project;
    let (Some(tmux), None) = (Tmux::of(checkout), &settings.wake.command) else { return Vec::new() };
    let socket_cure = "start the swarm, or correct or remove .swarmforge/tmux-socket";
    let panes = match tmux.panes() {
        Ok(panes) => panes,
        Err(error) => return vec![Problem::of_swarm(&format!("nobody can be woken: {error}"), socket_cure)],
    };
    let cure = "start the agent in that session and have it read inbox/next, which resumes any task that it had; \
                or correct column 4 of .swarmforge/roles.tsv";
    let mut problems = Vec::new();
    for role in roles.iter().filter(|role| !snapshot.daemon_status.wake_errors.contains_key(&role.name)) {
        let has_native_wake = Presence::of(checkout, &role.name).is_some_and(|presence| presence.is_reachable());
        let needs_session = !has_native_wake && !is_served_by_run(checkout, &role.name);
        if needs_session && let Err(error) = tmux.find(&panes, &role.tmux_session) {
            problems.push(Problem::stalled(&role.name, &error.to_string(), cure));
        }
    }
    problems
}

/// Finds unfinished mail whose role has been removed from `roles.tsv`.
pub fn orphaned_mail(snapshot: &Snapshot) -> Vec<Problem> {
    let project = &snapshot.swarm.project;
    let all_roles: Vec<&str> = project.everyone().map(|role| role.name.as_str()).collect();
    let mut problems = Vec::new();
    for Contents { mailbox, waiting, .. } in snapshot.contents() {
        let readers = if mailbox.kind() == RoleKind::Former { &[] } else { all_roles.as_slice() };
        problems.extend(orphans_in(mailbox, waiting, readers));
    }
    for worktree in project.worktrees_without_role() {
        // A `Mailbox` needs a role, so this worktree borrows the first role.
        let roles = project.roles.iter().take(1).map(|role| Role { worktree: worktree.clone(), ..role.clone() });
        let stand_in = Project { roles: roles.collect(), other_mailboxes: Vec::new(), ..project.clone() };
        for mailbox in Swarm::for_command(stand_in, Arc::default()).present_mailboxes() {
            problems.extend(orphans_in(mailbox, &mailbox.handoffs_in(Folder::New).unwrap_or_default(), &[]));
        }
    }
    problems
}

/// Returns a problem for each role that has unfinished mail in `mailbox` and is not among `readers`.
fn orphans_in(mailbox: &Mailbox, waiting: &[PathBuf], readers: &[&str]) -> Vec<Problem> {
    let has_reader = |name: &str| readers.contains(&name);
    let [blocked, in_process] =
        [Folder::Blocked, Folder::InProcess].map(|it| mailbox.handoffs_in(it).unwrap_or_default());
    let mut counts: BTreeMap<String, (usize, usize)> = BTreeMap::new();
    for path in waiting.iter().chain(&blocked).chain(&in_process) {
        // The file name usually lists the recipients, which saves opening each file of a long queue.
        if recipients_in_name(path).is_some_and(|mut names| names.all(has_reader)) {
            continue;
        }
        let Ok(Some(headers)) = mailbox.store.read_headers(path) else { continue };
        let recipients = headers.get(header::RECIPIENT).map_or_else(|| headers.recipients().collect(), |it| vec![it]);
        if !recipients.is_empty() && !recipients.iter().copied().any(has_reader) {
            let (waiting, in_process) = counts.entry(recipients.join(", ")).or_default();
            *(if path.starts_with(Folder::InProcess.path()) { in_process } else { waiting }) += 1;
        }
    }
    let cure = if mailbox.kind() == RoleKind::Former {
        "give it to a role with `handoff-fs move ID --to ROLE`, or `cancel` it"
    } else {
        "put the role back in .swarmforge/roles.tsv with that worktree; or send the work to another role, \
         and move these files to inbox/completed/"
    };
    let inbox = mailbox.path().join(layout::INBOX);
    let problem = |(role, (waiting, in_process))| {
        let id = format!("{role} is no role of {} any more, but has mail there", inbox.display());
        Problem::of_swarm(&format!("{id}: {waiting} waiting, {in_process} in process"), cure).with_id(id)
    };
    counts.into_iter().map(problem).collect()
}

fn recipients_in_name(path: &Path) -> Option<impl Iterator<Item = &str>> {
    Some(path.file_stem()?.to_str()?.split_once("_to_")?.1.split('_').filter(|&word| word != "for"))
}

/// Finds the settings that have no effect while SwarmForge's daemon delivers.
pub fn unused_settings(Snapshot { swarm, .. }: &Snapshot) -> Vec<Problem> {
    let tasks = &swarm.project.settings.tasks;
    let settings = [
        ("tasks.stale_after", tasks.stale_after.is_some()),
        ("tasks.max_attempts", tasks.max_attempts.is_some()),
        ("tasks.max_hops", tasks.max_hops.is_some()),
        ("tasks.max_handoffs", tasks.max_handoffs.is_some() && tasks.max_hops.is_none()),
        ("land", swarm.project.settings.land.is_some()),
        ("tasks.notify", tasks.notify != Notify::None),
    ];
    let names: Vec<&str> = settings.iter().filter(|(_, is_set)| *is_set).map(|(name, _)| *name).collect();
    if names.is_empty() || swarm.policy.we_deliver() {
        return Vec::new();
    }
    let why = "SwarmForge's daemon delivers here, and they would go round its board and approvals";
    let text = format!("these settings are not applied, since {why}: {}", names.join(", "));
    vec![Problem::of_swarm(&text, "remove them from the settings")]
}

pub fn failing_deliveries(_: &Snapshot, Contents { mailbox, .. }: &Contents) -> io::Result<Vec<Problem>> {
    let problem = |path: &PathBuf| {
        let path = printable_path(mailbox.absolute_path(path));
        let text = format!("SwarmForge's daemon keeps failing to deliver a handoff: {path}");
        Problem::of_swarm(&text, "that file has the cause; the daemon goes on trying")
    };
    Ok(handoffd_queue::failing_deliveries(mailbox)?.iter().map(problem).collect())
}

/// Finds open mail that seems to be looping between roles, because it has reached the limit `tasks.max_hops`.
pub fn loops(snapshot: &Snapshot) -> io::Result<Vec<Problem>> {
    const LIMIT: &str = "which is the limit (tasks.max_hops)";
    let Some(max_hops) = hops::limit(&snapshot.swarm) else { return Ok(Vec::new()) };
    let mut counts = hops::sends_by_task(&snapshot.swarm, |_| true)?;
    counts.retain(|_, count| *count >= max_hops);
    let problem = |headers: Handoff| {
        let is_counted_by_task = snapshot.swarm.project.settings.kinds.parents_of(&headers).is_empty();
        let task = if is_counted_by_task { headers.get(header::TASK) } else { None };
        if let Some((task, count)) = task.and_then(|task| counts.get_key_value(task)) {
            let text = format!("the task {} is looping: it has been sent {count} times, {LIMIT}", quoted(task));
            let cure = "`cancel` it, or send it `--as human` to go on";
            Some(Problem::of_swarm(&text, cure).with_id(format!("loop {task}")))
        } else if headers.chain_length() >= max_hops {
            let subject = quoted(headers.subject());
            let text = format!("{subject} is looping: it ends a chain of {max_hops} handoffs, {LIMIT}");
            Some(Problem::of_swarm(&text, "see `handoff-fs trace`").with_id(format!("loop {}", headers.id())))
        } else {
            None
        }
    };
    let with_agents: Vec<&Mailbox> = snapshot.readable().filter(|mailbox| mailbox.has_agents()).collect();
    let open = lookup::list_files(&with_agents, &[Folder::New, Folder::InProcess])?;
    let found = lookup::read_all_headers(&open.iter().collect::<Vec<_>>(), |_, headers| problem(headers))?;
    let by_key: BTreeMap<String, Problem> = found.into_iter().map(|problem| (problem.key(), problem)).collect();
    Ok(by_key.into_values().collect())
}

/// Finds roles that are blocked in `sent/wait` on each other's mail.
pub fn deadlock(snapshot: &Snapshot) -> io::Result<Vec<Problem>> {
    let mut waits_for: BTreeMap<RoleName, BTreeSet<RoleName>> = BTreeMap::new();
    for Contents { mailbox, in_process, .. } in snapshot.contents() {
        let waits = waits::active(mailbox)?;
        for wait in &waits {
            let role = &wait.reader.role;
            // A role counts as blocked only if all its busy workers are: any other will get to the waiting mail.
            let blocked = waits.iter().filter(|other| other.reader.role == *role).count();
            if blocked >= in_process.assignments.iter().filter(|work| work.reader.role == *role).count() {
                let senders = Senders { swarm: &snapshot.swarm, home: mailbox, roles: std::slice::from_ref(role) };
                let open = senders.known_open_copies(wait.ids.as_deref())?;
                waits_for.entry(role.clone()).or_default().extend(open.into_iter().map(|copy| copy.role));
            }
        }
    }
    let text = match roles_in_cycles(waits_for).as_slice() {
        [] => return Ok(Vec::new()),
        [only] => format!("{only} waits on its own mail"),
        [others @ .., last] => format!("{} and {last} wait on each other", RoleName::join(others, ", ")),
    };
    Ok(vec![Problem::of_swarm(&text, "answer or `cancel` the mail of one, which `handoff-fs --as ROLE sent` lists")])
}

/// Returns the roles in wait cycles, by repeatedly removing each role that waits for none or that none waits for.
fn roles_in_cycles(mut waits_for: BTreeMap<RoleName, BTreeSet<RoleName>>) -> Vec<RoleName> {
    while let Some((outside, _)) = waits_for.iter().find(|(role, others)| {
        !others.iter().any(|other| waits_for.contains_key(other)) || !waits_for.values().any(|all| all.contains(*role))
    }) {
        waits_for.remove(&outside.clone());
    }
    waits_for.into_keys().collect()
}
