//! `doctor`: each problem with its cure.

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;

use super::mount::{TIMEOUT, clear_up_after_daemon, unmount};
use crate::agents::presence::Presence;
use crate::agents::serving::is_served;
use crate::agents::wake::tmux::Tmux;
use crate::cli::Globals;
use crate::cli::screen::{self, GOOD, WARNING};
use crate::handoff::RoleName;
use crate::inspect::checks::audit::{Flaw, audit};
use crate::inspect::checks::{board, orphans, relay, worktree_problem};
use crate::inspect::snapshot::{DaemonState, Reach, Snapshot, names};
use crate::mount::fuse;
use crate::project::{self, Checkout, Project, Role};
use crate::queue::send::unsent::UnsentState;
use crate::queue::{Mailbox, Swarm, Unsent, recovery};
use crate::service::client::daemon::{self, DaemonCall};
use crate::service::client::instance;
use crate::store::Folder;
use crate::swarmforge::{Version, handoffd};
use crate::sys::text::printable;
use crate::sys::{HAS_MOUNTS, mounts};

const REPAIR: &str = "run `handoff-fs doctor --repair`";
const MAX_SHOWN: usize = 50;

#[derive(PartialEq, Eq)]
struct Finding {
    problem: String,
    cure: String,
}

fn finding(problem: impl Into<String>, cure: impl Into<String>) -> Finding {
    Finding { problem: problem.into(), cure: cure.into() }
}

/// Name each problem and its cure
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs doctor --repair")]
pub struct DoctorArgs {
    /// First apply the cures that cannot lose mail
    #[arg(long)]
    repair: bool,
}

