//! The hops of some lines, and their order as a tree, for `trace ID|TASK`.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Context, Result};

use super::{Hop, find};
use crate::handoff::{CommitRef, Handoff, name};
use crate::inspect::Snapshot;
use crate::queue::follow::lookup;
use crate::queue::lines::{Lines, Node, earliest_descendant};
use crate::queue::{CopyState, Days, MailFile};
use crate::store::{Folder, layout};

pub struct Line {
    pub hops: Vec<Hop>,
    /// The commits to merge, if all of it has ended.
    pub results: Vec<String>,
}

/// Adds to the hops `named` those of all that they have led to.
pub fn of(snapshot: &Snapshot, named: Vec<Hop>) -> Result<Line> {
    let named_ids: BTreeSet<String> = named.iter().map(|hop| hop.id.clone()).collect();
    let lines = Lines::of(&snapshot.swarm, &Vec::from_iter(&named_ids)).context("a mailbox cannot be read")?;
    let has_deferred = |task: &Node| task.copies().any(|it| it.state == CopyState::Deferred || it.resumed_at.is_some());
    // Mail to `human` is shown only if it has held the line up, or has led to more.
    let is_shown = |mail: &&Node| {
        let mut parents = mail.mail.parents.iter().filter_map(|id| lines.nodes.get(id));
        !mail.copies().all(|copy| copy.is_for_human)
            || !mail.children.is_empty()
            || !mail.mail.is_notice && (mail.copies().next().is_none() || parents.any(has_deferred))
    };
    let all = lines.with_descendants(&named_ids);
    let ids = &named_ids | &all.iter().copied().filter(is_shown).map(|mail| mail.id.to_string()).collect();

    let mut evaluation = lines.evaluate();
    let is_root = |mail: &&Node| !mail.mail.parents.iter().any(|parent| ids.contains(&**parent));
    let roots: Vec<&Node> = all.into_iter().filter(is_root).collect();
    let start = named.first().filter(|first| first.commit.is_none()).and_then(|first| first.base.as_deref());
    let mut commits: Vec<&str> = roots.iter().flat_map(|root| evaluation.commits(root)).collect();
    let is_open = roots.iter().any(|root| evaluation.state(root).is_open());
    // A commit that has come from another tool or machine could be any text, and is meant to be pasted.
    let mut seen = HashSet::new();
    commits.retain(|&commit| !is_open && Some(commit) != start && CommitRef::is_id(commit) && seen.insert(commit));
    let results = snapshot.swarm.project.checkout.repository().without_ancestors(&commits);
    Ok(Line { hops: if ids == named_ids { named } else { find::by_ids(snapshot, &ids)? }, results })
}

/// Returns the headers of what has been sent for the handoff `id`.
///
/// Only those who have held it, and the person, can have sent any. So this is far quicker than reading its line.
pub fn children_of(snapshot: &Snapshot, id: &str) -> Result<Vec<Handoff>> {
    let project = &snapshot.swarm.project;
    let mut files = find::current_files(snapshot)?;
    files.extend(lookup::list_archived(
        &snapshot.readable().collect::<Vec<_>>(),
        &Days::Since(earliest_descendant(id)),
    )?);
    let name_has_id = |file: &&MailFile| layout::file_name(&file.path).to_string_lossy().contains(id);
    let copies = files.iter().filter(|file| file.folder != Folder::Sent).filter(name_has_id);
    let mut senders: HashSet<String> = project.human().map(|human| human.name.to_string()).into_iter().collect();
    copies.for_each(|copy| senders.extend(copy.mailbox.roles().names.iter().map(ToString::to_string)));
    let earliest = name::sortable_time(earliest_descendant(id));
    let may_be_child = |file: &&MailFile| {
        let name = layout::file_name(&file.path);
        name::sender_in(name).is_some_and(|sender| senders.contains(sender))
            && name::without_priority(name) >= earliest.as_bytes()
            && matches!(file.folder, Folder::Outbox | Folder::Sent | Folder::Failed | Folder::Archive)
    };
    let if_child = |_: &MailFile, mail: Handoff| project.settings.kinds.parents_of(&mail).contains(&id).then_some(mail);
    Ok(lookup::read_all_headers(&files.iter().filter(may_be_child).collect::<Vec<_>>(), if_child)?)
}

/// A hop, and its place in the tree.
pub struct Branch<'a> {
    pub hop: &'a Hop,
    pub parent: Option<&'a Hop>,
    pub depth: usize,
    /// Whether no later hop has the same parent.
    pub is_last: bool,
}

/// Orders `hops`, which are oldest first, so that each is followed by what was sent for it.
pub fn as_tree(hops: &[Hop]) -> Vec<Branch<'_>> {
    let mut earlier: HashMap<&str, Vec<usize>> = HashMap::new();
    let mut children: HashMap<Option<usize>, Vec<usize>> = HashMap::new();
    for (index, hop) in hops.iter().enumerate() {
        let copies = hop.parent.iter().flat_map(|ids| ids.split(',')).find_map(|id| earlier.get(id));
        // Of a handoff's copies, the sender's own has led to this.
        let is_senders = |&&copy: &&usize| hops[copy].holder.as_ref().unwrap_or(&hops[copy].to) == &hop.from;
        let parent = copies.and_then(|copies| copies.iter().find(is_senders).or(copies.last())).copied();
        children.entry(parent).or_default().push(index);
        earlier.entry(&hop.id).or_default().push(index);
    }
    let mut below = |parent: Option<usize>, depth: usize| {
        let last_first = children.remove(&parent).unwrap_or_default().into_iter().rev().enumerate();
        let parent = parent.map(|index| &hops[index]);
        last_first.map(move |(place, index)| (index, Branch { hop: &hops[index], parent, depth, is_last: place == 0 }))
    };
    let mut stack: Vec<_> = below(None, 0).collect();
    let mut tree = Vec::new();
    while let Some((index, branch)) = stack.pop() {
        stack.extend(below(Some(index), branch.depth + 1));
        tree.push(branch);
    }
    tree
}
