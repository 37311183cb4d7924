//! The texts of `README` and `status`.

use std::collections::BTreeMap;
use std::io;

use jiff::Timestamp;

use super::print;
use crate::handoff::text::{printable, printable_path, span};
use crate::handoff::{Kind, RoleName};
use crate::queue::{Assignment, Mailbox, Swarm};

pub(super) fn readme(swarm: &Swarm, mailbox: &Mailbox) -> String {
    const MOST_TYPE_LINES: usize = 8;
    let residents = mailbox.residents();
    let (me, at) = (RoleName::join(&residents.names, " and "), if residents.is_shared() { "@ROLE" } else { "" });
    let roles = RoleName::join(swarm.project.roles.iter().map(|role| &role.name), ", ");
    let kinds = &swarm.project.settings.kinds;
    let sendable = kinds.iter().find(|kind| residents.names.iter().any(|role| kind.may_be_sent_by(role)));
    let example =
        sendable.map(|kind| swarm.with_rules(mailbox, None, |rules| rules.example(kind, None))).unwrap_or_default();
    let types: Vec<String> = kinds.iter().map(describe).collect();
    let types: String = types
        .chunks(types.len().div_ceil(MOST_TYPE_LINES).max(1))
        .map(|line| format!("  {}\n", line.join("; ")))
        .collect();
    let readers = match residents.is_shared() {
        true => "Put your own role for ROLE, and in the `from` of each draft.",
        false => "Workers that share this inbox each read inbox/next@NAME.",
    };
    format!(
        "\
The mailbox of {me}. Run these commands in this directory, and git outside it.

SEND by writing a draft into outbox/, in one go and under a new name each time.
Every save there is a send, so do any editing in outbox/tmp/ and then mv it.
cat > outbox/draft-1 <<'END'
{example}END
`to` is `all`, or roles with commas between: {roles}
`priority` is 0 to 99, lowest first. After a blank line you may add any text.
The types, and the headers that each needs (`commit` is HEAD or a commit's id):
{types}\
\"Bad message\" or UNSENT means that a send failed: `cat status` says why.

RECEIVE by reading. You get the same work until you finish it, or NO_TASK:
cat inbox/next{at}      # inbox/wait{at} blocks for work; inbox/peek{at} only looks
`merge_and_process.sh ROLE COMMIT` in a task asks you to merge that commit.

FINISH by moving the task or batch, whose path is on the first line you read:
mv inbox/in_process/* inbox/completed/      # with others here, only your own
Move it to inbox/new/ to put it back, or to failed/ to give up.
{readers}
"
    )
}

fn describe(kind: &Kind) -> String {
    let senders = kind.senders.as_ref().map(|senders| format!(" (only from {})", RoleName::join(senders, ", ")));
    let headers = if kind.headers.is_empty() { "none".to_owned() } else { kind.headers.join(", ") };
    format!("{}: {headers}{}", kind.name, senders.unwrap_or_default())
}

pub(super) fn status(
    swarm: &Swarm,
    mailbox: &Mailbox,
    wake_troubles: &BTreeMap<RoleName, String>,
) -> io::Result<String> {
    const MOST_LISTED: usize = 5;
    let mut text = String::new();
    let mut locked = mailbox.inspect()?;
    let assignments = locked.assignments()?;
    for role in &mailbox.residents().names {
        text += &format!("ROLE: {role}\n");
        let own: String = assignments.iter().filter(|work| work.reader.role == *role).map(in_process).collect();
        text += if own.is_empty() { "IN_PROCESS: nothing\n" } else { &own };
        text += &format!("WAITING: {}\n", locked.waiting_count(role)?);
        let mut last = None;
        for _ in 0..MOST_LISTED {
            let Some(name) = locked.next_waiting(role, last.as_deref())? else { break };
            text += &format!("- {}\n", printable_path(&name));
            last = Some(name);
        }
        text.extend(wake_troubles.get(role).map(|trouble| format!("WAKE: {trouble}\n")));
    }
    drop(locked);
    text += &print::unsent(mailbox, &swarm.unsent(mailbox)?);
    text += &format!("LAST_SEND: {}\n", mailbox.last_send().as_deref().unwrap_or("none since the mount"));
    Ok(text)
}

fn in_process(work: &Assignment) -> String {
    let age = work.age(Timestamp::now()).map(|age| format!(" for {}", span(age))).unwrap_or_default();
    let worker = work.reader.worker.as_ref().map(|worker| format!(" by {worker}")).unwrap_or_default();
    format!("IN_PROCESS: {}{worker}{age}: {}\n", printable(&work.summary()), printable_path(&work.path))
}