pub fn run(globals: &Globals, DoctorArgs { repair }: DoctorArgs) -> Result<ExitCode> {
    let checkout = &globals.checkout()?;
    let (mut findings, mut notice) = examine(checkout)?;
    let mut text = String::new();
    if repair {
        apply_safe_cures(checkout)?;
        let before = findings;
        (findings, notice) = examine(checkout)?;
        let cured = before
            .iter()
            .filter(|earlier| earlier.cure.starts_with(REPAIR) && !findings.contains(earlier))
            .take(MAX_SHOWN);
        text.extend(cured.map(|cured| screen::paragraph("Cleared up: ", &printable(&cured.problem))));
    }
    for Finding { problem, cure } in findings.iter().take(MAX_SHOWN) {
        text += &format!(
            "{WARNING}{}{WARNING:#}{}",
            screen::paragraph("! ", &printable(problem)),
            screen::paragraph("  Cure: ", &printable(cure))
        );
    }
    text.extend(Version::of(checkout).ok().flatten().map(|version| format!("SwarmForge: {version}.\n")));
    text.extend(notice.map(|notice| screen::paragraph("", notice)));
    text += &match findings.len() {
        0 => format!("{GOOD}No problems found.{GOOD:#}\n"),
        1 => "1 problem.\n".to_owned(),
        count @ ..=MAX_SHOWN => format!("{count} problems.\n"),
        count => format!("{count} problems, of which the first {MAX_SHOWN} are shown.\n"),
    };
    screen::print(&text)?;
    Ok(if findings.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Stale mounts, and recovery as at a start, except that unfinished drafts stay.
fn apply_safe_cures(checkout: &Checkout) -> Result<()> {
    checkout.check_owner()?;
    if let Err(project::Error::Relocated(relocation)) = Project::without_settings(checkout.clone()) {
        // A daemon that was moved with its project knows only the old paths.
        unmount(checkout, Vec::new())?;
        relocation.mend(checkout)?;
    }
    checkout.put_back_setup()?;
    if let Some(daemon) = instance::running(checkout)? {
        daemon::ask(checkout, daemon.pid, DaemonCall::Repair, TIMEOUT)?;
        return Ok(());
    }
    clear_up_after_daemon(checkout)?;
    // SwarmForge's daemon takes no lock, and could deliver an outbox at the same time as we do.
    match Project::load_and_prepare(checkout.clone()) {
        Ok(project) if handoffd::running(checkout).is_none() => {
            Ok(recovery::repair(&Swarm::for_command(project, Arc::default()))?)
        }
        _ => Ok(()),
    }
}

/// The problems, and what else the user should know.
fn examine(checkout: &Checkout) -> Result<(Vec<Finding>, Option<&'static str>)> {
    let stale = instance::mounts_of(checkout)?;
    let project = match Project::load(checkout.clone()) {
        Ok(project) => project,
        Err(project::Error::Relocated(relocation)) => return Ok((vec![finding(relocation.to_string(), REPAIR)], None)),
        Err(error @ project::Error::OtherOwner { .. }) => return Err(error.into()),
        Err(error) => {
            let cure = "put that file right; a running daemon keeps its last good copy";
            return Ok((vec![finding(error.to_string(), cure)], None));
        }
    };
    let snapshot = Snapshot::new(project)?;
    let mut findings = daemon_findings(&snapshot);
    if matches!(snapshot.daemon, DaemonState::Dead | DaemonState::Stopped | DaemonState::Handoffd) {
        let dead = stale.iter().filter(|mounted| mounts::is_dead(&mounted.point));
        findings.extend(dead.map(|mounted| finding(format!("{} is a stale mount", mounted.point.display()), REPAIR)));
    }
    for (mailbox, reach) in &snapshot.mailboxes {
        findings.extend(worktree_finding(mailbox));
        findings.extend(mailbox_findings(&snapshot, mailbox, reach));
    }
    let readable: Vec<&Mailbox> = snapshot.readable().collect();
    findings.extend(
        orphans::find(&snapshot.swarm.project, &readable).into_iter().map(|(problem, cure)| finding(problem, cure)),
    );
    findings
        .extend(board::faults(&snapshot.swarm, &readable).into_iter().map(|(problem, cure)| finding(problem, cure)));
    findings.extend(wake_findings(&snapshot));
    let of_relay = relay::faults(&snapshot.swarm.project).into_iter();
    findings.extend(
        of_relay.map(|fault| finding(fault, "once `handoff-fs relay` runs without that, it catches up by itself")),
    );
    findings.extend(audit(&readable).into_iter().map(|(mailbox, flaw)| explain(mailbox, flaw)));
    Ok((findings, snapshot.wake_notice()))
}

fn daemon_findings(snapshot: &Snapshot) -> Vec<Finding> {
    let project = &snapshot.swarm.project;
    let is_running = matches!(snapshot.daemon, DaemonState::Running | DaemonState::Stuck);
    let mut findings: Vec<Finding> =
        snapshot.daemon_problem().map(|(problem, cure)| finding(problem, cure)).into_iter().collect();
    // A running daemon has mounted, has been told not to, or reports its refusal itself.
    if HAS_MOUNTS
        && !is_running
        && let Err(obstacle) = fuse::check_access()
    {
        findings.push(finding(obstacle.problem, obstacle.cure));
    }
    findings.extend(
        snapshot
            .report
            .warnings
            .iter()
            .map(|warning| finding(warning, "remove that cause, then run `handoff-fs mount`")),
    );

    let others = handoffd::all_running(&project.checkout);
    let allowed = usize::from(!(is_running && snapshot.swarm.policy.we_deliver()));
    for pid in others.iter().skip(allowed) {
        findings.push(finding(
            format!("a second daemon, SwarmForge's handoffd, is delivering too (pid {pid})"),
            format!("end it with `kill {pid}`"),
        ));
    }
    findings
}

fn worktree_finding(mailbox: &Mailbox) -> Option<Finding> {
    worktree_problem(mailbox).map(|(problem, cure)| finding(format!("{}: {problem}", names(mailbox)), cure))
}

fn mailbox_findings(snapshot: &Snapshot, mailbox: &Mailbox, reach: &Reach) -> Vec<Finding> {
    let who = names(mailbox);
    match reach {
        Reach::MissingWorktree => {
            let problem = format!("{who}: the worktree {} is missing", mailbox.worktree.display());
            vec![finding(problem, "restore it with `git worktree add`, or remove the role from .swarmforge/roles.tsv")]
        }
        Reach::Failed(error) => vec![unreadable(mailbox, error)],
        Reach::StaleMount | Reach::NotMadeYet => Vec::new(),
        Reach::Plain | Reach::Mounted { .. } => match snapshot.unsent(mailbox) {
            Err(error) => vec![unreadable(mailbox, &error)],
            Ok(unsent) => unsent.iter().map(|entry| unsent_finding(mailbox, entry)).collect(),
        },
    }
}

fn unsent_finding(mailbox: &Mailbox, Unsent { path, reason, state, .. }: &Unsent) -> Finding {
    let problem = format!("{}: {} was not sent: {reason}", names(mailbox), mailbox.path().join(path).display());
    let cure = match state {
        UnsentState::NeedsWriter => "finish or correct it and put it in outbox/, or delete it",
        UnsentState::NeedsDaemon => "run `handoff-fs mount`, which sends it",
        UnsentState::Undelivered if mailbox.roles().policy.has_board => {
            "have its sender send it again, and delete this"
        }
        UnsentState::Undelivered => {
            "remove that cause and move it into outbox/, which delivers it to those who lack it; or delete it"
        }
    };
    finding(problem, cure)
}

fn unreadable(mailbox: &Mailbox, error: &std::io::Error) -> Finding {
    let problem = format!("{}: {} cannot be read: {error}", names(mailbox), mailbox.path().display());
    finding(problem, "see that it and its folders are real directories, not links, and that you own them")
}

fn wake_findings(snapshot: &Snapshot) -> Vec<Finding> {
    let project = &snapshot.swarm.project;
    let cure = "look at the agent's pane, or at `command` under [wake]; its mail is safe in inbox/new/";
    let mut findings: Vec<Finding> =
        snapshot.report.wake_errors.iter().map(|(role, trouble)| finding(format!("{role}: {trouble}"), cure)).collect();
    let Some(tmux) = Tmux::of(&project.checkout).filter(|_| project.settings.wake.command.is_none()) else {
        return findings;
    };
    match tmux.panes() {
        // The one cause of every role's trouble.
        Err(problem) => {
            let cure = "start the swarm, or correct or remove .swarmforge/tmux-socket";
            return vec![finding(format!("nobody can be woken: {problem}"), cure)];
        }
        Ok(panes) => {
            let needs_its_session = |role: &&Role| {
                let has_other_way = Presence::of(&project.checkout, &role.name).is_some_and(|it| it.tells_a_way());
                !(has_other_way
                    || is_served(&project.checkout, &role.name)
                    || snapshot.report.wake_errors.contains_key(&role.name))
            };
            for role in project.roles.iter().filter(needs_its_session) {
                let cure = "start the agent in that session and have it read inbox/next, which resumes any task that it had; \
                            or correct column 4 of .swarmforge/roles.tsv";
                findings.extend(
                    tmux.find(&panes, &role.tmux_session)
                        .err()
                        .map(|problem| finding(format!("{}: {problem}", role.name), cure)),
                );
            }
        }
    }
    findings
}

fn explain(mailbox: &Mailbox, flaw: Flaw) -> Finding {
    let who = names(mailbox);
    let absolute = |path: &Path| mailbox.path().join(path).display().to_string();
    match flaw {
        Flaw::Ambiguous { reader, paths } => {
            let worker = reader.worker.map(|worker| format!(" for worker {worker}")).unwrap_or_default();
            let paths: Vec<String> = paths.iter().map(|path| absolute(path)).collect();
            let problem = format!(
                "{}: the queue is ambiguous, with {} in process{worker}: {}",
                reader.role,
                paths.len(),
                paths.join(" ")
            );
            finding(problem, "move all but one to inbox/new/, or to inbox/completed/ if it is finished")
        }
        Flaw::Damaged { path, reason } => finding(
            format!("{who}: {} is damaged: {reason}", absolute(&path)),
            format!("{REPAIR}, which moves it to failed/"),
        ),
        Flaw::Repeated { path, other } => finding(
            format!("{who}: {} repeats {}", absolute(&path), other.display()),
            format!("{REPAIR}, which keeps the furthest"),
        ),
        Flaw::Stray { path } => finding(
            format!("{who}: nobody will read {}, since it is no *.handoff", absolute(&path)),
            "if it is a draft, move it into its sender's own outbox/; otherwise delete it",
        ),
        Flaw::Leftover { path } => {
            finding(format!("{who}: {} was left by an interrupted operation", absolute(&path)), REPAIR)
        }
        Flaw::Gap { path, lacking } => {
            let verb = if path.starts_with(Folder::Sent.path()) { "copy" } else { "move" };
            let problem = format!("{who}: {} is not held by {}", absolute(&path), RoleName::join(&lacking, ", "));
            let cure = format!(
                "they may have finished it before their copy was removed; if they have not, {verb} it into {}, which \
                 delivers it to them again and so redoes the work",
                absolute(Folder::Outbox.path())
            );
            finding(problem, cure)
        }
        Flaw::Unreadable(error) => unreadable(mailbox, &error),
    }
}
