//! Chooses the commits that an attempt starts from.

use anyhow::Result;

use crate::handoff::{Handoff, header};
use crate::project::git::refs::{self, Refs};
use crate::project::git::{self, Worktree};
use crate::project::run_record::RunRecord;
use crate::project::{Project, Role, STORE_DIR};
use crate::service::Work;
use crate::sys::text::quoted;

#[derive(Default)]
pub(super) struct Start {
    /// The commits to merge, in order. The first is checked out.
    pub commits: Vec<String>,
    /// The names under which the last attempts were saved, for those of the mail that have had one.
    pub resumed: Vec<String>,
    /// All the refs of earlier attempts at this mail.
    pub earlier_refs: Refs,
    /// The names under which this attempt is to be saved, one for each handoff.
    pub ref_names: Vec<String>,
    /// The bases that this repository lacks, and that the mail can do without.
    pub missing_bases: Vec<String>,
    /// The id of each handoff that cannot be started, with the reason.
    pub unstartable: Vec<(String, String)>,
}

/// Returns the directory of the refs of `role`'s copy of `mail`, which also identifies that copy.
pub(super) fn ref_dir(mail: &Handoff, role: &Role) -> String {
    refs::work_dir(mail.id(), mail.first_holder(&role.name))
}

/// Returns the name of an attempt's refs, up to its number. `retry` changes it, so that the task starts afresh.
fn ref_stem(mail: &Handoff, role: &Role) -> String {
    let retry = mail.time(header::RETRIED_AT).map(|time| time.strftime("retry-%Y%m%dT%H%M%S-%6f-").to_string());
    format!("{}{}attempt-", ref_dir(mail, role), retry.unwrap_or_default())
}

pub(super) fn choose(project: &Project, role: &Role, tree: &Worktree, work: &Work) -> Result<Start> {
    let all: Vec<&Handoff> = work.messages().iter().map(|message| &message.handoff).collect();
    let dirs: Vec<String> = all.iter().map(|mail| ref_dir(mail, role)).collect();
    let mut start = Start { earlier_refs: tree.list_refs(&dirs)?, ..Start::default() };
    let named: Vec<&str> = all.iter().map(|mail| project.settings.kinds.start_of(mail).unwrap_or_default()).collect();
    let mut commits: Vec<(&Handoff, String)> = Vec::new();
    for ((mail, named), found) in all.iter().zip(&named).zip(tree.find_commits(&named)?) {
        let stem = ref_stem(mail, role);
        let number_in = |name: &String| name.strip_prefix(&stem)?.split('-').next()?.parse::<u32>().ok();
        let last = start.earlier_refs.keys().filter_map(number_in).max().unwrap_or(0);
        start.ref_names.push(format!("{stem}{}", last.saturating_add(1)));
        let last_name = format!("{stem}{last}");
        if let Some(commit) = start.earlier_refs.get(&last_name) {
            commits.insert(start.resumed.len(), (mail, commit.clone()));
            start.resumed.push(last_name);
            continue;
        }
        // A notice has to be heard whatever has become of its commit. And machines may share no git remote.
        let may_lack = mail.get(header::COMMIT).is_none() && (mail.is_notice() || mail.relayed_to().is_some());
        if found.is_none() && !named.is_empty() {
            if !may_lack {
                let reason =
                    format!("its commit {} is not in this repository any more; send the task again", quoted(named));
                start.unstartable.push((mail.id().to_owned(), reason));
                continue;
            }
            start.missing_bases.push((*named).to_owned());
        }
        // A notice starts from work that may have failed, which must not be merged into the rest of its batch.
        if !mail.is_notice() || all.iter().all(|other| other.is_notice()) {
            let sender = if mail.is_notice() { role.name.as_str() } else { mail.sender() };
            commits.push((mail, found.map_or_else(|| head_of_sender(project, sender), Ok)?));
        }
    }
    let ids: Vec<String> = commits.iter().map(|(_, commit)| commit.clone()).collect();
    for ((mail, commit), tracks_mailbox) in commits.into_iter().zip(tree.track_the_mailbox(&ids)?) {
        if tracks_mailbox {
            let reason = format!("its commit {commit} has files in {STORE_DIR}, which would overwrite the mailbox");
            start.unstartable.push((mail.id().to_owned(), reason));
        } else if !start.commits.contains(&commit) {
            start.commits.push(commit);
        }
    }
    Ok(start)
}

/// Returns the commit that a role is at now, or else the main checkout's.
fn head_of_sender(project: &Project, sender: &str) -> Result<String> {
    let checkout = &project.checkout;
    let role = project.roles.iter().find(|role| role.name.as_str() == sender);
    // Under `run`, a worktree's `HEAD` is some other task's, so take the role's own branch.
    let head = role.and_then(|role| match RunRecord::load(checkout, &role.name).own_head {
        Some(own) => git::resolve_revision(&checkout.root, &own.revision()).ok(),
        None => git::head_of(&role.worktree),
    });
    Ok(head.map_or_else(|| git::resolve_revision(&checkout.root, "HEAD"), Ok)?)
}
