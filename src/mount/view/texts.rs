//! Generates the contents of a mounted mailbox's virtual `README` and `status` files.

use std::io;
use std::path::PathBuf;

use jiff::Timestamp;

use crate::agents::WakeErrors;
use crate::handoff::{Kind, RoleName};
use crate::queue::follow::handoffd_queue;
use crate::queue::mailbox::pause;
use crate::queue::work::pools;
use crate::queue::{Assignment, Author, Reader};
use crate::service::{Service, print};
use crate::store::Folder;
use crate::swarmforge::board;
use crate::sys::text::{format_duration, printable, printable_path};

pub(super) fn readme(Service { swarm, mailbox, .. }: Service) -> String {
    const MAX_TYPE_LINES: usize = 5;
    let local = mailbox.roles();
    let me = RoleName::join(&local.names, " and ");
    let at = if local.is_shared() { "@ROLE" } else { "" };
    let project = &swarm.project;
    let unpooled = project.roles.iter().filter(|role| project.pools_of(&role.name).next().is_none());
    let mut roles: Vec<String> = unpooled.map(|role| role.name.to_string()).collect();
    for (pool, members) in &project.settings.pools {
        roles.push(format!("{pool} (any one of {})", RoleName::join(members, ", ")));
    }
    roles.extend(project.land().map(|land| format!("{} (for a commit that is ready)", land.name)));
    let roles = roles.join(", ");
    if swarm.policy.has_board {
        return format!(
            "The mailbox of {me}.\n{}\
            A note needs no helper: write `type: note`, `to: ROLE`, `priority: 50` and\n\
            `message: TEXT` on four lines into outbox/. The roles: {roles}\n\
            To look without claiming, read inbox/peek{at}, status or sent/status{at}.\n",
            board::INSTRUCTIONS
        );
    }
    let kinds = &swarm.project.settings.kinds;
    let own_kind = kinds.iter().find(|kind| local.names.iter().any(|role| kind.may_be_sent_by(role)));
    let example_of = |kind| swarm.with_rules(mailbox, Author::default(), |rules| rules.example(kind, None));
    let example = own_kind.map(example_of).unwrap_or_default();
    let types: Vec<String> = kinds.iter().map(describe_kind).collect();
    let per_line = types.len().div_ceil(MAX_TYPE_LINES).max(1);
    let types: String = types.chunks(per_line).map(|line| format!("  {}\n", line.join("; "))).collect();
    let merging = if kinds.uses_merge_script() { print::MERGE_SCRIPT_HINT } else { "" };
    let readers = if local.is_shared() {
        "Put your own role for ROLE, and in the `from` of each draft."
    } else {
        "Workers that share this inbox each read inbox/next@NAME and sent/wait@ID@NAME."
    };
    format!(
        "\
The mailbox of {me}. Run these commands in this directory, and git outside it.
SEND by writing a draft into outbox/, in one go and under a new name each time.
Every save there is a send, so do any editing in outbox/tmp/ and then mv it.
cat > outbox/draft-1 <<'END'
{example}END
`to` is `all`, `human` (the person), or roles with commas: {roles}
`priority` is 0 to 99, lowest first. After a blank line you may add any text.
The types, and the headers that each needs (`commit` is HEAD or a commit's id):
{types}\
If a send or a mv is refused, or you see UNSENT, `cat status` says why.

RECEIVE by reading. You get the same work until you finish it, or NO_TASK:
  cat inbox/next{at}    # inbox/wait{at} blocks; inbox/peek{at} only looks
{merging}\
FINISH with `echo 'the result' > inbox/done{at}`, or a reason into inbox/fail{at}.
Or mv your task from inbox/in_process/ to inbox/completed/, or back to new/.
PLAN with `after: TASK, TASK` in a draft, which waits for those. Write notes to
inbox/defer{at}, and your task comes back once all that you sent has ended.

FOLLOW your mail with `cat sent/status{at}`; sent/wait{at} blocks until it ends.
Add @ID, @TASK or @last to either, for only that mail and its answers.
With `notify: failed` or `notify: ended` in a draft, you get a note instead.
ASK in mid-task with a note that has `urgent: yes`, then `cat sent/wait{at}@last`.
ANSWER with `re: current` or `re: ID` in place of `to` and `priority`.
While you work, `cat inbox/urgent{at}` now and then. It claims nothing.
{readers}
"
    )
}

fn describe_kind(kind: &Kind) -> String {
    let senders = kind.senders.as_ref().map(|senders| format!(" (only from {})", RoleName::join(senders, ", ")));
    let headers = if kind.headers.is_empty() { "none".to_owned() } else { kind.headers.join(", ") };
    format!("{}: {headers}{}", kind.name, senders.unwrap_or_default())
}

pub(super) fn status(service: Service, wake_errors: &WakeErrors) -> io::Result<String> {
    const MAX_LISTED: usize = 5;
    let Service { swarm, mailbox, .. } = service;
    let wake_errors = wake_errors.all();
    let assignments = mailbox.work_in_process()?;
    let now = mailbox.clock().now();
    let roles = mailbox.roles();
    let mut text = String::new();
    for role in &roles.names {
        text += &format!("ROLE: {role}\n");
        let own = assignments.iter().filter(|work| work.reader.role == *role);
        let own: String = own.map(|work| in_process_line(work, now)).collect();
        text += if own.is_empty() { "IN_PROCESS: nothing\n" } else { &own };
        let mut index = mailbox.index()?;
        text += &format!("WAITING: {}\n", index.waiting_count(role)?);
        let mut last = None;
        for _ in 0..MAX_LISTED {
            let Some(name) = index.next_waiting(role, last.as_deref())? else { break };
            text += &format!("- {}\n", printable_path(&name));
            last = Some(name);
        }
        drop(index);
        let blocked = mailbox.handoffs_in(Folder::Blocked)?;
        let is_own = |path: &&PathBuf| roles.owner_at(&mailbox.store, path).is_ok_and(|owner| owner == Some(role));
        let count = blocked.iter().filter(is_own).count();
        if count > 0 {
            text += &format!("BLOCKED: {count}, in inbox/blocked/ until other mail has ended\n");
        }
        for (name, pool) in swarm.pools_of(role) {
            text += &format!("POOL: {name}: {} waiting\n", pools::count_in_pool(pool, name)?);
        }
        let urgent = service.urgent(&Reader { role: role.clone(), worker: None })?;
        if !urgent.is_empty() {
            text += &format!("URGENT: {}; read inbox/urgent\n", urgent.cancelled.len() + urgent.messages.len());
        }
        if pause::is_paused(mailbox, role)? {
            text += "PAUSED: nothing is claimed until `handoff-fs resume`\n";
        }
        for path in handoffd_queue::sends_blocking_claims(swarm, role)? {
            text += &format!("WAITING_FOR_APPROVAL: {}\n", printable_path(&path));
        }
        if let Some(error) = wake_errors.get(role) {
            text += &format!("WAKE: {error}\n");
        }
    }
    text += &print::unsent(&service.unsent()?);
    text += &format!("LAST_SEND: {}\n", mailbox.last_send().as_deref().unwrap_or("none since the mount"));
    if let Some(warning) = swarm.commit_resolver(mailbox).and_then(|commits| commits.status_check.last_result()) {
        text += &format!("WARNING: {warning}\n");
    }
    if let Some((reason, age)) = mailbox.last_refusal() {
        text += &format!("REFUSED: {} ago: {}\n", format_duration(age), printable(&reason));
    }
    Ok(text)
}

fn in_process_line(work: &Assignment, now: Timestamp) -> String {
    let age = work.age(now).map(|age| format!(" for {}", format_duration(age))).unwrap_or_default();
    let worker = work.reader.worker.as_ref().map(|worker| format!(" by {worker}")).unwrap_or_default();
    format!("IN_PROCESS: {}{worker}{age}: {}\n", printable(&work.summary()), printable_path(&work.path))
}
