//! Works out whether a line is open, and whether it has ended well. Lines can be very deep, so nothing recurses.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;

use super::Lines;
use crate::handoff::RoleName;
use crate::queue::mailbox::graph::{FileFacts, Id, Node};
use crate::queue::mailbox::{CopyId, CopyState};

#[derive(Clone, Copy)]
pub enum LineState<'a> {
    Open,
    EndedWell,
    /// The latest failure in it that was not followed up.
    EndedBadly(LineFailure<'a>),
}

impl LineState<'_> {
    pub fn is_open(self) -> bool {
        matches!(self, Self::Open)
    }

    pub fn is_bad(self) -> bool {
        matches!(self, Self::EndedBadly(_))
    }
}

#[derive(Clone, Copy)]
pub struct LineFailure<'a> {
    pub mail: &'a Node,
    /// The copy that has failed, or whose line has failed on its machine. `None` if a recipient has no copy.
    pub copy: Option<&'a FileFacts>,
    started_at: Timestamp,
}

/// What is being done about a failure.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FollowUp<'a> {
    None,
    /// This role is still to be shown the failure, or is working on it.
    Awaited(&'a RoleName),
    /// The failure has led to more work, which is open.
    UnderWay,
    /// That work has ended well.
    Done,
}

/// The latest time that a task came back, or was retried, and then handed work on.
#[derive(Clone, Copy)]
struct Round {
    began_at: Timestamp,
    follow_up: FollowUp<'static>,
}

/// Answers questions about the lines as they are now. It remembers its answers, so each handoff is looked at once.
pub struct Evaluation<'a> {
    pub(super) lines: &'a Lines<'a>,
    is_open: HashMap<&'a Id, bool>,
    /// The latest failure that was not followed up, in each line that has ended.
    failures: HashMap<&'a Id, Option<LineFailure<'a>>>,
    rounds: HashMap<(&'a Id, &'a str), Option<Round>>,
}

