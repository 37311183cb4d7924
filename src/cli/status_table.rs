//! `status` as people read it.

use std::time::Duration;

use super::commands::status::Status;
use super::screen::{self, BOLD, DIM, GOOD, WARNING};
use crate::handoff::RoleName;
use crate::inspect::relay_state::Connection;
use crate::inspect::snapshot::DaemonState;
use crate::project::RoleKind;
use crate::sys::text::{format_duration, printable};

pub fn render(status: &Status) -> String {
    let seconds = |seconds: Option<f64>| {
        seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).map(format_duration).unwrap_or_default()
    };
    let mut rows = Vec::new();
    let mut styles = vec![BOLD];
    for role in &status.roles {
        let waiting = if role.new == 0 {
            "-".to_owned()
        } else {
            format!("{} ({})", role.new, seconds(role.oldest_waiting_seconds)).replace(" ()", "")
        };
        let mut counts = [waiting, role.completed.to_string(), role.sent.to_string(), role.failed.to_string()].to_vec();
        let mut name = format!("{}{}", if role.is_a_member { "  " } else { "" }, role.role);
        let mut when_idle = if role.paused { "(paused)" } else { "-" }.to_owned();
        if role.kind == RoleKind::Pool {
            let members = || status.roles.iter().filter(|other| role.members.contains(&other.role));
            when_idle = format!(
                "({} of {} busy)",
                members().filter(|member| !member.work.is_empty()).count(),
                members().count()
            );
            // Its members have the rest of the counts.
            counts.truncate(1);
        }
        if role.kind == RoleKind::Elsewhere {
            // Only its own machine knows what it has sent.
            "-".clone_into(&mut counts[2]);
        }
        for work in role.work.iter().map(Some).chain(role.work.is_empty().then_some(None)) {
            let worker =
                work.and_then(|work| work.worker.as_ref()).map(|worker| format!("[{worker}] ")).unwrap_or_default();
            let doing = work.map_or(when_idle.clone(), |work| format!("{worker}{}", printable(&work.summary)));
            let row = [std::mem::take(&mut name), doing, seconds(work.and_then(|work| work.age_seconds))];
            rows.push(row.into_iter().chain(std::mem::take(&mut counts)).collect());
            styles.push(if !role.attention.is_empty() {
                WARNING
            } else if work.is_some() {
                GOOD
            } else {
                anstyle::Style::new()
            });
        }
    }
    let lines = screen::table(
        &["ROLE", "WORKING ON", "FOR", "WAITING", "DONE", "SENT", "FAILED"],
        &rows,
        &[2, 3, 4, 5, 6],
        1,
        0,
    );
    let mut text: String =
        lines.iter().zip(styles).map(|(line, style)| format!("{style}{}{style:#}\n", line.trim_end())).collect();
    text += &format!("\n{DIM}{}{DIM:#}", screen::paragraph("", &summary(status)));

    // A question for the person holds an agent up, so it comes first.
    let (of_agents, of_human): (Vec<_>, Vec<_>) = status.roles.iter().partition(|role| role.kind != RoleKind::Human);
    let by_role = of_human
        .into_iter()
        .chain(of_agents)
        .flat_map(|role| role.attention.iter().map(|problem| format!("{}: {problem}", role.role)));
    let attention: String = status
        .attention
        .iter()
        .cloned()
        .chain(by_role)
        .map(|problem| screen::paragraph("! ", &printable(&problem)))
        .collect();
    if !attention.is_empty() {
        text += &format!("\n{WARNING}{attention}{WARNING:#}");
    }
    text
}

fn summary(status: &Status) -> String {
    let mut text = match status.daemon {
        DaemonState::Running | DaemonState::Stuck => {
            format!("Daemon: running{}.", status.pid.map(|pid| format!(", pid {pid}")).unwrap_or_default())
        }
        DaemonState::Dead => "Daemon: dead.".to_owned(),
        DaemonState::Handoffd => "Daemon: SwarmForge's handoffd.".to_owned(),
        DaemonState::Stopped => "Daemon: not running.".to_owned(),
    };
    let agents: Vec<_> = status.roles.iter().filter(|role| role.kind == RoleKind::Agent).collect();
    for state in ["mounted", "not mounted", "out of reach"] {
        let roles: Vec<&RoleName> =
            agents.iter().filter(|role| role.mailbox_state == state).map(|role| &role.role).collect();
        if roles.len() == agents.len() {
            text += &format!(" Mailboxes: {state}.");
        } else if !roles.is_empty() {
            text += &format!(" Mailboxes {state}: {}.", RoleName::join(roles, ", "));
        }
    }
    let paused: Vec<&RoleName> = agents.iter().filter(|role| role.paused).map(|role| &role.role).collect();
    text.extend((!paused.is_empty()).then(|| format!(" Paused: {}.", RoleName::join(paused, ", "))));
    let served: Vec<&RoleName> = agents.iter().filter(|role| role.run).map(|role| &role.role).collect();
    text.extend((!served.is_empty()).then(|| format!(" Under `run`: {}.", RoleName::join(served, ", "))));
    let heard: Vec<String> = agents.iter().filter_map(|role| Some(format!("{} {}", role.role, role.agent?))).collect();
    text.extend((!heard.is_empty()).then(|| format!(" Agents: {}.", heard.join(", "))));
    text.extend(status.relay.map(|connection| {
        let far: Vec<_> =
            status.roles.iter().filter(|role| role.kind == RoleKind::Elsewhere).map(|role| &role.role).collect();
        let state = match connection {
            Connection::Connected => "connected",
            Connection::Disconnected => "not connected",
            Connection::Stopped => "not running",
        };
        format!(" Elsewhere: {}. Relay: {state}.", RoleName::join(far, ", "))
    }));
    text.extend(status.wake_notice.map(|notice| format!(" {notice}")));
    text
}
