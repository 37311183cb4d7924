//! Renders `status` as text: a table of roles, a summary, and the problems.

use anstyle::Style;

use super::screen::{self, BOLD, DIM, GOOD, WARNING};
use crate::handoff::RoleName;
use crate::inspect::relay_state::Connection;
use crate::inspect::status::RoleStatus;
use crate::inspect::waits::WaitingMail;
use crate::inspect::{DaemonState, Status};
use crate::project::RoleKind;
use crate::queue::CopyState;
use crate::sys::text::{printable, quoted, short_list};

const HEADING: [&str; 7] = ["ROLE", "WORKING ON", "FOR", "WAITING", "DONE", "SENT", "FAILED"];

pub fn render(status: &Status) -> String {
    let mut rows = Vec::new();
    let mut styles = vec![BOLD];
    for role in &status.roles {
        let usual_style = if role.work.is_empty() { Style::new() } else { GOOD };
        rows.extend(rows_of(status, role));
        styles.resize(rows.len() + 1, if role.attention.is_empty() { usual_style } else { WARNING });
    }
    let lines = screen::table_lines(&HEADING, &rows, &[2, 3, 4, 5, 6], 1, 0);
    let mut text: String =
        lines.iter().zip(styles).map(|(line, style)| format!("{style}{}{style:#}\n", line.trim_end())).collect();
    text += &blocked(status);
    text += &format!("\n{DIM}{}{DIM:#}", screen::paragraph("", &summary(status)));

    // List the `human` role's problems before other roles', since an unanswered question blocks an agent.
    let mut roles: Vec<_> = status.roles.iter().collect();
    roles.sort_by_key(|role| role.kind != RoleKind::Human);
    let of_roles = roles.iter().flat_map(|role| role.attention.iter().map(|line| format!("{}: {line}", role.role)));
    let lines = status.attention.iter().cloned().chain(of_roles);
    let attention: String = lines.map(|line| screen::attention(&line)).collect();
    if !attention.is_empty() {
        text += &format!("\n{attention}");
    }
    text
}

/// Lists the first of the blocked and deferred mail, each with what it waits for.
fn blocked(status: &Status) -> String {
    const MAX_LINES: usize = 10;
    const MAX_NAMES: usize = 5;
    let all: Vec<&WaitingMail> = status.roles.iter().flat_map(|role| &role.blocked).collect();
    let line = |WaitingMail { role, mail, state, waits_for }: &&WaitingMail| {
        let names = short_list(waits_for, MAX_NAMES, |it| quoted(&it.subject));
        let word = if *state == CopyState::Deferred { "deferred" } else { "blocked" };
        let wait = if names.is_empty() { "is about to go on".to_owned() } else { format!("waits for {names}") };
        screen::paragraph("- ", &printable(&format!("{role}: {} is {word}, and {wait}", quoted(&mail.subject))))
    };
    let mut text: String = all.iter().take(MAX_LINES).map(line).collect();
    text.extend(
        (all.len() > MAX_LINES).then(|| format!("- and {} more, blocked or deferred\n", all.len() - MAX_LINES)),
    );
    if text.is_empty() { text } else { format!("\n{text}") }
}

/// Returns a row for each task that `role` has in process, or one row if it has none. The first row has the counts.
fn rows_of(status: &Status, role: &RoleStatus) -> Vec<Vec<String>> {
    let mut name = format!("{}{}", if role.is_pool_member { "  " } else { "" }, role.role);
    let mut counts = vec![match role.oldest_waiting_seconds {
        _ if role.new == 0 => "-".to_owned(),
        None => role.new.to_string(),
        age => format!("{} ({})", role.new, screen::seconds(age)),
    }];
    let mut idle_text = if role.paused { "(paused)" } else { "-" }.to_owned();
    if role.kind == RoleKind::Pool {
        // A pool's row shows how many members are busy. Its done, sent and failed counts are in the members' rows.
        let members = status.roles.iter().filter(|other| role.members.contains(&other.role));
        let busy = members.clone().filter(|member| !member.work.is_empty()).count();
        idle_text = format!("({busy} of {} busy)", members.count());
    } else {
        // Show a dash as the sent count of a role on another machine, since only that machine knows it.
        let sent = if role.kind == RoleKind::Elsewhere { "-".to_owned() } else { role.sent.to_string() };
        counts.extend([role.completed.to_string(), sent, role.failed.to_string()]);
    }
    if role.work.is_empty() {
        return vec![[vec![name, idle_text, String::new()], counts].concat()];
    }
    let mut rows = Vec::new();
    for work in &role.work {
        let worker = work.worker.as_ref().map(|worker| format!("[{worker}] ")).unwrap_or_default();
        let age = work.age_seconds.map(|age| screen::seconds(Some(age))).unwrap_or_default();
        let cells = vec![std::mem::take(&mut name), screen::text_cell(&(worker + &work.summary)), age];
        rows.push([cells, std::mem::take(&mut counts)].concat());
    }
    rows
}

fn summary(status: &Status) -> String {
    let pid = status.pid.map(|pid| format!(", pid {pid}")).unwrap_or_default();
    let mut text = match status.daemon {
        DaemonState::Running | DaemonState::Stuck => format!("Daemon: running{pid}."),
        DaemonState::Dead => "Daemon: dead.".to_owned(),
        DaemonState::Handoffd => "Daemon: SwarmForge's handoffd.".to_owned(),
        DaemonState::Stopped => "Daemon: not running.".to_owned(),
    };
    let agents: Vec<_> = status.roles.iter().filter(|role| role.kind == RoleKind::Agent).collect();
    let agents_where = |is_wanted: fn(&RoleStatus) -> bool| -> Vec<&str> {
        agents.iter().filter(|role| is_wanted(role)).map(|role| role.role.as_str()).collect()
    };
    for (state, roles) in [
        ("mounted", agents_where(|role| role.mounted)),
        ("not mounted", agents_where(|role| !role.mounted && role.is_reachable)),
        ("out of reach", agents_where(|role| !role.is_reachable)),
    ] {
        if roles.len() == agents.len() {
            text += &format!(" Mailboxes: {state}.");
        } else if !roles.is_empty() {
            text += &format!(" Mailboxes {state}: {}.", roles.join(", "));
        }
    }
    let activities: Vec<_> = agents.iter().filter_map(|role| Some(format!("{} {}", role.role, role.agent?))).collect();
    for (label, list) in [
        ("Paused", agents_where(|role| role.paused).join(", ")),
        ("Under `run`", agents_where(|role| role.run).join(", ")),
        ("Agents", activities.join(", ")),
    ] {
        if !list.is_empty() {
            text += &format!(" {label}: {list}.");
        }
    }
    if let Some(connection) = status.relay {
        let elsewhere = status.roles.iter().filter(|role| role.kind == RoleKind::Elsewhere).map(|role| &role.role);
        let state = match connection {
            Connection::Connected => "connected",
            Connection::Disconnected => "not connected",
            Connection::Stopped => "not running",
        };
        text += &format!(" Elsewhere: {}. Relay: {state}.", RoleName::join(elsewhere, ", "));
    }
    text.extend(status.wake_hint.map(|hint| format!(" {hint}")));
    text
}
