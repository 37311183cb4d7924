//! Chooses the commits that an attempt starts from.

use anyhow::Result;

use crate::handoff::{GIT_HANDOFF, Handoff, RoleName, header};
use crate::project::git::refs::{self, Refs};
use crate::project::git::{self, Worktree};
use crate::project::run_record::RunRecord;
use crate::project::{Project, Role, RoleKind, STORE_DIR};
use crate::service::Work;
use crate::sys::text::quoted;

/// Marks the size of a batch in the name of a ref: `attempt-2-of-3` is the second attempt at three items.
const BATCH_SIZE: &str = "-of-";

#[derive(Default)]
pub(super) struct Start {
    /// The commits to merge, in order. The first is checked out.
    pub commits: Vec<String>,
    /// The names under which the last attempts were saved, for those of the mail that have had one.
    pub resumed: Vec<String>,
    /// The commits that the agent has to merge if it lacks them: the `commit` of resumed mail, which an earlier attempt
    /// at a batch may have left unmerged, and the branch on which its work has failed to land.
    pub left_to_agent: Vec<String>,
    /// For `land`, the commit of its branch, if that exists.
    pub land_tip: Option<String>,
    /// The names of last attempts that cannot be resumed, because their batch has lost an item since.
    pub not_resumed: Vec<String>,
    /// All the refs of earlier attempts at this mail.
    pub earlier_refs: Refs,
    /// The names under which this attempt is to be saved, one for each handoff.
    pub ref_names: Vec<String>,
    /// The bases that this repository lacks, and that the mail can do without.
    pub missing_bases: Vec<String>,
    /// The commits of awaited lines that this repository lacks.
    pub missing_commits: Vec<String>,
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

/// What the refs of a copy say of its latest attempt.
struct LastAttempt {
    /// 0 if no attempt has left anything.
    number: u32,
    /// The name of its ref, and its commit.
    saved: Option<(String, String)>,
    /// How many handoffs it had.
    items: usize,
}

impl LastAttempt {
    fn find(refs: &Refs, stem: &str) -> Self {
        let number_in = |name: &String| name.strip_prefix(stem)?.split('-').next()?.parse::<u32>().ok();
        let number = refs.keys().filter_map(number_in).max().unwrap_or(0);
        let items_in = |name: &str| match name.strip_prefix(&format!("{stem}{number}"))? {
            "" => Some(1),
            rest => rest.strip_prefix(BATCH_SIZE)?.parse().ok(),
        };
        let found = refs.iter().find_map(|(name, commit)| Some((items_in(name)?, (name.clone(), commit.clone()))));
        Self { number, items: found.as_ref().map_or(1, |(items, _)| *items), saved: found.map(|(_, saved)| saved) }
    }
}

pub(super) fn choose(project: &Project, role: &Role, tree: &Worktree, work: &Work) -> Result<Start> {
    let all: Vec<&Handoff> = work.messages().iter().map(|message| &message.handoff).collect();
    let dirs: Vec<String> = all.iter().map(|mail| ref_dir(mail, role)).collect();
    let mut start = Start { earlier_refs: tree.list_refs(&dirs)?, ..Start::default() };
    let named: Vec<&str> = all.iter().map(|mail| project.settings.kinds.start_of(mail).unwrap_or_default()).collect();
    let is_land = role.kind == RoleKind::Land;
    let mut commits: Vec<(&Handoff, String)> = Vec::new();
    let lasts: Vec<LastAttempt> =
        all.iter().map(|mail| LastAttempt::find(&start.earlier_refs, &ref_stem(mail, role))).collect();
    let size = if all.len() > 1 { format!("{BATCH_SIZE}{}", all.len()) } else { String::new() };
    for (((mail, named), found), last) in all.iter().zip(&named).zip(tree.find_commits(&named)?).zip(&lasts) {
        start.ref_names.push(format!("{}{}{size}", ref_stem(mail, role), last.number.saturating_add(1)));
        if is_land && mail.kind() != GIT_HANDOFF {
            start.unstartable.push((mail.id().to_owned(), format!("land takes only a {GIT_HANDOFF}")));
            continue;
        }
        // A landing is always merged afresh, since the branch may have moved.
        if let Some((name, commit)) = last.saved.as_ref().filter(|_| !is_land) {
            // The work of a batch has the commit of every item in it, even of one that has been cancelled since.
            if lasts.iter().filter(|other| other.saved.as_ref().is_some_and(|(_, its)| its == commit)).count()
                >= last.items
            {
                commits.insert(start.resumed.len(), (mail, commit.clone()));
                start.resumed.push(name.clone());
                start.left_to_agent.extend(found.filter(|_| mail.get(header::COMMIT).is_some()));
                continue;
            }
            start.not_resumed.push(name.clone());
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
    for mail in all.iter().filter(|_| !is_land) {
        let awaited: Vec<&str> = mail.awaited_commits().collect();
        let found = if awaited.is_empty() { Vec::new() } else { tree.find_commits(&awaited)? };
        let missing = awaited.iter().zip(&found).filter(|(_, found)| found.is_none());
        start.missing_commits.extend(missing.map(|(named, _)| (*named).to_owned()));
        // Each part that has landed contains the earlier ones, so a whole plan needs one merge.
        let present: Vec<&str> = found.iter().flatten().map(String::as_str).collect();
        commits.extend(tree.without_ancestors(&present).into_iter().map(|commit| (*mail, commit)));
    }
    let has_failed_to_land =
        |mail: &&Handoff| mail.sender() == RoleName::LAND && mail.get(header::NOTICE_STATE) == Some("failed");
    if let Some(land) = project.settings.land.as_ref().filter(|_| is_land || all.iter().any(has_failed_to_land)) {
        let tip = tree.commit_of_branch(&land.branch)?;
        if is_land {
            start.commits.extend(tip.clone());
            start.land_tip = tip;
        } else {
            start.left_to_agent.extend(tip);
        }
    }
    let ids: Vec<String> = commits.iter().map(|(_, commit)| commit.clone()).collect();
    for ((mail, commit), tracks_mailbox) in commits.into_iter().zip(tree.track_the_mailbox(&ids)?) {
        if tracks_mailbox {
            let reason = format!("its commit {commit} has files that would overwrite the mailbox in {STORE_DIR}");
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
        Some(own) => checkout.repository().current_commit_of(&own).ok(),
        None => git::head_of(&role.worktree),
    });
    Ok(head.map_or_else(|| git::resolve_revision(&checkout.root, "HEAD"), Ok)?)
}