impl<'a> Lines<'a> {
    pub fn evaluate(&'a self) -> Evaluation<'a> {
        Evaluation { lines: self, is_open: HashMap::new(), failures: HashMap::new(), rounds: HashMap::new() }
    }
}

impl<'a> Evaluation<'a> {
    /// Returns the state of the line of `root`. If that is mail to `human` alone, it is a line by itself.
    pub fn state(&mut self, root: &'a Node) -> LineState<'a> {
        let is_question = root.copies().all(|copy| copy.is_for_human);
        self.state_with(root, is_question)
    }

    /// Returns the state of mail that a deferred task has sent. It waits for any copy of that to `human` too.
    pub fn state_of_sent(&mut self, mail: &'a Node) -> LineState<'a> {
        self.state_with(mail, true)
    }

    fn state_with(&mut self, root: &'a Node, with_human: bool) -> LineState<'a> {
        let to_human = || root.copies().filter(move |copy| with_human && copy.is_for_human);
        if to_human().any(|copy| copy.state.is_open()) || self.is_open(root) {
            return LineState::Open;
        }
        let failed = to_human().find(|copy| copy.state == CopyState::Failed);
        // Mail that is named in an `after` was delivered. Any other with no file may be a send that was withdrawn.
        let is_deleted = root.files.is_empty() && root.waiters.iter().next().is_some();
        let own = (failed.is_some() || is_deleted).then(|| LineFailure::new(root, failed));
        self.failure_in(root).or(own).map_or(LineState::EndedWell, LineState::EndedBadly)
    }

    /// Searches the newest mail first, since that is the likeliest to be open.
    fn is_open(&mut self, root: &'a Node) -> bool {
        let lines = self.lines;
        let mut path = Vec::new();
        let mut next = Some(root);
        loop {
            if let Some(node) = next {
                match self.is_open.get(&node.id) {
                    Some(false) => {}
                    None if !self.is_open_itself(node) => {
                        self.is_open.insert(&node.id, false);
                        path.push((node, lines.children_of(node).rev()));
                    }
                    _ => {
                        self.is_open.extend(path.iter().map(|(above, _)| (&above.id, true)));
                        return true;
                    }
                }
            }
            let Some((_, children)) = path.last_mut() else { return false };
            next = children.next();
            if next.is_none() {
                path.pop();
            }
        }
    }

    pub(super) fn is_open_itself(&self, node: &Node) -> bool {
        let is_open = |file: &FileFacts| {
            !file.is_for_human && file.state.is_open()
                || file.is_being_sent()
                || file.remote_line.is_open
                || self.is_notice_due(node, file)
        };
        node.files.iter().any(is_open)
            || self.lines.attempted.contains(&node.id)
            || self.lines.in_doubt.contains_key(&node.id)
    }

    /// Whether the notice about `copy` is still to be sent to an agent, who may follow it up.
    fn is_notice_due(&self, node: &Node, copy: &FileFacts) -> bool {
        let swarm = self.lines.swarm;
        let can_arrive = || {
            let mailbox = node.mail.sender.parse().ok().and_then(|sender| swarm.mailbox_of(&sender));
            mailbox.is_some_and(|mailbox| mailbox.locate().is_ok())
        };
        copy.notice.is_some() && self.notice_about(copy).is_none() && !node.mail.is_from_human && can_arrive()
    }

    fn notice_about(&self, copy: &FileFacts) -> Option<&'a Node> {
        self.lines.nodes.get(copy.notice.as_ref()?).filter(|notice| notice.is_known())
    }

    /// Returns the latest failure in the line of `root` that was not followed up.
    fn failure_in(&mut self, root: &'a Node) -> Option<LineFailure<'a>> {
        let mut stack = vec![(root, false)];
        while let Some((node, are_children_done)) = stack.pop() {
            if are_children_done {
                let latest = self.own_failure(node).into_iter().chain(self.failure_below(node));
                self.failures.insert(&node.id, latest.max_by_key(|failure| failure.started_at));
            } else if !self.failures.contains_key(&node.id) {
                self.failures.insert(&node.id, None);
                stack.push((node, true));
                stack.extend(self.lines.children_of(node).map(|child| (child, false)));
            }
        }
        self.failures.get(&root.id).copied().flatten()
    }

    fn own_failure(&self, node: &'a Node) -> Option<LineFailure<'a>> {
        let has_led_to_work = |notice: &Node| self.has_led_to_work(notice);
        let failed = node.copies().find(|copy| {
            copy.state == CopyState::Failed
                && !copy.is_for_human
                && !self.notice_about(copy).is_some_and(has_led_to_work)
        });
        // A failure may be deleted from `failed/` once it has been followed up.
        let was_followed_up = || self.lines.children_of(node).any(|it| it.mail.is_notice && has_led_to_work(it));
        let is_lost = node.lacking().any(|name| name != RoleName::human().as_str()) && !was_followed_up();
        (failed.is_some() || is_lost).then(|| LineFailure::new(node, failed))
    }

    fn has_led_to_work(&self, notice: &Node) -> bool {
        notice.copies().all(|copy| copy.state != CopyState::Failed)
            && self.lines.children_of(notice).any(|child| child.mail.is_work)
    }

    /// Returns the latest failure that descends from `node`, and that it has not followed up.
    pub(super) fn failure_below(&self, node: &'a Node) -> Option<LineFailure<'a>> {
        let mut followed_up = HashSet::new();
        let failure_of = |child: &Node| self.failures.get(&child.id).copied().flatten();
        for copy in node.copies() {
            let Some(began_at) = self.start_of_last_round(node, copy) else { continue };
            let is_earlier = |child: &&Node| failure_of(child).is_some_and(|failure| failure.started_at < began_at);
            followed_up.extend(self.lines.sent_for(node, copy).filter(is_earlier).map(|child| &child.id));
        }
        // Only the machine that has sent a handoff knows whether its failure was followed up. It reports that.
        let is_judged_elsewhere = |child: &Node| child.mail.is_from_elsewhere && !node.mail.is_from_elsewhere;
        let children =
            self.lines.children_of(node).filter(|it| !followed_up.contains(&it.id) && !is_judged_elsewhere(it));
        let remote = node.copies().filter(|copy| copy.remote_line.failure.is_some());
        let all = children.filter_map(failure_of).chain(remote.map(|copy| LineFailure::new(node, Some(copy))));
        all.max_by_key(|failure| failure.started_at)
    }

    fn start_of_last_round(&self, task: &Node, copy: &FileFacts) -> Option<Timestamp> {
        copy.restarts.first()?;
        let work = self.lines.sent_for(task, copy).filter(|child| child.mail.is_work);
        let last_sent_at = work.map(|child| child.mail.created_at).max()?;
        copy.restarts.iter().rev().copied().find(|&time| time <= last_sent_at)
    }

    fn last_round(&mut self, task: &'a Node, copy: &'a FileFacts) -> Option<Round> {
        let key = (&task.id, copy.first_holder.as_str());
        if let Some(&round) = self.rounds.get(&key) {
            return round;
        }
        let lines = self.lines;
        let round = self.start_of_last_round(task, copy).map(|began_at| {
            let work = lines.sent_for(task, copy).filter(|it| it.mail.is_work && it.mail.created_at >= began_at);
            let states: Vec<LineState> = work.map(|mail| self.state(mail)).collect();
            let follow_up = match () {
                () if states.iter().any(|state| state.is_open()) => FollowUp::UnderWay,
                () if states.iter().any(|state| state.is_bad()) => FollowUp::None,
                () => FollowUp::Done,
            };
            Round { began_at, follow_up }
        });
        *self.rounds.entry(key).or_insert(round)
    }

    /// Returns what is being done about the failure of `copy`: through its notice, or by a task that it descends from.
    pub fn follow_up(&mut self, mail: &'a Node, copy: &'a FileFacts) -> FollowUp<'a> {
        let mut found = vec![self.follow_up_of_notice(mail, copy)];
        for task in self.lines.with_ancestors(&mail.mail.parents) {
            for its_copy in task.copies() {
                let round = self.last_round(task, its_copy).filter(|round| copy.started_at < round.began_at);
                found.extend(round.map(|round| round.follow_up));
                let has_come_back = its_copy.state.is_open() && its_copy.resumed_at > Some(copy.started_at);
                if its_copy.state == CopyState::Deferred || has_come_back {
                    found.push(FollowUp::Awaited(&its_copy.role));
                }
            }
        }
        let rank = |follow_up: &FollowUp| match follow_up {
            FollowUp::Done => 0,
            FollowUp::UnderWay => 1,
            FollowUp::Awaited(_) => 2,
            FollowUp::None => 3,
        };
        found.into_iter().min_by_key(rank).unwrap_or(FollowUp::None)
    }

    pub fn follow_up_by_id(&mut self, CopyId { id, role }: &CopyId) -> FollowUp<'a> {
        let mail = self.lines.nodes.get(id.as_str());
        let failed = mail.and_then(|mail| mail.copies().find(|it| it.role == *role && it.state == CopyState::Failed));
        mail.zip(failed).map_or(FollowUp::None, |(mail, copy)| self.follow_up(mail, copy))
    }

    fn follow_up_of_notice(&mut self, mail: &'a Node, copy: &'a FileFacts) -> FollowUp<'a> {
        let Some(notice) = self.notice_about(copy) else {
            let sender = self.lines.swarm.project.everyone().find(|role| role.name.as_str() == mail.mail.sender);
            let sender = sender.filter(|_| self.is_notice_due(mail, copy));
            return sender.map_or(FollowUp::None, |sender| FollowUp::Awaited(&sender.name));
        };
        if !self.has_led_to_work(notice) {
            let is_attempted = self.lines.attempted.contains(&notice.id);
            let open = notice.copies().find(|copy| copy.state.is_open() || is_attempted);
            return open.map_or(FollowUp::None, |copy| FollowUp::Awaited(&copy.role));
        }
        match self.state_with(notice, false) {
            LineState::Open => FollowUp::UnderWay,
            LineState::EndedWell => FollowUp::Done,
            LineState::EndedBadly(_) => FollowUp::None,
        }
    }

    /// Returns the commits of the line of `root`, oldest first. What has ended badly within it is left out.
    pub fn commits(&mut self, root: &'a Node) -> Vec<&'a str> {
        self.failure_in(root);
        let has_ended_well = |id: &&Id| self.failures.get(*id).is_some_and(Option::is_none);
        let mut line = self.lines.reachable([&root.id], |node| node.children.iter().filter(has_ended_well));
        line.sort_by_key(|node| node.mail.created_at);
        let mut commits = Vec::new();
        for node in line {
            for copy in node.copies().filter(|copy| copy.state == CopyState::Done && !copy.is_for_human) {
                let is_last = !self.lines.sent_for(node, copy).any(|child| child.mail.is_work);
                // A notice starts from the work that it is about, which may have failed.
                let is_only_heard = node.mail.is_notice && (copy.is_given || copy.result_commit == node.mail.base);
                match () {
                    () if is_only_heard => {}
                    () if copy.is_given => commits.extend(&node.mail.commit),
                    () if !copy.remote_line.commits.is_empty() => commits.extend(&copy.remote_line.commits),
                    () if is_last || copy.resumed_at.is_some() => commits.extend(&copy.result_commit),
                    () => {}
                }
            }
        }
        let mut seen = HashSet::new();
        commits.into_iter().map(String::as_str).filter(|commit| seen.insert(*commit)).collect()
    }
}

impl<'a> LineFailure<'a> {
    pub(super) fn new(mail: &'a Node, copy: Option<&'a FileFacts>) -> Self {
        Self { mail, copy, started_at: copy.map_or(mail.mail.created_at, |copy| copy.started_at) }
    }
}
