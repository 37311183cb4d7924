//! Reads what the graph of lines keeps of one file.

use std::io;
use std::path::Path;
use std::sync::Arc;

use crate::handoff::{Failure, Handoff, RemoteLine, header, name};
use crate::queue::follow::state::notice_of;
use crate::queue::mailbox::graph::{FileFacts, Id, MailFacts};
use crate::queue::mailbox::{CopyState, Mailbox, Swarm};
use crate::store::{Entry, Folder};

/// Returns `None` if the file is gone or damaged, or is a text that was refused.
pub fn read_facts(swarm: &Swarm, mailbox: &Mailbox, path: &Path) -> io::Result<Option<(Id, MailFacts, FileFacts)>> {
    let Some(headers) = mailbox.store.read_headers(path)?.filter(|it| !it.id().is_empty()) else { return Ok(None) };
    let file = file_facts(swarm, mailbox, path, &headers)?;
    Ok(file.map(|file| (headers.id().into(), mail_facts(swarm, &headers), file)))
}

fn mail_facts(swarm: &Swarm, headers: &Handoff) -> MailFacts {
    let project = &swarm.project;
    let kinds = &project.settings.kinds;
    let is_human = |name: &str| project.human().is_some_and(|human| human.name.as_str().eq_ignore_ascii_case(name));
    let text = |name: &str| headers.get(name).map(str::to_owned);
    let parents = kinds.parents_of(headers);
    let is_from_human = is_human(headers.sender());
    // An answer of the person's is an instruction, and so is the reply to a notice, which sends the work round again.
    let answers_parent = |id: &str| parents.contains(&id) && !name::is_notice_id(id);
    let is_answer = !is_from_human && kinds.question_of(headers).is_some_and(answers_parent);
    MailFacts {
        sender: headers.sender().to_owned(),
        recipients: headers.recipients().map(str::to_lowercase).filter(|name| name != "all").collect(),
        task: text(header::TASK),
        subject: headers.subject().to_owned(),
        created_at: headers.time(header::CREATED_AT).unwrap_or_default(),
        parents: parents.into_iter().map(Arc::from).collect(),
        after: kinds.after_of(headers).into_iter().map(Arc::from).collect(),
        replies_to: headers.replies_to_tasks().map(Arc::from).collect(),
        is_notice: headers.is_notice(),
        is_work: !(headers.is_notice() || is_answer || headers.recipients().all(is_human)),
        is_from_human,
        is_from_elsewhere: project.is_elsewhere(headers.sender()) && !headers.is_notice(),
        hop_count: headers.chain_length(),
        commit: text(header::COMMIT),
        base: kinds.base_of(headers).map(str::to_owned),
    }
}

fn file_facts(swarm: &Swarm, mailbox: &Mailbox, path: &Path, headers: &Handoff) -> io::Result<Option<FileFacts>> {
    let roles = mailbox.roles();
    let Some(role) = roles.owner(headers) else { return Ok(None) };
    let folder = roles.folder_of(path, headers).unwrap_or(Folder::Outbox);
    let (state, report) = match CopyState::of(mailbox, folder, path, Some(headers))? {
        (CopyState::Failed, None) => match mailbox.store.read_report(path)? {
            Some(report) if matches!(report.failure, Failure::Undelivered | Failure::PartlyDelivered) => {
                (CopyState::NotHeld, Some(report))
            }
            _ => return Ok(None),
        },
        (state, failure) => (state, failure.map(|work| work.report)),
    };
    let has_ended = matches!(state, CopyState::Done | CopyState::Failed);
    // Mail is archived only once its notice is sent, and that notice may have been deleted since.
    let may_have_notice = has_ended && Entry::of(path) != Entry::Archived;
    let notice = if may_have_notice { notice_of(swarm, mailbox, headers, report.as_ref()) } else { None };
    let retried_at = headers.time(header::RETRIED_AT);
    let mut restarts = headers.resumptions();
    let resumed_at = restarts.last().copied().filter(|_| headers.has_come_back());
    restarts.extend(retried_at);
    restarts.sort_unstable();
    Ok(Some(FileFacts {
        worktree: mailbox.key.clone(),
        path: path.to_owned(),
        state,
        role: role.clone(),
        role_kind: mailbox.kind(),
        is_for_human: swarm.project.is_human(role),
        first_holder: headers.first_holder(role).to_lowercase(),
        failure: report.map(|report| report.failure),
        started_at: headers.time(header::ENQUEUED_AT).max(retried_at).unwrap_or_default(),
        stamped_at: headers.last_stamped_at(),
        resumed_at,
        retried_at,
        restarts,
        is_given: headers.get(header::GIVEN_AT).is_some(),
        notice: notice.map(|notice| notice.id().into()),
        result_commit: headers.get(header::RESULT_COMMIT).map(str::to_owned),
        remote_line: if mailbox.is_elsewhere() { headers.remote_line() } else { RemoteLine::default() },
        retries_by_agents: headers.retries_by_agents(),
    }))
}
